#include "core/params.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const uint64_t kListMagic = 0xF7E58D4F05049CB7, kTensorMagic = 0xDD5E40F096B4A13F;
enum { kCpu = 1, kMostTensors = 100000, kMostNameBytes = 1 << 16, kMostAxes = 64 };
static const char kCutShort[] = "it is damaged, or cut short";

// From little-endian to this machine's order, or back.
static void swap_if_big_endian(void* data, size_t size, size_t width) {
  if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) return;
  for (char *item = data, *end = item + size; item < end; item += width) {
    for (char *low = item, *high = item + width - 1; low < high; ++low, --high) {
      const char held = *low;
      *low = *high;
      *high = held;
    }
  }
}

// After a fault, these five do nothing.

static void note_fault_unless(ParamsSource* source, bool holds, const char* fault) {
  if (!holds && !source->fault) source->fault = fault;
}

static void expect(ParamsSource* source, bool holds) {
  note_fault_unless(source, holds, "it is not a file of tensors");
}

static void take(ParamsSource* source, void* into, size_t size) {
  if (source->fault) return;
  note_fault_unless(source, size <= source->left && source->read(source, into, size), kCutShort);
  source->left -= size;
}

static uint64_t take_number(ParamsSource* source, int width) {
  unsigned char bytes[8] = {0};
  take(source, bytes, width);
  return load_little_endian(bytes, width);
}

// A zero byte follows them.
static void* take_elements(ParamsSource* source, uint64_t size, size_t width) {
  note_fault_unless(source, size <= source->left && size <= SIZE_MAX / 2, kCutShort);
  char* const block = source->fault ? NULL : source->allocate(source, size + 1);
  note_fault_unless(source, block, "there is not enough memory");
  take(source, block, size);
  if (source->fault) return NULL;
  block[size] = '\0';
  swap_if_big_endian(block, size, width);
  return block;
}

// UINT64_MAX if no tensor can have that shape.
static uint64_t size_in_bytes(const NamedTensor* tensor) {
  uint64_t size = tensor->type_bits / 8;
  for (int axis = 0; axis < tensor->rank; ++axis) {
    if ((uint64_t)tensor->shape[axis] > INT32_MAX) return UINT64_MAX;
    if (tensor->shape[axis] == 0) size = 0;
  }
  for (int axis = 0; axis < tensor->rank; ++axis) {
    if (__builtin_mul_overflow(size, (uint64_t)tensor->shape[axis], &size)) return UINT64_MAX;
  }
  return size;
}

static void take_tensor(ParamsSource* source, NamedTensor* tensor) {
  char reserved_and_device[16];
  expect(source, take_number(source, 8) == kTensorMagic);
  take(source, reserved_and_device, sizeof(reserved_and_device));
  const uint32_t rank = take_number(source, 4);
  tensor->rank = rank;
  tensor->type_code = take_number(source, 1);
  const int bits = tensor->type_bits = take_number(source, 1);
  const int lanes = take_number(source, 2);
  expect(source, bits == 8 || bits == 16 || bits == 32 || bits == 64);
  expect(source, lanes == 1 && rank <= kMostAxes);
  tensor->shape = take_elements(source, 8 * rank, 8);
  const uint64_t size = take_number(source, 8);
  if (source->fault) return;
  expect(source, size == size_in_bytes(tensor));
  tensor->size = size;
  tensor->data = take_elements(source, size, bits / 8);
}

TensorList read_params(ParamsSource* source) {
  TensorList tensors = {NULL, 0};
  expect(source, take_number(source, 8) == kListMagic);
  take_number(source, 8);
  const uint64_t count = take_number(source, 8);
  expect(source, count <= kMostTensors);
  if (source->fault) return tensors;
  tensors.count = count;
  tensors.items = source->allocate(source, (tensors.count + 1) * sizeof(NamedTensor));
  note_fault_unless(source, tensors.items, "there is not enough memory");
  for (size_t i = 0; i < tensors.count && !source->fault; ++i) {
    const uint64_t size = take_number(source, 8);
    expect(source, size <= kMostNameBytes);
    tensors.items[i].name = take_elements(source, size, 1);
  }
  expect(source, take_number(source, 8) == count);
  for (size_t i = 0; i < tensors.count && !source->fault; ++i) {
    take_tensor(source, &tensors.items[i]);
  }
  return tensors;
}

const NamedTensor* find_tensor(TensorList tensors, const char* name) {
  for (size_t i = 0; i < tensors.count; ++i) {
    if (!strcmp(tensors.items[i].name, name)) return &tensors.items[i];
  }
  return NULL;
}

typedef struct {
  int file;
  int fault;  // The first errno. After it nothing is written.
} ParamsSink;

static void put_elements(ParamsSink* sink, const void* data, size_t size, size_t width) {
  char piece[4096];
  for (size_t done = 0; done < size && !sink->fault; done += sizeof(piece)) {
    const size_t count = size - done < sizeof(piece) ? size - done : sizeof(piece);
    memcpy(piece, (const char*)data + done, count);
    swap_if_big_endian(piece, count, width);
    if (!write_all(sink->file, piece, count)) sink->fault = errno ? errno : EIO;
  }
}

static void put_number(ParamsSink* sink, uint64_t number, int width) {
  unsigned char bytes[8];
  store_little_endian(bytes, number, width);
  put_elements(sink, bytes, width, 1);
}

static void put_tensor(ParamsSink* sink, const NamedTensor* tensor) {
  put_number(sink, kTensorMagic, 8);
  put_number(sink, 0, 8);
  put_number(sink, kCpu, 8);
  put_number(sink, tensor->rank, 4);
  put_number(sink, tensor->type_code | tensor->type_bits << 8 | 1 << 16, 4);
  put_elements(sink, tensor->shape, 8 * tensor->rank, 8);
  put_number(sink, tensor->size, 8);
  put_elements(sink, tensor->data, tensor->size, tensor->type_bits / 8);
}

bool write_params(const char* path, TensorList tensors) {
  Text draft = {0};
  add_text(&draft, path);
  add_text(&draft, ".part");
  // In a shared folder, another user may have put a link under that name.
  unlink(draft.characters);
  ParamsSink sink = {open(draft.characters, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), 0};
  if (sink.file < 0) return false;
  put_number(&sink, kListMagic, 8);
  put_number(&sink, 0, 8);
  put_number(&sink, tensors.count, 8);
  for (size_t i = 0; i < tensors.count; ++i) {
    const char* const name = tensors.items[i].name;
    put_number(&sink, strlen(name), 8);
    put_elements(&sink, name, strlen(name), 1);
  }
  put_number(&sink, tensors.count, 8);
  for (size_t i = 0; i < tensors.count; ++i) put_tensor(&sink, &tensors.items[i]);
  if (close(sink.file) != 0 && !sink.fault) sink.fault = errno;
  if (!sink.fault && rename(draft.characters, path) != 0) sink.fault = errno;
  if (sink.fault) unlink(draft.characters);
  errno = sink.fault;
  return !sink.fault;
}
