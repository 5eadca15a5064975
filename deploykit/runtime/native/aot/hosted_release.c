// The exported model, as core/release.h wants it.
#include <string.h>

#include "aot/model.h"
#include "core/release.h"

static NamedTensor view_of(const Tensor* tensor) {
  size_t size = tensor->type_bits / 8;
  for (int axis = 0; axis < tensor->rank; ++axis) size *= tensor->shape[axis];
  return (NamedTensor){tensor->output_name, tensor->shape,     tensor->data,     size,
                       tensor->rank,        tensor->type_code, tensor->type_bits};
}

static void set_tensor(const Tensor* tensor, const NamedTensor* given) {
  NamedTensor wanted = view_of(tensor);
  if (tensor->varies) wanted.shape = given->shape;
  if (!has_type_and_shape(given, &wanted)) fail(tensor->name, "its type or shape is wrong");
  if (tensor->varies) memcpy(tensor->shape, given->shape, given->rank * sizeof(int64_t));
  if (!has_room(tensor, given->size)) fail(tensor->name, "it is larger than --max-shape allows");
  write_dense(tensor, 0, given->data, given->size);
}

// A key-value cache has gaps, so it is copied, to memory that `output` keeps from run to run.
static void show_output(const Tensor* tensor, NamedTensor* output) {
  void* dense = output->data;
  *output = view_of(tensor);
  if (!tensor->pitch) return;
  if (!dense && !(dense = take_pages(tensor->capacity)))
    fail(tensor->name, "there is not enough memory");
  read_dense(tensor, 0, dense, output->size);
  output->data = dense;
}

void reset_model(void) { hosted_reset(); }

TensorList run_model(TensorList inputs) {
  static void* workspace;
  static TensorList outputs;
  if (!workspace) {
    workspace = take_pages(hosted_workspace_bytes(1));
    outputs.items = take_pages(kTensorCount * sizeof(NamedTensor));
  }
  if (!workspace || !outputs.items) fail("the model's workspace", "there is not enough memory");
  for (const Tensor* tensor = kTensors; tensor < kTensors + kTensorCount; ++tensor) {
    const NamedTensor* given = tensor->role == kOutput ? NULL : find_tensor(inputs, tensor->name);
    if (given) {
      set_tensor(tensor, given);
    } else if (tensor->role == kInput) {
      fail(tensor->name, "this input is missing");
    }
  }
  const int status = hosted_run(workspace, 1, NULL, NULL);
  if (status == 1) fail("the model", "it cannot take these inputs");
  if (status != 0) fail("the model", "a size is larger than --max-shape allows");
  outputs.count = 0;
  for (const Tensor* tensor = kTensors; tensor < kTensors + kTensorCount; ++tensor) {
    if (*tensor->output_name) show_output(tensor, &outputs.items[outputs.count++]);
  }
  return outputs;
}

// This runner reads no JSON, so they are recorded as tensors.
Limits limits_of(int step, const char* output) {
  static TensorList current, of_stream;
  static int current_step;
  if (!current.items || step != current_step) {
    if (step != kRecordedCase && !of_stream.items) of_stream = read_recording("stream-limits");
    current = step == kRecordedCase ? read_recording("limits") : of_step(of_stream, step);
    current_step = step;
  }
  const NamedTensor* stored = find_tensor(current, output);
  if (!stored || stored->size != sizeof(Limits)) fail(output, "the release has no limits for it");
  return *(const Limits*)stored->data;
}
