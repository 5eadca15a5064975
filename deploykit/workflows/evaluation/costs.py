"""What a model costs on a target, for the table of `quantize`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from deploykit.data.datasets import Samples
from deploykit.device.selection import DeviceRequest
from deploykit.errors import InputError
from deploykit.package.aot import StaticModel, plan_of
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.workflows.options import CompileOptions
from deploykit.workflows.shared.compilation import compiled_for_now
from deploykit.workflows.shared.subjects import counted


@dataclass(frozen=True)
class Costs:
    ram_bytes: int | None = None
    instructions: int | None = None


def costs_of(
    model: onnx.ModelProto, name: str, samples: Samples, profile: Profile | None, notes: list[str]
) -> Costs:
    """On the first sample. What cannot be measured is None, and goes into `notes`."""
    states = samples.rules.states
    first = samples.rules.afresh(next(iter(samples)))
    growing = {state.input for state in states if state.grows}
    fixed = {} if growing else {n: array.shape for n, array in first.items() if array.ndim}
    options: CompileOptions = {"shapes": fixed, "state": {s.input: s.output for s in states}}
    ram = instructions = None
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        path = Path(scratch, name)
        path.write_bytes(model.SerializeToString())
        try:
            with compiled_for_now(path, profile or load_profile("host"), options, first) as made:
                if profile:
                    instructions = counted(made.bundle, made.cases[0], DeviceRequest(), notes)
                ram = plan_of(StaticModel.of_bundle(made.bundle)).workspace_bytes
        except InputError as refusal:
            cause = refusal.message.partition(": ")[2] or refusal.message
            notes.append(f"Some costs were not measured: {cause}")
    return Costs(ram, instructions)
