// CRC-32, as zlib computes it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace deploykit {

uint32_t Crc32(const void* data, size_t size, uint32_t so_far = 0);

}  // namespace deploykit
