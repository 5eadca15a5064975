// A QEMU plugin that estimates the cycles that a guest's instructions take on a real core. It
// answers the marker as count.c does, with cycles.
//
// It times one thread, from a marker until that thread's next `write`. So what passes between
// measured calls leaves no mark on the caches, and a run takes the same cycles every time.
#define _GNU_SOURCE
#include <fcntl.h>

#include "caches.h"
#include "pipeline.h"
#include "plugin.h"

// The second comes with 1 before each task of a parallel step, and with 0 after the last.
enum { kMarker = 0x7fffd0d0, kTaskMarker = 0x7fffd0d1, kNoThread = -1 };

typedef struct {
  int64_t cycles, waiting, instructions;
} Reading;

static unsigned timed_thread = kNoThread;
static int64_t instructions, block_start, block_end;
// By running the tasks of parallel steps side by side.
static Reading saved;

static void on_execute(unsigned thread, void* data) {
  Block* block = data;
  instructions += block->count;
  if (thread != timed_thread) return;
  block_start = block_end;
  block_end += cycles_of(block);
}

static __attribute__((noinline)) void simulate(uint32_t info, uint64_t address, const Site* site) {
  const int64_t working = block_start + (block_end - block_start) * site->progress / 256;
  if (site->prefetches) {
    const uint64_t ahead = (address + site->prefetch_distance) >> memory.line_shift;
    if (!is_recent(ahead)) prefetch(ahead, working + memory.waiting);
  }
  const uint64_t line = address >> memory.line_shift;
  if (!is_recent(line)) access_line(line, qemu_plugin_mem_is_store(info), working);
}

static void on_access(unsigned thread, uint32_t info, uint64_t address, void* data) {
  const Site* site = data;
  if (is_recent(address >> memory.line_shift) && !site->prefetches) return;
  if (thread == timed_thread) simulate(info, address, site);
}

static void on_translate(CALLBACK_PARAMETERS(struct block* translated)) {
  enum { kLongestInstruction = 4 };
  const size_t count = qemu_plugin_tb_n_insns(translated);
  Block* block = allocate(1, sizeof(Block) + count * sizeof(Site));
  block->count = count;
  char* text = block->code = allocate(count * (2 * kLongestInstruction + 1) + 1, 1);
  for (size_t i = 0; i < count; ++i) {
    struct instruction* instruction = qemu_plugin_tb_get_insn(translated, i);
    const uint64_t address = qemu_plugin_insn_vaddr(instruction);
    // Near the end of a page, QEMU's size for Thumb includes what it peeked at.
    size_t size = qemu_plugin_insn_size(instruction);
    if (i + 1 < count) {
      size = qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(translated, i + 1)) - address;
    }
    if (size == 0 || size > kLongestInstruction) size = kLongestInstruction;
    if (i == 0) block->start = address;
    block->end = address + size;
    // ARM's helpers in the kernel's page have no bytes.
    const uint8_t* bytes =
        qemu_plugin_insn_size(instruction) ? qemu_plugin_insn_haddr(instruction) : NULL;
    *text++ = ' ';
    for (size_t j = 0; j < size; ++j) {
      const uint8_t byte = bytes ? bytes[j] : 0;
      *text++ = "0123456789abcdef"[byte / 16];
      *text++ = "0123456789abcdef"[byte % 16];
    }
    qemu_plugin_register_vcpu_mem_cb(instruction, on_access, kNoRegisters, kLoadsAndStores,
                                     &block->sites[i]);
  }
  qemu_plugin_register_vcpu_tb_exec_cb(translated, on_execute, kNoRegisters, block);
}

static Reading reading(void) {
  return (Reading){block_end + memory.waiting - saved.cycles, memory.waiting - saved.waiting,
                   instructions};
}

// The guest runs the tasks in turn. The step is charged for the longest, or for the time that all
// of them hold the memory's bus.
static void mark_task(bool another_follows) {
  static bool in_step;
  static Reading step_start, task_start, longest;
  static int64_t bus_at_start;
  const Reading now = reading();
  if (!in_step) {
    step_start = now;
    longest = (Reading){0};
    bus_at_start = memory.bus_busy;
  } else if (now.cycles - task_start.cycles > longest.cycles) {
    longest = (Reading){now.cycles - task_start.cycles, now.waiting - task_start.waiting, 0};
  }
  task_start = now;
  in_step = another_follows;
  if (in_step) return;
  const int64_t for_bus = later(0, memory.bus_busy - bus_at_start - longest.cycles);
  saved.cycles +=
      now.cycles - step_start.cycles - longest.cycles - for_bus - settings.fork_and_join;
  saved.waiting += now.waiting - step_start.waiting - longest.waiting - for_bus;
}

static void answer(int descriptor) {
  const Reading now = reading();
  if (*settings.readings) {
    const int file = open(settings.readings, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (write(file, &now, sizeof(now)) != sizeof(now)) give_up("a reading could not be written");
    close(file);
  }
  // Always as long, so that what the guest spends on it is always the same.
  dprintf(descriptor, "%018lld", (long long)now.cycles);
}

static void on_system_call(CALLBACK_PARAMETERS(unsigned thread, int64_t number, uint64_t first,
                                               uint64_t second)) {
  if ((uint32_t)first == kMarker) {
    timed_thread = thread;
    answer((int)second);
  } else if (thread == timed_thread && (uint32_t)first == kTaskMarker) {
    mark_task((uint32_t)second);
  } else if (thread == timed_thread && number == settings.write_call) {
    timed_thread = kNoThread;
  }
}

int qemu_plugin_install(uint64_t plugin, const void* qemu, int count, char** arguments) {
  (void)qemu;
  read_settings(count, arguments);
  start_pipeline();
  start_caches();
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, WITH_DATA(on_translate, NULL));
  qemu_plugin_register_vcpu_syscall_cb(plugin, WITH_DATA(on_system_call, NULL));
  return 0;
}
