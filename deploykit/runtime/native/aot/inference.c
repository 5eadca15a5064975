#include "aot/inference.h"

#include <string.h>

#include "aot/machine.h"
#include "aot/model.h"
#include "aot/pool.h"
#include "core/system.h"

static void* workspace;
static int threads = 1;
static int64_t measured;

// For each event, its number and the meter before and after noting it. Then the last one's frame.
static Buffer trace;
static Buffer last_frame;
static const intptr_t* paused_frame;
static bool is_resumed;
static int last_event;

static int run_with(Observer* observer) {
  return hosted_run(workspace, threads, share_among_threads, observer);
}

// Takes the number of threads, and replies with the number that it got.
static void prepare(const Value* given, int count) {
  (void)count;
  if (!workspace) {
    threads = start_threads(given[0].number);
    workspace = take_pages(hosted_workspace_bytes(threads));
  }
  if (!workspace) {
    reply_error("the model's workspace", "there is not enough memory");
    return;
  }
  hosted_reset();
  reply_number(threads);
}

static void reset(const Value* given, int count) {
  (void)given, (void)count;
  hosted_reset();
  reply_number(0);
}

// Takes a tensor's number, whether its shape is meant and not its data, and an offset.
static bool find_part(const Value* given, uint64_t size, Tensor* part) {
  const uint64_t offset = given[2].number;
  if ((uint64_t)given[0].number < kTensorCount) {
    *part = kTensors[given[0].number];
    if (given[1].number)
      *part = (Tensor){.data = part->shape, .capacity = part->rank * sizeof(int64_t)};
    if (size <= UINT64_MAX - offset && has_room(part, offset + size)) return true;
  }
  reply_error("a tensor", "it is larger than the room for it");
  return false;
}

static void write_tensor(const Value* given, int count) {
  (void)count;
  Tensor part;
  if (!find_part(given, given[3].size, &part)) return;
  write_dense(&part, given[2].number, given[3].bytes, given[3].size);
  reply_number(0);
}

static void read_tensor(const Value* given, int count) {
  (void)count;
  Tensor part;
  if (!find_part(given, given[3].number, &part)) return;
  const size_t offset = given[2].number, size = given[3].number;
  if (!part.pitch || size == 0) {
    reply_bytes((char*)part.data + offset, size);
    return;
  }
  Buffer dense = {take_pages(size), size, size};
  if (!dense.bytes) {
    reply_error("a tensor", "there is not enough memory");
    return;
  }
  read_dense(&part, offset, dense.bytes, size);
  reply_bytes(dense.bytes, size);
  release(&dense);
}

// Takes a number of runs, and replies with the status of the last. A failure is the last.
static void run(const Value* given, int count) {
  (void)count;
  int status = 0;
  const int64_t start = meter();
  for (int32_t left = given[0].number; left > 0 && status == 0; --left) status = run_with(NULL);
  measured = meter() - start;
  reply_number(status);
}

static void take_measured(const Value* given, int count) {
  (void)given, (void)count;
  reply_number(measured);
}

// Pushes the model out of the CPU's caches, by touching so many bytes.
static void flush_caches(const Value* given, int count) {
  (void)count;
  const size_t size = given[0].number;
  Buffer junk = {take_pages(size), size, size};
  if (junk.bytes) memset(junk.bytes, 1, size);
  release(&junk);
  reply_number(0);
}

static void note_event(void* context, int event, const intptr_t* frame) {
  (void)context;
  int64_t record[] = {event, meter(), 0};
  if (!extend(&trace, record, sizeof(record))) return;
  last_frame.size = 0;
  extend(&last_frame, frame, kFrameLength * sizeof(*frame));
  record[2] = meter();
  memcpy(trace.bytes + trace.size - sizeof(*record), &record[2], sizeof(*record));
}

static void run_traced(const Value* given, int count) {
  (void)given, (void)count;
  trace.size = 0;
  const int64_t start = meter();
  const int status = run_with(note_event);
  measured = meter() - start;
  reply_number(status);
}

static void take_trace(const Value* given, int count) {
  (void)given, (void)count;
  reply_bytes(trace.bytes, trace.size);
}

static void take_frame(const Value* given, int count) {
  (void)given, (void)count;
  if (paused_frame) {
    reply_bytes(paused_frame, kFrameLength * sizeof(*paused_frame));
  } else {
    reply_bytes(last_frame.bytes, last_frame.size);
  }
}

static void remember_event(void* context, int event, const intptr_t* frame) {
  (void)context, (void)frame;
  last_event = event;
}

// A run that fails changes nothing, and so fails again. Replies with the last event before that.
static void locate_failure(const Value* given, int count) {
  (void)given, (void)count;
  last_event = -1;
  run_with(remember_event);
  reply_number(last_event);
}

// Answers the request that let the run go on, and serves others until the next such.
static void pause_run(void* context, int event, const intptr_t* frame) {
  (void)context;
  paused_frame = frame;
  is_resumed = false;
  reply_number(event);
  while (!is_resumed) serve_request();
  paused_frame = NULL;
}

// Starts a run, or lets one go on. Replies with its next event or, at its end, with -1 - status.
static void step(const Value* given, int count) {
  (void)given, (void)count;
  if (paused_frame) {
    is_resumed = true;
  } else {
    reply_number(-1 - run_with(pause_run));
  }
}

// These two take a place in a paused run's frame, and an offset from the address that it holds.
static char* place_in_run(const Value* given) {
  if (paused_frame && (uint64_t)given[0].number < kFrameLength) {
    return (char*)paused_frame[given[0].number] + given[1].number;
  }
  reply_error("the model", "it is not paused there");
  return NULL;
}

static void read_paused(const Value* given, int count) {
  (void)count;
  const char* place = place_in_run(given);
  if (place) reply_bytes(place, given[2].number);
}

static void write_paused(const Value* given, int count) {
  (void)count;
  char* place = place_in_run(given);
  if (!place) return;
  memcpy(place, given[2].bytes, given[2].size);
  reply_number(0);
}

const Function kInferenceFunctions[] = {{"deploykit.aot.prepare", prepare},
                                        {"deploykit.aot.reset", reset},
                                        {"deploykit.aot.write", write_tensor},
                                        {"deploykit.aot.read", read_tensor},
                                        {"deploykit.aot.run", run},
                                        {"deploykit.aot.take_measured", take_measured},
                                        {"deploykit.aot.flush_caches", flush_caches},
                                        {"deploykit.aot.run_traced", run_traced},
                                        {"deploykit.aot.take_trace", take_trace},
                                        {"deploykit.aot.take_frame", take_frame},
                                        {"deploykit.aot.locate_failure", locate_failure},
                                        {"deploykit.aot.step", step},
                                        {"deploykit.aot.read_paused", read_paused},
                                        {"deploykit.aot.write_paused", write_paused},
                                        {NULL, NULL}};
