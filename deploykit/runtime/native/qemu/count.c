// A QEMU plugin that counts a guest's instructions. When the guest makes a system call on the
// marker, it writes the total to the descriptor in the next argument. One guest thread only.
#define _POSIX_C_SOURCE 200809L
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define MARKER 0x7fffd0d0

// Distributions do not ship the plugin header. These have not changed between its versions.
struct block;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, struct block*));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block*, void (*)(unsigned, void*), int, void*);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t, uint64_t,
                                                             uint64_t));
size_t qemu_plugin_tb_n_insns(const struct block*);

int qemu_plugin_version = API_VERSION;

static unsigned long long total;

static void on_execute(unsigned cpu, void* length) {
  (void)cpu;
  total += (uintptr_t)length;
}

static void on_translate(uint64_t plugin, struct block* block) {
  (void)plugin;
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, 0, (void*)qemu_plugin_tb_n_insns(block));
}

static void on_system_call(uint64_t plugin, unsigned cpu, int64_t number, uint64_t first,
                           uint64_t second) {
  (void)plugin, (void)cpu, (void)number;
  if ((uint32_t)first == MARKER) dprintf((int)second, "%llu", total);
}

int qemu_plugin_install(uint64_t plugin) {
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translate);
  qemu_plugin_register_vcpu_syscall_cb(plugin, on_system_call);
  return 0;
}
