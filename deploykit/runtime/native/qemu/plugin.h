// What the plugins use of QEMU's interface, in version API_VERSION. Distributions ship no header.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

int qemu_plugin_version = API_VERSION;

struct block;
struct instruction;
typedef void (*AccessCallback)(unsigned cpu, uint32_t info, uint64_t address, void* data);
enum { kNoRegisters = 0, kLoadsAndStores = 3 };

// These are the same in every version.
void qemu_plugin_register_vcpu_tb_exec_cb(struct block*, void (*)(unsigned, void*), int, void*);
void qemu_plugin_register_vcpu_mem_cb(struct instruction*, AccessCallback, int, int, void*);
size_t qemu_plugin_tb_n_insns(const struct block*);
struct instruction* qemu_plugin_tb_get_insn(const struct block*, size_t);
size_t qemu_plugin_insn_size(const struct instruction*);
uint64_t qemu_plugin_insn_vaddr(const struct instruction*);
void* qemu_plugin_insn_haddr(const struct instruction*);
unsigned qemu_plugin_mem_size_shift(uint32_t info);
bool qemu_plugin_mem_is_store(uint32_t info);

// Up to version 6 these two callbacks get the plugin's number before their own parameters. From 7
// they get a pointer after them, which is given as they are registered. The pointer, and a system
// call's last six arguments, are left out here, as C's calling conventions allow.
#if API_VERSION < 7
#define CALLBACK_PARAMETERS(...) __attribute__((unused)) uint64_t plugin, __VA_ARGS__
#define WITH_DATA(callback, data) callback
#else
#define CALLBACK_PARAMETERS(...) __VA_ARGS__
#define WITH_DATA(callback, data) callback, data
#endif

typedef void (*TranslationCallback)(CALLBACK_PARAMETERS(struct block*));
typedef void (*SystemCallCallback)(CALLBACK_PARAMETERS(unsigned, int64_t, uint64_t, uint64_t));
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, WITH_DATA(TranslationCallback, void*));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t, WITH_DATA(SystemCallCallback, void*));
