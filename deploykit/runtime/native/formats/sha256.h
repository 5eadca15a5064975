// SHA-256, for checking a bundle's files on a device that has no tool to do it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace deploykit {

class Sha256 {
 public:
  void Add(std::string_view bytes);
  // In lower-case hexadecimal. Nothing may be added afterwards.
  std::string Finish();

 private:
  void Compress(const unsigned char* block);

  uint32_t state_[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                        0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  unsigned char pending_[64] = {};
  uint64_t length_ = 0;
};

}  // namespace deploykit
