#include "aot/machine.h"

#include "core/machine.h"

int64_t (*meter)(void) = nanoseconds;

static void tell_fact(const Value* given, int count) {
  (void)count;
  Buffer fact = {0};
  read_fact(given[0].bytes, &fact);
  reply_bytes(fact.bytes, fact.size);
  release(&fact);
}

static void set_timeout(const Value* given, int count) {
  (void)count;
  set_longest_silence(given[0].number);
  reply_number(0);
}

static void can_count(const Value* given, int count) {
  (void)given, (void)count;
  reply_number(instructions() >= 0);
}

static void use_counter(const Value* given, int count) {
  (void)count;
  meter = given[0].number ? instructions : nanoseconds;
  reply_number(0);
}

const Function kMachineFunctions[] = {{"deploykit.fact", tell_fact},
                                      {"deploykit.set_timeout", set_timeout},
                                      {"deploykit.can_count", can_count},
                                      {"deploykit.use_counter", use_counter},
                                      {NULL, NULL}};
