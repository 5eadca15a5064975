#include "sha256.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace deploykit {
namespace {

// The first 32 bits of the fractions of the cube roots of the first 64 primes.
constexpr std::array<uint32_t, 64> RoundConstants() {
  std::array<uint32_t, 64> constants = {};
  size_t found = 0;
  for (int number = 2; found < constants.size(); ++number) {
    int divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor < number) continue;
    double root = 4;
    for (int step = 0; step < 20; ++step) root = (2 * root + number / (root * root)) / 3;
    constants[found++] = static_cast<uint32_t>((root - static_cast<int>(root)) * 4294967296.0);
  }
  return constants;
}

constexpr auto kRounds = RoundConstants();

// A macro, because code that is optimised for size would call a function.
#define ROTATED(word, bits) ((word) >> (bits) | (word) << (32 - (bits)))

}  // namespace

void Sha256::Compress(const unsigned char* block) {
  uint32_t words[64];
  for (int i = 0; i < 16; ++i, block += 4) {
    words[i] = uint32_t{block[0]} << 24 | block[1] << 16 | block[2] << 8 | block[3];
  }
  for (int i = 16; i < 64; ++i) {
    const uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + (ROTATED(far, 7) ^ ROTATED(far, 18) ^ far >> 3) + words[i - 7] +
               (ROTATED(near, 17) ^ ROTATED(near, 19) ^ near >> 10);
  }
  uint32_t a = state_[0], b = state_[1], c = state_[2], d = state_[3];
  uint32_t e = state_[4], f = state_[5], g = state_[6], h = state_[7];
  const uint32_t* rounds = kRounds.data();
  for (int i = 0; i < 64; ++i) {
    const uint32_t first = h + (ROTATED(e, 6) ^ ROTATED(e, 11) ^ ROTATED(e, 25)) +
                           (g ^ (e & (f ^ g))) + rounds[i] + words[i];
    const uint32_t second =
        (ROTATED(a, 2) ^ ROTATED(a, 13) ^ ROTATED(a, 22)) + ((a & b) | (c & (a | b)));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const uint32_t sums[] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; ++i) state_[i] += sums[i];
}

void Sha256::Add(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t held = length_ % 64, count = std::min(64 - held, bytes.size());
    std::memcpy(pending_ + held, bytes.data(), count);
    bytes.remove_prefix(count);
    if ((length_ += count) % 64 == 0) Compress(pending_);
  }
}

std::string Sha256::Finish() {
  const uint64_t bits = 8 * length_;
  std::string ending = "\x80" + std::string((119 - length_ % 64) % 64, '\0'), digits;
  for (int shift = 56; shift >= 0; shift -= 8) ending += static_cast<char>(bits >> shift);
  Add(ending);
  for (uint32_t word : state_) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 15];
  }
  return digits;
}

}  // namespace deploykit
