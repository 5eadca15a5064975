// Reads TVM's little-endian parameter format straight into its final place, in this machine's
// order.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "formats/hashed_file.h"

namespace deploykit {

constexpr uint64_t kParamsMagic = 0xF7E58D4F05049CB7, kTensorMagic = 0xDD5E40F096B4A13F;

struct Parameter {
  std::string name;
  uint8_t type_code, bits;
  std::vector<int64_t> shape;
  uint64_t bytes;
};

// From little-endian to this machine's order, or back.
void SwapIfBigEndian(void* data, uint64_t bytes, unsigned width);

// `place` gives the memory for each tensor. Throws std::runtime_error if the file is damaged.
void ReadParams(HashedFile& file, const std::function<void*(const Parameter&)>& place);

}  // namespace deploykit
