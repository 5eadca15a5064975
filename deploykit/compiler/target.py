"""What the compiler needs to know about a CPU. All of it comes from the profile."""

from dataclasses import dataclass, field

import numpy as np
import tvm

from deploykit.compiler.choices import Choices
from deploykit.profile.architectures import WordProduct
from deploykit.profile.cpus import code_features, enabled_features, lacks_vector_fma, vector_unit
from deploykit.profile.schema import Profile

# Without a fused multiply-add, products in flight need registers of their own.
_REGISTERS_FOR_PRODUCTS = 4


@dataclass(frozen=True)
class Cpu:
    vector_bits: int
    """0 without a vector unit."""
    registers: int
    l1_bytes: int
    l2_bytes: int
    """One core's share."""
    word_product: WordProduct | None
    winograd: bool = True
    approximate: bool = True
    has_gpu: bool = False
    """If so, kernels are defined plainly for TVM's GPU schedules, and this CPU runs none."""
    choices: Choices = field(default_factory=Choices)
    """For the node or kernel at hand."""
    portable: bool = False
    """Keeps every layout and tile, but names no instruction, so that any CPU can run the code."""

    @staticmethod
    def of(profile: Profile, disabled: frozenset[str] = frozenset()) -> "Cpu":
        unit, enabled = vector_unit(profile), enabled_features(profile)
        bits = unit.bits if unit else 0
        registers = unit.registers if unit else profile.architecture.scalar_registers
        if lacks_vector_fma(profile):
            registers -= _REGISTERS_FOR_PRODUCTS
        products = (
            p
            for p in profile.architecture.word_products
            if p.bits == bits and "PackIntegers" not in disabled and not profile.gpu
        )
        return Cpu(
            vector_bits=bits,
            registers=registers,
            l1_bytes=1024 * (profile.caches.l1_kb or 32),
            l2_bytes=1024 * (profile.caches.l2_kb or (unit.typical_l2_kb if unit else 256)),
            word_product=next((p for p in products if p.feature in enabled), None),
            winograd=not disabled & {"Winograd", "Schedule"} and not profile.gpu,
            has_gpu=bool(profile.gpu),
            approximate=bool(bits) and "Approximate" not in disabled and not profile.gpu,
        )

    def lanes(self, dtype: str) -> int:
        return max(1, self.vector_bits // (8 * max(4, np.dtype(dtype).itemsize)))


def llvm_target(profile: Profile) -> tvm.target.Target:
    arch = profile.architecture
    options = {"kind": "llvm", "mtriple": profile.triple, "mcpu": profile.cpu}
    # TVM's default is the hard-float calling convention, whatever the triple says.
    options["mfloat-abi"] = "hard" if profile.hard_float_abi else "soft"
    options |= {"mabi": arch.llvm_abi} if arch.llvm_abi else {}
    # Without a width, TVM prints a warning for architectures that it does not know.
    width = Cpu.of(profile).vector_bits or 128
    return tvm.target.Target({**options, "mattr": code_features(profile), "vector-width": width})


def build_target(profile: Profile) -> tvm.target.Target:
    """Every attribute that TVM would otherwise read from this machine's GPU is given."""
    if not (gpu := profile.gpu):
        return llvm_target(profile)
    limits = dict.fromkeys(("max_num_threads", "max_threads_per_block"), gpu.threads_per_block)
    limits |= {
        "max_shared_memory_per_block": 1024 * gpu.shared_memory_kb,
        "thread_warp_size": gpu.warp_size,
    }
    return tvm.target.Target({"kind": "cuda", "arch": gpu.arch, **limits}, llvm_target(profile))
