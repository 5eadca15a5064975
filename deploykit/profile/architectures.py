"""The one table of what deploykit knows about each architecture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

ByteOrder = Literal["little", "big"]


@dataclass(frozen=True)
class VectorUnit:
    """The registers that a CPU feature brings."""

    feature: str
    bits: int
    registers: int
    typical_l2_kb: int = 256
    fma_feature: str | None = None
    """What it takes for a fused multiply-add, if that does not come with the registers."""
    maximum_keeps_nan: bool = False
    """Whether one instruction gives the larger of two floats, and NaN if either is."""
    unrolling: int = 0
    """Steps of a GEMM in one iteration, where neighbouring inputs can be loaded in pairs."""
    for_tvm: tuple[str, ...] = ()
    """The features by which TVM is to know it, if not by its own."""


@dataclass(frozen=True)
class Abi:
    """One way to pass floating-point arguments."""

    zig: str = ""
    """What follows `musl` or `gnu` in zig's target."""
    elf_flag: int = 0
    """The bit of the ELF header's flags that shows it, if any does."""


@dataclass(frozen=True)
class Alignment:
    """The rule of those CPUs of an architecture that cannot load or store at any address."""

    waived_by: str
    """CPUs with this feature can."""
    plugin_rule: str | None
    """Its name in native/qemu/align.c. None if QEMU traps by itself."""
    llvm_feature: str | None = None
    """What makes LLVM keep to the rule, if it does not by default."""
    gcc_flag: str | None = None
    """The same for GCC."""
    glibc_ignores: bool = False
    """Whether glibc asks the kernel instead, and so breaks the rule under QEMU alone."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """As LLVM spells it."""
    spellings: str
    """A pattern for the first part of a triple, and for `uname -m`."""
    bits: int
    byte_order: ByteOrder
    elf_machine: int
    qemu: str
    qemu_cpu: str
    """For a profile that pins none, and whose CPU QEMU does not know by name."""
    default_cpu: str
    vector_units: tuple[VectorUnit, ...]
    """Best first."""
    scalar_registers: int
    triple_endings: tuple[str, ...] = ("",)
    """What may follow `musl` or `gnu` in a triple. `eabi` means soft float."""
    hard_float: Abi = Abi()
    soft_float: Abi | None = None
    fpu_feature: str | None = None
    """Without this feature, a CPU has no floating-point unit."""
    alignment: Alignment | None = None
    zig_name: str | None = None
    """If zig spells it otherwise."""
    oldest_kernel: tuple[int, ...] = (2, 6, 27)
    """Before 2.6.39, the oldest that musl promises to work on, the self-test tries the kernel."""
    needed_feature: str | None = None
    """Without it, floats are not rounded to their own width."""
    llvm_abi: str | None = None
    agent_cpu: str | None = None
    """A CPU whose agent suits the whole architecture. Without one, each CPU gets its own."""
    be8_feature: str | None = None
    """CPUs with this feature fetch little-endian instructions, so the linker must swap them."""
    hash_style: str = "gnu"
    widens_arguments: bool = False
    """Whether a 32-bit argument or result must be extended, and is not so by nature."""
    code_generator_flags: tuple[str, ...] = ()
    """LLVM's options that keep it from getting a kernel wrong."""
    misjoins_narrow_lanes: bool = False
    """Whether LLVM does, as `toolchain/narrow_lanes.py` describes."""
    overruns_half_stores: bool = False
    """Whether LLVM does, as `toolchain/half_stores.py` describes."""
    also_runs: str | None = None
    """The 32-bit architecture whose programs its kernel can run."""
    kernel_flags: Mapping[str, str] = field(default_factory=dict)
    """LLVM's name and the kernel's, for the optional instructions that code may come to use."""
    flags_line: str = "Features"
    """The key of those flags in /proc/cpuinfo."""
    hwcap_bits: Mapping[str, int] = field(default_factory=dict)
    """Where the same flags are in the auxiliary vector's AT_HWCAP."""
    machine_flags: Mapping[str, str] = field(default_factory=dict)
    """Flags that `uname -m` implies, with a pattern for it."""
    cpu_signs: tuple[tuple[str, str], ...] = ()
    """CPUs, best first, each with a pattern for a device's machine name, flags and cpuinfo."""
    lacking: Mapping[str, str] = field(default_factory=dict)
    """Features that no flag can be trusted for, with a pattern for the cpuinfo of CPUs without."""
    having: Mapping[str, str] = field(default_factory=dict)
    """Flags that a kernel may leave out, with a pattern for the cpuinfo of CPUs that have them."""
    untold_features: tuple[str, ...] = ()
    """Those whose missing flag proves nothing, so that the self-test decides."""
    unused_features: tuple[str, ...] = ()
    """Those that code is never generated with, because no kernel is written or tested for them."""
    assembly_features: tuple[str, ...] = ()
    """Those that only our own assembly uses, and that LLVM is not told of."""
    on_request: Mapping[str, str] = field(default_factory=dict)
    """By CPU, a feature of its own that code uses only if the profile's features ask for it."""
    qemu_options: Mapping[str, str] = field(default_factory=dict)
    """By feature, what gives it to `qemu_cpu`."""
    qemu_cpus: Mapping[str, str] = field(default_factory=dict)
    """By feature, best first, a CPU that has it, where no option gives it."""

    def qemu_cpu_for(self, features: Sequence[str]) -> str | None:
        """The CPU that those of a profile ask for, if they ask for any."""
        options = [text for name, text in self.qemu_options.items() if f"+{name}" in features]
        if options:
            return ",".join([self.qemu_cpu, *options])
        return next((cpu for name, cpu in self.qemu_cpus.items() if f"+{name}" in features), None)


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


def _arm_parts(**parts: str) -> tuple[tuple[str, str], ...]:
    return tuple((f"cortex-{name}", rf"CPU part\s*: 0x{part}") for name, part in parts.items())


_ARMV8_CORES = _arm_parts(a53="d03", a35="d04", a55="d05", a57="d07", a72="d08", a76="d0b")
# The big cores of Exynos 8890 to 9810. Their kernels report the features of the little ones.
_MONGOOSE = r"implementer\s*: 0x53\n(.*\n){2}CPU part\s*: 0x00[12]"
_BEFORE_POWER7 = r"cpu\s*: (POWER[3-6]\b|Cell|PPC970|PA6T)"
SPACEMIT_X60 = r"Spacemit\(R\) X60|spacemit,x60|marchid\s*: 0x8000000058000001"
# T-Head's cores with the draft 0.7.1 of the vector extension, which is another encoding.
_DRAFT_VECTORS = r"xtheadvector|thead,c9(06|10)|mvendorid\s*: 0x5b7\nmarchid\s*: 0x0\b"
# These extensions have a line of their own, which is older than that of the ISA.
_MIPS_ASES = ("dsp", "msa")
_BEFORE_Z196 = r"machine = 20\d\d"

# fmt: off
_X86_64 = Architecture(
    "x86_64", "x86_64|amd64", 64, "little", elf_machine=62, qemu="x86_64", qemu_cpu="max",
    default_cpu="x86-64", agent_cpu="baseline", scalar_registers=16, also_runs="i686",
    vector_units=(
        VectorUnit("avx512f", 512, 32, 1024), VectorUnit("avx", 256, 16, 512, "fma"),
        VectorUnit("sse2", 128, 16, 256, "fma"),
    ),
    flags_line="flags",
    kernel_flags={
        **_same("ssse3 sse4a avx avx2 fma fma4 xop f16c bmi2 gfni movbe popcnt"),
        **_same("avx512f avx512bw avx512cd avx512dq avx512vl avx512vbmi"),
        **{f"avx512{part}": f"avx512_{part}" for part in ("vnni", "bf16", "fp16", "vbmi2")},
        "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "avxvnni": "avx_vnni",
    },
    cpu_signs=(
        ("x86-64-v4", r"\bavx512vl\b"), ("x86-64-v3", r"\bavx2\b"), ("x86-64-v2", r"\bsse4_2\b"),
    ),
)
_I686 = Architecture(
    "i686", "i[3-6]86|x86", 32, "little", elf_machine=3, qemu="i386", qemu_cpu="max",
    zig_name="x86", default_cpu="pentium4", agent_cpu="pentium4", scalar_registers=8,
    vector_units=(VectorUnit("sse2", 128, 8),), needed_feature="sse2", flags_line="flags",
    kernel_flags={**_same("sse2 ssse3"), "sse4.1": "sse4_1", "sse4.2": "sse4_2"},
)
_AARCH64 = Architecture(
    "aarch64", "aarch64|arm64", 64, "little", elf_machine=183, qemu="aarch64", qemu_cpu="max",
    default_cpu="generic", agent_cpu="baseline", scalar_registers=32, also_runs="arm",
    vector_units=(VectorUnit("neon", 128, 32, maximum_keeps_nan=True, unrolling=4),),
    kernel_flags={"dotprod": "asimddp", "fullfp16": "asimdhp", **_same("i8mm sve sve2")},
    cpu_signs=_ARMV8_CORES, unused_features=("sve", "sve2"),
    lacking={"dotprod": _MONGOOSE, "fullfp16": _MONGOOSE},
)
_ARM = Architecture(
    "arm", r"arm(v\d\w*(?<!b))?", 32, "little", elf_machine=40, qemu="arm", qemu_cpu="max",
    default_cpu="cortex-a9", scalar_registers=16,
    vector_units=(VectorUnit("neon", 128, 16, 256, "v8", maximum_keeps_nan=True),),
    triple_endings=("eabi", "eabihf"), fpu_feature="vfp2sp",
    hard_float=Abi("eabihf", elf_flag=0x400), soft_float=Abi("eabi"),
    # Merging stores into an STM, it may overwrite a base register that a later store needs.
    code_generator_flags=("-arm-load-store-opt=false",),
    # ARMv6 has a mode that behaves as ARMv5 does, but Linux always leaves it.
    alignment=Alignment("v6", "ARM", "+strict-align", "-mno-unaligned-access"),
    kernel_flags={
        "vfp2sp": "vfp", "vfp3d16sp": "vfpv3", "vfp4d16sp": "vfpv4", "hwdiv-arm": "idiva",
        **_same("neon d32 v5te v6 v7 v8"),
    },
    hwcap_bits={"vfp": 6, "neon": 12, "vfpv3": 13, "vfpv4": 16, "idiva": 17},
    machine_flags={
        "v5te": "armv(5te|[6-9])|aarch64", "v6": "armv[6-9]|aarch64",
        "v7": "armv[7-9]|aarch64", "v8": "armv[89]|aarch64",
    },
    cpu_signs=(
        *_arm_parts(a5="c05", a7="c07", a8="c08", a9="c09", a15="c0f"), *_ARMV8_CORES,
        # The Cortex-A8 has only what every ARMv7 has.
        ("cortex-a7", r"\bvfpv4\b"), ("cortex-a8", r"\bv7\b"), ("arm1176jzf-s", r"\bv6\b"),
        ("xscale", "XScale"), ("arm926ej-s", r"\bv5te\b"), ("arm920t", ""),
    ),
    having={
        # A 32-bit kernel calls these cores ARMv7.
        "v8": r"CPU part\s*: 0xd[0-9a-f]{2}",
        # A 64-bit kernel lists its own flags, whichever program asks.
        **dict.fromkeys(("vfp", "vfpv3", "vfpv4", "neon", "idiva"), r"\basimd\b"),
    },
    # The Cortex-A9 stands for every ARMv7, and the Cortex-A8 cannot convert float16.
    on_request={"cortex-a9": "fp16"},
)
_MIPS = Architecture(
    "mips", "mips(eb)?", 32, "big", elf_machine=8, qemu="mips", qemu_cpu="24Kf",
    default_cpu="mips32r2", scalar_registers=16, vector_units=(), hash_style="sysv",
    # Given MSA, LLVM fails on some divisions, and on big-endian swaps the lanes of constants.
    assembly_features=_MIPS_ASES,
    triple_endings=("", "eabi", "eabihf"), hard_float=Abi("eabihf"), soft_float=Abi("eabi"),
    alignment=Alignment("mips32r6", plugin_rule=None),
    flags_line="isa", kernel_flags=_same("mips32r2 dsp msa"), untold_features=_MIPS_ASES,
    having={name: rf"ASEs implemented\s*:.*\b{name}\b" for name in _MIPS_ASES},
    lacking={name: rf"ASEs implemented\s*:(?!.*\b{name}\b)" for name in _MIPS_ASES},
    qemu_cpus={"msa": "P5600", "dsp": "74Kf"},
    cpu_signs=(
        ("mips32r5", r"\bmsa\b"), ("mips32r2", r"mips32r2|MIPS (24|34|74|1004)K|Octeon"),
        ("mips32", ""),
    ),
)
_MIPS64 = replace(
    _MIPS, name="mips64", spellings="mips64", bits=64, qemu="mips64", qemu_cpu="5KEf",
    default_cpu="mips64r2", scalar_registers=32, also_runs="mips",
    triple_endings=("", "abi64"), hard_float=Abi("abi64"), soft_float=Abi("abi64"),
    kernel_flags=_same("mips64r2"), cpu_signs=(("mips64r2", "mips64r2|Octeon"), ("mips64", "")),
    lacking={"cnmips": r"cpu model\s*: (?!Cavium)"}, having={}, qemu_cpus={},
)
_POWERPC = Architecture(
    "powerpc", "powerpc|ppc", 32, "big", elf_machine=20, qemu="ppc", qemu_cpu="7450",
    default_cpu="ppc", scalar_registers=32, vector_units=(VectorUnit("altivec", 128, 32),),
    triple_endings=("", "eabi", "eabihf"), hard_float=Abi("eabihf"), soft_float=Abi("eabi"),
    fpu_feature="hard-float", kernel_flags={"hard-float": "fpu", "altivec": "altivec"},
    hwcap_bits={"fpu": 27, "altivec": 28},
    alignment=Alignment("allow-unaligned-fp-access", "POWERPC"),
    cpu_signs=(("7400", r"\baltivec\b"),),
)
_POWERPC64 = replace(
    _POWERPC, name="powerpc64", spellings="powerpc64|ppc64", bits=64, elf_machine=21, qemu="ppc64",
    qemu_cpu="power9", default_cpu="e5500", also_runs="powerpc", llvm_abi="elfv2",
    # Linux starts ELFv2 programs only from this version.
    oldest_kernel=(3, 13),
    triple_endings=("",), hard_float=Abi(), soft_float=None,
    vector_units=(VectorUnit("vsx", 128, 32), *_POWERPC.vector_units),
    kernel_flags=_same("altivec vsx"), hwcap_bits={"altivec": 28, "vsx": 7},
    qemu_cpus={"altivec": "power9"},
    cpu_signs=(
        ("pwr8", "POWER(8|9|1[01])|ppc64le"), ("pwr7", r"\bvsx\b"), ("970", "PPC970"),
        ("e5500", "e[56]500"), ("ppc64", ""),
    ),
    lacking={
        "isel": _BEFORE_POWER7, "power8-vector": r"cpu\s*: POWER7",
        "power9-vector": r"cpu\s*: POWER[78]", "power10-vector": r"cpu\s*: POWER[789]",
    },
)
_S390X = Architecture(
    "s390x", "s390x", 64, "big", elf_machine=22, qemu="s390x", qemu_cpu="max",
    default_cpu="z196", scalar_registers=16, widens_arguments=True, overruns_half_stores=True,
    vector_units=(VectorUnit("vector-enhancements-1", 128, 32),),
    flags_line="features", kernel_flags={"vector": "vx", "vector-enhancements-1": "vxe"},
    hwcap_bits={"vx": 11, "vxe": 13}, cpu_signs=(("z14", r"\bvxe\b"), ("z13", r"\bvx\b")),
    lacking={"load-store-on-cond": _BEFORE_Z196},
)
_RISCV64 = Architecture(
    "riscv64", "riscv64(gc)?", 64, "little", elf_machine=243, qemu="riscv64", qemu_cpu="rv64",
    default_cpu="sifive-u54", scalar_registers=32, llvm_abi="lp64d", agent_cpu="baseline",
    # LLVM is given vectors of two registers, which halves the instructions.
    # Told of `v` itself, TVM makes masked loops of every vector of a fixed length.
    vector_units=(VectorUnit("v", 256, 16, for_tvm=("-v", "+zve64d", "+zvl128b")),),
    flags_line="isa", kernel_flags=_same("v zba zbb"),
    hwcap_bits={"a": 0, "c": 2, "d": 3, "f": 5, "m": 12, "v": 21},
    cpu_signs=(("sifive-u74", r"uarch\s*: sifive,u74"),), lacking={"v": _DRAFT_VECTORS},
    having={"zba": SPACEMIT_X60, "zbb": SPACEMIT_X60}, untold_features=("zba", "zbb"),
    qemu_options={"v": "v=true,vext_spec=v1.0", "zba": "zba=true", "zbb": "zbb=true"},
    alignment=Alignment(
        "unaligned-scalar-mem", "RISCV", gcc_flag="-mstrict-align", glibc_ignores=True
    ),
)

ARCHITECTURES = (
    _X86_64,
    _I686,
    _AARCH64,
    replace(_AARCH64, name="aarch64_be", spellings="aarch64_be", byte_order="big",
            qemu="aarch64_be", also_runs="armeb", misjoins_narrow_lanes=True),
    _ARM,
    replace(_ARM, name="armeb", spellings=r"armeb(v\d\w*)?|armv\d\w*b", byte_order="big",
            qemu="armeb", be8_feature="v6"),
    _MIPS,
    replace(_MIPS, name="mipsel", spellings="mipsel", byte_order="little", qemu="mipsel"),
    _MIPS64,
    _POWERPC,
    _POWERPC64,
    replace(_POWERPC64, name="powerpc64le", spellings="powerpc64le|ppc64le", byte_order="little",
            qemu="ppc64le", default_cpu="pwr8", also_runs=None),
    _S390X,
    _RISCV64,
)
# fmt: on
