/* Gives a decoder so many tokens a step as the arguments say, and prints each step's last logit.
   Then it prints a cache. A step of 0 has a token that is out of range, and must fail. */
#include <deploykit.h>
#include <stdio.h>
#include <stdlib.h>

static int set(deploykit_model* model, const char* name, const int64_t* values, int64_t count) {
  const int64_t shape[] = {1, count};
  const deploykit_tensor input = {name, "int64", 2, shape, values, count * sizeof(*values)};
  return deploykit_set_input(model, &input);
}

int main(int argc, char** argv) {
  static int64_t tokens[400], ones[400];
  const int64_t wrong = 1000;
  int64_t seen = 0;
  deploykit_model* model;
  deploykit_tensor output;
  for (int i = 0; i < 400; ++i) tokens[i] = i % 50, ones[i] = 1;
  if (deploykit_open(argv[1], &model)) return 1;
  for (int word = 2; word < argc; ++word) {
    const int64_t count = atoi(argv[word]), length = count ? count : 1;
    if (set(model, "input_ids", count ? tokens + seen : &wrong, length)) return 2;
    if (set(model, "attention_mask", ones, seen + length)) return 2;
    if (deploykit_run(model) != (count ? DEPLOYKIT_OK : DEPLOYKIT_RUN_FAILED)) return 3;
    if (!count) continue;
    if (deploykit_get_output(model, "logits", &output)) return 4;
    printf("%.9g\n", ((const float*)output.data)[output.bytes / sizeof(float) - 1]);
    seen += count;
  }
  if (deploykit_get_output(model, "present_v1", &output) || output.shape[2] != seen) return 5;
  for (size_t i = 0; i < output.bytes / sizeof(float); ++i)
    printf("%.9g\n", ((const float*)output.data)[i]);
  deploykit_close(model);
  return 0;
}
