// CRC-32, as zlib computes it.
#pragma once

#include <stddef.h>
#include <stdint.h>

// A sum starts at 0. Call it from one thread only.
uint32_t update_crc32(uint32_t sum, const void* bytes, size_t size);
// Prints the file's sum, by which a shell can tell that it arrived whole. Returns a status.
int print_checksum(const char* path);
