"""Looks for the cheapest quantized model that meets a goal."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx

from deploykit.frontend.half_sums import with_half_sums_marked
from deploykit.profile.schema import Profile
from deploykit.quantization.effort import Effort
from deploykit.quantization.halves import HalfLayers, in_float16
from deploykit.quantization.layers import Layers, Precisions
from deploykit.quantization.low_bit import (
    LowBitLayers,
    has_room_for_switches,
    in_blocks,
    switches_for,
    with_switches,
)
from deploykit.quantization.qdq import in_qdq_form
from deploykit.quantization.widening import Attempt, Noises, Search
from deploykit.reference.rounding import nudged
from deploykit.support import progress
from deploykit.workflows.evaluation.calibrating import Calibration
from deploykit.workflows.evaluation.goals import Criterion, Goal
from deploykit.workflows.evaluation.trials import Judgement, Run, Trials


@dataclass(frozen=True)
class Candidate:
    layers: Layers
    precisions: Precisions
    model: onnx.ModelProto
    judgement: Judgement
    criteria: list[Criterion]

    @property
    def shortfall(self) -> str | None:
        missed = [each for each in self.criteria if each.excess > 1]
        return max(missed, key=lambda each: each.excess).shortfall if missed else None


def meet(
    goal: Goal, calibration: Calibration, trials: Trials, profile: Profile
) -> tuple[Candidate, Candidate]:
    """The model unwidened. And the cheapest found that meets the goal, or the nearest."""

    def judged(layers: Layers, precisions: Precisions | None = None) -> Candidate:
        precisions = precisions or {layer: layers.choices(layer)[0] for layer in layers.layers}
        model = stand_in = _as_run(layers, precisions)
        if isinstance(layers, HalfLayers):
            model = in_float16(layers, precisions)
        judgement = trials.judge(trials.load(stand_in), trials.judged)
        return Candidate(layers, precisions, model, judgement, goal.criteria(judgement))

    with progress.step("Trying it with no layer widened"):
        int8 = judged(calibration.layers)
        if int8.shortfall and (roomier := calibration.with_rare_values()):
            int8 = judged(roomier)
    if not int8.shortfall or goal.is_beyond_float:
        return int8, int8
    layers, probes = int8.layers, trials.probes(int8.judgement)
    load = _loader(layers, trials)

    def probe(precisions: Precisions) -> Noises:
        judgement = trials.judge(load(precisions), probes, is_probe=True)
        return {each.key: each.noise for each in goal.criteria(judgement)}

    def attempt(precisions: Precisions) -> Attempt:
        return _attempt(precisions, goal.criteria(trials.judge(load(precisions), trials.judged)))

    shapes = calibration.survey.shapes
    if isinstance(layers, HalfLayers | LowBitLayers):
        effort: Callable[[Precisions], float] = layers.cost
    else:
        effort = Effort(layers, shapes, profile)
    found = Search(layers, effort, probe, attempt).widen(_attempt(int8.precisions, int8.criteria))
    return int8, judged(layers, found.precisions)


def _attempt(precisions: Precisions, criteria: list[Criterion]) -> Attempt:
    return Attempt(precisions, {each.key: each.excess for each in criteria})


def _loader(layers: Layers, trials: Trials) -> Callable[[Precisions], Run]:
    """Loading a language model takes far longer than a probe, so one holds every choice."""
    if not isinstance(layers, LowBitLayers) or not has_room_for_switches(layers):
        return lambda precisions: trials.load(_as_run(layers, precisions))
    with progress.step("Rounding each layer to 4 and to 8 bits"):
        run = trials.load(with_switches(layers))

    def load(precisions: Precisions) -> Run:
        switches = switches_for(layers, precisions)
        return lambda inputs: run({**inputs, **switches})

    return load


def _as_run(layers: Layers, precisions: Precisions) -> onnx.ModelProto:
    """A model that rounds in ONNX Runtime as the written one does on a device."""
    if isinstance(layers, HalfLayers):
        return nudged(with_half_sums_marked(in_float16(layers, precisions)), 1)
    if isinstance(layers, LowBitLayers):
        return in_blocks(layers, precisions)
    return in_qdq_form(layers, precisions)
