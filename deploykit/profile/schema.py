"""The profile format, and the resolved profile that everything else derives from."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from deploykit.errors import InputError
from deploykit.profile.architectures import Abi, Architecture
from deploykit.profile.triples import Triple, parse_triple
from deploykit.support.documents import NO_SWITCH, section_or

FORMAT_VERSION = 1
NATIVE = "native"
SOFT_FLOAT = "+soft-float"

Name = Annotated[str, Field(pattern=r"^[\w.+-]+$")]


_GpuArch = Annotated[str, Field(pattern=r"^sm_\d{2,3}$"), BeforeValidator(lambda v: str(v).lower())]

# The bounds refuse a clock that is written in GHz, or in kHz as cpufreq has it.
_Megahertz = Annotated[float, Field(ge=10, le=10_000)]
_Cores = Annotated[int, Field(ge=1, le=1024), NO_SWITCH]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


def _version_text(value: object) -> object:
    if value is not None and not re.fullmatch(r"2\.\d\d?", value if isinstance(value, str) else ""):
        # YAML reads 2.30 as the number 2.3.
        raise ValueError('write a version in quotes, such as "2.30"')
    return value


class ToolchainSection(_Section):
    kind: Literal["zig", "gnu"] = "zig"
    prefix: str | None = None
    sdk: str | None = None
    sysroot: str | None = None
    flags: tuple[str, ...] = ()
    glibc: Annotated[str | None, BeforeValidator(_version_text)] = None
    """The oldest glibc for which zig links. With `gnu`, zig stands in for a missing compiler."""

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, values: object) -> object:
        if isinstance(values, dict) and (values.get("prefix") or values.get("sdk")):
            return {"kind": "gnu", **values}
        return values

    def check_keys(self) -> None:
        """For a section that has inherited all that it will."""
        if self.kind == "gnu" and bool(self.prefix) == bool(self.sdk):
            raise InputError("a GNU toolchain needs either a 'prefix' or an 'sdk'")
        if self.kind == "zig" and (self.prefix or self.sdk or self.flags):
            raise InputError("'prefix', 'sdk' and 'flags' are for kind gnu")
        if self.kind == "zig" and self.sysroot and not self.glibc:
            raise InputError("a static agent uses no sysroot; add 'glibc' or a 'prefix'")


class EmulatorSection(_Section):
    program: str | None = None
    cpu: str | None = None


class CacheSection(_Section):
    """Data caches, as one thread can use them. They steer how loops are blocked, and estimates."""

    l1_kb: Annotated[int, Field(ge=4, le=1024)] | None = None
    l2_kb: Annotated[int, Field(ge=16, le=65536)] | None = None
    l3_kb: Annotated[int, Field(ge=16, le=2**20)] | None = None


class MemorySection(_Section):
    """The board's RAM, as one thread finds it. Only estimates use it."""

    latency_ns: Annotated[float, Field(ge=10, le=10_000)] | None = None
    """Of a random read that misses every cache."""
    bandwidth_mb_s: Annotated[float, Field(ge=30, le=1_000_000)] | None = None
    """Bytes read plus bytes written, so twice the rate of a copy."""


class GpuSection(_Section):
    """A CUDA device beside the CPU."""

    arch: _GpuArch
    threads_per_block: Annotated[int, Field(ge=32, le=1024)] = 1024
    shared_memory_kb: Annotated[int, Field(ge=1, le=1024)] = 48
    warp_size: Literal[32] = 32

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.arch.removeprefix("sm_")), 10)


def _signed_features(value: object) -> object:
    """Accepts a list or LLVM's comma form, and reads a bare name as switched on."""
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError("write a list of names, such as [+neon, -vfp4]")
    names = [name for item in items for name in re.split(r"[,\s]+", item.lower()) if name]
    return [name if name[0] in "+-" else f"+{name}" for name in names]


class _GpuKeys(GpuSection):
    arch: _GpuArch = ""


class ProfileFile(_Section):
    """One YAML file, before `extends` is applied."""

    version: Literal[1] = 1
    extends: str | None = None
    description: str | None = None
    triple: str | None = None
    cpu: str | None = None
    features: Annotated[tuple[Name, ...], BeforeValidator(_signed_features)] = ()
    toolchain: Annotated[ToolchainSection, section_or("kind")] = ToolchainSection()
    emulator: Annotated[EmulatorSection, section_or("program")] = EmulatorSection()
    clock_mhz: _Megahertz | None = None
    cores: _Cores | None = None
    caches: CacheSection = CacheSection()
    memory: MemorySection = MemorySection()
    gpu: Annotated[_GpuKeys | None, section_or("arch", keep_null=True)] = None
    """Given as null, it takes away an inherited one."""


class Profile(_Section):
    """A target, with nothing left to inherit or detect."""

    name: str
    description: str
    triple: str
    cpu: Name
    features: tuple[Name, ...]
    toolchain: ToolchainSection
    emulator: EmulatorSection
    clock_mhz: _Megahertz | None = None
    cores: _Cores | None = None
    caches: CacheSection = CacheSection()
    memory: MemorySection = MemorySection()
    gpu: GpuSection | None = None

    @property
    def target(self) -> Triple:
        return parse_triple(self.triple)

    @property
    def architecture(self) -> Architecture:
        return self.target.architecture

    @property
    def abi(self) -> Abi:
        arch, ending = self.architecture, self.target.ending
        soft = ending == "eabi" or SOFT_FLOAT in self.features
        return (arch.soft_float if soft else None) or arch.hard_float

    @property
    def hard_float_abi(self) -> bool:
        return self.abi is self.architecture.hard_float

    def describe_target(self) -> str:
        gpu = f", {self.gpu.arch}" if self.gpu else ""
        return f"{self.name} ({self.triple}, {self.cpu}{gpu})"

    @property
    def has_own_runtime(self) -> bool:
        """Whether deploykit's agent, runner and SDK run its models. They have no CUDA."""
        return self.gpu is None

    def require_own_runtime(self, verb: str) -> None:
        if not self.has_own_runtime:
            raise InputError(
                f"{verb} needs deploykit's own runtime, which has no CUDA, and {self.name} is for "
                "a GPU",
                "On the board, use TVM's runtime and its rpc_server; see docs/gpus.md.",
            )

    def has_same_code_as(self, other: "Profile") -> bool:
        return all(
            getattr(self, key) == getattr(other, key)
            for key in ("triple", "cpu", "features", "gpu")
        )
