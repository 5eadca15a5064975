"""Cross-builds the program that tries a profile's instructions on a board."""

from pathlib import Path

from deploykit.profile.cpus import enabled_features, has_fpu
from deploykit.profile.schema import Profile
from deploykit.runtime.c_programs import cached_path, link_c_program
from deploykit.runtime.units import NATIVE, including, native_hashes
from deploykit.support.cache import ensure_cached
from deploykit.toolchain.zig import Zig

_SOURCES = ["core/system.c", "core/crc32.c", "selftest/main.c"]

# Each may change only registers that a call does not keep. Where the assembler knows only the
# baseline's instructions, they are given as numbers.
_X86 = {
    "sse2": "pxor %xmm0, %xmm0",
    "ssse3": "pshufb %xmm0, %xmm0",
    "sse4.1": "pmulld %xmm0, %xmm0",
    "sse4.2": "pcmpgtq %xmm0, %xmm0",
    "avx": "vxorps %ymm0, %ymm0, %ymm0",
    "avx2": "vpaddd %ymm0, %ymm0, %ymm0",
    "fma": "vfmadd231ps %xmm0, %xmm0, %xmm0",
    "f16c": "vcvtph2ps %xmm0, %xmm0",
    "bmi2": "shlx %eax, %eax, %eax",
    "avx512f": "vpaddd %zmm0, %zmm0, %zmm0",
    "avx512bw": "vpaddw %zmm0, %zmm0, %zmm0",
    "avx512vnni": "vpdpbusd %zmm0, %zmm0, %zmm0",
    "avxvnni": "{vex} vpdpbusd %ymm0, %ymm0, %ymm0",
}
_AARCH64 = {
    "dotprod": ".inst 0x4e809400",  # sdot v0.4s, v0.16b, v0.16b
    "fullfp16": ".inst 0x1ee02800",  # fadd h0, h0, h0
    "i8mm": ".inst 0x4e80a400",  # smmla v0.4s, v0.16b, v0.16b
    "sve": ".inst 0x04bf5020",  # rdvl x0, #1
    "sve2": ".inst 0x04206000",  # mul z0.b, z0.b, z0.b
}
_ARM = {
    "v5te": ".inst 0xe1600080",  # smulbb r0, r0, r0
    "v6": ".inst 0xe6bf0f30",  # rev r0, r0
    "v6k": ".inst 0xe1dd0f9f",  # ldrexb r0, [sp]
    "v7": ".inst 0xe3000000",  # movw r0, #0
    "v8": ".inst 0xe19d0c9f",  # lda r0, [sp]
    "hwdiv-arm": ".inst 0xe710fd1d",  # sdiv r0, sp, sp
}
_ARM_FPU = {
    "vfp2sp": ".inst 0xeeb00a40",  # vmov.f32 s0, s0
    "vfp3d16sp": ".inst 0xeeb70a00",  # vmov.f32 s0, #1.0
    "vfp4d16sp": ".inst 0xeea00a00",  # vfma.f32 s0, s0, s0
    "d32": ".inst 0xeef00b60",  # vmov.f64 d16, d16
    "neon": ".inst 0xf2200840",  # vadd.i32 q0, q0, q0
    "fp-armv8d16sp": ".inst 0xfe800a00",  # vmaxnm.f32 s0, s0, s0
    "fullfp16": ".inst 0xee300900",  # vadd.f16 s0, s0, s0
    "dotprod": ".inst 0xfc200d40",  # vsdot.s8 q0, q0, q0
}
_MIPS = {
    "mips32": ".word 0x70421002",  # mul $2, $2, $2
    "mips32r2": ".word 0x7c021420",  # seb $2, $2
    "dsp": ".word 0x7c4200f0",  # dpau.h.qbl $ac0, $2, $2
    "msa": ".word 0x7800000e",  # addv.b $w0, $w0, $w0
    "mips64r2": ".word 0x7c420003",  # dext $2, $2, 0, 1
    "cnmips": ".word 0x70421003",  # dmul $2, $2, $2
}
_POWERPC = {
    "isel": ".long 0x7c63181e",  # isel 3, 3, 3, 0
    "altivec": ".long 0x100004c4",  # vxor 0, 0, 0
    "vsx": ".long 0xf00004d0",  # xxlxor 0, 0, 0
    "power8-vector": ".long 0x100000c0",  # vaddudm 0, 0, 0
    "power9-vector": ".long 0xf00002d0",  # xxspltib 0, 0
}
_S390X = {
    "load-store-on-cond": ".long 0xb9f20022",  # locr %r2, %r2, 0
    "vector": ".byte 0xe7, 0, 0, 0, 0, 0x6d",  # vx %v0, %v0, %v0
    "vector-enhancements-1": ".byte 0xe7, 0, 0, 0, 0x20, 0xe3",  # vfasb %v0, %v0, %v0
}
_RISCV = {
    "d": "fmv.d ft0, ft0",
    # vsetivli and vsext.vf2, neither of which the draft of the extension has.
    "v": ".word 0xcd027057; .word 0x4a23a0d7",
    "zba": ".word 0x20a54533",  # sh2add a0, a0, a0
    "zbb": ".word 0x0aa56533",  # max a0, a0, a0
}
# By ELF machine.
_INTEGER = {3: _X86, 62: _X86, 183: _AARCH64, 40: _ARM, 8: _MIPS, 20: _POWERPC, 21: _POWERPC}
_INTEGER |= {22: _S390X, 243: _RISCV}
_FLOATING = {40: _ARM_FPU}


def build_self_test(profile: Profile, tries_kernel: bool) -> Path:
    """Always static, so that it shows the CPU's faults and no library's."""
    toolchain, header = Zig(profile), _header(_trials(profile))
    sources = [*_SOURCES, "selftest/kernel.c"] if tries_kernel else _SOURCES
    if tries_kernel:
        header += "#define TRIES_KERNEL\n"

    def link(scratch: Path) -> Path:
        (scratch / "trials.h").write_text(header)
        (scratch / "test.c").write_text(including(sources))
        link_c_program(toolchain, [scratch / "test.c"], scratch / "test", [NATIVE, scratch])
        return scratch / "test"

    hashes = native_hashes("selftest/*", "core/system.*", "core/crc32.*")
    return ensure_cached(cached_path(toolchain, "deploykit-selftest", header, hashes), link)


def _trials(profile: Profile) -> dict[str, str]:
    """Statements in C, by what they need."""
    machine, enabled = profile.architecture.elf_machine, enabled_features(profile)
    known = _INTEGER[machine] | (_FLOATING.get(machine, {}) if has_fpu(profile) else {})
    trials = {
        f"the instructions of {feature}": f'__asm__ volatile("{assembly}");'
        for feature, assembly in known.items()
        if feature in enabled
    }
    if has_fpu(profile):
        trials["floating-point instructions"] = "try_floats();"
    if machine == 40 and "v6" not in enabled:
        trials["the kernel's user helpers"] = "((void (*)(void))0xffff0fa0)();"
    else:
        trials["memory barriers"] = "__atomic_thread_fence(__ATOMIC_ACQ_REL);"
    return trials


def _header(trials: dict[str, str]) -> str:
    lines = [
        f"__attribute__((noinline)) static void trial_{index}(void) {{ {statement} }}"
        for index, statement in enumerate(trials.values())
    ]
    rows = "".join(f'{{"{name}", trial_{index}}}, ' for index, name in enumerate(trials))
    return "\n".join([*lines, f"static const Trial kTrials[] = {{{rows}{{0, 0}}}};", ""])
