"""What a decoder is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from deploykit.data.steps import Decoded
from deploykit.data.tensors import Array, TensorSpec, format_shape
from deploykit.errors import InputError
from deploykit.frontend.frame_reading import FrameReading
from deploykit.frontend.pipeline.heads import Head, Network
from deploykit.frontend.pipeline.schema import Output
from deploykit.frontend.tflite.builder import Value


@dataclass(frozen=True)
class Decoding:
    network: Network
    values: Sequence[str]
    settings: Output
    anchors: Array | None
    readings: Sequence[FrameReading]

    @property
    def reading(self) -> FrameReading:
        """Of the frame whose pixels the results are in."""
        if len(self.readings) != 1:
            raise InputError(
                f"'decode: {self.settings.decode}' needs one input with an 'image', "
                f"and there are {len(self.readings)}"
            )
        return self.readings[0]

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height of the model's image."""
        return self.reading.image_size[::-1]

    def named(self, *meanings: str) -> Sequence[str]:
        """The values, of which there must be one for each meaning."""
        if len(self.values) != len(meanings):
            raise InputError(
                f"'decode: {self.settings.decode}' reads {', '.join(meanings)}, "
                f"and is given {len(self.values)} value{'s' * (len(self.values) != 1)}"
            )
        return self.values

    def sample(self, name: str, table: Head) -> Array:
        """A table's real numbers for a blank image, with a row for each anchor."""
        sample = self.network.sample(name).reshape(table.value.fixed(0), table.value.fixed(1))
        if table.quantization and sample.dtype.kind in "iu":
            sample = table.quantization.dequantized(sample)
        return np.moveaxis(sample, table.row_axis, 0)

    def units_of(self, centres: Array) -> Literal["pixels", "fractions"]:
        """The anchors cover the image, whatever it shows, and so do their boxes."""
        farthest = float(np.quantile(centres, 0.95))
        if 0.25 <= farthest <= 1.25:
            return "fractions"
        if farthest >= max(min(self.size) / 4, 2):
            return "pixels"
        raise InputError(
            f"on a blank image the model's boxes lie within {farthest:.3g} of the corner, which "
            "is like neither pixels nor fractions of the image",
            "If it does give boxes and not offsets, add 'units: pixels' or 'units: fractions'.",
        )

    def misfit(self, name: str, expected: str) -> InputError:
        shape = format_shape(self.network.spec(name).shape)
        return InputError(f"'{name}' is {shape}, and {self.settings.decode} gives {expected}")


@dataclass(frozen=True)
class Results:
    outputs: Mapping[str, Value]
    decoded: Decoded


@dataclass(frozen=True)
class Decoder:
    decode: Callable[[Decoding], Results]
    defaults: Mapping[str, Any]
    """All the keys that it takes. With None, it works the value out."""
    pick: Callable[[Sequence[TensorSpec]], list[str]] | None = None
    """For one that reads several values: which of a model's outputs they are, if it can tell."""


def activated(scores: Value, activation: str | None) -> Value:
    """Along the last of two axes."""
    if activation == "softmax":
        return scores.apply("Softmax", axis=1)
    return scores.apply("Sigmoid") if activation == "sigmoid" else scores
