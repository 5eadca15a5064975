/* A key-value cache that grows in place. It is float32 [batch, head, token, width], and each head
   has room for `pitch` tokens.

   In the VM, `streamed_main` first takes a matrix of int64 with a Feed for each input. It gives a
   cache that feeds itself as a vector of int64 that holds a GrowingCache, and appends to that when
   it gets it back. It takes a dense one too. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { kCacheRank = 4, kTokenAxis = 2 };

typedef struct {
  int64_t output;      /* The one that will be this input in the next run, or -1. */
  int64_t is_in_place; /* Set by a run that gives the input itself as that output. */
} Feed;

/* The elements follow it, as well aligned as it is. */
typedef struct {
  int64_t shape[kCacheRank];
  int64_t pitch;
  int64_t unused[3];
} GrowingCache;

/* Where the byte at `offset` of the dense form lies. `run` is cut to those that follow it there. */
static inline size_t place_in_cache(const int64_t* shape, size_t pitch, size_t offset,
                                    size_t* run) {
  const size_t token = (size_t)shape[3] * sizeof(float), head = (size_t)shape[kTokenAxis] * token;
  const size_t within = offset % head;
  if (*run > head - within) *run = head - within;
  return offset / head * pitch * token + within;
}
