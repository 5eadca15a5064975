#include "core/sha256.h"

#include <string.h>

// The first 32 bits of the fractions of the cube roots of the first 64 primes.
static const uint32_t kRounds[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

// A macro, because code that is optimised for size would call a function.
#define ROTATED(word, bits) ((word) >> (bits) | (word) << (32 - (bits)))

static void compress(uint32_t* state, const unsigned char* block) {
  uint32_t words[64];
  for (int i = 0; i < 16; ++i, block += 4) {
    words[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
  }
  for (int i = 16; i < 64; ++i) {
    const uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + (ROTATED(far, 7) ^ ROTATED(far, 18) ^ far >> 3) + words[i - 7] +
               (ROTATED(near, 17) ^ ROTATED(near, 19) ^ near >> 10);
  }
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  for (int i = 0; i < 64; ++i) {
    const uint32_t first = h + (ROTATED(e, 6) ^ ROTATED(e, 11) ^ ROTATED(e, 25)) +
                           (g ^ (e & (f ^ g))) + kRounds[i] + words[i];
    const uint32_t second =
        (ROTATED(a, 2) ^ ROTATED(a, 13) ^ ROTATED(a, 22)) + ((a & b) | (c & (a | b)));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const uint32_t sums[] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; ++i) state[i] += sums[i];
}

Sha256 start_sha256(void) {
  return (Sha256){.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c,
                            0x1f83d9ab, 0x5be0cd19}};
}

void update_sha256(Sha256* hash, const void* bytes, size_t size) {
  for (const char* next = bytes; size > 0;) {
    const size_t held = hash->length % 64, count = size < 64 - held ? size : 64 - held;
    memcpy(hash->pending + held, next, count);
    next += count;
    size -= count;
    hash->length += count;
    if (held + count == 64) compress(hash->state, hash->pending);
  }
}

void finish_sha256(Sha256* hash, char digits[kSha256Digits]) {
  unsigned char ending[64 + 8] = {0x80};
  const size_t padding = 1 + (119 - hash->length % 64) % 64;
  for (int i = 0; i < 8; ++i) ending[padding + i] = 8 * hash->length >> (56 - 8 * i);
  update_sha256(hash, ending, padding + 8);
  for (int i = 0; i < kSha256Digits; ++i) {
    digits[i] = "0123456789abcdef"[hash->state[i / 8] >> (28 - i % 8 * 4) & 15];
  }
}
