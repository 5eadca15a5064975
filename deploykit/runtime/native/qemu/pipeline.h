// Times blocks of instructions by the core's rules of issue, as if every load hit the cache.
//
// What a block takes depends only on what is still in flight as it starts. So each such state is
// kept once, with the blocks that have followed it, and a loop is soon timed by following a
// pointer.
#pragma once

#include "decoder.h"

enum { kUnitKinds = 10, kUnitsOfAKind = 4, kIssue = 0 };
enum { kMaxSteps = 1 << 16, kPredictorSize = 1 << 12 };

// Times are from the issue of the last instruction.
typedef struct {
  const Block* last;
  uint8_t register_ready[kRegisters];
  uint8_t unit_free[kUnitKinds][kUnitsOfAKind];
} InFlight;

typedef struct State {
  struct Step* steps;  // The most recent first.
  struct State* same_hash;
  InFlight in_flight;
} State;

typedef struct Step {
  const Block* block;
  State* after;
  struct Step* other;
  uint32_t cycles;
  uint16_t branch;  // A hash of the branch that led here. 0 if there was none.
  bool is_taken;
} Step;

static struct {
  State* now;
  // When these are full they are emptied, so that memory does not grow.
  State states[kMaxSteps + 1], *by_hash[kMaxSteps];
  Step steps[kMaxSteps];
  int state_count, step_count;
  uint32_t history;
  uint8_t counters[kPredictorSize];
} pipeline;

static State* state_of(const InFlight* in_flight) {
  uint64_t hash = 0;
  for (size_t i = 0; i < sizeof(InFlight); i += sizeof(uint64_t)) {
    uint64_t word;
    memcpy(&word, (const char*)in_flight + i, sizeof(word));
    hash = (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15;
  }
  State** first = &pipeline.by_hash[(hash >> 32) % kMaxSteps];
  for (State* state = *first; state; state = state->same_hash) {
    if (!memcmp(&state->in_flight, in_flight, sizeof(InFlight))) return state;
  }
  State* state = &pipeline.states[pipeline.state_count++];
  *state = (State){NULL, *first, *in_flight};
  return *first = state;
}

static void forget_steps(InFlight kept) {
  memset(pipeline.by_hash, 0, sizeof(pipeline.by_hash));
  pipeline.state_count = pipeline.step_count = 0;
  pipeline.now = state_of(&kept);
}

// The same as InFlight, with times from the start of a block.
typedef struct {
  int clock;
  int register_ready[kRegisters];
  int unit_free[kUnitKinds][kUnitsOfAKind];
} Schedule;

#define FOR_EACH_REGISTER(name, set)                                                       \
  for (int word = 0, name; word < kRegisters / 64; ++word)                                 \
    for (uint64_t left = set[word]; left && (name = 64 * word + __builtin_ctzll(left), 1); \
         left &= left - 1)

// The unit of a kind that is free soonest, of those that are not yet `chosen`.
static int* soonest_unit(Schedule* schedule, int kind, int* const* chosen, int chosen_count) {
  int* best = NULL;
  for (int i = 0; i < settings.units[kind] - '0'; ++i) {
    int* unit = &schedule->unit_free[kind][i];
    bool is_chosen = false;
    for (int j = 0; j < chosen_count; ++j) is_chosen |= chosen[j] == unit;
    if (!is_chosen && (!best || *unit < *best)) best = unit;
  }
  if (!best) give_up("an instruction uses more units than the core has");
  return best;
}

// With no lookahead, an instruction that waits holds up all that follow. With it, they go on, and
// are bound only by the work that is queued for each unit.
static void issue(Schedule* schedule, const Instruction* instruction) {
  int* slot = soonest_unit(schedule, kIssue, NULL, 0);
  int start = schedule->clock = later(schedule->clock, *slot);
  int* ready = schedule->register_ready;
  FOR_EACH_REGISTER(r, instruction->reads) start = later(start, ready[r]);
  int last_operand = 0;
  FOR_EACH_REGISTER(r, instruction->late_reads) last_operand = later(last_operand, ready[r]);
  start = later(start, last_operand - instruction->lateness);
  int* units[kMaxUses];
  for (int i = 0; i < instruction->use_count; ++i) {
    units[i] = soonest_unit(schedule, instruction->uses[i], units, i);
    start = later(start, *units[i]);
  }
  schedule->clock = later(schedule->clock, start - settings.lookahead);
  for (int i = 0; i < instruction->use_count; ++i) {
    *units[i] = later(*units[i], schedule->clock) + instruction->cycles;
  }
  *slot = later(*slot, schedule->clock + 1);

  const int first_result = later(start + instruction->latency, last_operand + 1);
  const int results =
      __builtin_popcountll(instruction->writes[0]) + __builtin_popcountll(instruction->writes[1]);
  int done = 0;
  FOR_EACH_REGISTER(r, instruction->writes) {
    ready[r] = first_result + instruction->spread * ++done / results;
  }
  FOR_EACH_REGISTER(r, instruction->updates) ready[r] = later(ready[r], schedule->clock) + 1;
}

static uint8_t remaining(const Schedule* schedule, int time) {
  const int cycles = later(0, time - schedule->clock);
  return cycles < UINT8_MAX ? cycles : UINT8_MAX;
}

static Step* new_step(Block* block) {
  if (pipeline.step_count == kMaxSteps) forget_steps(pipeline.now->in_flight);
  InFlight in_flight = pipeline.now->in_flight;
  const Block* last = in_flight.last;
  if (!block->instructions) decode(block, last && last->is_thumb);
  const bool is_taken = last && last->end != block->start;

  Schedule schedule = {.clock = is_taken ? settings.taken : 0};
  for (int r = 0; r < kRegisters; ++r) schedule.register_ready[r] = in_flight.register_ready[r];
  for (int kind = 0; kind < kUnitKinds; ++kind) {
    for (int i = 0; i < kUnitsOfAKind; ++i)
      schedule.unit_free[kind][i] = in_flight.unit_free[kind][i];
  }
  for (uint32_t i = 0; i < block->count; ++i) issue(&schedule, &block->instructions[i]);
  in_flight.last = block;
  for (int r = 0; r < kRegisters; ++r) {
    in_flight.register_ready[r] = remaining(&schedule, schedule.register_ready[r]);
  }
  for (int kind = 0; kind < kUnitKinds; ++kind) {
    for (int i = 0; i < kUnitsOfAKind; ++i) {
      in_flight.unit_free[kind][i] = remaining(&schedule, schedule.unit_free[kind][i]);
    }
  }

  const uint16_t branch = last && last->branches ? last->number * 0x9e3779b1 >> 17 | 1 << 15 : 0;
  Step* step = &pipeline.steps[pipeline.step_count++];
  *step = (Step){block, state_of(&in_flight), NULL, schedule.clock, branch, is_taken};
  return step;
}

static __attribute__((noinline)) Step* find_step(Block* block) {
  Step** place = &pipeline.now->steps;
  while (*place && (*place)->block != block) place = &(*place)->other;
  Step* step = *place;
  if (step) {
    *place = step->other;
  } else {
    step = new_step(block);
  }
  step->other = pipeline.now->steps;
  return pipeline.now->steps = step;
}

// gshare: counters of two bits, by the branch and the directions of the last few.
static inline bool is_mispredicted(const Step* step) {
  static const uint8_t kNext[2][4] = {{0, 0, 1, 2}, {1, 2, 3, 3}};
  const uint32_t history = pipeline.history & ((1u << settings.history_bits) - 1);
  uint8_t* counter = &pipeline.counters[(step->branch ^ history) % kPredictorSize];
  const bool is_wrong = *counter >> 1 != step->is_taken;
  *counter = kNext[step->is_taken][*counter];
  pipeline.history = history << 1 | step->is_taken;
  return is_wrong;
}

static inline uint32_t cycles_of(Block* block) {
  const Step* step = pipeline.now->steps;
  if (!step || step->block != block) step = find_step(block);
  pipeline.now = step->after;
  return step->cycles + (step->branch && is_mispredicted(step) ? settings.mispredicted : 0);
}

static void start_pipeline(void) {
  if (strlen(settings.units) > kUnitKinds || strpbrk(settings.units, "056789")) {
    give_up("the core has too many units");
  }
  forget_steps((InFlight){0});
}
