#include "core/release.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char kUsage[] =
    "usage: run test                  check this release against its recorded case\n"
    "       run IN.params OUT.params  run it once; 'deploykit params convert' reads and makes "
    "these\n";

static const char* program;

static void print_line(int file, Text* line) {
  add_text(line, "\n");
  write_all(file, line->characters, line->size);
}

void fail(const char* subject, const char* cause) {
  Text line = {0};
  add_text(&line, "error: ");
  if (subject) {
    add_text(&line, subject);
    add_text(&line, ": ");
  }
  add_text(&line, cause);
  print_line(STDERR_FILENO, &line);
  _exit(3);
}

// With links resolved, so that a switch of `current` midway cannot mix two releases.
const char* release_folder(void) {
  static char folder[PATH_MAX];
  if (*folder) return folder;
  if (!realpath(strchr(program, '/') ? program : "/proc/self/exe", folder)) {
    fail(program, "its folder cannot be found");
  }
  *strrchr(folder, '/') = '\0';
  return folder;
}

typedef struct {
  ParamsSource source;
  int file;
} FileSource;

static bool read_from_file(ParamsSource* source, void* into, size_t size) {
  return read_fully(((FileSource*)source)->file, into, size) == (ssize_t)size;
}

// Nothing is given back, since the program is soon over.
static void* allocate_for_good(ParamsSource* source, size_t size) {
  enum { kAlignment = 16, kLeastBytes = 64 * 1024 };
  static char* next;
  static size_t left;
  (void)source;
  size = (size + kAlignment - 1) / kAlignment * kAlignment;
  if (size > left) {
    left = size + kLeastBytes;
    next = take_pages(left);
  }
  if (!next) return NULL;
  next += size;
  left -= size;
  return next - size;
}

static TensorList read_tensors(const char* path) {
  // It may be a pipe, whose length is not known.
  FileSource from = {{read_from_file, allocate_for_good, UINT64_MAX, NULL}, open(path, O_RDONLY)};
  if (from.file < 0) fail(path, strerror(errno));
  const TensorList tensors = read_params(&from.source);
  if (from.source.fault) fail(path, from.source.fault);
  close(from.file);
  return tensors;
}

static const char* recording_path(Text* path, const char* name) {
  const char* const parts[] = {release_folder(), "/test/", name, ".params"};
  for (size_t i = 0; i < COUNT_OF(parts); ++i) add_text(path, parts[i]);
  return path->characters;
}

TensorList of_step(TensorList stream, int step) {
  Text prefix = {0};
  add_number(&prefix, step);
  add_text(&prefix, "/");
  TensorList found = {allocate_for_good(NULL, (stream.count + 1) * sizeof(NamedTensor)), 0};
  if (!found.items) fail("the recorded stream", "there is not enough memory");
  for (size_t i = 0; i < stream.count; ++i) {
    if (strncmp(stream.items[i].name, prefix.characters, prefix.size) != 0) continue;
    found.items[found.count] = stream.items[i];
    found.items[found.count++].name += prefix.size;
  }
  return found;
}

TensorList read_recording(const char* name) {
  Text path = {0};
  return read_tensors(recording_path(&path, name));
}

// Only the recorded case has a line for an output that is right.
static bool passes(TensorList inputs, TensorList expected, int step) {
  if (expected.count == 0) fail("the recording", "it lacks outputs");
  const TensorList outputs = run_model(inputs);
  bool are_right = true;
  for (size_t i = 0; i < expected.count; ++i) {
    const char* const name = expected.items[i].name;
    const NamedTensor* const output = find_tensor(outputs, name);
    if (!output) fail(name, "it is recorded, and the model has no such output");
    Text line = {0};
    add_text(&line, name);
    if (step != kRecordedCase) {
      add_text(&line, ", at step ");
      add_number(&line, step);
      add_text(&line, " of the stream");
    }
    add_text(&line, ": ");
    const bool is_right = agrees(output, &expected.items[i], limits_of(step, name), &line);
    if (is_right) add_text(&line, "ok");
    if (!is_right || step == kRecordedCase) print_line(STDOUT_FILENO, &line);
    are_right &= is_right;
  }
  return are_right;
}

static bool passes_stream(void) {
  const TensorList inputs = read_recording("stream-inputs");
  const TensorList outputs = read_recording("stream-outputs");
  int step = 0;
  reset_model();
  for (size_t left = outputs.count; left > 0; ++step) {
    const TensorList expected = of_step(outputs, step);
    if (!passes(of_step(inputs, step), expected, step)) return false;
    left -= expected.count;
  }
  Text line = {0};
  add_text(&line, "a stream of ");
  add_number(&line, step);
  add_text(&line, " steps: ok");
  print_line(STDOUT_FILENO, &line);
  return true;
}

static bool passes_test(void) {
  const TensorList inputs = read_recording("inputs");
  if (!passes(inputs, read_recording("outputs"), kRecordedCase)) return false;
  Text path = {0};
  const bool has_stream = access(recording_path(&path, "stream-inputs"), F_OK) == 0;
  return !has_stream || passes_stream();
}

int run_release(int count, char** words) {
  const bool is_test = count == 2 && !strcmp(words[1], "test");
  if (!is_test && count != 3) {
    write_all(STDERR_FILENO, kUsage, sizeof(kUsage) - 1);
    return 2;
  }
  program = words[0];
  volunteer_for_oom_killer();
  reset_model();
  if (is_test) return !passes_test();
  if (!write_params(words[2], run_model(read_tensors(words[1])))) fail(words[2], strerror(errno));
  return 0;
}
