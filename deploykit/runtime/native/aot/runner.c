// The program around a model's exported library. It serves a session, or is a release's `run`.
#include <string.h>

#include "aot/inference.h"
#include "aot/machine.h"
#include "core/crc32.h"
#include "core/release.h"

static void list_extensions(const Value* given, int count) {
  (void)given, (void)count;
  reply_text("fact measure set_timeout");
}

static const Function kOwnFunctions[] = {{"deploykit.extensions", list_extensions}, {NULL, NULL}};
const Function* const kFunctions[] = {kOwnFunctions, kMachineFunctions, kInferenceFunctions, NULL};

int main(int count, char** words) {
  if (count == 2 && !strcmp(words[1], "--stdio")) {
    for (start_serving();;) serve_request();
  }
  if (count == 3 && !strcmp(words[1], "--checksum")) return print_checksum(words[2]);
  return run_release(count, words);
}
