"""The ways in which the search may change a set of inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from deploykit.data.generation import is_mask, seeded_inputs
from deploykit.data.tensors import Array, Tensors, TensorSpec, is_float
from deploykit.reference.coverage.dependence import Dependence

_MOST_ELEMENTS = 2**22


@dataclass(frozen=True)
class Candidate:
    inputs: Tensors
    origin: str
    """Such as 'seed 0'."""
    changes: Mapping[str, str] = field(default_factory=dict)
    """What was done to each input or size since."""

    @property
    def name(self) -> str:
        return ", ".join([self.origin, *self.changes.values()])


@dataclass(frozen=True)
class Knob:
    """One number that decides an input's values, or a symbolic size."""

    kind: Literal["fill", "shift", "scale", "size"]
    name: str


@dataclass(frozen=True)
class InputSpace:
    """The inputs that a model takes."""

    specs: Sequence[TensorSpec]
    index_limits: Mapping[str, int]
    max_sizes: Mapping[str, int]

    def knobs(self, dependence: Dependence) -> list[Knob]:
        """Those that can change such a value. The smallest inputs come first: they are switches."""
        knobs = []
        for spec in sorted(self.specs, key=lambda spec: len(spec.shape)):
            if spec.name not in dependence.inputs:
                continue
            if is_float(spec.dtype) and any(size != 1 for size in spec.shape):
                knobs += [Knob("shift", spec.name), Knob("scale", spec.name)]
            knobs.append(Knob("fill", spec.name))
        # Nearly every value depends on the sizes, but seldom much.
        sizes = [] if dependence.inputs else sorted(dependence.sizes)
        return knobs + [Knob("size", name) for name in sizes]

    def turned(self, base: Candidate, knob: Knob, number: float) -> Candidate | None:
        """None if the model's signature does not allow that number."""
        if knob.kind == "size":
            inputs = self._resized(base.inputs, knob.name, number)
        else:
            array = self._changed(base.inputs[knob.name], knob, number)
            inputs = None if array is None else {**base.inputs, knob.name: array}
        if inputs is None:
            return None
        sign = {"shift": "+", "scale": "*"}.get(knob.kind, "=")
        change = f"{knob.name} {sign} {number:.8g}"
        return Candidate(inputs, base.origin, {**base.changes, knob.name: change})

    def rescaled(self, base: Candidate, seed: int, scale: float, shift: float) -> Candidate:
        """New values, in another range, for all inputs but those that the search has set."""
        inputs = dict(base.inputs)
        fresh = seeded_inputs(self.specs, self._sizes(inputs), self.index_limits, [seed, 3])
        is_ranged = False
        for spec in self.specs:
            if spec.name in base.changes:
                continue
            inputs[spec.name] = fresh[spec.name]
            if is_float(spec.dtype) and not is_mask(spec):
                with np.errstate(over="ignore"):
                    values = fresh[spec.name].astype(np.float64) * scale + shift
                    inputs[spec.name] = np.asarray(values).astype(spec.dtype)
                is_ranged = True
        origin = f"seed {seed}"
        if is_ranged and scale != 1:
            origin += f" * {scale:g}"
        if is_ranged and shift:
            origin += f" {'+' if shift > 0 else '-'} {abs(shift):g}"
        return Candidate(inputs, origin, base.changes)

    def shuffled(self, base: Candidate, seed: int) -> Candidate:
        """The same values, each input's in another order."""
        random = np.random.default_rng([seed, 4])
        inputs = dict(base.inputs)
        for spec in self.specs:
            if not is_mask(spec):
                array = inputs[spec.name]
                inputs[spec.name] = random.permutation(array.ravel()).reshape(array.shape)
        return Candidate(inputs, base.origin, {**base.changes, "": f"shuffle {seed}"})

    def with_settings_of(
        self, candidate: Candidate, others: Iterator[Tensors]
    ) -> Iterator[Candidate]:
        """Other inputs, each with the values that the search has set in `candidate`."""
        for number, inputs in enumerate(others):
            kept = {name: candidate.inputs[name] for name in candidate.changes if name in inputs}
            if all(array.shape == inputs[name].shape for name, array in kept.items()):
                changes = {name: candidate.changes[name] for name in kept}
                yield Candidate({**inputs, **kept}, f"fallback {number}", changes)

    def _changed(self, array: Array, knob: Knob, number: float) -> Array | None:
        if is_float(array.dtype.name):
            values = np.full(array.shape, number)
            if knob.kind != "fill":
                wide = array.astype(np.float64)
                values = wide + number if knob.kind == "shift" else wide * number
            with np.errstate(over="ignore"):
                narrow = np.asarray(values).astype(array.dtype)
            return narrow if np.isfinite(narrow).all() else None
        if array.dtype == bool:
            low, high = 0, 1
        elif knob.name in self.index_limits:
            low, high = 0, min(self.index_limits[knob.name] - 1, np.iinfo(array.dtype).max)
        else:
            low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
        if number != round(number) or not low <= number <= high:
            return None
        return np.full(array.shape, int(number), array.dtype)

    def _resized(self, inputs: Tensors, dim: str, size: float) -> Tensors | None:
        if size != round(size) or not 1 <= size <= self.max_sizes.get(dim, size):
            return None
        sizes = self._sizes(inputs) | {dim: int(size)}
        resized = dict(inputs)
        for spec in self.specs:
            if dim in spec.shape:
                shape = [sizes[d] if isinstance(d, str) else d for d in spec.shape]
                if np.prod(shape, dtype=float) > max(_MOST_ELEMENTS, inputs[spec.name].size):
                    return None
                resized[spec.name] = np.resize(inputs[spec.name], shape)
        return resized

    def _sizes(self, inputs: Tensors) -> dict[str, int]:
        return {
            dim: size
            for spec in self.specs
            for dim, size in zip(spec.shape, inputs[spec.name].shape, strict=True)
            if isinstance(dim, str)
        }
