"""A pipeline's steps on this machine, so that `quantize` can work on its bare model."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from deploykit.data.datasets import Dataset, Samples
from deploykit.data.input_rules import InputRules
from deploykit.data.spool import Spool
from deploykit.data.steps import BOXES
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.pipeline.composition import Pipeline, prepared
from deploykit.frontend.pipeline.running import Part
from deploykit.frontend.variables import variable_pairs
from deploykit.quantization.calibration import Range

MOST_SPOOLED_BYTES = 2**30
# Twice this holds any logit that a decoder of the user's own may read.
_LEAST_BOUND = 4.0
_HEADROOM = 2
_SAME_RESULT = 0.02


class PreparedSamples(Dataset):
    """What the steps before make of each sample. A picture is decoded once, if there is room."""

    def __init__(self, samples: Samples, pipeline: Pipeline, rules: InputRules) -> None:
        super().__init__(samples.dataset.origin)
        self._samples, self._before = samples, Part(pipeline.before())
        self._names = [spec.name for spec in rules.streamed]
        self._spool = Spool(MOST_SPOOLED_BYTES)

    def names(self) -> Collection[str]:
        return self._names

    def name_of(self, number: int) -> str:
        return self._samples.name_of(number)

    def count(self, names: Sequence[str]) -> int:
        return len(self._samples)

    def rows(self, names: Sequence[str], numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        missing = {number: None for number in numbers if number not in self._spool}
        # Steps with state must be given every sample from the first.
        has_state = bool(variable_pairs(self._before.model))
        order = range(max(missing, default=-1) + 1) if has_state else list(missing)
        steps = zip(order, self._before.stream(self._samples.take(order)), strict=True)
        wanted = (step for number, step in steps if number in missing)
        for number in numbers:
            if number not in missing:
                yield dict(self._spool[number])
                continue
            sample, made = next(wanted)
            row = {name: made.get(prepared(name), sample[name]) for name in names}
            self._spool.offer(number, row)
            yield row


class Decoder:
    """The steps after."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._after, self._renamed = Part(pipeline.after()), pipeline.renamed
        self.logits = list(pipeline.logits)
        self._read = [value.name for value in pipeline.network.graph.output]

    def __call__(self, outputs: Tensors) -> Tensors:
        return self._after.run({self._renamed.get(n, n): outputs[n] for n in self._read})

    def needed_ranges(self, steps: Iterator[Tensors]) -> dict[str, Range]:
        """For each output, bounds to which it can be clipped with no change to the boxes.

        Where there is nothing to find, a detector's offsets and sizes run far wider than those
        that are decoded, and would take most of the 8 bits.
        """
        others = [name for name in self._read if name not in self.logits]
        bounds = {(name, sign): _LEAST_BOUND for name in others for sign in (-1, 1)}
        has_boxes = False
        for outputs in steps:
            results = self(outputs)
            has_boxes |= bool(results[BOXES].size)
            for name, sign in bounds:
                array = outputs[name]
                while array.dtype == np.float32 and (sign * array > bounds[name, sign]).any():
                    clipped = sign * np.minimum(sign * array, np.float32(bounds[name, sign]))
                    if _are_same(self({**outputs, name: clipped}), results):
                        break
                    bounds[name, sign] *= 2
        ranges = {n: (-_HEADROOM * bounds[n, -1], _HEADROOM * bounds[n, 1]) for n in others}
        return ranges if has_boxes else {}


def _are_same(ours: Tensors, theirs: Tensors) -> bool:
    return all(
        array.shape == ours[name].shape and np.allclose(array, ours[name], 0, _SAME_RESULT)
        for name, array in theirs.items()
    )
