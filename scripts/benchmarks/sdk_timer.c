// Times a model as a user of the SDK runs it: sets the inputs, runs, and gets the outputs.
// Usage: sdk_timer BUNDLE THREADS seconds|cycles
//
// It reads each input's shape and data, and writes each output's after one run. Then, for each
// count that it reads, it runs so many times and writes what that took.
#include <deploykit.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static deploykit_model* model;
static deploykit_tensor *inputs, *outputs;
static int streamed_count, output_count;

static void check(int status) {
  if (status == DEPLOYKIT_OK) return;
  fprintf(stderr, "%s\n", deploykit_error());
  exit(1);
}

static void* received(size_t bytes) {
  void* data = malloc(bytes + 1);
  if (!data || fread(data, 1, bytes, stdin) != bytes) exit(1);
  return data;
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

// QEMU's plugin writes its total to the second argument of a system call on this descriptor.
static double cycles(void) {
  static int ends[2];
  char text[20] = {0};
  if (!ends[1] && pipe(ends)) exit(1);
  dup2(0x7fffd0d0, ends[1]);
  if (read(ends[0], text, sizeof(text) - 1) <= 0) exit(1);
  int64_t total = 0;
  for (const char* digit = text; *digit; ++digit) total = 10 * total + (*digit - '0');
  return total;
}

static void step(void) {
  for (int i = 0; i < streamed_count; ++i) check(deploykit_set_input(model, &inputs[i]));
  check(deploykit_run(model));
  for (int i = 0; i < output_count; ++i) {
    check(deploykit_get_output(model, outputs[i].name, &outputs[i]));
  }
}

static void receive_inputs(void) {
  inputs = calloc(deploykit_input_count(model), sizeof(*inputs));
  for (int i = 0; i < deploykit_input_count(model); ++i) {
    deploykit_tensor input;
    check(deploykit_describe_input(model, i, &input));
    input.shape = received(input.rank * sizeof(int64_t));
    for (int axis = 0; axis < input.rank; ++axis) input.bytes *= input.shape[axis];
    input.data = received(input.bytes);
    check(deploykit_set_input(model, &input));
    if (!deploykit_is_state(model, i)) inputs[streamed_count++] = input;
  }
}

int main(int count, char** words) {
  if (count != 4) return 2;
  double (*const meter)(void) = strcmp(words[3], "cycles") ? seconds : cycles;
  check(deploykit_set_threads(atoi(words[2])));
  check(deploykit_open(words[1], &model));
  receive_inputs();
  output_count = deploykit_output_count(model);
  outputs = calloc(output_count, sizeof(*outputs));
  for (int i = 0; i < output_count; ++i) check(deploykit_describe_output(model, i, &outputs[i]));
  step();
  for (int i = 0; i < output_count; ++i) {
    fwrite(outputs[i].shape, sizeof(int64_t), outputs[i].rank, stdout);
    fwrite(outputs[i].data, 1, outputs[i].bytes, stdout);
  }
  fflush(stdout);
  for (int64_t runs; fread(&runs, sizeof(runs), 1, stdin) == 1; fflush(stdout)) {
    // Only a measured run fills the simulated caches.
    meter();
    step();
    const double start = meter();
    for (int64_t run = 0; run < runs; ++run) step();
    const double each = (meter() - start) / runs;
    fwrite(&each, sizeof(each), 1, stdout);
  }
  deploykit_close(model);
  return 0;
}
