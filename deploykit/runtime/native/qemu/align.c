// A QEMU plugin that ends the guest with SIGBUS at a load or store that its CPU cannot make.
// RULE names the CPU's rule, and BIG_ENDIAN_CODE is 1 if its instructions are stored that way.
//
// Each instruction is decoded once, as QEMU translates it. Only those that can be unaligned, and
// that QEMU does not trap by itself, then cost a call when they run.
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#include "plugin.h"

enum Rule { ARM, POWERPC, RISCV };

static void fail(uint64_t address, int alignment, void* pc) {
  dprintf(2, "unaligned access: the instruction at %p needs a multiple of %d, not 0x%llx\n", pc,
          alignment, (unsigned long long)address);
  // The signal goes to QEMU itself, whose core file would be of no use.
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  signal(SIGBUS, SIG_DFL);
  sigset_t bus;
  sigemptyset(&bus);
  sigaddset(&bus, SIGBUS);
  pthread_sigmask(SIG_UNBLOCK, &bus, NULL);
  raise(SIGBUS);
}

// QEMU 7 leaves the callback of a block's last instruction on, and calls it for later atomics too.
// So an access is held only to an alignment that is no more than its own size.
static void check(uint32_t info, uint64_t address, int alignment, void* pc) {
  if (address % alignment && 1 << qemu_plugin_mem_size_shift(info) >= alignment) {
    fail(address, alignment, pc);
  }
}

static void needs_2(unsigned cpu, uint32_t info, uint64_t address, void* pc) {
  (void)cpu;
  check(info, address, 2, pc);
}

static void needs_4(unsigned cpu, uint32_t info, uint64_t address, void* pc) {
  (void)cpu;
  check(info, address, 4, pc);
}

static void needs_8(unsigned cpu, uint32_t info, uint64_t address, void* pc) {
  (void)cpu;
  check(info, address, 8, pc);
}

// For an instruction that may be either ARM or Thumb.
static void needs_own_size(unsigned cpu, uint32_t info, uint64_t address, void* pc) {
  needs_4(cpu, info, address, pc);
  needs_2(cpu, info, address, pc);
}

// For ldrd and strd. QEMU may access two words, and then only the first is at a multiple of 8.
static void needs_pair(unsigned cpu, uint32_t info, uint64_t address, void* pc) {
  static _Thread_local int is_second_word;
  (void)cpu;
  if (is_second_word) {
    is_second_word = 0;
    return;
  }
  if (address % 8) fail(address, 8, pc);
  is_second_word = qemu_plugin_mem_size_shift(info) == 2;
}

static uint32_t field(uint32_t code, int high, int low) {
  return code >> low & ((1u << (high - low + 1)) - 1);
}

// The next five return the check that an instruction needs, or NULL.

// Before ARMv6. QEMU itself traps ldm, stm, swp and VFP's loads and stores.
static AccessCallback arm_check(uint32_t code) {
  enum { kSp = 13, kPc = 15, kUnconditional = 15 };
  if (field(code, 31, 28) == kUnconditional) return NULL;
  if (field(code, 27, 26) == 1) {
    int is_byte = field(code, 22, 22), has_immediate = !field(code, 25, 25);
    int base = field(code, 19, 16);
    int is_known_aligned = has_immediate && (base == kSp || base == kPc) && code % 4 == 0;
    return is_byte || is_known_aligned ? NULL : needs_4;  // ldr, str
  }
  if (field(code, 27, 25) != 0) return NULL;
  int is_load = field(code, 20, 20);
  switch (field(code, 7, 4)) {
    case 0xb:
      return needs_2;  // ldrh, strh
    case 0xd:
      return is_load ? NULL : needs_pair;  // ldrsb, ldrd
    case 0xf:
      return is_load ? needs_2 : needs_pair;  // ldrsh, strd
  }
  return NULL;
}

static AccessCallback thumb_check(uint32_t code) {
  // str, strh, strb, ldrsb, ldr, ldrh, ldrb and ldrsh, with an offset in a register.
  static const AccessCallback kByOpcode[] = {needs_4, needs_2, NULL, NULL,
                                             needs_4, needs_2, NULL, needs_2};
  switch (field(code, 15, 12)) {
    case 5:
      return kByOpcode[field(code, 11, 9)];
    case 6:
      return needs_4;  // ldr, str
    case 8:
      return needs_2;  // ldrh, strh
  }
  return NULL;
}

// Before POWER7. Integers may be anywhere, but a float must start at a whole word.
static AccessCallback powerpc_check(uint32_t code) {
  enum { kSp = 1, kLfs = 48, kStfdu = 55, kIndexed = 31, kLfsx = 535, kStfdux = 759 };
  enum { kLfiwax = 855, kStfiwx = 983 };
  uint32_t opcode = field(code, 31, 26), extended = field(code, 10, 1);
  if (opcode >= kLfs && opcode <= kStfdu) {
    int is_known_aligned = field(code, 20, 16) == kSp && code % 4 == 0;
    return is_known_aligned ? NULL : needs_4;
  }
  if (opcode != kIndexed) return NULL;
  int is_float = extended >= kLfsx && extended <= kStfdux && (extended - kLfsx) % 32 == 0;
  return is_float || extended == kLfiwax || extended == kStfiwx ? needs_4 : NULL;
}

// QEMU itself traps the atomic instructions.
static AccessCallback riscv_check(uint32_t code) {
  enum { kLoad = 0x03, kStore = 0x23, kLoadFloat = 0x07, kStoreFloat = 0x27 };
  static const AccessCallback kByWidth[] = {NULL, needs_2, needs_4, needs_8};
  uint32_t opcode = field(code, 6, 0), width = field(code, 14, 12);
  if (opcode == kLoad || opcode == kStore) return kByWidth[width % 4];
  // The other widths of these are vectors.
  if ((opcode == kLoadFloat || opcode == kStoreFloat) && width < 4) return kByWidth[width];
  return NULL;
}

// Those outside quadrant 0 are relative to sp, with an offset that is scaled.
static AccessCallback riscv_compressed_check(uint32_t code) {
  // c.addi4spn, c.fld, c.lw, c.ld, Zcb's, c.fsd, c.sw and c.sd.
  static const AccessCallback kByOpcode[] = {NULL, needs_8, needs_4, needs_8,
                                             NULL, needs_8, needs_4, needs_8};
  enum { kZcb = 4 };
  if (field(code, 1, 0) != 0) return NULL;
  uint32_t opcode = field(code, 15, 13);
  if (opcode == kZcb && field(code, 10, 10)) return needs_2;  // c.lh, c.lhu, c.sh
  return kByOpcode[opcode];
}

static uint32_t read_code(const uint8_t* bytes, int size) {
  uint32_t code = 0;
  for (int i = 0; i < size; ++i) code = code << 8 | bytes[BIG_ENDIAN_CODE ? i : size - 1 - i];
  return code;
}

// In the last word of a page QEMU peeks at the next Thumb instruction, and adds that to this one's
// size. So Thumb is told from ARM by the size of the block's first instruction.
static AccessCallback check_for(const struct instruction* instruction,
                                const struct instruction* first) {
  enum { kPageBytes = 4096 };
  const enum Rule rule = RULE;
  // Read in place: the call that copies an instruction differs between versions of QEMU.
  const uint8_t* bytes = qemu_plugin_insn_haddr(instruction);
  if (!bytes || qemu_plugin_insn_size(instruction) == 0) return NULL;
  switch (rule) {
    case ARM:
      if (qemu_plugin_insn_vaddr(first) % kPageBytes == kPageBytes - 4) return needs_own_size;
      if (qemu_plugin_insn_size(first) == 2) return thumb_check(read_code(bytes, 2));
      return arm_check(read_code(bytes, 4));
    case POWERPC:
      return powerpc_check(read_code(bytes, 4));
    case RISCV:
      if (field(bytes[0], 1, 0) != 3) return riscv_compressed_check(read_code(bytes, 2));
      return riscv_check(read_code(bytes, 4));
  }
  return NULL;
}

static void on_translate(CALLBACK_PARAMETERS(struct block* block)) {
  size_t count = qemu_plugin_tb_n_insns(block);
  for (size_t i = 0; i < count; ++i) {
    struct instruction* instruction = qemu_plugin_tb_get_insn(block, i);
    AccessCallback callback = check_for(instruction, qemu_plugin_tb_get_insn(block, 0));
    if (!callback) continue;
    // It could not tell a later atomic from its own two words: see `check`.
    if (callback == needs_pair && i == count - 1) callback = needs_4;
    void* pc = (void*)(uintptr_t)qemu_plugin_insn_vaddr(instruction);
    qemu_plugin_register_vcpu_mem_cb(instruction, callback, kNoRegisters, kLoadsAndStores, pc);
  }
}

int qemu_plugin_install(uint64_t plugin) {
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, WITH_DATA(on_translate, NULL));
  return 0;
}
