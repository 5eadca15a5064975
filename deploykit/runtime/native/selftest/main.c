// Runs one instruction of each feature that a profile assumes, on each core. It names each first,
// so that its last line says what killed it.
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "aot/system.h"

typedef struct {
  const char* name;
  void (*run)(void);
} Trial;

// Defines kTrials, which ends with an empty one.
#include "trials.h"

static void run_trials(uint32_t core) {
  for (const Trial* trial = kTrials; trial->name; ++trial) {
    Text line = {0};
    add_number(&line, core);
    add_text(&line, " ");
    add_text(&line, trial->name);
    add_text(&line, "\n");
    write_all(STDOUT_FILENO, line.characters, line.size);
    trial->run();
  }
}

int main(int count, char** words) {
  if (count == 3 && !strcmp(words[1], "--checksum")) return print_checksum(words[2]);
  cpu_set_t allowed, one;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
    run_trials(0);
    return 0;
  }
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    sched_setaffinity(0, sizeof(one), &one);
    run_trials(core);
  }
  return 0;
}
