"""A cheaper staging for windows that overlap: Cho and Brand's memory-efficient convolution.

For each line of the output, the input's columns are laid end to end, each as high as the window.
A window is then a stretch of that, which it shares with its neighbours. So a 3x3 window's bytes are
copied three times where im2col copies them nine times, and three times as many stay in the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.kernels.quantized.layer import Layer
from deploykit.compiler.kernels.quantized.staging import Stager
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, index
from deploykit.compiler.tir.stages import Expr

# Fewer are slower to copy pixel by pixel than in im2col's longer runs.
_LEAST_CHANNELS = 16


def suits_stacking(layer: Layer, rows: Sequence[dims.Dim], channels: int) -> bool:
    if len(layer.window) != 2 or not dims.is_static(rows[-1]):
        return False
    down, across = layer.window
    overlaps = across.dilation == 1 and across.kernel > across.stride
    return overlaps and down.kernel > 1 and channels >= _LEAST_CHANNELS and channels % 4 == 0


def by_columns(weights: Tensor, layer: Layer) -> Tensor:
    """[depth, column], with the window's taps in the order in which they are stacked."""
    down, across = layer.window
    taps = weights.reshape(down.kernel, across.kernel, -1)
    return taps.transpose(1, 0, 2).reshape(*weights.shape)


@dataclass(frozen=True)
class Stacker:
    stager: Stager

    @property
    def width(self) -> int:
        return int(self.stager.row_extents[-1])

    @property
    def stride(self) -> int:
        """From one window to the next in its line."""
        return self.stager.layer.window[1].stride * self._column_bytes

    @property
    def _column_bytes(self) -> int:
        return self.stager.layer.window[0].kernel * self.stager.channels

    def stage(
        self, code: Code, first: Expr, count: Expr, most: int, group: Expr
    ) -> tuple[Operand, Operand]:
        """So many rows, of `most` at most. Gives them, and a list of where each starts."""
        down, across = self.stager.layer.window
        overlap = across.kernel - across.stride

        def column_of(row: Expr) -> Expr:
            return row * across.stride + tirx.truncdiv(index(row), index(self.width)) * overlap

        # It is im2col, for a window that is one pixel wide.
        narrow = replace(self.stager.layer, window=(down, replace(across, kernel=1, stride=1)))
        extents = [*self.stager.row_extents[:-1], self.width * across.stride + overlap]
        lines = dims.ceil_div(most - 1, self.width) + 1
        staged = code.array((most * across.stride + lines * overlap) * self._column_bytes, "int8")
        start = code.let(column_of(first))
        columns = code.let(column_of(first + count - 1) + across.kernel - start)
        stager = replace(self.stager, layer=narrow, row_extents=extents)
        stager.stage(code, start, columns, group, staged, self._column_bytes)
        starts = code.array(most, "int32")
        with code.loop(count) as row:
            code.store(starts, row, (column_of(first + row) - start) * self._column_bytes)
        return Operand(staged, 0), Operand(starts, 0, 1)
