"""Machines of a supported architecture on which no profile's code runs, and why."""

import re
from collections.abc import Callable

from deploykit.errors import InputError
from deploykit.profile.architectures import Architecture
from deploykit.profile.hardware import Facts

_MIPS_NAN2008 = 0x400


def check_supported(facts: Facts, device: str) -> None:
    architecture = facts.architecture
    if architecture is None or architecture.name not in _REASONS:
        return
    if reason := _REASONS[architecture.name](facts, facts.flags(architecture)):
        raise InputError(f"deploykit does not support {device}: {reason}")


def mips_has_fpu(facts: Facts) -> bool | None:
    """None if the kernel does not say. Without one, it emulates each instruction or refuses to."""
    models = re.findall(r"^cpu model\s*:.*", facts.cpuinfo, re.M)
    return all("FPU" in model for model in models) if models else None


def has_nan2008_programs(facts: Facts) -> bool:
    """Ours encode NaN the older way. Some such kernels run them, so the self-test decides."""
    return facts.machine.startswith("mips") and bool(facts.elf_flags & _MIPS_NAN2008)


def traps_on_lwsync(facts: Facts, architecture: Architecture) -> bool:
    """The first two e500 cores do, and Linux emulates the instruction only from 3.13."""
    is_e500 = re.search(r"^cpu\s*: e500(v[12])?\s*$", facts.cpuinfo, re.M)
    return architecture.name == "powerpc" and bool(is_e500) and facts.kernel_version < (3, 13)


def _mips(_: Facts, flags: set[str] | None) -> str | None:
    if flags and "mips32r6" in flags:
        return "its CPU is MIPS release 6, which dropped instructions of the earlier ones"
    if flags and not any(flag.startswith("mips32r") for flag in flags):
        return f"its CPU has only {' '.join(sorted(flags))}, and MIPS32 is the least"
    return None


def _arm(facts: Facts, _: set[str] | None) -> str | None:
    if re.match(r"armv([1-3]|4[lb])", facts.machine):
        return f"its CPU is {facts.machine}, which lacks the BX instruction that the EABI needs"
    if re.search(r"variant\s*: 0x0\nCPU part\s*: 0xb36", facts.own_cpuinfo):
        return "its CPU is an ARM1136 r0, which lacks the atomics on bytes that LLVM uses for ARMv6"
    return None


def _riscv(_: Facts, flags: set[str] | None) -> str | None:
    if flags is not None and (missing := sorted(set("mafdc") - flags)):
        return f"its CPU lacks the extensions {', '.join(missing).upper()}, and RV64GC is the least"
    return None


def _x86(_: Facts, flags: set[str] | None) -> str | None:
    if flags is not None and "sse2" not in flags:
        return "its CPU lacks SSE2, and the x87 unit rounds floats differently"
    return None


_REASONS: dict[str, Callable[[Facts, set[str] | None], str | None]] = {
    **dict.fromkeys(("mips", "mipsel", "mips64"), _mips),
    **dict.fromkeys(("arm", "armeb"), _arm),
    "riscv64": _riscv,
    "i686": _x86,
}
