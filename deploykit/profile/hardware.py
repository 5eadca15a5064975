"""Reads what Linux says about a machine. Pure functions, so that stored descriptions test them."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from deploykit.profile import cpus
from deploykit.profile.architectures import ARCHITECTURES, Architecture
from deploykit.profile.triples import find_architecture

_AT_HWCAP = 16
_ELF_HEADER_BYTES = 52


@dataclass(frozen=True)
class Facts:
    """As collected. What could not be read is empty."""

    machine: str = ""
    kernel: str = ""
    cpuinfo: str = ""
    meminfo: str = ""
    libc: str = ""
    """The names of the dynamic loaders, and what the C library says of its version."""
    elf_header: bytes = b""
    """Of a program that runs there."""
    auxv: bytes = b""
    """That program's auxiliary vector."""
    emulator: str = ""

    @staticmethod
    def from_raw(raw: Mapping[str, bytes]) -> "Facts":
        values: dict[str, Any] = {
            f.name: raw[f.name] if f.type is bytes else raw[f.name].decode(errors="replace").strip()
            for f in fields(Facts)
            if f.name in raw
        }
        return Facts(**values)

    @property
    def emulated(self) -> bool:
        """QEMU shows its guests the host's /proc/cpuinfo."""
        foreign = self.architecture is not None and self.architecture.name != "x86_64"
        return bool(
            self.emulator or (foreign and re.search("GenuineIntel|AuthenticAMD", self.cpuinfo))
        )

    @property
    def architecture(self) -> Architecture | None:
        """Of its programs. `uname` cannot say: it gives 'mips' for both byte orders."""
        if not self._has_header:
            return find_architecture(self.machine)
        (machine,) = struct.unpack_from(f"{self._order}H", self.elf_header, 18)
        found = (machine, 32 * self.elf_header[4], "big" if self._order == ">" else "little")
        return next(
            (a for a in ARCHITECTURES if (a.elf_machine, a.bits, a.byte_order) == found), None
        )

    @property
    def elf_flags(self) -> int:
        if not self._has_header:
            return 0
        offset = 36 if self.elf_header[4] == 1 else 48
        return int(struct.unpack_from(f"{self._order}I", self.elf_header, offset)[0])

    @property
    def cores(self) -> int:
        return len(re.findall(r"^processor\s*\d*\s*:", self.cpuinfo, re.M)) or 1

    @property
    def memory_bytes(self) -> int | None:
        total = re.search(r"^MemTotal:\s*(\d+) kB", self.meminfo, re.M)
        return int(total[1]) * 1024 if total else None

    @property
    def libc_name(self) -> str:
        version = re.search(r"(?:glibc|GLIBC[^)]*\)|GNU libc\)|Version) (\d+\.[\d.]+)", self.libc)
        signs = {"glibc": r"(?i)glibc|ld-linux|ld64\.so|ld\.so", "musl": "musl", "uClibc": "uClibc"}
        name = next((n for n in ("uClibc", "musl", "glibc") if re.search(signs[n], self.libc)), "")
        return f"{name} {version[1]}" if name and version else name or "unknown"

    def flags(self, architecture: Architecture) -> set[str] | None:
        """The kernel's names for what the CPU can do. None if it does not say."""
        line = re.search(rf"^{architecture.flags_line}\s*:(.*)", self.cpuinfo, re.M)
        if (
            architecture.hwcap_bits
            and architecture is self.architecture
            and self._hwcap is not None
        ):
            flags = {
                name for name, bit in architecture.hwcap_bits.items() if self._hwcap >> bit & 1
            }
        elif line and architecture.elf_machine == getattr(self.architecture, "elf_machine", None):
            flags = set(line[1].split())
        else:
            return None
        patterns = architecture.machine_flags.items()
        flags |= {flag for flag, pattern in patterns if re.match(pattern, self.machine)}
        # Old kernels do not report the upper sixteen registers, which NEON always brings.
        return flags | {"d32"} if "neon" in flags else flags

    def absent(self, architecture: Architecture, features: frozenset[str]) -> list[str]:
        """Those of LLVM's `features` that the CPU is known to lack."""
        flags, names = self.flags(architecture), architecture.kernel_flags
        return (
            []
            if flags is None
            else sorted(f for f in features & names.keys() if names[f] not in flags)
        )

    def cpu_and_features(self, architecture: Architecture, triple: str) -> tuple[str, list[str]]:
        """The nearest CPU that LLVM knows, and the features that make up the difference."""
        flags = self.flags(architecture) or set()
        signs = " ".join([self.machine, *flags, self.cpuinfo])
        matches = (cpu for cpu, pattern in architecture.cpu_signs if re.search(pattern, signs))
        cpu = next(matches, architecture.default_cpu)
        implied = cpus.features_of(triple, cpu)
        optional = architecture.kernel_flags.keys() - architecture.machine_flags.keys()
        extra = sorted(f for f in optional - implied if architecture.kernel_flags[f] in flags)
        return cpu, [f"+{f}" for f in extra] + [f"-{f}" for f in self.absent(architecture, implied)]

    @property
    def _has_header(self) -> bool:
        return self.elf_header.startswith(b"\x7fELF") and len(self.elf_header) >= _ELF_HEADER_BYTES

    @property
    def _order(self) -> str:
        return ">" if self.elf_header[5] == 2 else "<"

    @property
    def _hwcap(self) -> int | None:
        if not self._has_header:
            return None
        entry = struct.Struct(self._order + ("II" if self.elf_header[4] == 1 else "QQ"))
        whole = self.auxv[: len(self.auxv) // entry.size * entry.size]
        return next(
            (int(value) for key, value in entry.iter_unpack(whole) if key == _AT_HWCAP), None
        )
