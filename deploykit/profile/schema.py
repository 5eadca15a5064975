"""The profile format, and the resolved profile that everything else derives from."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from deploykit.profile.architectures import Architecture, Triple, parse_triple

FORMAT_VERSION = 1
NATIVE = "native"

Name = Annotated[str, Field(pattern=r"^[\w.+-]+$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


class ToolchainSection(_Section):
    kind: Literal["zig"] = "zig"


class EmulatorSection(_Section):
    program: str | None = None
    cpu: str | None = None


def _signed_features(value: object) -> object:
    """Accepts a list or LLVM's comma form, and reads a bare name as switched on."""
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError("write a list of names, such as [+neon, -vfp4]")
    names = [name for item in items for name in re.split(r"[,\s]+", item.lower()) if name]
    return [name if name[0] in "+-" else f"+{name}" for name in names]


def _section_or(key: str) -> BeforeValidator:
    """Lets `section: text` stand for `section: {key: text}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value or {})


class ProfileFile(_Section):
    """One YAML file, before `extends` is applied."""

    version: Literal[1] = 1
    extends: str | None = None
    description: str | None = None
    triple: str | None = None
    cpu: str | None = None
    features: Annotated[tuple[Name, ...], BeforeValidator(_signed_features)] = ()
    toolchain: Annotated[ToolchainSection, _section_or("kind")] = ToolchainSection()
    emulator: Annotated[EmulatorSection, _section_or("program")] = EmulatorSection()


class Profile(_Section):
    """A target, with nothing left to inherit or detect."""

    name: str
    description: str
    triple: str
    cpu: Name
    features: tuple[Name, ...]
    toolchain: ToolchainSection
    emulator: EmulatorSection

    @property
    def target(self) -> Triple:
        return parse_triple(self.triple)

    @property
    def architecture(self) -> Architecture:
        return self.target.architecture

    def describe_target(self) -> str:
        return f"{self.name} ({self.triple}, {self.cpu})"

    def has_same_code_as(self, other: "Profile") -> bool:
        return (self.triple, self.cpu, self.features) == (other.triple, other.cpu, other.features)
