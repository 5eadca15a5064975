"""The overlap of masks over a dataset, and the masks that label its pictures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from deploykit.data.datasets import Samples
from deploykit.data.label_files import files_for_samples
from deploykit.data.labels import LabelsSource, StoredLabels
from deploykit.data.pictures import read_indices
from deploykit.data.steps import MASK
from deploykit.data.tensors import Array, Tensors, format_shape
from deploykit.errors import InputError

UNLABELLED = -1
# What Pascal VOC and Cityscapes give a pixel that does not count.
_VOID = 255


@dataclass
class MaskOverlap:
    """Intersection over union of each class's pixels in the whole dataset."""

    _shared: Counter[int] = field(default_factory=Counter)
    _areas: Counter[int] = field(default_factory=Counter)

    def add(self, ours: Array, theirs: Array) -> float:
        """Returns the share of the pixels that differ."""
        counts = (ours != UNLABELLED) & (theirs != UNLABELLED)
        ours, theirs = ours[counts], theirs[counts]
        self._shared.update(_areas(ours[ours == theirs]))
        self._areas.update(_areas(ours) + _areas(theirs))
        return float(np.mean(ours != theirs)) if ours.size else 0

    @property
    def mean(self) -> float | None:
        """Over the classes that either side has."""
        shares = [self._shared[n] / (area - self._shared[n]) for n, area in self._areas.items()]
        return sum(shares) / len(shares) if shares else None


class MaskLabels:
    """A `mask` with the class of each pixel: from a folder of PNG files, or from arrays."""

    notes: Sequence[str] = ()
    names: Sequence[str] = ()

    def __init__(self, source: LabelsSource, samples: Samples, class_count: int) -> None:
        self._samples, self._class_count = samples, class_count
        self.origin, self._stored, self._files = str(source), None, {}
        self.arrays_used: Sequence[str] = ()
        if isinstance(source, str | Path) and Path(source).is_dir():
            self._files = files_for_samples(Path(source), (".png",), samples.dataset)
            if missing := [n for n in range(len(samples)) if n not in self._files]:
                raise InputError(f"{source}: it has no .png for '{samples.name_of(missing[0])}'")
        else:
            self._stored = StoredLabels(source, samples)
            self.origin, self.arrays_used = self._stored.origin, self._stored.arrays_used
        for _ in self.take(range(len(samples))):
            pass

    def take(self, numbers: Sequence[int]) -> Iterator[Tensors]:
        read = (read_indices(self._files[number]) for number in numbers)
        masks = self._stored.take(numbers) if self._stored else read
        for number, mask in zip(numbers, masks, strict=True):
            yield {MASK: self._checked(mask.squeeze(), self._samples.name_of(number))}

    def _checked(self, mask: Array, sample: str) -> Array:
        if mask.ndim != 2 or mask.dtype.kind not in "biuf" or (mask != np.rint(mask + 0)).any():
            raise InputError(
                f"{self.origin}: the mask of {sample} is {mask.dtype.name} "
                f"{format_shape(mask.shape)}, and not a class number for each pixel"
            )
        mask = mask.astype(np.int32)
        if self._class_count == 2 and np.isin(mask, (0, _VOID)).all():
            return mask // _VOID
        if self._class_count <= _VOID:
            mask[mask == _VOID] = UNLABELLED
        if mask.max() >= self._class_count or mask.min() < UNLABELLED:
            raise InputError(
                f"{self.origin}: the mask of {sample} runs from {mask.min()} to {mask.max()}, and "
                f"the model's classes from 0 to {self._class_count - 1}"
            )
        return mask


def _areas(classes: Array) -> Counter[int]:
    return Counter({n: area for n, area in enumerate(np.bincount(classes).tolist()) if area})
