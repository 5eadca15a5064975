"""What the compiler knows about a CPU. All of it comes from the profile."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tvm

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
    unrolling: int = 0
    architecture: str = ""
    core: str = ""
    """As LLVM names it."""
    features: frozenset[str] = frozenset()
    word_bits: int = 64
    computes_halves: bool = False
    """Whether float16 is computed as it is, and not in float32."""
    bounds_sums: bool = False
    """Whether weights may take more room, so that longer sums of bytes stay in 16 bits."""

    @staticmethod
    def of(profile: Profile) -> "Cpu":
        unit = vector_unit(profile)
        registers = unit.registers if unit else profile.architecture.scalar_registers
        if lacks_vector_fma(profile):
            registers -= _REGISTERS_FOR_PRODUCTS
        return Cpu(
            vector_bits=unit.bits if unit else 0,
            registers=registers,
            l1_bytes=1024 * (profile.caches.l1_kb or 32),
            l2_bytes=1024 * (profile.caches.l2_kb or (unit.typical_l2_kb if unit else 256)),
            unrolling=unit.unrolling if unit else 0,
            architecture=profile.architecture.name,
            core=profile.cpu,
            features=enabled_features(profile),
            word_bits=profile.architecture.bits,
        )

    def computes(self, dtype: str) -> bool:
        """Whether it is one of the floats that a tile of products can hold as it is."""
        return dtype == "float32" or (dtype == "float16" and self.computes_halves)

    def lanes(self, dtype: str) -> int:
        """Other types that are narrower than 32 bits are computed in 32."""
        if dtype == "float16" and self.computes_halves:
            return self.vector_bits // 16
        return max(1, self.vector_bits // (8 * max(4, np.dtype(dtype).itemsize)))


def llvm_target(profile: Profile, others: Mapping[str, object] | None = None) -> tvm.target.Target:
    options = {"kind": "llvm", "mtriple": profile.triple, "mcpu": profile.cpu}
    # TVM's default is the hard-float calling convention, whatever the triple says.
    options["mfloat-abi"] = "hard" if profile.hard_float_abi else "soft"
    if abi := profile.architecture.llvm_abi:
        options["mabi"] = abi
    # Without a width, TVM prints a warning for architectures that it does not know.
    width = Cpu.of(profile).vector_bits or 128
    unit = vector_unit(profile)
    features = [*code_features(profile), *(unit.for_tvm if unit else ())]
    if not features and (implied := unit.feature if unit else profile.architecture.fpu_feature):
        # A function that names no feature gets those of zig's command line, which can lack NEON.
        features = [f"+{implied}"]
    vectors = {"mattr": features, "vector-width": width}
    return tvm.target.Target({**options, **vectors, **(others or {})})
