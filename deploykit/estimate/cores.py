"""The files that describe cores, and finding a profile's. docs/estimates.md explains each key."""

import functools
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, model_validator

from deploykit.estimate.instructions.operation import KINDS
from deploykit.profile.schema import Profile

_FOLDER = Path(__file__).with_name("core_files")
ISSUE = "issue"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Sourced(_Section):
    source: str
    """Keys of the file's `sources`, or `guess`, or `fitted`."""


class Peak(_Sourced):
    """Multiply-adds a cycle."""

    int8: float
    float32: float | None


class Issue(_Sourced):
    width: int
    lookahead: int = Field(0, le=100)
    """Cycles by which issue may run ahead of an instruction that waits. 0 is in order."""
    units: dict[str, int] = {}


class Timing(_Sourced):
    uses: tuple[str, ...] = Field((), max_length=8)
    wide: tuple[str, ...] | None = Field(None, max_length=8)
    """What it uses in place of those, on more than 64 bits."""
    cycles: int = 1
    """For which it holds them, for each so many `bytes` of its data if that is given."""
    bytes: int = 0
    latency: int = Field(1, ge=1, le=100)
    accumulate: int | None = None
    """The latency from its accumulator to its result, if that is less."""
    late: int = 0
    """Cycles after its start at which it needs a value to store or a condition to branch on."""


class Branches(_Sourced):
    taken: int
    """Cycles from a taken branch to the next instruction."""
    mispredicted: int
    history_bits: int = Field(0, le=12)


class Caches(_Sourced):
    line_bytes: Literal[32, 64]
    l1_ways: int
    l2_cycles: int
    l3_cycles: int = 40
    """What a hit there takes, beyond one in the first level."""


class Misses(_Sourced):
    outstanding: int = Field(ge=1, le=64)
    """Lines that can be on their way at once, for loads and prefetches."""
    stores: int = Field(1, ge=1, le=64)
    """The same, for stores."""
    fill_cycles: int = 0
    """What the core loses as each line enters the first level."""
    overlap: int
    """Cycles for which the core goes on after a load has missed."""


class Prefetcher(_Sourced):
    streams: int = Field(ge=0, le=32)
    lines_ahead: int = 0
    longest_stride: int = 0
    """In lines."""


class Board(_Sourced):
    clock_mhz: float
    l1_kb: int
    l2_kb: int = 0
    l3_kb: int = 0
    latency_ns: float
    bandwidth_mb_s: float


class Core(_Section):
    name: str
    title: str
    instruction_set: Literal["aarch64", "arm", "mips", "powerpc", "riscv"]
    cpus: tuple[str, ...]
    """LLVM's names. A generic one is followed by a slash and the CPU that QEMU emulates."""
    lacks: tuple[str, ...] = ()
    """Features with which a profile stands for some other core."""
    sources: dict[str, str]
    peak: Peak
    issue: Issue
    branches: Branches
    caches: Caches
    misses: Misses
    prefetcher: Prefetcher
    typical: Board
    """For what a profile does not say."""
    timings: dict[str, Timing]

    @model_validator(mode="after")
    def _check_names(self) -> "Core":
        for kind, timing in self.timings.items():
            if kind not in KINDS:
                raise ValueError(f"{kind} is not a kind of instruction")
            if unknown := {*timing.uses, *(timing.wide or ())} - {*self.units}:
                raise ValueError(f"{kind} uses {unknown}, which the core does not have")
        return self

    @property
    def units(self) -> dict[str, int]:
        """How many it has of each. The slots of issue come first."""
        return {ISSUE: self.issue.width, **self.issue.units}

    def timing(self, kind: str) -> Timing:
        similar = KINDS[kind]
        return self.timings[kind] if kind in self.timings or not similar else self.timing(similar)


@functools.cache
def all_cores() -> dict[str, Core]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return {
        path.stem: Core(name=path.stem, **yaml.load(path.read_bytes(), loader))
        for path in sorted(_FOLDER.glob("*.yaml"))
    }


def find_core(profile: Profile) -> Core | None:
    core = _named_by(profile)
    return None if core is None or profile.gpu or _foreign_features(profile, core) else core


def why_no_core(profile: Profile) -> str:
    core = _named_by(profile)
    if profile.gpu:
        cause = "There is no model of a GPU"
    elif core:
        cause = f"The {core.title} does not have {', '.join(_foreign_features(profile, core))}"
    else:
        cause = f"There is no model of the CPU {profile.cpu}"
    return f"{cause}, so the time on a board is not estimated."


def _named_by(profile: Profile) -> Core | None:
    emulated = (profile.emulator.cpu or "").partition(",")[0].lower()
    names = {profile.cpu, f"{profile.cpu}/{emulated}"}
    return next((core for core in all_cores().values() if names & {*core.cpus}), None)


def _foreign_features(profile: Profile, core: Core) -> list[str]:
    return [feature for feature in core.lacks if f"+{feature}" in profile.features]
