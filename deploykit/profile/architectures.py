"""The one table of what deploykit knows about each architecture."""

import re
from dataclasses import dataclass
from typing import Literal

from deploykit.errors import InputError, suggest


@dataclass(frozen=True)
class VectorUnit:
    """The registers that a CPU feature brings."""

    feature: str
    bits: int
    registers: int


@dataclass(frozen=True)
class Architecture:
    name: str
    """As zig and QEMU spell it."""
    spellings: str
    """A pattern for the first part of a triple."""
    bits: int
    byte_order: Literal["little", "big"]
    elf_machine: str
    default_cpu: str
    vector_units: tuple[VectorUnit, ...]
    """Best first."""
    scalar_registers: int
    abis: tuple[str, ...] = ("",)
    """What may follow `musl` or `gnu` in a triple."""
    agent_cpu: str | None = None
    """A CPU whose agent suits the whole architecture. Without one, each CPU gets its own."""
    be8_feature: str | None = None
    """CPUs with this feature fetch little-endian instructions, so the linker must swap them."""


_X86_UNITS = (
    VectorUnit("avx512f", 512, 32),
    VectorUnit("avx", 256, 16),
    VectorUnit("sse2", 128, 16),
)
_ARM_UNITS = (VectorUnit("neon", 128, 16),)
_AARCH64_UNITS = (VectorUnit("neon", 128, 32),)
_ARM_ABIS = ("eabi", "eabihf")

# fmt: off
ARCHITECTURES = (
    Architecture("x86_64", "x86_64|amd64", 64, "little", "EM_X86_64", "x86-64", _X86_UNITS, 16,
                 agent_cpu="baseline"),
    Architecture("aarch64", "aarch64|arm64", 64, "little", "EM_AARCH64", "generic",
                 _AARCH64_UNITS, 32, agent_cpu="baseline"),
    Architecture("armeb", r"armeb(v\d\w*)?|armv\d\w*eb", 32, "big", "EM_ARM", "cortex-a9",
                 _ARM_UNITS, 16, _ARM_ABIS, be8_feature="v6"),
    Architecture("arm", r"arm(v\d\w*)?", 32, "little", "EM_ARM", "cortex-a9",
                 _ARM_UNITS, 16, _ARM_ABIS),
)
# fmt: on


@dataclass(frozen=True)
class Triple:
    architecture: Architecture
    libc: str
    abi: str

    def __str__(self) -> str:
        # Always four parts: TVM does not normalise three, and then misreads the ABI.
        return f"{self.architecture.name}-unknown-linux-{self.libc}{self.abi}"

    @property
    def hard_float_abi(self) -> bool:
        return self.abi != "eabi"


def parse_triple(text: str) -> Triple:
    parts = re.fullmatch(r"(\w+)(?:-\w+)?-linux-(musl|gnu)(\w*)", text.lower())
    if not parts:
        raise InputError(
            f"'{text}' is not a Linux target triple",
            "Write ARCH-linux-ABI, such as armeb-linux-musleabi or aarch64-linux-gnu.",
        )
    name, libc, abi = parts.groups()
    architecture = next((a for a in ARCHITECTURES if re.fullmatch(a.spellings, name)), None)
    if architecture is None:
        raise InputError(
            f"unsupported architecture '{name}'", suggest(name, (a.name for a in ARCHITECTURES))
        )
    if abi not in architecture.abis:
        raise InputError(
            f"unknown ABI '{libc}{abi}' for {architecture.name}",
            suggest(libc + abi, (libc + known for known in architecture.abis)),
        )
    return Triple(architecture, libc, abi)
