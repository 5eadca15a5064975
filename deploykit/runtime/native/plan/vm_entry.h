/* What a model tells vm_entry.c about its plan. */
#pragma once

#include <stdbool.h>

#include "plan.h"

/* An argument of a kernel, or a tensor that the VM passes or is given. */
typedef struct {
  Place place;
  uint32_t first_dim;
  int16_t rank; /* -1 for a size. */
  uint8_t type_code, bits;
  bool is_overwritten; /* By its own kernel. */
} Operand;

typedef struct {
  const char* name;
  uint32_t first_call, last_call, first_operand;
  uint16_t operand_count, result_count;
} Kernel;

/* A key-value cache: its place among the inputs and the outputs, and three words of the frame. */
typedef struct {
  uint32_t input, output, past_pitch, pitch, is_in_place;
} Cache;

typedef struct {
  intptr_t* frame;
  int64_t workspace_bytes;
  size_t thread_bytes; /* Of scratch, for each thread but the first. */
  void* observer;      /* A function of the VM's runtime, or NULL. */
  bool keeps_inputs;   /* Whether the observer is to read those that a kernel overwrites. */
  char* kept;
} Run;

typedef struct {
  /* From every dimension of the inputs, all other sizes, and the offset of each buffer. */
  int (*lay_out)(Run*, const int64_t* dims);
  int (*steps)(Run*);
  Stage* const* stages;       /* One for each call. */
  const uint32_t* kernel_ids; /* Likewise. */
  const Call* calls;
  const Place *places, *dims;
  const Kernel* kernels;
  /* First the tensors: the inputs that tell sizes, the other arguments, and the outputs. */
  const Operand* operands;
  const Cache* caches;
  uint32_t cache_count, kernel_count, input_count, input_dim_count, first_output, tensor_count;
  uint32_t first_buffer, first_size, frame_length, alignment;
} Model;

HIDDEN extern const Model deploykit_model;

/* What the steps call. Each raises an error if it returns anything but 0. */
HIDDEN int call(Run* run, Stage* stage, uint32_t number);
HIDDEN int too_small(void);
HIDDEN int too_large(void);
HIDDEN int unequal(int64_t found, int64_t needed);
