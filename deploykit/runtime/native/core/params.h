// Reads and writes TVM's files of named tensors, which are little-endian on every machine.
#pragma once

#include "core/system.h"

// In this machine's byte order.
typedef struct {
  const char* name;
  int64_t* shape;
  void* data;
  size_t size;  // In bytes.
  uint8_t rank, type_code, type_bits;
} NamedTensor;

typedef struct {
  NamedTensor* items;
  size_t count;
} TensorList;

// Where a file comes from, and where its content goes. Each tensor is read straight into place.
typedef struct ParamsSource {
  bool (*read)(struct ParamsSource* source, void* into, size_t size);
  // For one tensor's data, its name or shape, or the list. Null if there is no memory.
  void* (*allocate)(struct ParamsSource* source, size_t size);
  uint64_t left;      // The file has no more bytes than these.
  const char* fault;  // The first. Null if there was none.
} ParamsSource;

// After a fault the list is of no use.
TensorList read_params(ParamsSource* source);
// The file appears whole or not at all. If this fails, errno says why.
bool write_params(const char* path, TensorList tensors);

// Null if there is none.
const NamedTensor* find_tensor(TensorList tensors, const char* name);
