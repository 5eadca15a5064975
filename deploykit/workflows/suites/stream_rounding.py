"""Says how far rounding can move each step of a stream, with all the steps before it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from deploykit.data.noise import ChannelNoise, Exact
from deploykit.data.tensors import Tensors
from deploykit.frontend.analysis import is_quantized
from deploykit.frontend.formats import Source
from deploykit.frontend.preparation import Graph
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.translated import Translated
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.rounding import noise_of
from deploykit.reference.sensitivity import roundings, spread_of
from deploykit.reference.streams import Evaluations, Replay, Stream
from deploykit.workflows.judging.exactness import has_half_sums
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.suites.vouching import TranslationInFloat64


class StreamJudge:
    """As for separate cases, but each evaluation carries its own state. Steps must ascend.

    If an evaluation fails, a case comes back as it was, and so nothing is excused.
    """

    def __init__(self, source: Source, stream: Stream, manifest: Manifest, graph: Graph) -> None:
        half_sums = has_half_sums(manifest, graph)
        self._evaluations = Evaluations(source, stream, half_sums)
        self._is_translated = isinstance(source, Translated)
        self.is_quantized = is_quantized(graph) or half_sums
        self.noise: dict[str, ChannelNoise] = {}
        """The most that nudged roundings have moved each output so far."""

    def settled(self, number: int, case: Case, passes: Callable[[Case], bool]) -> Case:
        """The step with what explains its differences. The cheaper explanations come first."""
        with suppress(ReferenceFailure):
            if self.is_quantized:
                case = self._with_noise(number, case)
                if passes(case):
                    return case
            values = self._exact_values(number, case)
            zeros = {name: np.zeros(array.shape, np.float32) for name, array in values.items()}
            case = _with_exact(case, values, zeros)
            if not self.is_quantized and not passes(case):
                runs = (replay.at(number, case.inputs) for replay in self._disturbed)
                case = _with_exact(case, values, spread_of(values, runs))
        return case

    def _with_noise(self, number: int, case: Case) -> Case:
        plain, *others = (replay.at(number, case.inputs) for replay in self._nudged)
        found = {name: noise_of(plain[name], [o[name] for o in others]) for name in case.reference}
        # Two nudges show too little of what one sample's roundings can do in combination.
        self.noise = largest_noise([self.noise, found])
        return replace(case, noise=self.noise)

    def _exact_values(self, number: int, case: Case) -> Tensors:
        found = self._exact.at(number, case.inputs)
        with np.errstate(over="ignore"):
            return {
                name: found[name].astype(expected.dtype)
                for name, expected in case.reference.items()
                if found[name].shape == expected.shape
            }

    @cached_property
    def _float64(self) -> Float64Reference:
        evaluation = TranslationInFloat64 if self._is_translated else Float64Reference
        return evaluation(self._evaluations.model, [])

    @cached_property
    def _exact(self) -> Replay:
        return self._evaluations.by_nodes(self._float64.interpreter, self._float64.compute)

    @cached_property
    def _disturbed(self) -> list[Replay]:
        interpreter = self._float64.interpreter
        return [self._evaluations.by_nodes(interpreter, each) for each in roundings(self._float64)]

    @cached_property
    def _nudged(self) -> list[Replay]:
        """The model as it is, and with its roundings leaning each way."""
        return [self._evaluations.in_reference(lean) for lean in (0, 1, -1)]


def largest_noise(noises: Iterable[Mapping[str, ChannelNoise]]) -> dict[str, ChannelNoise]:
    """By output. The drift of channels is left out, since it belongs to one shape."""
    largest: dict[str, ChannelNoise] = {}
    for each in noises:
        for name, noise in each.items():
            old = largest.get(name, noise)
            largest[name] = ChannelNoise(max(old.rms, noise.rms), max(old.largest, noise.largest))
    return largest


def _with_exact(case: Case, values: Tensors, spread: Tensors) -> Case:
    return replace(case, exact={name: Exact(array, spread[name]) for name, array in values.items()})
