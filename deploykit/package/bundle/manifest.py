"""manifest.json: what a bundle holds and how it was made."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import pydantic

from deploykit.compiler.calls import KernelCall
from deploykit.data.noise import ChannelNoise
from deploykit.data.slides import Slide
from deploykit.data.state import State
from deploykit.data.steps import Steps
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError
from deploykit.profile.schema import Profile
from deploykit.support.files import check_readable
from deploykit.support.formats import check_version

FORMAT_VERSION = 2
"""From 2 on, `host/` holds the source weights. The files for the device are the same."""
MAX_BYTES = 64 * 2**20
REBUILD_HINT = "Copy the bundle again, or rebuild it with 'deploykit build'."


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class BuildOptions(_Record):
    shapes: dict[str, tuple[int, ...]] = {}
    max_shapes: dict[str, tuple[int, ...]] = {}
    """Of inputs, or of values whose sizes depend on the data."""
    state: dict[str, str] = {}
    """The output that feeds each input."""
    slide: dict[str, Slide] = {}
    disabled_passes: tuple[str, ...] = ()
    choices: dict[str, dict[str, int]] = {}
    """From the tuning records, by site."""


class Manifest(_Record):
    format_version: Literal[1, 2] = 2
    model: str
    model_sha256: str = ""
    """Of that file. Empty if the weights are another's."""
    profile: Profile
    versions: dict[str, str]
    source_digest: str = ""
    """Identifies the release of deploykit that compiled its code."""
    options: BuildOptions
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    index_limits: dict[str, int]
    """Inputs that index a table, and that table's length."""
    max_sizes: dict[str, int]
    """The largest size that a symbolic dimension may take."""
    likely_sizes: tuple[dict[str, int], ...] = ()
    """For each generated case, sizes of the symbolic dimensions at which the tensors fit."""
    frozen_inputs: dict[str, str] = {}
    """The digest of each input that --const made part of the code."""
    input_aliases: dict[str, str] = {}
    """The input that each other name stands for, as a TFLite tensor's does for its signature's."""
    precisions: dict[str, str]
    """The least precise floating-point type on the way to each output."""
    classes: dict[str, tuple[int | str, ...]] = {}
    """By output: the class of each column of scores, or the name that each number stands for."""
    steps: Steps = Steps()
    """What a pipeline takes and gives."""
    kernels: tuple[KernelCall, ...]
    """In order of execution, and then those inside branches and loops."""
    reference: str | None
    """What computed the recorded outputs. None if nothing could, and none are recorded."""
    rounding_noise: dict[str, ChannelNoise] = {}
    """Of the outputs in `test/`, if the model is quantized or magnifies rounding."""
    is_integer_only: bool = False
    """Whether floats are only converted, so that every CPU gives the same bits."""
    by_float64: tuple[str, ...] = ()
    """The outputs in `test/` that a float64 evaluation gave, since the reference may be off."""
    by_twin: tuple[str, ...] = ()
    """Those that the host twin gave: the choices of a quantized pipeline."""
    unexercised: tuple[str, ...] | None = None
    """What the case in `test/` alone leaves out. None if that was not measured."""
    data_dependence: tuple[str, ...] | None = None
    """If that case was generated, what its values decide of the work. None if that is unknown."""
    state: tuple[State, ...] = ()
    fill_steps: int = 0
    """How many runs fill its sliding windows. 0 if it has none."""
    stream_steps: int = 0
    """Of the stream in `test/`."""
    stream_noise: dict[str, ChannelNoise] = {}
    """As `rounding_noise`, for every step of that stream."""
    files: dict[str, str] = {}
    """SHA-256 by path."""
    loaded_sha256: str = ""
    """Of the parts of model.so that are loaded, by which it is known once it has been stripped."""

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    @property
    def argument_names(self) -> list[str]:
        """Of what `main` takes before its weights: the inputs, and then any variables."""
        variables = [state for state in self.state if state.input_index >= len(self.inputs)]
        return [*self.input_names, *(state.input for state in variables)]

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]


def write_manifest(path: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    path.write_text(json.dumps({**fields, "checksum": _checksum(fields)}, indent=1) + "\n")


def read_manifest(path: Path) -> Manifest:
    check_readable(path, "bundle's manifest", MAX_BYTES)
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: the manifest is damaged: {error}", REBUILD_HINT) from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    check_version(path, version, FORMAT_VERSION)
    if version is None or fields.pop("checksum", None) != _checksum(fields):
        raise InputError(f"{path}: the manifest is damaged: its checksum is wrong", REBUILD_HINT)
    try:
        return Manifest.model_validate(fields)
    except pydantic.ValidationError as error:
        raise InputError(f"{path}: the manifest is damaged: {error}", REBUILD_HINT) from error


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values, not the text, so that a change of line endings does no harm."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
