/* What the C of a static plan is written in, both in an --aot library and in the VM's. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define HIDDEN __attribute__((visibility("hidden")))

/* Laid out as a TVMFFIAny, which is what TVM can read. */
typedef struct {
  int64_t unused;
  union {
    int64_t size;
    void* address;
  };
} Argument;

typedef int Stage(const Argument*);

/* A run's frame holds a zero, then each base address, and then each computed size. */
enum { kZero, kWorkspace };

/* A word of the frame, plus a constant. */
typedef struct {
  uint32_t word;
  int32_t constant;
} Place;

/* A stage that threads share starts with the range of its iterations, and ends with its scratch. */
typedef struct {
  uint32_t first_place;
  uint16_t count, is_shared : 1, scratch_count : 15;
} Call;

static inline void fill_arguments(Argument* arguments, uint32_t count, const Place* places,
                                  const intptr_t* frame, uint32_t first_size) {
  for (uint32_t i = 0; i < count; ++i) {
    const intptr_t value = frame[places[i].word] + places[i].constant;
    if (places[i].word >= kWorkspace && places[i].word < first_size) {
      arguments[i].address = (void*)value;
    } else {
      arguments[i].size = value;
    }
  }
}

/* Gives one thread its share of the iterations and, unless that is NULL, scratch of its own. */
static inline void take_share(Argument* own, const Argument* whole, const Call* call,
                              uint32_t thread, uint32_t threads, char* scratch) {
  const int count = call->count, first_scratch = count - call->scratch_count;
  __builtin_memcpy(own, whole, count * sizeof(*own));
  const uint32_t total = whole[1].size, each = total / threads, rest = total % threads;
  own[0].size = each * thread + (thread < rest ? thread : rest);
  own[1].size = own[0].size + each + (thread < rest);
  for (int i = first_scratch; scratch && i < count; ++i)
    own[i].address = scratch + ((char*)whole[i].address - (char*)whole[first_scratch].address);
}

/* For the steps, which have a `run` with a `frame`, and a constant `kFirstSize`. */
#define SIZE(index) ((int64_t)run->frame[kFirstSize + index])
#define AT(word, constant) ((char*)run->frame[word] + constant)
#define COPY_INLINE(target, source, bytes, alignment)                  \
  __builtin_memcpy_inline(__builtin_assume_aligned(target, alignment), \
                          __builtin_assume_aligned(source, alignment), bytes)

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t trunc_div(int64_t a, int64_t b) { return b ? a / b : 0; }
static inline int64_t trunc_mod(int64_t a, int64_t b) { return b ? a % b : 0; }

static inline int64_t floor_div(int64_t a, int64_t b) {
  return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}

static inline int64_t floor_mod(int64_t a, int64_t b) { return b ? a - floor_div(a, b) * b : 0; }

/* For counts of elements. One that no tensor can have stays so. */
static inline int64_t times(int64_t count, int64_t size) {
  return smaller(count * size, INT64_C(1) << 31);
}
