"""What the quantized kernels know of a layer, beside the shapes of their buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.compiler.kernels.geometry import WindowAxis
from deploykit.compiler.kernels.quantized.finishing import Finishing
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.stages import Buffer

BIAS, MULTIPLIER, SHIFT, OFFSET = range(4)


@dataclass(frozen=True)
class Taps:
    """One axis of a window, with no size in it, since a kernel has its own symbols."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    is_padded: bool = False

    @staticmethod
    def of(window: Sequence[WindowAxis]) -> tuple["Taps", ...]:
        return tuple(
            Taps(axis.kernel, axis.stride, axis.dilation, axis.before, axis.needs_padding)
            for axis in window
        )

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class Part:
    """Some of the input's channels, which are so many of this buffer's."""

    buffer: Buffer
    first: int
    count: int


@dataclass(frozen=True)
class Layer:
    window: tuple[Taps, ...]
    """Empty for a matmul."""
    groups: int
    zero_point: int
    """Of the input."""
    requantization: Requantization
    has_offset: bool
    has_weight_zero_points: bool = False
    has_one_weight_zero_point: bool = False
    """Whether all columns share it."""
    is_for_assembly: bool = False
    """Whether its columns are packed as NEON's assembly reads them."""
    parts: tuple[Part, ...] = ()
    """If the input is not one whole buffer. `fused.py` sets it."""
    finish: Finishing | None = None
    """If tiles do not go straight to the output."""

    @property
    def column_rows(self) -> int:
        """How many int32 describe each column. The weights' zero point is the last of them."""
        return 3 + 2 * self.has_offset + self.has_weight_zero_points
