"""Every micro-kernel. A layer gets the first that its CPU supports and that suits its rows."""

from deploykit.compiler.microkernels import arm, power, x86
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.profile.cpus import enabled_features
from deploykit.profile.schema import Profile

_X86 = ("x86_64",)
_AARCH64 = ("aarch64", "aarch64_be")
_ARM = ("arm", "armeb")
_POWER = ("powerpc64", "powerpc64le")
_SCALAR = Arithmetic(1)

# fmt: off
MICROKERNELS = (
    # name, architectures, feature, nr, kr, operands, arithmetic, emit
    MicroKernel("16c4_avx512vnni", _X86, "avx512vnni", 16, 4, "int8", x86.X86(16, 4), x86.vpdpbusd,
                lhs="uint8"),
    MicroKernel("8c4_avxvnni", _X86, "avxvnni", 8, 4, "int8", x86.X86(8, 4), x86.vpdpbusd,
                lhs="uint8"),
    MicroKernel("16c2_avx512bw", _X86, "avx512bw", 16, 2, "int16", x86.X86(16, 4), x86.pmaddwd),
    MicroKernel("8c4_avx2", _X86, "avx2", 8, 4, "int8", x86.X86(8, 4),
                lhs="uint8", tile="saturating", registers=16),
    MicroKernel("8c2_avx2", _X86, "avx2", 8, 2, "int16", x86.X86(8, 4), x86.pmaddwd),
    MicroKernel("4c2_sse2", (*_X86, "i686"), "sse2", 4, 2, "int16", x86.X86(4, 4), x86.pmaddwd),
    MicroKernel("2x2c8_neoni8mm", _AARCH64, "i8mm", 2, 8, "int8", arm.NEON_V8, arm.smmla,
                mr=2, lhs="int8", depth=16),
    MicroKernel("4c4_neondot_be", ("aarch64_be",), "dotprod", 4, 4, "int8", arm.NEON_V8,
                arm.sdot_big_endian, lhs="int8", registers=32, tile="dot"),
    MicroKernel("4c4_neondot", ("aarch64",), "dotprod", 4, 4, "int8", arm.NEON_V8, arm.sdot,
                lhs="int8", registers=32, tile="dot"),
    MicroKernel("4c2s4_neonv8", _AARCH64, "neon", 4, 4, "int8", arm.NEON_V8,
                lhs="int8", registers=32, tile="pairs"),
    MicroKernel("4c2s4_neonv7", _ARM, "neon", 4, 4, "int8", arm.NEON_V7,
                lhs="int8", registers=16, tile="pairs"),
    MicroKernel("1c4_armv6", _ARM, "v6", 1, 4, "int8", _SCALAR, arm.smlad,
                lhs="int8", registers=8),
    # Where there is one, LLVM multiplies two bytes with ARMv5TE's SMLABB.
    MicroKernel("1c1_arm", _ARM, None, 1, 1, "int32", _SCALAR,
                widens_as_it_loads=True, registers=10),
    MicroKernel("4c4_altivec", _POWER, "vsx", 4, 4, "int8", Arithmetic(4, 4), power.vmsummbm,
                lhs="uint8", depth=16),
    MicroKernel("4c4_altivec_g4", ("powerpc", "powerpc64"), "altivec", 4, 4, "int8",
                power.AltiVec(4, 4), power.vmsummbm, lhs="uint8", depth=16),
    # PowerPC has no load that extends a byte's sign. LLVM unrolls its loops, which takes registers.
    MicroKernel("1c1_powerpc", ("powerpc", *_POWER), None, 1, 1, "int32", _SCALAR,
                lhs="uint8", rhs="uint8", widens_as_it_loads=True, registers=17, most_vectors=6),
    MicroKernel("4c1_z14", ("s390x",), "vector", 4, 1, "int32", Arithmetic(4, 4)),
    # Each vector is a group of two registers.
    MicroKernel("8c1_rvv", ("riscv64",), "v", 8, 1, "int16", Arithmetic(8),
                widens_as_it_loads=True, registers=14),
    # With Zbb, LLVM unrolls requantization, and then moves a register aside in each iteration.
    MicroKernel("1c1_zbb", ("riscv64",), "zbb", 1, 1, "int32", _SCALAR,
                widens_as_it_loads=True, registers=17, unrolling=2),
    MicroKernel("1c1_scalar32", ("mips", "mipsel", "mips64", "riscv64"), None, 1, 1, "int32",
                _SCALAR, widens_as_it_loads=True, registers=17),
    MicroKernel("1c1_scalar", (), None, 1, 1, "int32", _SCALAR,
                widens_as_it_loads=True, registers=10),
)
# fmt: on


def microkernels_for(profile: Profile) -> list[MicroKernel]:
    """Best first."""
    features, lanes = enabled_features(profile), Cpu.of(profile).lanes("int32")
    return [
        row
        for row in MICROKERNELS
        if profile.architecture.name in (row.architectures or [profile.architecture.name])
        and row.features <= features
        and row.arithmetic.lanes <= lanes
    ]
