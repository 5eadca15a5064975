// SHA-256, for a device that has no tool to check a file with.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { kSha256Digits = 64 };

typedef struct {
  uint32_t state[8];
  unsigned char pending[64];
  uint64_t length;
} Sha256;

Sha256 start_sha256(void);
void update_sha256(Sha256* hash, const void* bytes, size_t size);
// In lower-case hexadecimal, with no zero byte after it. Nothing may be added afterwards.
void finish_sha256(Sha256* hash, char digits[kSha256Digits]);
