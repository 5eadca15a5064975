// The exported model, as the runner sees it. The file that defines these is made for each model.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "plan/cache.h"

typedef enum { kInput, kOutput, kState } Role;

typedef struct {
  const char* name;
  const char* output_name;  // Empty unless the model gives it as an output.
  void* data;
  int64_t* shape;
  uint32_t capacity;  // In bytes.
  uint32_t pitch;     // Of a key-value cache that grows in place, and else 0.
  uint8_t role, rank, type_code, type_bits;
  bool varies;
} Tensor;

// Where the byte at `offset` of its dense form lies. `run` is cut to those that follow it there.
static inline char* place_of_byte(const Tensor* tensor, size_t offset, size_t* run) {
  if (tensor->pitch) offset = place_in_cache(tensor->shape, tensor->pitch, offset, run);
  return (char*)tensor->data + offset;
}

static inline void write_dense(const Tensor* tensor, size_t offset, const void* from, size_t size) {
  for (size_t done = 0, run; (run = size - done) > 0; done += run) {
    char* const place = place_of_byte(tensor, offset + done, &run);
    __builtin_memcpy(place, (const char*)from + done, run);
  }
}

static inline void read_dense(const Tensor* tensor, size_t offset, void* to, size_t size) {
  for (size_t done = 0, run; (run = size - done) > 0; done += run) {
    const char* const place = place_of_byte(tensor, offset + done, &run);
    __builtin_memcpy((char*)to + done, place, run);
  }
}

// Whether so many bytes from the start of its dense form lie in its room, with the shape it has.
static inline bool has_room(const Tensor* tensor, uint64_t bytes) {
  if (bytes > tensor->capacity) return false;
  if (!tensor->pitch || bytes == 0) return true;
  const int64_t tokens = tensor->shape[kTokenAxis], width = tensor->shape[kTokenAxis + 1];
  if (tokens < 1 || tokens > tensor->pitch || width < 1 || width > tensor->capacity) return false;
  return bytes * tensor->pitch <= (uint64_t)tensor->capacity * tokens &&
         tensor->capacity % (tensor->pitch * (uint64_t)width * sizeof(float)) == 0;
}

typedef void Task(void* closure, int index);
typedef void ParallelFor(void* pool, Task* task, void* closure, int count);
typedef void Observer(void* context, int event, const intptr_t* frame);

extern const Tensor kTensors[];
extern const uint32_t kTensorCount, kFrameLength;

size_t hosted_workspace_bytes(int threads);
void hosted_reset(void);
// On one thread and with no observer, it calls what a plain program would.
int hosted_run(void* workspace, int threads, ParallelFor* parallel_for, Observer* observer);
