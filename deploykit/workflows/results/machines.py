"""What the verbs about tools, profiles and devices return."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    hint: str | None = None


@dataclass(frozen=True)
class DoctorResult:
    passed: bool
    checks: tuple[Check, ...]


@dataclass(frozen=True)
class ProfileInfo:
    name: str
    description: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    byte_order: str
    toolchain: str
    emulator: str | None
    emulator_cpu: str | None
    yaml: str
    """Itself a valid profile, to start one's own from."""


@dataclass(frozen=True)
class ProbeResult:
    device: str
    architecture: str
    bits: int
    byte_order: str
    float_abi: str
    cpu: str
    features: tuple[str, ...]
    """By the kernel's names."""
    cores: int
    memory_bytes: int | None
    libc: str
    kernel: str
    emulated: bool
    profile: str
    """As YAML."""
    saved_to: Path | None
    notes: tuple[str, ...]
    left_out: tuple[str, ...] = ()
    """The profile's keys for estimates whose figures the device does not tell."""


@dataclass(frozen=True)
class Service:
    address: str
    port: int
    device: str | None = None
    """What a client writes after --device."""


@dataclass(frozen=True)
class PoolEntry:
    key: str
    free: int
    busy: int
    queued: int


@dataclass(frozen=True)
class PoolStatus:
    tracker: str
    devices: tuple[PoolEntry, ...]
