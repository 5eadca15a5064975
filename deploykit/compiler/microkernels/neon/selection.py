"""Chooses the spelling and the order of instructions for a CPU."""

from deploykit.compiler.microkernels.neon.aarch64 import AArch64
from deploykit.compiler.microkernels.neon.armv7 import ArmV7
from deploykit.compiler.microkernels.neon.assembler import Assembler
from deploykit.compiler.target import Cpu


def assembler_for(cpu: Cpu) -> Assembler:
    is_big_endian = cpu.architecture in ("armeb", "aarch64_be")
    if cpu.architecture.startswith("aarch64"):
        return AArch64(cpu.core, is_big_endian)
    return ArmV7(cpu.core, is_big_endian)
