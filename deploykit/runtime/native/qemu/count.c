// A QEMU plugin that counts a guest's instructions. When the guest makes a system call on the
// marker, it writes the total to the descriptor in the next argument. One guest thread only.
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>

#include "plugin.h"

#define MARKER 0x7fffd0d0

static unsigned long long total;

static void on_execute(unsigned cpu, void* length) {
  (void)cpu;
  total += (uintptr_t)length;
}

static void on_translate(CALLBACK_PARAMETERS(struct block* block)) {
  void* length = (void*)qemu_plugin_tb_n_insns(block);
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, kNoRegisters, length);
}

static void on_system_call(CALLBACK_PARAMETERS(unsigned cpu, int64_t number, uint64_t first,
                                               uint64_t second)) {
  (void)cpu, (void)number;
  if ((uint32_t)first == MARKER) dprintf((int)second, "%llu", total);
}

int qemu_plugin_install(uint64_t plugin) {
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, WITH_DATA(on_translate, NULL));
  qemu_plugin_register_vcpu_syscall_cb(plugin, WITH_DATA(on_system_call, NULL));
  return 0;
}
