"""Has a model's own runtime vouch for our translation of it, operator by operator.

The float64 evaluation and the rounding noise come from the translation. If that were wrong, they
would excuse a device that is wrong in the same way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.tensors import Array, Tensors, is_float
from deploykit.frontend.analysis import coarsest_floats, is_quantized
from deploykit.frontend.preparation import Graph
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.translated import EXACT, OwnRuntime, Translated, is_marked
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.inner_values import run_watching
from deploykit.reference.interpreter import Compute, Operands, Step
from deploykit.reference.rounding import local_noise
from deploykit.reference.sensitivity import Key, allowances
from deploykit.workflows.judging.comparison import (
    ROUNDING_ROOM,
    Tolerance,
    compare,
    compare_within_noise,
)

# Steps from the float result. No rounding in fixed point is that far off.
_WRAPPED = 8


class TranslationInFloat64(Float64Reference):
    """What the format defines to the bit, as quantizing an input, keeps its own precision."""

    def compute(self, step: Step, operands: Operands) -> list[Array]:
        if is_marked(step.node, EXACT):
            return self.interpreter.compute(step, operands)
        return super().compute(step, operands)


@dataclass(frozen=True)
class Departures:
    """Results in which a translation and its own runtime differ, by whose fault that is."""

    mistranslated: str | None = None
    """The first that is ours."""
    overflowed: Sequence[str] = ()


def vouch(
    source: Translated, graph: Graph, float64: Float64Reference, inputs: Tensors
) -> Departures:
    theirs = source.runtime.values(inputs)
    overflowed = []
    for name, ours in _departures(source.model, graph, float64, inputs, theirs).items():
        if not _has_overflowed(source.runtime, name, inputs, ours, theirs[name]):
            return Departures(mistranslated=name)
        overflowed.append(name)
    return Departures(overflowed=overflowed)


def _has_overflowed(
    runtime: OwnRuntime, name: str, inputs: Tensors, ours: Array, theirs: Array
) -> bool:
    """Whether, wherever the two differ, the runtime's own float kernel sides with us."""
    try:
        meant = runtime.by_floats(name, inputs)
    except ReferenceFailure:
        return False
    if not meant.shape == ours.shape == theirs.shape:
        return False
    differs = ours != theirs
    # A float result is of operands that were rounded to bytes.
    step = np.abs(meant).max() / 64 if is_float(ours.dtype.name) else 1
    our_errors, their_errors = (np.abs(side - meant)[differs] for side in (ours, theirs))
    return bool(our_errors.max() <= step and their_errors.max() > _WRAPPED * step)


def _departures(
    model: onnx.ModelProto,
    graph: Graph,
    float64: Float64Reference,
    inputs: Tensors,
    theirs: Tensors,
) -> Tensors:
    """What the translation gives for each of `theirs` that it misses, from the values before it."""
    precisions = coarsest_floats(graph, list(theirs))

    def evaluate(compute: Compute | None) -> Tensors:
        return run_watching(float64.interpreter, inputs, theirs, True, compute, forced=theirs)[1]

    def keyed(compute: Compute) -> Mapping[Key, Array]:
        return {("inner", name): array for name, array in evaluate(compute).items()}

    def limits(name: str) -> tuple[float, float]:
        rtol, atol = Tolerance().resolve(theirs[name], precisions.get(name))
        return ROUNDING_ROOM * rtol, ROUNDING_ROOM * atol

    def agrees(name: str, ours: Array, allowance: Array | None = None) -> bool:
        return compare(("", ""), ours, theirs[name], *limits(name), allowance).passed

    plain = evaluate(None)
    suspects: Sequence[str] = [name for name, array in plain.items() if not agrees(name, array)]
    if not suspects:
        return {}
    wide = evaluate(float64.compute)
    with np.errstate(over="ignore"):
        exact = {("inner", name): wide[name].astype(plain[name].dtype) for name in suspects}
    suspects = [name for name in suspects if not agrees(name, exact["inner", name])]
    if suspects and is_quantized(graph):
        (noise,) = local_noise(model, [(inputs, {name: theirs[name] for name in plain})], True)
        suspects = [
            name
            for name in suspects
            if not compare_within_noise(
                ("", ""), plain[name], theirs[name], limits(name), noise[name]
            ).passed
        ]
    spread = allowances(float64, keyed, exact) if suspects else {}
    return {n: plain[n] for n in suspects if not agrees(n, exact["inner", n], spread["inner", n])}
