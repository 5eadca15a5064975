"""Stores a model's initial state in its bundle, and a short stream that tests how it is carried.

In the stream's two files, a tensor is named STEP/NAME.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from deploykit.data.params import read_params, write_params
from deploykit.data.state import zero_state
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.formats import Source
from deploykit.frontend.preparation import Graph
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.variables import variables_of
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.streams import (
    ListedStream,
    reference_outputs,
    varied_stream,
    with_fresh_rows,
)
from deploykit.workflows.shared.cases import Case, input_rules
from deploykit.workflows.suites.recording import as_self_test
from deploykit.workflows.suites.stream_rounding import StreamJudge, largest_noise
from deploykit.workflows.suites.suite import Suite

_MOST_STEPS, _FEWEST_STEPS = 8, 3
# Of inputs and outputs together, which go to the device with every release.
_STREAM_BYTES = 2**18
_FILLING_BYTES, _MOST_FILLING_STEPS = 2**20, 200


def short_stream(manifest: Manifest, suite: Suite, is_recorded: bool = False) -> ListedStream:
    """It goes on after any window has filled, unless that is too much for a bundle to record."""
    first = suite.cases[0]
    size = sum(array.nbytes for array in (*first.inputs.values(), *first.reference.values()))
    steps = min(max(_STREAM_BYTES // max(size, 1), _FEWEST_STEPS), _MOST_STEPS)
    filling = max(manifest.fill_steps - 1, 0)
    if is_recorded:
        filling = min(filling, _FILLING_BYTES // max(size, 1), _MOST_FILLING_STEPS)
    stream = varied_stream(first.inputs, input_rules(manifest), filling + steps)
    cases = [first, *(case for case in suite.cases[1:] if not case.searched)]
    pools = {
        name: np.concatenate([case.inputs[name].ravel() for case in cases])
        for name in (*manifest.options.slide, *manifest.steps.sounds)
    }
    return with_fresh_rows(stream, pools)


def record_state(
    draft: Path, manifest: Manifest, graph: Graph, suite: Suite, source: Source | None
) -> Manifest:
    """Returns the manifest that describes the files. With no `source`, there is no stream."""
    manifest = manifest.model_copy(update={"stream_steps": 0, "stream_noise": {}})
    if not manifest.state:
        return manifest
    initial = {**zero_state(manifest.state, manifest.inputs, {}), **variables_of(graph)}
    write_params(draft / folder.STATE, {s.input: initial[s.input] for s in manifest.state})
    if source is None or not suite.reference:
        return manifest
    stream = short_stream(manifest, suite, is_recorded=True)
    try:
        answers = list(reference_outputs(source, manifest.output_names, stream))
    except ReferenceFailure:
        return manifest
    growing = {state.output for state in manifest.state if state.grows}
    judge = StreamJudge(source, stream, manifest, graph) if suite.judge else None
    # One allowance serves every step, so a few of a long stream are enough to measure it.
    judged = np.linspace(0, len(stream) - 1, _MOST_STEPS).round()
    outputs, noises = [], []
    for number, (inputs, answer) in enumerate(zip(stream, answers, strict=True)):
        expected = {name: array for name, array in answer.items() if name not in growing}
        case = Case(stream.name_of(number), inputs, expected or answer)
        if judge and number in judged:
            case = judge.settled(number, case, lambda found: bool(found.noise))
        elif judge and not judge.is_quantized:
            # The reference's own error, as in a small sigmoid, is each step's own.
            case = judge.settled(number, case, lambda _: True)
        recorded, noise, _ = as_self_test(case, manifest)
        outputs.append(recorded)
        noises.append(noise)
    write_params(draft / folder.STREAM_INPUTS, _by_step(stream))
    write_params(draft / folder.STREAM_OUTPUTS, _by_step(outputs))
    update = {"stream_steps": len(stream), "stream_noise": largest_noise(noises)}
    return manifest.model_copy(update=update)


def recorded_stream(bundle: Bundle) -> list[Case]:
    """Its steps, if it has one."""
    manifest = bundle.manifest
    if not manifest.stream_steps:
        return []
    sides = []
    for file in (folder.STREAM_INPUTS, folder.STREAM_OUTPUTS):
        steps: list[dict[str, Array]] = [{} for _ in range(manifest.stream_steps)]
        for key, array in read_params(bundle.path / file).items():
            number, name = key.split("/", 1)
            steps[int(number)][name] = array
        sides.append(steps)
    return [
        Case(f"step {number}", inputs, outputs, noise=manifest.stream_noise)
        for number, (inputs, outputs) in enumerate(zip(*sides, strict=True))
    ]


def _by_step(steps: Sequence[Tensors]) -> Tensors:
    return {f"{k}/{name}": array for k, step in enumerate(steps) for name, array in step.items()}
