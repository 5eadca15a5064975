"""`ReadFrame(frame)`: a camera's bytes, as the image that a model takes.

The arithmetic is OpenCV's, to the bit: `cvtColor` to RGB, `resize` with INTER_LINEAR, and then any
`cvtColor` to grey. Each byte of the result stands for its entry in that channel's row of a table.
"""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from deploykit.data.tensors import Array

OPERATOR = "ReadFrame"
TABLE = "value"
"""The attribute that holds the table. Under this name it gives a node's type, as in a Constant."""

WEIGHT_BITS = 11
YUV_BITS = 20
LUMA_GAIN, LUMA_BLACK, CHROMA_ZERO = 1220542, 16, 128
CHROMA_GAINS = ((0, 1673527), (-409993, -852492), (2116026, 0))
"""Of U and V, in red, green and blue."""
GREY_BITS = 15
GREY_WEIGHTS = (9798, 19235, 3735)


class Component(NamedTuple):
    """Where a frame keeps R, G, B, Y, U or V."""

    plane: int
    """The first byte of the samples among which it lies."""
    row_bytes: int
    step: int = 1
    offset: int = 0
    """Within a step."""
    column_shift: int = 0
    row_shift: int = 0

    def columns(self, pixels: Array) -> Array:
        """Bytes from the start of a row."""
        return (pixels >> self.column_shift) * self.step + self.offset

    def rows(self, pixels: Array) -> Array:
        return self.plane + (pixels >> self.row_shift) * self.row_bytes


class Taps(NamedTuple):
    """For each pixel along an axis of the result, two of the frame's, and their weights."""

    pixels: Array
    weights: Array


@dataclass(frozen=True)
class FrameReading:
    """The node's other attributes. Each pair is of a row and a column."""

    format: str
    frame_size: tuple[int, int]
    window_start: tuple[int, int]
    window_size: tuple[int, int]
    """The part of the frame that is read."""
    picture_start: tuple[int, int]
    picture_size: tuple[int, int]
    """Where that part lands in the image. The rest is `fill`."""
    image_size: tuple[int, int]
    fill: int
    channels: str
    channels_first: int

    @staticmethod
    def of(attributes: dict[str, Any]) -> "FrameReading":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in attributes.items()
            if name != TABLE
        }
        return FrameReading(**fields)

    def attributes(self, table: Array) -> dict[str, Any]:
        return {**asdict(self), TABLE: onnx.numpy_helper.from_array(table)}

    @property
    def is_yuv(self) -> bool:
        return self.format not in ("rgb", "bgr", "gray")

    @property
    def components(self) -> tuple[Component, ...]:
        """Red, green and blue; Y, U and V; or grey alone."""
        height, width = self.frame_size
        area, luma = height * width, Component(0, width)
        if self.format in ("rgb", "bgr"):
            return tuple(Component(0, 3 * width, 3, self.format.index(each)) for each in "rgb")
        if self.format in ("nv12", "nv21"):
            offsets = (0, 1) if self.format == "nv12" else (1, 0)
            return luma, *(Component(area, width, 2, offset, 1, 1) for offset in offsets)
        if self.format == "i420":
            planes = area, area + area // 4
            return luma, *(Component(plane, width // 2, 1, 0, 1, 1) for plane in planes)
        if self.format == "yuyv":
            chroma = (Component(0, 2 * width, 4, offset, 1) for offset in (1, 3))
            return Component(0, 2 * width, 2), *chroma
        return (luma,)

    @property
    def colour_order(self) -> tuple[int, ...] | None:
        """For each of the image's channels, the colour that it shows. None if it mixes them."""
        if self.format == "gray":
            return (0,) if self.channels == "gray" else (0, 0, 0)
        return None if self.channels == "gray" else tuple(map("rgb".index, self.channels))

    def taps(self, axis: int) -> Taps:
        """Pixels' centres are lined up, and the frame's edge is repeated."""
        length, count = self.window_size[axis], self.picture_size[axis]
        centres = ((np.arange(count) + 0.5) * (1 / (count / length)) - 0.5).astype(np.float32)
        # OpenCV moves a column to the edge, and leaves a row its two weights.
        centres = centres.clip(0, length - 1) if axis == 1 else centres
        first = np.floor(centres)
        shares = np.stack([1 - (centres - first), centres - first])
        weights = np.rint(shares * 2**WEIGHT_BITS).astype(np.int32)
        pixels = np.stack([first, first + (weights[1] > 0)]).clip(0, length - 1).astype(np.int32)
        return Taps(pixels + self.window_start[axis], weights)

    def to_frame(self) -> tuple[Array, Array]:
        """A point of the image, less the first and times the second, is one of the frame."""
        scales = np.divide(self.window_size, self.picture_size)
        return self.picture_start - self.window_start / scales, scales
