// The runner with no model. It tells what the device is, and handles the files of `deploy`.
#include <string.h>

#include "aot/machine.h"
#include "core/crc32.h"
#include "core/files.h"

static void list_extensions(const Value* given, int count) {
  (void)given, (void)count;
  reply_text("fact files measure set_timeout");
}

static const Function kOwnFunctions[] = {{"deploykit.extensions", list_extensions}, {NULL, NULL}};
const Function* const kFunctions[] = {kOwnFunctions, kMachineFunctions, kFileFunctions, NULL};

int main(int count, char** words) {
  if (count == 3 && !strcmp(words[1], "--checksum")) return print_checksum(words[2]);
  if (count != 2 || strcmp(words[1], "--stdio") != 0) return 2;
  for (start_serving();;) serve_request();
}
