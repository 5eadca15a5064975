// A bundle's folder, with its manifest checked against itself and against this library's target.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "json.h"

// Defined in a file that is written for each profile.
extern "C" const char deploykit_own_target[], deploykit_own_runtime[];

namespace deploykit {

struct Failure : std::runtime_error {
  Failure(int code, const std::string& message) : runtime_error(message), code(code) {}
  int code;
};

using NamedTensors = std::vector<std::pair<std::string, tvm::ffi::Tensor>>;

tvm::ffi::Tensor NewTensor(const std::vector<int64_t>& shape, DLDataType dtype);

// Without `hash`, the file is not checked against one.
NamedTensors ReadTensorFile(const std::string& path, const std::string* hash);

class Bundle {
 public:
  explicit Bundle(const std::string& folder);

  const Json& manifest() const { return manifest_; }
  std::string Read(const std::string& name) const;
  NamedTensors ReadTensors(const std::string& name) const;

 private:
  std::string folder_;
  Json manifest_;
};

}  // namespace deploykit
