"""How far one model's values of an output are from another's, as a whole and part by part.

One ratio of signal to noise hides whatever is small: scores beside boxes, or quiet samples beside a
loud one. So each part is judged against its own size.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from deploykit.data.scoring import CLASS_NUMBER_TYPES
from deploykit.data.tensors import Array, format_shape

# A channel of scores that stays so near is not judged alone, however small its scores are.
_SLIGHT_SCORE_ERROR = 0.005
# A longer axis counts positions, such as anchors, unless the output has no shorter one.
_MOST_CHANNELS = 512
# A channel of scores counts as holding at least so many certain ones. Without that, one doubtful
# sample would decide the figure of a class that the dataset hardly has.
_LEAST_SCORE_SIGNAL = 4
_FEWEST_VALUES = 16
_WIDE_RATIO = 10
_LOUD_RATIO = 5


@dataclass(frozen=True)
class Part:
    name: str | None
    """None for the whole."""
    signal: float
    noise: float
    is_scores: bool = False
    is_channel: bool = False

    @property
    def snr_db(self) -> float:
        """The signal-to-noise ratio. It is infinite if there is no noise."""
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf


class _Channels:
    """Sums for each index of one axis."""

    def __init__(self, axis: int, length: int) -> None:
        self.axis, self.length, self.count = axis, length, 0
        self.total, self.signal, self.noise, self.nonzero, self.largest = np.zeros((5, length))
        self.are_in_unit_range = np.ones(length, bool)

    def add(self, expected: Array, errors: Array) -> None:
        values, errors = (
            np.moveaxis(array, self.axis, 0).reshape(self.length, -1)
            for array in (expected, errors)
        )
        self.count += values.shape[1]
        self.total += values.sum(1)
        self.signal += np.einsum("ij,ij->i", values, values)
        self.noise += np.einsum("ij,ij->i", errors, errors)
        self.nonzero += np.count_nonzero(values, 1)
        self.largest = np.maximum(self.largest, errors.max(1))
        self.are_in_unit_range &= (values.min(1) >= -1e-6) & (values.max(1) <= 1 + 1e-6)

    def parts(self, are_scores: Array) -> Iterator[Part]:
        """The worst channel of each kind. Those that are mostly zero are judged together."""
        signal = np.maximum(self.signal, _LEAST_SCORE_SIGNAL)
        yield from self._worst(are_scores & (self.largest > _SLIGHT_SCORE_ERROR), signal, True)
        # Among many channels with few values each, some are small by chance.
        if self.count < 2 * math.log2(self.length):
            return
        are_sparse = ~are_scores & (2 * self.nonzero < self.count)
        yield from self._worst(~are_scores & ~are_sparse, self._varying_signal(), False)
        if self.nonzero[are_sparse].sum() >= _FEWEST_VALUES:
            name = f"the channels of axis {self.axis} that are mostly zero"
            yield Part(name, float(self.signal @ are_sparse), float(self.noise @ are_sparse))

    @property
    def unevenness(self) -> float:
        """The largest channel's RMS over the smallest one's size."""
        least = self._varying_signal().min()
        return math.sqrt(self.signal.max() / least) if least > 0 else math.inf

    def _varying_signal(self) -> Array:
        """Values that lie close around an offset, as 300 K does, are as large as their spread."""
        if self.count < _FEWEST_VALUES:
            return self.signal
        variation = self.signal - self.total**2 / self.count
        is_constant = variation < 1e-12 * self.signal
        return np.where(is_constant, self.signal, np.minimum(self.signal, 4**2 * variation))

    def _worst(self, chosen: Array, signal: Array, is_scores: bool) -> Iterator[Part]:
        if chosen.any():
            indices = np.flatnonzero(chosen)
            index = indices[np.argmax(self.noise[indices] / signal[indices])]
            name = f"index {index} of axis {self.axis}"
            sums = float(signal[index]), float(self.noise[index])
            yield Part(name, *sums, is_scores, is_channel=True)


@dataclass
class Distance:
    """Sums up the samples of one output. A NaN is infinitely far."""

    has_scores: bool = False
    """Whether its channels that stay within 0 and 1 are probabilities."""
    largest: float = 0
    count: int = 0
    changed: int = 0
    worst: str = ""
    """The first sample with the largest error."""
    problem: str | None = None
    """Why that error is infinite."""
    samples: list[tuple[float, float]] = field(default_factory=list)
    """The signal and the noise of each."""
    is_class_numbers: bool = False
    _nonzero: int = 0
    _is_in_unit_range: bool = True
    _axes: list[_Channels] | None = None

    def add(self, actual: Array, expected: Array, sample: str = "") -> None:
        if actual.squeeze().shape != expected.squeeze().shape:
            shapes = f"{format_shape(actual.shape)} beside {format_shape(expected.shape)}"
            self._note(math.inf, sample, f"has shape {shapes}")
            self.samples.append((0, math.inf))
            return
        ours, theirs = (
            actual.astype(np.float64).reshape(expected.shape),
            expected.astype(np.float64),
        )
        with np.errstate(all="ignore"):
            errors = np.where(ours == theirs, 0, np.abs(ours - theirs))
            errors[np.isnan(errors)] = math.inf
            theirs = np.where(np.isfinite(theirs), theirs, 0)
            self.samples.append((float(np.square(theirs).sum()), float(np.square(errors).sum())))
            self.is_class_numbers = expected.dtype.name in CLASS_NUMBER_TYPES
            if theirs.size and not self.is_class_numbers:
                self._add_channels(theirs, errors)
        self._note(float(errors.max(initial=0)), sample, "has a NaN or an infinity")
        self.count += errors.size
        self.changed += int(np.count_nonzero(errors))

    def _add_channels(self, expected: Array, errors: Array) -> None:
        lengths = {axis: length for axis, length in enumerate(expected.shape) if length > 1}
        if self._axes is None:
            most = max(_MOST_CHANNELS, min(lengths.values(), default=0))
            self._axes = [_Channels(a, length) for a, length in lengths.items() if length <= most]
        # An axis whose length changes has no channels.
        self._axes = [each for each in self._axes if lengths.get(each.axis) == each.length]
        for channels in self._axes:
            channels.add(expected, errors)
        self._nonzero += int(np.count_nonzero(expected))
        self._is_in_unit_range &= bool(expected.min() >= -1e-6 and expected.max() <= 1 + 1e-6)

    def _note(self, error: float, sample: str, problem: str) -> None:
        if error > self.largest or not self.worst:
            self.largest, self.worst = max(error, self.largest), sample
            self.problem = problem if error == math.inf else None

    @property
    def whole(self) -> Part:
        signal, noise = np.reshape(self.samples, (-1, 2)).sum(0).tolist()
        return Part(None, signal, noise, self._is_all_scores)

    @property
    def rms(self) -> float:
        return math.sqrt(self.whole.noise / max(self.count, 1))

    @property
    def score_error(self) -> float | None:
        """The largest error of any probability. None if it holds none."""
        if self._is_all_scores:
            return self.largest
        axis = self._axis_of_scores()
        return float(axis.largest[axis.are_in_unit_range].max()) if axis else None

    @property
    def worst_part(self) -> Part:
        return min(self.parts(), key=lambda part: part.snr_db)

    def parts(self) -> list[Part]:
        parts = [self.whole]
        if self.problem or self.is_class_numbers:
            return parts
        if not self._is_all_scores and (axis := self._axis_of_scores()):
            chosen = axis.are_in_unit_range
            signal, noise = float(axis.signal[chosen].sum()), float(axis.noise[chosen].sum())
            parts.append(Part("the scores", signal, noise, is_scores=True))
        for channels in self._channel_axes():
            parts += channels.parts(channels.are_in_unit_range & self.has_scores)
        if not self._is_all_scores and 2 * self._nonzero > self.count and len(self.samples) > 1:
            sums = np.array(self.samples)
            are_ordinary = sums[:, 0] <= _LOUD_RATIO**2 * np.median(sums[:, 0])
            signal, noise = sums[are_ordinary].sum(0).tolist()
            if signal and not are_ordinary.all():
                parts.append(Part("all but the largest samples", signal, noise))
        return parts

    @property
    def _is_all_scores(self) -> bool:
        return self.has_scores and self._is_in_unit_range and not self.is_class_numbers

    def _channel_axes(self) -> list[_Channels]:
        """That along which sizes differ most, and any along which they differ widely.

        The others count places, such as the rows of a picture, of which some fare worse by chance.
        """
        widest = max((each.unevenness for each in self._axes or ()), default=0)
        return [each for each in self._axes or () if each.unevenness >= min(widest, _WIDE_RATIO)]

    def _axis_of_scores(self) -> _Channels | None:
        """The one along which the most scores lie apart from other values."""
        found = [each for each in self._axes or () if each.are_in_unit_range.any()]
        if not self.has_scores or not found:
            return None
        return max(found, key=lambda each: each.are_in_unit_range.mean())
