"""What the compiler needs to know about a CPU. All of it comes from the profile."""

from dataclasses import dataclass

import numpy as np
import tvm

from deploykit.profile.cpus import has_fpu, vector_unit
from deploykit.profile.schema import SOFT_FLOAT, Profile


@dataclass(frozen=True)
class Cpu:
    vector_bits: int
    """0 without a vector unit."""
    registers: int

    @staticmethod
    def of(profile: Profile) -> "Cpu":
        unit = vector_unit(profile)
        if unit is None:
            return Cpu(0, profile.architecture.scalar_registers)
        return Cpu(unit.bits, unit.registers)

    def lanes(self, dtype: str) -> int:
        return max(1, self.vector_bits // (8 * max(4, np.dtype(dtype).itemsize)))


def llvm_target(profile: Profile) -> tvm.target.Target:
    arch, features = profile.architecture, list(profile.features)
    options = {"kind": "llvm", "mtriple": profile.triple, "mcpu": profile.cpu}
    # TVM's default is the hard-float calling convention, whatever the triple says.
    options["mfloat-abi"] = "hard" if profile.hard_float_abi else "soft"
    options |= {"mabi": arch.llvm_abi} if arch.llvm_abi else {}
    if not has_fpu(profile):
        # PowerPC alone names the presence, not the absence.
        features.append("-hard-float" if arch.fpu_feature == "hard-float" else SOFT_FLOAT)
    # Without a width, TVM prints a warning for architectures that it does not know.
    width = Cpu.of(profile).vector_bits or 128
    return tvm.target.Target({**options, "mattr": features, "vector-width": width})
