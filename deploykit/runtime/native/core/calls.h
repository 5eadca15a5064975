// Functions that a session calls by name. The program that serves them defines how they reply.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { kMostArguments = 64 };

// A number, or else text or bytes, which a zero byte follows.
typedef struct {
  int64_t number;
  char* bytes;
  size_t size;
} Value;

// It must reply once. `given` lasts until the next request is read.
typedef struct {
  const char* name;
  void (*call)(const Value* given, int count);
} Function;

void reply_number(int64_t number);
void reply_bytes(const void* bytes, size_t size);
void reply_error(const char* subject, const char* cause);
