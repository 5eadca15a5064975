"""Reads what Linux says about a machine. Pure functions, so that stored descriptions test them."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from deploykit.profile import cpus
from deploykit.profile.architectures import ARCHITECTURES, SPACEMIT_X60, Architecture
from deploykit.profile.triples import find_architecture

_AT_HWCAP = 16
_ELF_HEADER_BYTES = 52
# Before it, kernels also say `v` for the draft of the extension, so the core must be known.
_RISCV_VECTORS_SINCE = (6, 5)
_RATIFIED_VECTORS = rf"{SPACEMIT_X60}|thead,c908"
_MIPS64EL = (8, 64, "little")
_X86 = ("x86_64", "i686")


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
    mounts: str = ""
    cpu_files: str = ""
    """A line for each of `sysfs.FILES`: its path, a colon and its text."""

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
        foreign = self.architecture is not None and self.architecture.name not in _X86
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
        if found == _MIPS64EL:
            # No profile has this one, but its kernels run 32-bit programs too.
            return find_architecture("mipsel")
        return next(
            (a for a in ARCHITECTURES if (a.elf_machine, a.bits, a.byte_order) == found), None
        )

    @property
    def kernel_architecture(self) -> Architecture | None:
        # Only a 64-bit kernel gives this name, to programs that it pretends to.
        return find_architecture("aarch64" if self.machine == "armv8l" else self.machine)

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
    def kernel_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.kernel)[:3]))

    @property
    def own_cpuinfo(self) -> str:
        """Empty under qemu-user, where it describes another machine."""
        return "" if self.emulated else self.cpuinfo

    @property
    def libc_name(self) -> str:
        version = re.search(r"(?:glibc|GLIBC[^)]*\)|GNU libc\)|Version) (\d+\.[\d.]+)", self.libc)
        signs = {"glibc": r"(?i)glibc|ld-linux|ld64\.so|ld\.so", "musl": "musl", "uClibc": "uClibc"}
        name = next((n for n in ("uClibc", "musl", "glibc") if re.search(signs[n], self.libc)), "")
        return f"{name} {version[1]}" if name and version else name or "unknown"

    def flags(self, architecture: Architecture) -> set[str] | None:
        """The kernel's names for what every core can do. None if it does not say."""
        flags = self._reported_flags(architecture)
        if flags is None:
            return None
        flags |= self._implied_flags(architecture)
        # Old kernels do not report the upper sixteen registers, which NEON always brings.
        if "neon" in flags:
            flags.add("d32")
        # A 64-bit revision of MIPS includes the 32-bit one, though Octeon's line leaves it out.
        flags |= {flag.replace("mips64r", "mips32r") for flag in flags}
        names = architecture.kernel_flags
        return flags - {names[f] for f in self._lacking(architecture) if f in names}

    def absent(self, architecture: Architecture, features: frozenset[str]) -> list[str]:
        """Those of LLVM's `features` that the CPU is known to lack."""
        flags, names = self.flags(architecture), architecture.kernel_flags
        if flags is None:
            flags = self._implied_flags(architecture)
            names = {name: name for name in architecture.machine_flags if self.machine}
        unlisted = {feature for feature, flag in names.items() if flag not in flags}
        unlisted -= set(architecture.untold_features)
        return sorted(features & (unlisted | self._lacking(architecture)))

    def cpu_and_features(self, architecture: Architecture, triple: str) -> tuple[str, list[str]]:
        """The nearest CPU that LLVM knows, and the features that make up the difference.

        What the kernel does not tell is taken to be absent.
        """
        flags = self.flags(architecture) or self._implied_flags(architecture)
        is_ratified = re.search(_RATIFIED_VECTORS, self.own_cpuinfo)
        if self.kernel_version < _RISCV_VECTORS_SINCE and not is_ratified:
            flags.discard("v")
        signs = " ".join([self.machine, *flags, self._without_odd_cores(architecture)])
        matches = (cpu for cpu, pattern in architecture.cpu_signs if re.search(pattern, signs))
        cpu = next(matches, architecture.default_cpu)
        implied, names = cpus.features_of(triple, cpu), architecture.kernel_flags
        optional = names.keys() - {*architecture.machine_flags, *architecture.unused_features}
        extra = sorted(f for f in optional - implied if names[f] in flags)
        if self.flags(architecture) is None and not architecture.fpu_feature:
            # There the CPU was chosen as the least, or by its name.
            return cpu, [f"+{f}" for f in extra]
        absent = sorted(f for f in optional & implied if names[f] not in flags)
        return cpu, [f"+{f}" for f in extra] + [f"-{f}" for f in absent]

    def _reported_flags(self, architecture: Architecture) -> set[str] | None:
        listed, hwcap = self._listed_flags(architecture), self._hwcap
        if architecture.hwcap_bits and architecture is self.architecture and hwcap is not None:
            flags = {name for name, bit in architecture.hwcap_bits.items() if hwcap >> bit & 1}
            # These have no bit.
            return flags | (listed or set()).intersection(architecture.untold_features)
        return listed

    def _listed_flags(self, architecture: Architecture) -> set[str] | None:
        lines = re.findall(rf"^{architecture.flags_line}\s*:(.*)", self.cpuinfo, re.M)
        if lines and architecture.elf_machine == getattr(self.architecture, "elf_machine", None):
            return set.intersection(*(_split_flags(line) for line in lines))
        return None

    def _implied_flags(self, architecture: Architecture) -> set[str]:
        """By the machine's name, its core, and programs that pass floats in the FPU's registers."""
        patterns = architecture.machine_flags.items()
        flags = {flag for flag, pattern in patterns if re.match(pattern, self.machine)}
        signs = architecture.having.items()
        flags |= {flag for flag, pattern in signs if re.search(pattern, self.own_cpuinfo)}
        if architecture is self.architecture and self.elf_flags & architecture.hard_float.elf_flag:
            flags |= {"vfp", "vfpv3"} if "v7" in flags else {"vfp"}
        return flags

    def _lacking(self, architecture: Architecture) -> set[str]:
        patterns = architecture.lacking.items()
        return {feature for feature, pattern in patterns if re.search(pattern, self.own_cpuinfo)}

    def _without_odd_cores(self, architecture: Architecture) -> str:
        """The cpuinfo, unless it has an unknown kind of core, which may lack what others have."""
        parts = set(re.findall(r"CPU part\s*: \w+", self.cpuinfo))
        known = [p for p in parts if any(re.fullmatch(s, p) for _, s in architecture.cpu_signs)]
        return "" if len(parts) > max(1, len(known)) else self.cpuinfo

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


def _split_flags(line: str) -> set[str]:
    """RISC-V's line is one word: a letter for each base extension, and then longer names."""
    if isa := re.fullmatch(r"rv\d+([a-wy]*)(\w*)", line.strip()):
        return {*isa[1], *filter(None, isa[2].split("_"))}
    return set(line.split())
