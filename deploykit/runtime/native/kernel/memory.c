// Copies and fills, linked into every model. Those of zig's small libc go byte by byte, and a
// model cannot choose the libc that it meets.
#include <stddef.h>
#include <stdint.h>

#define WORD sizeof(long)
#define BLOCK (4 * WORD)
// The inlined forms never call, and use the widest accesses that the alignment allows on this CPU.
#define ALIGNED(pointer) __builtin_assume_aligned(pointer, WORD)

void* memcpy(void* restrict target, const void* restrict source, size_t size) {
  unsigned char* to = target;
  const unsigned char *from = source, *end = from + size;
  if (((uintptr_t)to | (uintptr_t)from) % WORD == 0) {
    for (; (size_t)(end - from) >= 2 * BLOCK; to += 2 * BLOCK, from += 2 * BLOCK) {
      __builtin_memcpy_inline(ALIGNED(to), ALIGNED(from), 2 * BLOCK);
    }
  }
  for (; (size_t)(end - from) >= BLOCK; to += BLOCK, from += BLOCK) {
    __builtin_memcpy_inline(to, from, BLOCK);
  }
  for (; (size_t)(end - from) >= 4; to += 4, from += 4) __builtin_memcpy_inline(to, from, 4);
  while (from < end) *to++ = *from++;
  return target;
}

void* memmove(void* target, const void* source, size_t size) {
  unsigned char* to = target;
  const unsigned char* from = source;
  uintptr_t ahead = (uintptr_t)to - (uintptr_t)from;
  if (ahead >= size && -ahead >= size) return memcpy(target, source, size);
  // Each block is read whole before it is written, and before any write reaches it.
  unsigned char block[BLOCK];
  if (ahead >= size) {
    for (; size >= BLOCK; size -= BLOCK, to += BLOCK, from += BLOCK) {
      __builtin_memcpy_inline(block, from, BLOCK);
      __builtin_memcpy_inline(to, block, BLOCK);
    }
    while (size--) *to++ = *from++;
  } else {
    for (; size >= BLOCK; size -= BLOCK) {
      __builtin_memcpy_inline(block, from + size - BLOCK, BLOCK);
      __builtin_memcpy_inline(to + size - BLOCK, block, BLOCK);
    }
    while (size--) to[size] = from[size];
  }
  return target;
}

void* memset(void* target, int value, size_t size) {
  unsigned char *to = target, *end = to + size;
  while (to < end && (uintptr_t)to % WORD) *to++ = (unsigned char)value;
  for (; (size_t)(end - to) >= BLOCK; to += BLOCK) {
    __builtin_memset_inline(ALIGNED(to), value, BLOCK);
  }
  for (; (size_t)(end - to) >= WORD; to += WORD) __builtin_memset_inline(ALIGNED(to), value, WORD);
  while (to < end) *to++ = (unsigned char)value;
  return target;
}
