// Reads a .params file into TVM's tensors.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include <string>
#include <utility>
#include <vector>

#include "hashed_file.h"

namespace deploykit {

using NamedTensors = std::vector<std::pair<std::string, tvm::ffi::Tensor>>;

tvm::ffi::Tensor NewTensor(const std::vector<int64_t>& shape, DLDataType dtype);

// Throws std::runtime_error if the file is damaged.
NamedTensors ReadTensorFile(HashedFile& file);

}  // namespace deploykit
