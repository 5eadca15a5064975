"""Checks that an executable or library is for the target that a profile describes."""

from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import ToolError
from deploykit.profile.schema import Profile
from deploykit.toolchain.zig import uses_be8

_ARM_BE8 = 0x0080_0000
_ARM_HARD_FLOAT = 0x400


@dataclass(frozen=True)
class ElfIdentity:
    machine: str
    bits: int
    byte_order: str
    be8: bool
    hard_float_abi: bool

    def __str__(self) -> str:
        traits = [f"{self.bits}-bit", f"{self.byte_order}-endian", self.machine.removeprefix("EM_")]
        traits += ["BE8"] * self.be8 + ["soft-float ABI"] * (not self.hard_float_abi)
        return " ".join(traits)


def expected_identity(profile: Profile) -> ElfIdentity:
    arch = profile.architecture
    hard_float = profile.target.hard_float_abi
    return ElfIdentity(arch.elf_machine, arch.bits, arch.byte_order, uses_be8(profile), hard_float)


def read_identity(path: Path) -> ElfIdentity | None:
    """None if the file is not ELF."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        try:
            elf = ELFFile(file)
        except ELFError:
            return None
        is_arm, flags = elf["e_machine"] == "EM_ARM", elf["e_flags"]
        return ElfIdentity(
            machine=str(elf["e_machine"]),
            bits=elf.elfclass,
            byte_order="little" if elf.little_endian else "big",
            be8=is_arm and bool(flags & _ARM_BE8),
            hard_float_abi=not is_arm or bool(flags & _ARM_HARD_FLOAT),
        )


def check_built_for(path: Path, profile: Profile) -> None:
    """A wrong choice here links and loads, and then dies or computes nonsense on the device."""
    found, expected = read_identity(path), expected_identity(profile)
    if found != expected:
        raise ToolError(
            f"the toolchain made {path.name} for {found}, but {profile.name} is {expected}"
        )
