#include "checksum.h"

namespace deploykit {
namespace {

// Entry [n][b] is the remainder of byte b followed by n zero bytes, for eight bytes at a step.
struct Tables {
  Tables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t sum = byte;
      for (auto& table : entries) {
        for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum & 1 ? 0xedb88320 : 0);
        table[byte] = sum;
      }
    }
  }
  uint32_t entries[8][256];
};

}  // namespace

uint32_t Crc32(const void* data, size_t size, uint32_t so_far) {
  static const Tables tables;
  const auto& t = tables.entries;
  const auto* p = static_cast<const uint8_t*>(data);
  uint32_t sum = ~so_far;
  for (; size >= 8; size -= 8, p += 8) {
    sum = t[7][(sum ^ p[0]) & 255] ^ t[6][(sum >> 8 ^ p[1]) & 255] ^
          t[5][(sum >> 16 ^ p[2]) & 255] ^ t[4][sum >> 24 ^ p[3]] ^ t[3][p[4]] ^ t[2][p[5]] ^
          t[1][p[6]] ^ t[0][p[7]];
  }
  for (; size > 0; --size, ++p) sum = sum >> 8 ^ t[0][(sum ^ *p) & 255];
  return ~sum;
}

}  // namespace deploykit
