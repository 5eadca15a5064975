// Says where each tensor lies in a block of weights.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace deploykit {

constexpr uint64_t kWeightAlignment = 64;

struct WeightEntry {
  uint64_t offset;
  uint8_t type_code, bits;
  std::vector<int64_t> shape;
};

// Each entry is a row of little-endian 64-bit numbers: offset, type code, bits, rank, and the
// shape. Throws std::runtime_error unless every tensor lies within the block.
inline std::vector<WeightEntry> ParseWeightIndex(std::string_view index, uint64_t block_size) {
  auto require = [](bool holds) {
    if (!holds) throw std::runtime_error("the index of the weights is damaged");
  };
  auto next = [&](uint64_t most) {
    require(index.size() >= 8);
    uint64_t value = 0;
    for (int i = 7; i >= 0; --i) value = value << 8 | static_cast<uint8_t>(index[i]);
    index.remove_prefix(8);
    require(value <= most);
    return value;
  };
  std::vector<WeightEntry> entries;
  while (!index.empty()) {
    WeightEntry entry = {
        next(block_size), static_cast<uint8_t>(next(255)), static_cast<uint8_t>(next(64)), {}};
    require(entry.offset % kWeightAlignment == 0 && entry.bits > 0 && entry.bits % 8 == 0);
    for (uint64_t rank = next(64); rank > 0; --rank) entry.shape.push_back(next(INT32_MAX));
    const bool is_empty = std::count(entry.shape.begin(), entry.shape.end(), 0) > 0;
    uint64_t bytes = is_empty ? 0 : entry.bits / 8;
    for (uint64_t size : entry.shape) {
      require(is_empty || bytes <= block_size / size);
      bytes *= size;
    }
    require(bytes <= block_size - entry.offset);
    entries.push_back(entry);
  }
  return entries;
}

}  // namespace deploykit
