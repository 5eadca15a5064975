"""What `export`, `deploy` and `params` return."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ExportResult:
    profile: str
    folder: Path
    name: str
    """Of the library, the CMake package and the pkg-config file."""
    library: Path
    header: Path
    library_bytes: int
    workspace_bytes: int | None
    """With `aot`, as are the next two."""
    flash_bytes: int | None = None
    """What linking it adds to a stripped program."""
    ram_bytes: int | None = None
    """The workspace, inputs, outputs and one state."""
    notes: tuple[str, ...] = ()
    package: Path | None = None
    """What to install, if one was asked for. `library` and `header` are then names inside it."""


@dataclass(frozen=True)
class ReleaseSummary:
    """None is what the release does not record."""

    name: str
    model: str | None
    label: str | None
    date: str | None
    """When it was deployed, in UTC."""


@dataclass(frozen=True)
class DeployResult:
    passed: bool
    summary: str
    device: str
    folder: str
    current: str | None
    before: str | None
    releases: tuple[str, ...]
    sent: tuple[str, ...]
    sent_bytes: int
    error_status: int | None = None
    """In a table: the exit status of the error that stopped this device, if one did.
    `summary` then says what state it left, and the fields that could not be read are empty."""
    details: tuple[ReleaseSummary, ...] = ()
    """Of each of `releases`."""
    is_held_back: bool = False
    """It passed its test, and was not switched because another device did not."""


@dataclass(frozen=True)
class DeployTable:
    """Several devices, in the order in which they were named."""

    results: tuple[DeployResult, ...]
    passed: bool
    advice: str = ""
    """Unless all passed: where that leaves the devices."""

    @property
    def exit_status(self) -> int:
        """The gravest of the devices'."""
        return max(result.error_status or int(not result.passed) for result in self.results)


@dataclass(frozen=True)
class WeightSummary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None
    max: float | None
    """Of the finite values."""
    nans: int
    infinities: int
    looks_swapped: bool


@dataclass(frozen=True)
class ParamsResult:
    path: Path
    bytes: int
    weights: tuple[WeightSummary, ...]
