"""What a model costs on a target, for the table of `quantize`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from deploykit.compiler.driver import plan_only
from deploykit.data.datasets import Samples
from deploykit.device.selection import DeviceRequest, reached
from deploykit.errors import InputError
from deploykit.package.bundle.folder import Bundle
from deploykit.package.recompiling import job_of
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.bundles.subjects import counted
from deploykit.workflows.options import CompileOptions
from deploykit.workflows.results.quantize import Figures
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.shared.programs import program_of

_SAMPLES, _SAMPLE_SECONDS = 5, 0.005
_NOTABLY_MORE = 1.1


@dataclass(frozen=True)
class Costs:
    ram_bytes: int | None = None
    instructions: int | None = None
    latency_ms: float | None = None


def costs_of(
    model: onnx.ModelProto, name: str, samples: Samples, profile: Profile | None, notes: list[str]
) -> Costs:
    """On the first sample. What cannot be measured is None, and goes into `notes`."""
    states = samples.rules.states
    first = samples.rules.afresh(next(iter(samples)))
    # An empty input, as a decoder's past is, cannot be fixed.
    stays_free = any(state.grows for state in states) or not all(a.size for a in first.values())
    fixed = {} if stays_free else {n: array.shape for n, array in first.items() if array.ndim}
    prepared = {*samples.rules.frames, *samples.rules.sounds}
    fixed = {name: shape for name, shape in fixed.items() if name not in prepared}
    options: CompileOptions = {"shapes": fixed, "state": {s.input: s.output for s in states}}
    ram = instructions = latency = None
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        path = Path(scratch, name)
        path.write_bytes(model.SerializeToString())
        try:
            with temporary_bundle(path, profile or load_profile("host"), options, first) as made:
                if profile:
                    instructions, _ = counted(made.bundle, made.cases[0], DeviceRequest(), notes)
                else:
                    latency = _latency_ms(made.bundle, made.cases[0])
                ram = plan_only(job_of(made.bundle)).workspace_bytes
        except InputError as refusal:
            cause = refusal.message.partition(": ")[2] or refusal.message
            notes.append(f"Some costs were not measured: {cause}")
    return Costs(ram, instructions, latency)


def _latency_ms(bundle: Bundle, case: Case) -> float:
    """The quickest of a few samples, which other work on this machine disturbs the least."""
    with reached(bundle.manifest.profile, DeviceRequest()) as device, device.open() as session:
        session.use_threads(1)
        model = session.load(program_of(bundle))
        model.set_inputs(case.inputs)
        once = max(model.time(1, 1)[0], 1e-6)
        return 1000 * min(model.time(max(1, int(_SAMPLE_SECONDS / once)), _SAMPLES))


def dearer_than_float(before: Figures, after: Figures) -> list[str]:
    pairs = {
        "instructions": (before.instructions, after.instructions),
        "time": (before.latency_ms, after.latency_ms),
        "RAM": (before.ram_bytes, after.ram_bytes),
    }
    dearer = [
        f"{new / old:.1f} times the {name}"
        for name, (old, new) in pairs.items()
        if old and new and new > _NOTABLY_MORE * old
    ]
    return [f"It takes {' and '.join(dearer)} of the float model."] if dearer else []
