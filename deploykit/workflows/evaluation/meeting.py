"""Looks for the cheapest quantized model that meets a goal."""

from dataclasses import dataclass

import onnx

from deploykit.profile.schema import Profile
from deploykit.quantization.effort import Effort
from deploykit.quantization.layers import Layers, Precision, Precisions
from deploykit.quantization.qdq import in_qdq_form
from deploykit.quantization.widening import Attempt, Noises, Search
from deploykit.support import progress
from deploykit.workflows.evaluation.calibrating import Calibration
from deploykit.workflows.evaluation.goals import Criterion, Goal
from deploykit.workflows.evaluation.trials import Judgement, Trials


@dataclass(frozen=True)
class Candidate:
    layers: Layers
    precisions: Precisions
    model: onnx.ModelProto
    judgement: Judgement
    criteria: list[Criterion]

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.precisions, {each.key: each.excess for each in self.criteria})

    @property
    def shortfall(self) -> str | None:
        missed = [each for each in self.criteria if each.excess > 1]
        return max(missed, key=lambda each: each.excess).shortfall if missed else None


def meet(
    goal: Goal, calibration: Calibration, trials: Trials, profile: Profile
) -> tuple[Candidate, Candidate]:
    """The model in int8 throughout. And the cheapest found that meets the goal, or the nearest."""

    def judged(layers: Layers, precisions: Precisions | None = None) -> Candidate:
        precisions = precisions or dict.fromkeys(layers.layers, Precision.INT8)
        model = in_qdq_form(layers, precisions)
        judgement = trials.judge(model, trials.judged)
        return Candidate(layers, precisions, model, judgement, goal.criteria(judgement))

    with progress.step("Trying int8 throughout"):
        int8 = judged(calibration.layers)
        if int8.shortfall and (roomier := calibration.with_rare_values()):
            int8 = judged(roomier)
    if not int8.shortfall or goal.is_beyond_float:
        return int8, int8
    layers, probes = int8.layers, trials.probes(int8.judgement)

    def probe(precisions: Precisions) -> Noises:
        judgement = trials.judge(in_qdq_form(layers, precisions), probes, is_probe=True)
        return {each.key: each.noise for each in goal.criteria(judgement)}

    effort = Effort(layers, calibration.survey.shapes, profile)
    search = Search(layers, effort, probe, lambda each: judged(layers, each).attempt)
    return int8, judged(layers, search.widen(int8.attempt).precisions)
