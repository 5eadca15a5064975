// The core and the board, as estimate/settings.py gives them to the plugin. Times are in cycles.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// clang-format off
#define FOR_EACH_NUMBER(X) \
  X(lookahead) X(taken) X(mispredicted) X(history_bits) \
  X(line_bytes) X(l1_ways) X(l2_cycles) X(l3_cycles) \
  X(outstanding) X(overlap) X(stores) X(fill_cycles) \
  X(streams) X(lines_ahead) X(longest_stride) \
  X(l1_kb) X(l2_kb) X(l3_kb) X(memory_cycles) X(line_cycles) \
  X(fork_and_join) X(write_call)
// clang-format on

static struct {
#define DECLARE(name) int name;
  FOR_EACH_NUMBER(DECLARE)
  char *python, *decoder;
  char* units;     // A digit for each kind of unit: how many there are.
  char* readings;  // A file to add each reading to, or empty.
} settings;

static _Noreturn void give_up(const char* why) {
  dprintf(2, "cannot estimate cycles: %s\n", why);
  _exit(1);
}

static void* allocate(size_t count, size_t size) {
  void* memory = calloc(count, size);
  if (!memory) give_up("out of memory");
  return memory;
}

static const char* setting(const char* name, int count, char** arguments) {
  const size_t length = strlen(name);
  for (int i = 0; i < count; ++i) {
    if (!strncmp(arguments[i], name, length) && arguments[i][length] == '=') {
      return arguments[i] + length + 1;
    }
  }
  return "";
}

static void read_settings(int count, char** arguments) {
#define READ(name) settings.name = atoi(setting(#name, count, arguments));
  FOR_EACH_NUMBER(READ)
  settings.python = strdup(setting("python", count, arguments));
  settings.decoder = strdup(setting("decoder", count, arguments));
  settings.units = strdup(setting("units", count, arguments));
  settings.readings = strdup(setting("readings", count, arguments));
}

static inline int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }
