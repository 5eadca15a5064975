// Tries each size at each alignment and overlap, and returns which function was wrong, if any.
#include <stddef.h>
#include <string.h>

#define ROOM 400

static _Alignas(16) volatile unsigned char bytes[ROOM];
// Volatile, so that the compiler calls them and puts nothing in their place.
static void* (*volatile copy)(void*, const void*, size_t) = memcpy;
static void* (*volatile move)(void*, const void*, size_t) = memmove;
static void* (*volatile fill)(void*, int, size_t) = memset;

static unsigned char pattern(size_t place) { return (unsigned char)(place % 251); }

static unsigned char* reset(void) {
  for (size_t i = 0; i < ROOM; i++) bytes[i] = pattern(i);
  return (unsigned char*)bytes;
}

// Without a source, the bytes are to be 0xFE.
static int holds(size_t to, const size_t* from, size_t size) {
  for (size_t i = 0; i < ROOM; i++) {
    unsigned char inside = from ? pattern(*from + i - to) : 0xFE;
    if (bytes[i] != (i >= to && i < to + size ? inside : pattern(i))) return 0;
  }
  return 1;
}

int main(void) {
  for (size_t size = 0; size < 150; size++) {
    for (size_t to = 40; to < 49; to++) {
      unsigned char* start = reset();
      if (fill(start + to, 0x1FE, size) != start + to || !holds(to, NULL, size)) return 1;
      for (size_t from = 200; from < 209; from++) {
        if (copy(reset() + to, start + from, size) != start + to) return 2;
        if (!holds(to, &from, size)) return 2;
      }
      for (size_t from = 0; from < 90; from += 4) {
        if (move(reset() + to, start + from, size) != start + to) return 3;
        if (!holds(to, &from, size)) return 3;
      }
    }
  }
  return 0;
}
