"""Copies what one row of a product multiplies into a line of scratch: im2col, a few rows at a time.

The copy also pads, widens and shifts the bytes, so the micro-kernel sees one kind of input.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.kernels.quantized.layer import Layer, Part, Taps
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import (
    Code,
    Register,
    convert,
    element_type,
    filled,
    index,
    lanes_of,
    load,
    size,
    smaller,
    splat,
    vector_type,
)
from deploykit.compiler.tir.stages import Buffer, Expr

_SCALARS_PER_ITERATION = 8


def shifted_zero_point(zero_point: int, dtype: str, microkernel: MicroKernel) -> int:
    """Once activations of `dtype` are of the type that the micro-kernel takes."""
    if microkernel.lhs in (None, dtype):
        return zero_point
    return zero_point + (128 if dtype == "int8" else -128)


def as_type(values: Expr, wanted: str | None) -> Expr:
    """Bytes, moved by 128 if they are of the other type."""
    if wanted in (None, element_type(values)):
        return values
    same_bits = tirx.reinterpret(vector_type(str(wanted), lanes_of(values)), values)
    return same_bits ^ filled(-128 if wanted == "int8" else 128, same_bits)


def staged_type(dtype: str, microkernel: MicroKernel) -> str:
    if microkernel.widens_as_it_loads or microkernel.operands == "int8":
        return microkernel.lhs or dtype
    return microkernel.operands


@dataclass(frozen=True)
class Stager:
    layer: Layer
    microkernel: MicroKernel
    source: Buffer
    """[batch..., positions..., channels]."""
    row_extents: Sequence[dims.Dim]
    """The output's shape, without its channels."""
    copy_lanes: int

    @property
    def dtype(self) -> str:
        return staged_type(str(self.source.dtype), self.microkernel)

    @property
    def all_channels(self) -> int:
        return int(self.source.shape[-1])

    @property
    def channels(self) -> int:
        return self.all_channels // self.layer.groups

    @property
    def depth(self) -> int:
        return self.channels * math.prod(axis.kernel for axis in self.layer.window)

    @property
    def is_pointwise(self) -> bool:
        """Whether each row of the input gives the same row of the output."""
        sizes = zip(self.source.shape, self.row_extents, strict=False)
        has_same_rows = all(dims.same(dims.plain(given), made) for given, made in sizes)
        return has_same_rows and all(axis == Taps() for axis in self.layer.window)

    @property
    def is_needless(self) -> bool:
        is_ready = self.dtype == str(self.source.dtype) and self.depth % self.microkernel.kr == 0
        return self.is_pointwise and is_ready and not self.layer.parts

    @property
    def _parts(self) -> tuple[Part, ...]:
        return self.layer.parts or (Part(self.source, 0, self.channels),)

    def stage(
        self, code: Code, first: Expr, count: Expr, group: Expr, target: Buffer, stride: int
    ) -> None:
        """So many rows from the `first` on, each `stride` elements after the last."""
        first_channel = group * self.channels
        if self.is_pointwise:
            with code.loop(count) as offset:
                origins = self._origins(code, first + offset, first_channel)
                self._copy(code, origins, 0, target, offset * stride)
                self._pad(code, target, offset * stride, stride)
            return
        # Only at the start of a line does it take divisions to find a row's window.
        done = Register(code, index(0))
        with code.as_long_as(done.value < count):
            row = code.let(first + done.value)
            batch, *outputs = (code.let(index(x)) for x in loops.unflatten(row, self.row_extents))
            length = code.let(smaller(count - done.value, size(self.row_extents[-1]) - outputs[-1]))
            with code.loop(length) as step:
                place = code.let((done.value + step) * stride)
                position = [*outputs[:-1], outputs[-1] + step]
                self._stage_window(code, batch, position, first_channel, target, place)
                self._pad(code, target, place, stride)
            done.set(done.value + length)

    def _pad(self, code: Code, target: Buffer, place: Expr, stride: int) -> None:
        """The weights there are zero, but LLVM may not be given undefined values."""
        for extra in range(self.depth, stride):
            code.store(target, place + extra, tirx.const(0, self.dtype))

    def _stage_window(
        self,
        code: Code,
        batch: Expr,
        outputs: Sequence[Expr],
        first_channel: Expr,
        target: Buffer,
        place: Expr,
    ) -> None:
        window = self.layer.window
        sizes = [size(extent) for extent in list(self.source.shape)[1:-1]]
        starts = [
            code.let(index(output * axis.stride - axis.before))
            for output, axis in zip(outputs, window, strict=True)
        ]
        pixel = batch
        for start, extent in zip(starts, sizes, strict=True):
            pixel = pixel * extent + start
        origins = self._origins(code, pixel, first_channel)
        has_whole_pixels = self.layer.groups == 1 and not self.layer.parts
        run = window[-1].kernel if has_whole_pixels and window[-1].dilation == 1 else 1

        def copy(pixels: int, may_pad: bool) -> None:
            """So many at once, all of which are inside the image or outside it."""
            with self._taps(code, len(window) - (pixels > 1), sizes) as (steps, offset, number):
                to = place + number * pixels * self.channels
                if not may_pad:
                    self._copy(code, origins, offset, target, to, pixels)
                    return
                places = [start + step for start, step in zip(starts, steps, strict=False)]
                with code.when(self._inside(places, [1] * len(places), sizes)):
                    self._copy(code, origins, offset, target, to, pixels)
                with code.otherwise():
                    self._fill(code, target, to, pixels)

        if not any(axis.is_padded for axis in window):
            copy(run, may_pad=False)
            return
        with code.when(self._inside(starts, [axis.reach for axis in window], sizes)):
            copy(run, may_pad=False)
        with code.otherwise():
            if run == 1 or not any(axis.is_padded for axis in window[:-1]):
                copy(1, may_pad=True)
                return
            with code.when(tirx.all(starts[-1] >= 0, starts[-1] + run <= sizes[-1])):
                copy(run, may_pad=True)
            with code.otherwise():
                copy(1, may_pad=True)

    def _inside(
        self, starts: Sequence[Expr], lengths: Sequence[int], sizes: Sequence[dims.Dim]
    ) -> Expr:
        tests = []
        for axis, start, length, extent in zip(
            self.layer.window, starts, lengths, sizes, strict=False
        ):
            if axis.is_padded:
                tests += [index(start) >= 0, index(start) + length <= extent]
        return tirx.all(*tests)

    @contextmanager
    def _taps(
        self, code: Code, rank: int, sizes: Sequence[dims.Dim]
    ) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        """Loops over the first axes. Gives the distances, that in pixels, and the tap's number."""
        with ExitStack() as nest:
            distances: list[Expr] = []
            offset: Expr = 0
            number: Expr = 0
            for position, (axis, extent) in enumerate(zip(self.layer.window, sizes, strict=True)):
                offset *= extent
                if position < rank:
                    step = nest.enter_context(code.loop(axis.kernel))
                    distances.append(step * axis.dilation)
                    offset += distances[-1]
                    number = number * axis.kernel + step
            yield distances, offset, number

    def _origins(self, code: Code, pixel: Expr, first_channel: Expr) -> list[Expr]:
        """Where a pixel's channels start, in each part."""
        return [
            code.let(pixel * int(part.buffer.shape[-1]) + (first_channel + part.first))
            for part in self._parts
        ]

    def _copy(
        self,
        code: Code,
        origins: Sequence[Expr],
        distance: Expr,
        target: Buffer,
        place: Expr,
        pixels: int = 1,
    ) -> None:
        """So many pixels, which are `distance` pixels from the origins."""
        for part, origin in zip(self._parts, origins, strict=True):
            start = origin + distance * int(part.buffer.shape[-1])
            for offset, lanes in self._spans(code, part.count * pixels):
                values = as_type(load(part.buffer, start + offset, lanes), self.microkernel.lhs)
                code.store(target, place + offset, convert(values, self.dtype))
            place = place + part.count

    def _fill(self, code: Code, target: Buffer, place: Expr, pixels: int) -> None:
        zero = shifted_zero_point(self.layer.zero_point, str(self.source.dtype), self.microkernel)
        for offset, lanes in self._spans(code, pixels * self.channels):
            code.store(target, place + offset, splat(tirx.const(zero, self.dtype), lanes))

    def _spans(self, code: Code, length: int) -> Iterator[tuple[Expr, int]]:
        """Starts and widths that cover a length, some inside a loop. The last may overlap."""
        lanes = min(self.copy_lanes, 1 << (length.bit_length() - 1))
        per_iteration = lanes if lanes > 1 else _SCALARS_PER_ITERATION
        if length >= per_iteration:
            with code.loop(length // per_iteration) as iteration:
                for within in range(0, per_iteration, lanes):
                    yield iteration * per_iteration + within, lanes
        rest = length % per_iteration
        if lanes == 1 or rest == 1:
            yield from ((offset, 1) for offset in range(length - rest, length))
        elif rest:
            yield length - lanes, lanes
