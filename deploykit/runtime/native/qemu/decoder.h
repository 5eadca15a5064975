// Blocks of the guest's instructions, and asking estimate/decoder.py what they cost.
#pragma once

#include <errno.h>
#include <spawn.h>
#include <stdbool.h>
#include <sys/socket.h>

#include "settings.h"

enum { kRegisters = 128, kMaxUses = 8 };

typedef uint64_t Registers[kRegisters / 64];

typedef struct {
  Registers reads, late_reads, writes, updates;
  int32_t prefetch_distance;
  uint8_t prefetches;  // Whether a prefetch reaches that far from this access.
  uint8_t cycles;      // For which it holds each of its units.
  uint8_t latency;
  uint8_t lateness;  // How long after its start it needs `late_reads`.
  uint8_t spread;    // From its first result to its last.
  uint8_t use_count, uses[kMaxUses];
} Instruction;

// What a load or store needs to know of its instruction.
typedef struct {
  int32_t prefetch_distance;
  uint8_t prefetches;
  uint8_t progress;  // How far into its block it is, in 256ths.
} Site;

typedef struct {
  uint64_t start, end;
  uint32_t count;
  char* code;                 // In hexadecimal, with a space before each instruction.
  Instruction* instructions;  // NULL until it is first timed, as are the next three.
  uint32_t is_thumb, branches;
  uint32_t number;  // Unlike its address, this is the same in every run.
  Site sites[];
} Block;

static int start_decoder(void) {
  extern char** environ;
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) give_up(strerror(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  // It ends with this process, when its input closes.
  char* arguments[] = {settings.python, "-I", "-S", "-c", settings.decoder, NULL};
  pid_t child;
  const int error = posix_spawn(&child, settings.python, &actions, NULL, arguments, environ);
  if (error) give_up(strerror(error));
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  return ends[0];
}

static void receive(int decoder, void* buffer, size_t size) {
  while (size) {
    const ssize_t count = read(decoder, buffer, size);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) give_up("the decoder has ended");
    buffer = (char*)buffer + count;
    size -= count;
  }
}

static void decode(Block* block, bool after_thumb) {
  static int decoder = -1;
  static uint32_t decoded;
  if (decoder < 0) decoder = start_decoder();
  // No Thumb instruction of four bytes need be at a multiple of four.
  dprintf(decoder, "%d%s\n", after_thumb || block->start % 4, block->code);
  block->instructions = allocate(block->count, sizeof(Instruction));
  receive(decoder, &block->is_thumb, sizeof(block->is_thumb));
  receive(decoder, &block->branches, sizeof(block->branches));
  receive(decoder, block->instructions, block->count * sizeof(Instruction));
  block->number = ++decoded;
  for (uint32_t i = 0; i < block->count; ++i) {
    const Instruction* instruction = &block->instructions[i];
    block->sites[i] =
        (Site){instruction->prefetch_distance, instruction->prefetches, 256 * i / block->count};
  }
}
