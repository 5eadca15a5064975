"""Judges a kernel's results against the host twin's or the reference's, given the same inputs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from deploykit.data.noise import ChannelNoise
from deploykit.data.tensors import Array, Tensors, is_float
from deploykit.frontend.analysis import coarsest, is_quantized, rounds
from deploykit.frontend.pieces import Cutter, Piece, specs_of
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.onnx_runtimes import Reference
from deploykit.reference.rounding import rounding_noise
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.diagnosis.walk import Step
from deploykit.workflows.judging.comparison import (
    Tolerance,
    compare_within_noise,
    excess,
    severity,
)


@dataclass(frozen=True)
class Finding:
    actual: list[Array]
    expected: list[Array]
    severity: float
    """The worst error, as a multiple of what rounding explains."""
    error: float
    own_error: float


class Values:
    """Follows the ONNX values that a side's kernels make, and the piece of graph behind each."""

    def __init__(self, setup: Setup, inputs: Tensors) -> None:
        self.cutter, self.known = Cutter(setup.graph), dict(inputs)
        self._pieces = setup.description.pieces(setup.graph)
        self._last_use = {n: i for i, p in enumerate(self._pieces) if p for n in p.inputs}

    def advance(
        self, step: Step, results: Sequence[Array]
    ) -> tuple[Piece | None, Tensors, Tensors]:
        """The step's piece, with its inputs and outputs in ONNX's axis order."""
        piece = self._pieces[step.position]
        given = {name: self.known[name] for name in piece.inputs} if piece else {}
        made = {
            value.spec.name: np.asarray(array.transpose(np.argsort(value.order)), order="C")
            for value, array in zip(step.origin.results, results, strict=True)
            if value and piece and value.spec.name in piece.outputs
        }
        if piece:
            merged = self.known | made
            self.known = {
                n: a for n, a in merged.items() if self._last_use.get(n, -1) > step.position
            }
        return piece, given, made


class TwinJudge:
    def __init__(self, setup: Setup) -> None:
        self._precision, self._quantized = _precision(setup), is_quantized(setup.graph)

    def __call__(self, step: Step) -> Finding:
        same = all(np.array_equal(o.on_device, o.on_host) for o in step.operands)
        expected = (
            step.on_host if same else step.on_host_given([o.on_device for o in step.operands])
        )
        reads_floats = any(is_float(o.on_host.dtype.name) for o in step.operands)
        severities = [
            severity(
                a,
                e,
                self._precision,
                self._quantized or (reads_floats and not is_float(e.dtype.name)),
            )
            for a, e in zip(step.on_device, expected, strict=True)
        ]
        errors = (largest_share(step.on_device, other) for other in (step.on_host, expected))
        return Finding(step.on_device, expected, max(severities), *errors)


class ReferenceJudge:
    """Needs the source weights."""

    def __init__(self, setup: Setup, inputs: Tensors) -> None:
        assert setup.model is not None
        self._weights, self._precision = setup.model.weights, _precision(setup)
        self._own = dict(inputs)

    def __call__(
        self, values: Values, piece: Piece, given: Tensors, made: Tensors
    ) -> Finding | None:
        """None if the reference cannot run this piece."""
        specs = [s.with_free_sizes() for s in specs_of(given)]
        model = values.cutter.model(piece, specs, self._weights)
        try:
            reference = Reference(model, piece.outputs)
            expected = reference.run(given)
            untouched = reference.run({name: self._own.get(name, a) for name, a in given.items()})
        except ReferenceFailure:
            return None
        self._own = {n: a for n, a in (self._own | untouched).items() if n in values.known}
        actual, wanted, alone = (
            [side[n] for n in piece.outputs] for side in (made, expected, untouched)
        )
        pairs = list(zip(piece.outputs, actual, wanted, strict=True))
        severities = {n: severity(a, e, self._precision, False) for n, a, e in pairs}
        if max(severities.values()) > 1:
            # It may be the reference that is off.
            with suppress(ReferenceFailure), np.errstate(over="ignore"):
                exact = Float64Reference(model, piece.outputs).run(given)
                for name, a, e in pairs:
                    by_float64 = severity(a, exact[name].astype(e.dtype), self._precision, False)
                    severities[name] = min(severities[name], by_float64)
        if max(severities.values()) > 1 and any(map(rounds, piece.nodes)):
            (noises,) = rounding_noise(model, [(given, expected)])
            for name, a, e in pairs:
                limits, noise = (
                    Tolerance().resolve(e, self._precision),
                    noises.get(name, ChannelNoise(0, 0)),
                )
                if compare_within_noise(("", ""), a, e, limits, noise).passed:
                    severities[name] = 0
        errors = (largest_share(actual, other) for other in (alone, wanted))
        return Finding(actual, wanted, max(severities.values()), *errors)


def _precision(setup: Setup) -> str:
    return coarsest("float64", *setup.bundle.manifest.precisions.values())


def largest_share(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    def share(a: Array, e: Array) -> float:
        if (a.shape, a.dtype) != (e.shape, e.dtype):
            return math.inf
        sizes = np.abs(e.astype(float))
        return float(excess(a, e, 0, sizes[np.isfinite(sizes)].max(initial=0) or 1).max(initial=0))

    return max(map(share, actual, expected))
