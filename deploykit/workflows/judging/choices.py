"""Judges the outputs that a pipeline chooses: detections, and the best classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from deploykit.data.steps import BOXES, CLASSES, SCORES
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.analysis import coarsest_floats, is_quantized
from deploykit.frontend.half_sums import with_half_sums_marked
from deploykit.frontend.pipeline.decoders.classes import RANKED
from deploykit.frontend.pipeline.decoders.detection import CANDIDATE_BOXES, CANDIDATE_SCORES
from deploykit.frontend.preparation import Graph, Model
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.variables import whole_model
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.candidates import CandidateReference
from deploykit.workflows.judging.comparison import LARGEST_MARGIN, Tolerance, compare
from deploykit.workflows.judging.exactness import has_half_sums
from deploykit.workflows.judging.rankings import (
    Anchors,
    Answer,
    Impossible,
    explain_classes,
    explain_detections,
)
from deploykit.workflows.judging.verdict import (
    DEVICE,
    HOST,
    PUBLISHED,
    REFERENCE,
    check_case,
    failed_pairs,
)
from deploykit.workflows.results.verify import Comparison, OutputCheck
from deploykit.workflows.shared.cases import Case

NEAR_TIE_NOTE = (
    "The sides' lists differ where scores or overlaps are all but tied. Each is one that the "
    "reference's own scores and boxes could give."
)

# The noise is measured on so many of the best, since few may pass, and those by chance not move.
_MEASURED_ROWS = 200


@dataclass(frozen=True)
class Ruling:
    checks: Sequence[OutputCheck] = ()
    is_near_tie: bool = False
    """Whether it passed although the lists differ."""
    needs_noise: bool = False
    """Whether that took the model's own rounding noise, and not only the tolerance."""


class ChoiceJudge:
    """For any other model it has no `names`, and leaves all outputs to the usual rule."""

    def __init__(
        self,
        graph: Graph | None = None,
        weights: Callable[[], Tensors] = dict,
        tolerance: Tolerance | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        self._half_sums = bool(graph and manifest and has_half_sums(manifest, graph))
        self._graph, self._weights, self._tolerance = graph, weights, tolerance or Tolerance()
        self._steps = steps = graph.steps if graph else None
        self._decoded = steps and (steps.of_kind("boxes") or steps.of_kind("classes"))
        self.names: tuple[str, ...] = ()
        if self._decoded:
            self.names = self._decoded.outputs if self._decoded.kind == "boxes" else (CLASSES,)

    @staticmethod
    def of(bundle: Bundle, model: Model | None, tolerance: Tolerance) -> "ChoiceJudge":
        if model:
            return ChoiceJudge(model.graph, lambda: model.weights, tolerance, bundle.manifest)
        if not (bundle.manifest.steps.decoded and bundle.has_source_weights):
            return ChoiceJudge()
        graph = Graph(bundle.read_onnx(folder.GRAPH))
        return ChoiceJudge(graph, bundle.source_weights, tolerance, bundle.manifest)

    def others(self, outputs: Tensors) -> Tensors:
        return {name: array for name, array in outputs.items() if name not in self.names}

    def rule(self, case: Case, device: Tensors, host: Tensors, allows_noise: bool = True) -> Ruling:
        if not self.names:
            return Ruling()
        sides = {DEVICE: device, HOST: host, REFERENCE: case.reference, PUBLISHED: case.published}
        sides = {
            side: {name: found[name] for name in self.names}
            for side, found in sides.items()
            if all(name in found for name in self.names)
        }
        plain = replace(case, noise={}, exact={})
        given = sides.get(DEVICE, {}), sides.get(HOST, {})
        checks = check_case(plain, *given, self._tolerance, self._precisions)
        if not failed_pairs(checks):
            return Ruling(checks)
        ruling = Ruling(checks)
        try:
            candidates = self._reference.run(case.inputs)
            ruling = self._explained(checks, sides, candidates, [])
            if not ruling.is_near_tie and allows_noise and self._tolerance == Tolerance():
                ruling = self._explained(checks, sides, candidates, self._variants(case.inputs))
        except ReferenceFailure:
            pass
        return ruling

    @cached_property
    def _reference(self) -> CandidateReference:
        assert self._graph
        model = whole_model(self._graph, self._weights())
        return CandidateReference(with_half_sums_marked(model) if self._half_sums else model)

    @cached_property
    def _precisions(self) -> Mapping[str, str]:
        assert self._graph
        return coarsest_floats(self._graph, [*self.names, RANKED])

    def _variants(self, inputs: Tensors) -> list[Tensors]:
        """Other evaluations, which are as right as the reference's."""
        assert self._graph
        if is_quantized(self._graph) or self._half_sums:
            return [self._reference.run(inputs, lean) for lean in (1, -1)]
        return [self._reference.in_float64(inputs)]

    def _explained(
        self,
        checks: Sequence[OutputCheck],
        sides: Mapping[str, Tensors],
        candidates: Tensors,
        variants: Sequence[Tensors],
    ) -> Ruling:
        """The reference's own list must be explained too, or the candidates prove nothing."""
        answers: dict[str, Answer] = {}
        faults: dict[str, str] = {}
        for side, outputs in sides.items():
            try:
                with np.errstate(all="ignore"):
                    answers[side] = self._answer(outputs, candidates, variants)
            except Impossible as cause:
                faults[side] = str(cause)
        if REFERENCE in faults:
            return Ruling(checks)

        def judged(name: str, comparison: Comparison) -> Comparison | None:
            side, other = pair = comparison.actual, comparison.expected
            if comparison.passed:
                return comparison
            if fault := faults.get(side) or faults.get(other):
                return replace(comparison, problem=fault if side in faults else comparison.problem)
            if other != REFERENCE:
                return None
            answer, limits = answers[side][name], (comparison.rtol, comparison.atol)
            # The values were rounded to the output's type after the slack was applied.
            allowance = answer.allowance + np.spacing(np.abs(answer.values)) * (name != CLASSES)
            return compare(pair, sides[side][name], answer.values, *limits, allowance)

        checks = [
            replace(
                check,
                comparisons=tuple(
                    filter(None, (judged(check.output.name, each) for each in check.comparisons))
                ),
            )
            for check in checks
        ]
        has_passed = not failed_pairs(checks)
        return Ruling(checks, has_passed, has_passed and bool(variants))

    def _answer(self, outputs: Tensors, candidates: Tensors, variants: Sequence[Tensors]) -> Answer:
        assert self._decoded and self._steps
        if self._decoded.kind == "classes":
            ranked = candidates[RANKED]
            rtol, atol = self._tolerance.resolve(ranked, self._precisions.get(RANKED))
            slack = atol + rtol * abs(float(ranked.max()))
            slack += _noise(ranked, [each[RANKED] for each in variants], np.arange(len(ranked)))
            return explain_classes(outputs[CLASSES], ranked, slack, self._decoded)
        boxes, scores = candidates[CANDIDATE_BOXES], candidates[CANDIDATE_SCORES]
        best, (frame,) = scores.max(1), self._steps.frames.values()
        rows = np.argsort(-best, kind="stable")[:_MEASURED_ROWS]
        # A box is a centre and a size, whose errors come out in the edge that lies near zero too.
        reach = np.array([max(frame.width, frame.height)], np.float32)
        rtol, atol = self._tolerance.resolve(reach, self._precisions.get(BOXES))
        sizes = np.abs(boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True) + 0.05 * reach
        moved = _noise(boxes / sizes, [each[CANDIDATE_BOXES] / sizes for each in variants], rows)
        box_slack = atol + rtol * np.abs(boxes).max(1) + moved * sizes[:, 0]
        rtol, atol = self._tolerance.resolve(best[rows[:1]], self._precisions.get(SCORES))
        moved = _noise(best, [each[CANDIDATE_SCORES].max(1) for each in variants], rows)
        anchors = Anchors(boxes, scores, box_slack, atol + rtol * np.abs(best) + moved)
        return explain_detections(outputs, anchors, self._decoded, frame)


def _noise(plain: Array, others: Sequence[Array], rows: Array) -> float:
    moves = (np.abs(other[rows].astype(float) - plain[rows]) for other in others)
    largest = (move[np.isfinite(move)].max(initial=0) for move in moves)
    return LARGEST_MARGIN * float(max(largest, default=0))
