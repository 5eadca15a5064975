// Runs one instruction of each feature that a profile assumes, on each core. It names each first,
// so that its last line says what killed it.
#include <math.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "core/crc32.h"
#include "core/system.h"

typedef struct {
  const char* name;
  void (*run)(void);
} Trial;

static void require(bool holds) {
  if (!holds) _exit(1);
}

// A MIPS FPU has one of two encodings of NaN, and one of two layouts of a double in its registers.
__attribute__((unused)) static void try_floats(void) {
  volatile double x = 1.5, zero = 0;
  require(x * x == 2.25 && (float)x == 1.5f && (int)x == 1 && isnan(zero / zero));
  static const uint32_t kNans[] = {0x7fc00000, 0x7fbfffff};
  for (int i = 0; i < 2; ++i) {
    volatile union {
      uint32_t bits;
      float value;
    } nan = {kNans[i]};
    require(isnan(nan.value + 1) && isnan(nan.value * x) && !(nan.value < 1));
  }
}

// Defines kTrials, which ends with an empty one.
#include "trials.h"

void try_kernel(const char* program);

// `part` is a core's number, or "kernel".
static void run_trials(const Trial* trials, const char* part) {
  for (const Trial* trial = trials; trial->name; ++trial) {
    Text line = {0};
    add_text(&line, part);
    add_text(&line, " ");
    add_text(&line, trial->name);
    add_text(&line, "\n");
    write_all(STDOUT_FILENO, line.characters, line.size);
    trial->run();
  }
}

int main(int count, char** words) {
  if (count == 3 && !strcmp(words[1], "--checksum")) return print_checksum(words[2]);
#ifdef TRIES_KERNEL
  try_kernel(words[0]);
#endif
  cpu_set_t allowed, one;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
    run_trials(kTrials, "0");
    return 0;
  }
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    sched_setaffinity(0, sizeof(one), &one);
    Text number = {0};
    add_number(&number, core);
    run_trials(kTrials, number.characters);
  }
  return 0;
}
