#include "aot/rpc.h"

#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/system.h"

enum { kInit = 2, kCall = 3, kReturn = 4, kException = 5, kGetFunction = 9 };
enum { kInteger = 1, kBool = 2, kPointer = 4, kText = 8, kBytes = 9 };
// A client's largest piece of a file, and its other arguments. Only what is used takes memory.
enum { kMostRequestBytes = 132 * 1024 };

static unsigned longest_silence = 600;

typedef struct {
  unsigned char bytes[64];
  size_t size;
} Header;

static void append(Header* header, uint64_t number, int width) {
  store_little_endian(header->bytes + header->size, number, width);
  header->size += width;
}

static Header start_packet(int code, int values) {
  Header header = {{0}, 8};
  append(&header, code, 4);
  append(&header, values, 4);
  return header;
}

static void send_packet(Header* header, const void* rest, size_t size) {
  store_little_endian(header->bytes, header->size - 8 + size, 8);
  if (!write_all(STDOUT_FILENO, header->bytes, header->size)) _exit(3);
  if (!write_all(STDOUT_FILENO, rest, size)) _exit(3);
  alarm(longest_silence);
}

// A result follows its own kind, which comes as a number.
static void reply(int kind, uint64_t word, const void* bytes, size_t size) {
  Header header = start_packet(kReturn, 2);
  append(&header, kInteger, 4);
  append(&header, kind, 8);
  append(&header, kind, 4);
  append(&header, word, 8);
  send_packet(&header, bytes, size);
}

void reply_number(int64_t number) { reply(kInteger, number, NULL, 0); }

void reply_text(const char* text) { reply(kText, strlen(text), text, strlen(text)); }

void reply_bytes(const void* bytes, size_t size) { reply(kBytes, size, bytes, size); }

void reply_error(const char* subject, const char* cause) {
  Text text = {0};
  add_text(&text, subject);
  add_text(&text, ": ");
  add_text(&text, cause);
  Header header = start_packet(kException, 1);
  append(&header, kText, 4);
  append(&header, text.size, 8);
  send_packet(&header, text.characters, text.size);
}

static const struct {
  int number;
  char name[8];
} kFatalSignals[] = {{SIGILL, "SIGILL"}, {SIGSEGV, "SIGSEGV"}, {SIGBUS, "SIGBUS"},
                     {SIGFPE, "SIGFPE"}, {SIGALRM, "SIGALRM"}, {SIGTRAP, "SIGTRAP"}};

// Signal numbers differ between architectures, so the client is sent names.
static void report_crash(int number) {
  for (size_t i = 0; i < COUNT_OF(kFatalSignals); ++i) {
    if (kFatalSignals[i].number == number) reply_error("SessionCrash", kFatalSignals[i].name);
  }
  _exit(3);
}

void start_serving(void) {
  static char spare_stack[32 * 1024];
  const stack_t stack = {.ss_sp = spare_stack, .ss_size = sizeof(spare_stack)};
  const struct sigaction action = {.sa_handler = report_crash, .sa_flags = SA_ONSTACK};
  const struct rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  sigaltstack(&stack, NULL);
  for (size_t i = 0; i < COUNT_OF(kFatalSignals); ++i) {
    sigaction(kFatalSignals[i].number, &action, NULL);
  }
  volunteer_for_oom_killer();
  alarm(longest_silence);
}

void set_longest_silence(unsigned seconds) { longest_silence = seconds; }

static void receive(void* bytes, size_t size) {
  if (read_fully(STDIN_FILENO, bytes, size) != (ssize_t)size) _exit(0);
}

// Returns how many there are, or -1. Text moves back over its own length, to make room for a zero.
static int decode(unsigned char* next, const unsigned char* end, Value* values) {
  if (end - next < 4) return -1;
  const uint64_t count = load_little_endian(next, 4);
  next += 4;
  for (uint64_t i = 0; i < count; ++i) {
    if (i == kMostArguments || end - next < 12) return -1;
    const uint64_t kind = load_little_endian(next, 4), word = load_little_endian(next + 4, 8);
    values[i] = (Value){word, (char*)next + 11, 0};
    next += 12;
    if (kind == kText || kind == kBytes) {
      if (word > (size_t)(end - next)) return -1;
      memmove(values[i].bytes, next, word);
      values[i].size = word;
      next += word;
    } else if (kind != kInteger && kind != kBool) {
      return -1;
    }
    values[i].bytes[values[i].size] = '\0';
  }
  return count;
}

// By its name or, with none, by its handle. A handle is a place in the lists, counted from 1.
static const Function* find_function(const char* name, uint64_t* handle) {
  uint64_t place = 0;
  for (const Function* const* list = kFunctions; *list; ++list) {
    for (const Function* function = *list; function->name; ++function) {
      ++place;
      if (name ? strcmp(function->name, name) != 0 : place != *handle) continue;
      *handle = place;
      return function;
    }
  }
  return NULL;
}

static void reply_handle(const char* name) {
  uint64_t handle = 0;
  find_function(name, &handle);
  Header header = start_packet(kReturn, 1);
  append(&header, kPointer, 4);
  append(&header, handle, 8);
  send_packet(&header, NULL, 0);
}

void serve_request(void) {
  static unsigned char request[kMostRequestBytes];
  static Value given[kMostArguments];
  receive(request, 12);
  const uint64_t size = load_little_endian(request, 8) - 4;
  const uint64_t code = load_little_endian(request + 8, 4);
  if (size > sizeof(request)) _exit(3);
  receive(request, size);
  alarm(longest_silence);
  if (code == kInit) {
    Header header = start_packet(kReturn, 0);
    send_packet(&header, NULL, 0);
    return;
  }
  if (code == kGetFunction && decode(request, request + size, given) == 1) {
    reply_handle(given[0].bytes);
    return;
  }
  uint64_t handle = load_little_endian(request, 8);
  const Function* function = code == kCall ? find_function(NULL, &handle) : NULL;
  const int count = function ? decode(request + 8, request + size, given) : -1;
  if (count < 0) {
    reply_error("the runner", "it does not know that request");
    return;
  }
  function->call(given, count);
}
