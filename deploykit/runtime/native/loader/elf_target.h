// What a library must be to run in this process, and how this machine's relocations are named.
#pragma once

#include <elf.h>

#include <cstdint>

namespace deploykit::elf {

#if UINTPTR_MAX == UINT64_MAX
using Header = Elf64_Ehdr;
using Segment = Elf64_Phdr;
using Dynamic = Elf64_Dyn;
using Symbol = Elf64_Sym;
using Rel = Elf64_Rel;
using Rela = Elf64_Rela;
constexpr int kClass = ELFCLASS64;
constexpr uint32_t RelocationType(uint64_t info) { return ELF64_R_TYPE(info); }
constexpr uint32_t RelocationSymbol(uint64_t info) { return ELF64_R_SYM(info); }
#else
using Header = Elf32_Ehdr;
using Segment = Elf32_Phdr;
using Dynamic = Elf32_Dyn;
using Symbol = Elf32_Sym;
using Rel = Elf32_Rel;
using Rela = Elf32_Rela;
constexpr int kClass = ELFCLASS32;
constexpr uint32_t RelocationType(uint32_t info) { return ELF32_R_TYPE(info); }
constexpr uint32_t RelocationSymbol(uint32_t info) { return ELF32_R_SYM(info); }
#endif

constexpr int kByteOrder = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? ELFDATA2MSB : ELFDATA2LSB;

struct Machine {
  uint16_t id;
  uint32_t relative, absolute, global_data, jump_slot;
  uint32_t abi_mask;  // The bits of e_flags that change calls or instruction encoding.
  uint32_t abi_flags;
};

#if defined(__x86_64__)
constexpr Machine kMachine = {
    EM_X86_64, R_X86_64_RELATIVE, R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT, 0, 0};
#elif defined(__i386__)
constexpr Machine kMachine = {EM_386, R_386_RELATIVE, R_386_32, R_386_GLOB_DAT, R_386_JMP_SLOT, 0,
                              0};
#elif defined(__aarch64__)
constexpr Machine kMachine = {
    EM_AARCH64, R_AARCH64_RELATIVE, R_AARCH64_ABS64, R_AARCH64_GLOB_DAT, R_AARCH64_JUMP_SLOT, 0, 0};
#elif defined(__arm__)
#if defined(__ARM_PCS_VFP)
constexpr uint32_t kArmFloatAbi = EF_ARM_ABI_FLOAT_HARD;
#else
constexpr uint32_t kArmFloatAbi = 0;
#endif
constexpr uint32_t kArmCodeOrder = kByteOrder == ELFDATA2MSB && __ARM_ARCH >= 6 ? EF_ARM_BE8 : 0;
constexpr Machine kMachine = {EM_ARM,
                              R_ARM_RELATIVE,
                              R_ARM_ABS32,
                              R_ARM_GLOB_DAT,
                              R_ARM_JUMP_SLOT,
                              EF_ARM_EABIMASK | EF_ARM_BE8 | EF_ARM_ABI_FLOAT_HARD,
                              EF_ARM_EABI_VER5 | kArmCodeOrder | kArmFloatAbi};
#elif defined(__mips__)
// MIPS has one dynamic relocation, and fills in its global offset table by a rule of its own.
constexpr uint32_t kMipsRelocation = R_MIPS_REL32 | (kClass == ELFCLASS64 ? R_MIPS_64 << 8 : 0);
#if defined(__mips_nan2008)
constexpr uint32_t kMipsNan = EF_MIPS_NAN2008;
#else
constexpr uint32_t kMipsNan = 0;
#endif
constexpr Machine kMachine = {
    EM_MIPS, ~0u, ~1u, R_MIPS_GLOB_DAT, R_MIPS_JUMP_SLOT, EF_MIPS_ABI2 | EF_MIPS_NAN2008, kMipsNan};
#elif defined(__powerpc64__)
constexpr Machine kMachine = {
    EM_PPC64, R_PPC64_RELATIVE, R_PPC64_ADDR64, R_PPC64_GLOB_DAT, R_PPC64_JMP_SLOT, 3, 2};
#elif defined(__powerpc__)
constexpr Machine kMachine = {
    EM_PPC, R_PPC_RELATIVE, R_PPC_ADDR32, R_PPC_GLOB_DAT, R_PPC_JMP_SLOT, 0, 0};
#elif defined(__s390x__)
constexpr Machine kMachine = {EM_S390, R_390_RELATIVE, R_390_64, R_390_GLOB_DAT, R_390_JMP_SLOT, 0,
                              0};
#elif defined(__riscv)
constexpr uint32_t kRiscvFloatAbi = 6, kRiscvDoubleAbi = 4;
constexpr Machine kMachine = {EM_RISCV,          R_RISCV_RELATIVE, R_RISCV_64,     R_RISCV_64,
                              R_RISCV_JUMP_SLOT, kRiscvFloatAbi,   kRiscvDoubleAbi};
#else
#error "The agent's loader does not know this machine's relocations."
#endif

}  // namespace deploykit::elf
