// The data caches, their prefetcher and the memory's bus: how long each access holds the core up.
#pragma once

#include <stdbool.h>

#include "settings.h"

enum { kPageShift = 12, kPages = 1 << 18, kLevels = 3, kOuterWays = 16 };
enum { kMaxOutstanding = 64, kMaxStreams = 32, kMaxLinesInPage = 128 };

typedef struct {
  uint32_t line;       // Physical. 0 is none.
  bool is_prefetched;  // And not yet used.
  int64_t ready;
} Way;

typedef struct {
  Way* ways;  // In each set, the most recently used is first.
  uint32_t sets, way_count;
  int cycles;
} Cache;

typedef struct {
  int64_t line, stride;  // Of the last access.
  int lines_ahead;
  int64_t last_used;
} Stream;

// Stores that fill one line after another do not read those lines first.
enum Use { kLoad, kStore, kStreamingStore };

typedef struct {
  int64_t free[kMaxOutstanding];
  int last;
} Buffers;

static struct {
  // For each place in a page, the last line used there. It is the most recent of its set too.
  uint64_t recent[kMaxLinesInPage];
  int line_shift;
  int64_t waiting, bus_busy;  // Totals.
  Cache levels[kLevels];
  int level_count;
  int64_t bus_free;
  Buffers fill_buffers, store_buffers;
  uint64_t last_store_miss;
  // Misses that closely follow a stall were under way during it.
  int64_t overlap_end, waiting_before_overlap;
  Stream streams[kMaxStreams];
  int64_t stream_uses;
  uint32_t frame_count;
  struct {
    uint64_t page;
    uint32_t frame;
  } pages[kPages];
} memory;

// Pages get their frames in the order of first use, so it does not matter where they are mapped.
static uint32_t physical(uint64_t line) {
  const int shift = kPageShift - memory.line_shift;
  const uint64_t page = line >> shift;
  uint32_t place = page % kPages;
  while (memory.pages[place].frame && memory.pages[place].page != page) {
    place = (place + 40503) % kPages;
  }
  if (!memory.pages[place].frame) {
    // No cache is so large as to remember anything from that many pages ago.
    if (++memory.frame_count % (kPages / 2) == 0) memset(memory.pages, 0, sizeof(memory.pages));
    memory.pages[place].page = page;
    memory.pages[place].frame = memory.frame_count;
  }
  return memory.pages[place].frame << shift | (line & ((1 << shift) - 1));
}

// Makes a line the most recent of its set, in place of the oldest if it was not there.
static inline Way* touch(Cache* cache, uint32_t line, bool* is_hit) {
  Way* set = cache->ways + line % cache->sets * cache->way_count;
  Way moved = set[0];
  for (uint32_t i = 1; moved.line != line && i < cache->way_count; ++i) {
    const Way next = set[i];
    set[i] = moved;
    moved = next;
  }
  *is_hit = moved.line == line;
  set[0] = *is_hit ? moved : (Way){line, false, 0};
  return set;
}

static int64_t take_bus(int64_t time) {
  const int64_t start = later(time, memory.bus_free);
  memory.bus_free = start + settings.line_cycles;
  memory.bus_busy += settings.line_cycles;
  return start;
}

// When a line that is asked for at `time` arrives, from that level or beyond. A store that misses
// everywhere pays at once for the write that must come.
static int64_t arrival(int level, uint32_t line, int64_t time, enum Use use) {
  if (level == memory.level_count) {
    const int64_t start = take_bus(time);
    if (use == kStore) take_bus(time);
    return use == kStreamingStore ? memory.bus_free : start + settings.memory_cycles;
  }
  bool is_hit;
  Way* way = touch(&memory.levels[level], line, &is_hit);
  if (!is_hit) way->ready = arrival(level + 1, line, time, use);
  return later(way->ready, time + memory.levels[level].cycles);
}

// The one that was taken longest ago.
static int64_t* next_buffer(Buffers* buffers, int count) {
  if (++buffers->last >= count) buffers->last = 0;
  return &buffers->free[buffers->last];
}

// Brings a line to the first level, once a buffer is free for it. A store goes on from then.
static void fill(Way* way, int64_t time, enum Use use) {
  int64_t* buffer = use == kStore ? next_buffer(&memory.store_buffers, settings.stores)
                                  : next_buffer(&memory.fill_buffers, settings.outstanding);
  const int64_t start = later(time, *buffer);
  *buffer = arrival(1, way->line, start, use);
  way->ready = use == kLoad ? *buffer : start;
  memory.waiting += settings.fill_cycles;
}

static void prefetch(uint64_t line, int64_t time) {
  bool is_hit;
  Way* way = touch(&memory.levels[0], physical(line), &is_hit);
  if (is_hit) return;
  way->is_prefetched = true;
  fill(way, time, kLoad);
}

// Three misses at one stride start a stream, which then gains a line on each use.
static void train_prefetcher(int64_t line, int64_t time) {
  Stream *near = NULL, *oldest = &memory.streams[0];
  for (Stream* stream = memory.streams; stream < memory.streams + settings.streams; ++stream) {
    const int64_t stride = line - stream->line;
    if (stride && stride == stream->stride) {
      stream->line = line;
      stream->last_used = ++memory.stream_uses;
      if (stream->lines_ahead) --stream->lines_ahead;
      for (int i = 0; i < 2 && stream->lines_ahead < settings.lines_ahead; ++i) {
        prefetch(line + stride * ++stream->lines_ahead, time);
      }
      return;
    }
    if (llabs(stride) <= settings.longest_stride) near = stream;
    if (stream->last_used < oldest->last_used) oldest = stream;
  }
  *(near ? near : oldest) = (Stream){line, near ? line - near->line : 0, 0, ++memory.stream_uses};
}

static enum Use kind_of_store(uint64_t line) {
  const bool follows = line == memory.last_store_miss + 1;
  memory.last_store_miss = line;
  return follows ? kStreamingStore : kStore;
}

static inline bool is_recent(uint64_t line) {
  return memory.recent[line % (1 << kPageShift >> memory.line_shift)] == line;
}

// `working` is the time, less all the waiting so far.
static void access_line(uint64_t line, bool is_store, int64_t working) {
  memory.recent[line % (1 << kPageShift >> memory.line_shift)] = line;
  const bool overlaps = working < memory.overlap_end;
  const int64_t time = working + (overlaps ? memory.waiting_before_overlap : memory.waiting);
  bool is_hit;
  Way* way = touch(&memory.levels[0], physical(line), &is_hit);
  const bool trains = !is_store && (!is_hit || way->is_prefetched);
  way->is_prefetched = false;
  if (!is_hit) fill(way, time, is_store ? kind_of_store(line) : kLoad);
  const int64_t done = is_store && is_hit ? 0 : way->ready;
  if (trains && settings.streams) train_prefetcher(line, time);

  const int64_t stall = done - (working + memory.waiting) - settings.overlap;
  if (stall <= 0) return;
  if (!overlaps) {
    memory.overlap_end = working + settings.overlap;
    memory.waiting_before_overlap = memory.waiting;
  }
  memory.waiting += stall;
}

static void add_level(int kilobytes, uint32_t way_count, int cycles) {
  if (!kilobytes) return;
  const uint32_t sets = 1024 * kilobytes / settings.line_bytes / way_count;
  Way* ways = allocate(sets * way_count, sizeof(Way));
  memory.levels[memory.level_count++] = (Cache){ways, sets, way_count, cycles};
}

static void start_caches(void) {
  memory.line_shift = __builtin_ctz(settings.line_bytes);
  add_level(settings.l1_kb, settings.l1_ways, 0);
  add_level(settings.l2_kb, kOuterWays, settings.l2_cycles);
  add_level(settings.l3_kb, kOuterWays, settings.l3_cycles);
}
