"""Depthwise convolution in floats on ARM, by patches of outputs that share their loads.

There is no padded copy. Each way in which a patch can meet the padding has code of its own.
The last patch along an axis, and the last vector of channels, overlap the one before.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from tvm import te, tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.values import Constant, Value, channels_last
from deploykit.compiler.kernels import geometry
from deploykit.compiler.kernels.depthwise_patch import Patch, PlacedPatch, Taps
from deploykit.compiler.kernels.epilogue import Epilogue, with_epilogue
from deploykit.compiler.kernels.family import Family, FusedKernel, tagged
from deploykit.compiler.kernels.gemm.definition import packed
from deploykit.compiler.kernels.gemm.instructions import Instructions, instructions_for
from deploykit.compiler.kernels.window import Window, WindowParameters
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, Expr, Stage, loads

# These bound the size of the code: of one patch, and of its copies for the edges.
_MOST_PRODUCTS, _MOST_COPIES = 100, 16
_MOST_ROWS, _MOST_COLUMNS = 3, 8
# The least that prefetches reach along a row, and how far they reach along the channels.
_AHEAD_BYTES, _CHANNELS_AHEAD_BYTES = 256, 128
_CACHE_WAYS = 4
# In multiply-adds: to finish one output, and to start a patch.
_OUTPUT_COST, _PATCH_COST = 4, 16
# And what each load adds if two patches overflow the first-level cache, or one overflows its sets.
_OVERFLOW_COST, _CONFLICT_COST = 2, 6


class _Axis(NamedTuple):
    taps: Taps
    size: int
    before: int
    outputs: int

    @property
    def patches(self) -> int:
        return -(-self.outputs // self.taps.outputs)

    def start(self, patch: Expr) -> Expr:
        """Its first output."""
        return dims.smaller(patch * self.taps.outputs, self.outputs - self.taps.outputs)

    def origin(self, start: Expr) -> Expr:
        return start * self.taps.stride - self.before

    def stretches(self) -> list[tuple[int, tuple[int, ...]]]:
        """Runs of patches that are padded alike: the last one's number, and the inputs left."""
        offsets = list(self.taps.inputs)

        def inside(patch: int) -> tuple[int, ...]:
            origin = self.origin(self.start(patch))
            return tuple(offset for offset in offsets if 0 <= origin + offset < self.size)

        runs = itertools.groupby(range(self.patches), inside)
        return [(max(patches), left) for left, patches in runs]


@dataclass(frozen=True)
class Depthwise(Family):
    name: ClassVar[str] = Window.name
    down: _Axis
    across: _Axis
    in_assembly: bool = True

    def schedule(self, kernel: FusedKernel, cpu: Cpu) -> loops.Stmt:
        return with_epilogue(kernel, cpu, _DepthwiseLoops(self, kernel.anchor, cpu).build)

    def portable(self) -> Self:
        return replace(self, in_assembly=False)

    @property
    def pixels(self) -> int:
        """Those that a patch reads and writes."""
        down, across = self.down.taps, self.across.taps
        return len(down.inputs) * len(across.inputs) + down.outputs * across.outputs

    def has_room_for_next(self, cpu: Cpu, pixel_bytes: int) -> bool:
        """Whether the next patch can be prefetched while this one is in use."""
        return 2 * self.pixels * pixel_bytes <= 0.75 * cpu.l1_bytes


def depthwise_family(
    context: Context, data: Value, window: Sequence[geometry.WindowAxis]
) -> Depthwise | None:
    """None where LLVM is to write the loops."""
    cpu, parameters = context.backend.cpu, WindowParameters.read(context.choices)
    instructions = instructions_for(cpu, data.dtype)
    is_fixed = all(dims.is_static(axis.size, axis.outputs) for axis in window)
    is_cpu = context.backend.routine_lanes("float32") > 1
    if not (instructions and is_cpu and is_fixed and len(window) == 2):
        return None
    if data.shape[1] < cpu.lanes(data.dtype):
        return None
    heights, widths = range(1, _MOST_ROWS + 1), range(1, _MOST_COLUMNS + 1)
    sizes = list(itertools.product(heights, widths))
    if parameters != WindowParameters():
        sizes = [(parameters.patch_rows or 1, parameters.patch_columns or 1)]

    def along(axis: geometry.WindowAxis, count: int) -> _Axis:
        taps = Taps(min(count, axis.outputs), axis.kernel, axis.stride, axis.dilation)
        return _Axis(taps, axis.size, axis.before, axis.outputs)

    families = dict.fromkeys(Depthwise(along(window[0], h), along(window[1], w)) for h, w in sizes)
    pixel_bytes = data.shape[1] * instructions.itemsize
    in_order = sorted(families, key=lambda family: _cost(family, instructions, cpu, pixel_bytes))
    return next((family for family in in_order if _is_possible(family, instructions)), None)


def _cost(family: Depthwise, instructions: Instructions, cpu: Cpu, pixel_bytes: int) -> float:
    down, across = family.down.taps, family.across.taps
    taps = down.kernel * across.kernel
    reading = instructions.load_cost * (len(down.inputs) * len(across.inputs) + taps)
    way = cpu.l1_bytes // _CACHE_WAYS
    if family.pixels > _CACHE_WAYS * way // math.gcd(way, pixel_bytes):
        reading += _CONFLICT_COST * family.pixels
    elif not family.has_room_for_next(cpu, pixel_bytes):
        reading += _OVERFLOW_COST * family.pixels
    each = _PATCH_COST + reading + down.outputs * across.outputs * (taps + _OUTPUT_COST)
    return family.down.patches * family.across.patches * each


def _is_possible(family: Depthwise, instructions: Instructions) -> bool:
    patch = Patch(instructions, family.down.taps, family.across.taps)
    if len(patch.products) > _MOST_PRODUCTS or patch.loads is None:
        return False
    rows, columns = family.down.stretches(), family.across.stretches()
    reads_something = all(inputs for _, inputs in rows + columns)
    return reads_something and len(rows) * len(columns) <= _MOST_COPIES


def depthwise_in_patches(
    context: Context,
    family: Depthwise,
    data: Value,
    filters: Value,
    window: Sequence[geometry.WindowAxis],
) -> Value:
    """`filters` is [rows, columns, 1, channels]."""
    lanes, channels = context.backend.cpu.lanes(data.dtype), filters.shape[-1]
    if channels % lanes:
        order = np.r_[: channels - channels % lanes, channels - lanes : channels]
        filters = context.apply("Gather", filters, Constant(order), axis=3)

    def definition(source: View, weights: View) -> Any:
        steps = [te.reduce_axis((dims.as_expr(0), dims.as_expr(a.kernel)), "k") for a in window]
        taps = [step.var for step in steps]

        def total(batch: Any, y: Any, x: Any, channel: Any) -> Any:
            reached = geometry.positions(window, (y, x), taps)
            places = [place - axis.before for place, axis in zip(reached, window, strict=True)]
            value, panel = geometry.guarded(source, batch, channel, places, 0), channel // lanes
            lane = channel - dims.smaller(panel * lanes, channels - lanes)
            return te.sum(value * weights(panel, *taps, 0, lane), steps)

        shape = [source.shape[0], family.down.outputs, family.across.outputs, channels]
        sums = define(shape, total, "accumulators", notes=tagged(family, context.choices))
        return define(shape, sums, "depthwise_conv")

    return context.emit.kernel(
        "depthwise_conv",
        definition,
        geometry.with_channels_last(context, data),
        packed(context, filters, lanes),
        order=channels_last(4),
        fusion=Fusion.TAKES_EPILOGUE,
    )


class _DepthwiseLoops:
    def __init__(self, family: Depthwise, anchor: Stage, cpu: Cpu) -> None:
        self.anchor, self.down, self.across = anchor, family.down, family.across
        self.in_assembly = family.in_assembly
        self.channels, self.lanes = anchor.axes[-1].extent, cpu.lanes(anchor.dtype)
        self.source, self.weights = (loads(x)[0].source for x in (anchor.value.a, anchor.value.b))
        instructions = instructions_for(cpu, anchor.dtype)
        assert instructions
        self.patch = Patch(instructions, self.down.taps, self.across.taps)
        self.shape = [self.down.taps.outputs, self.across.taps.outputs]
        self.pixel_bytes, width = self.channels * instructions.itemsize, self.shape[1]
        self.columns_ahead = width * dims.ceil_div(_AHEAD_BYTES, width * self.pixel_bytes)
        self.prefetches_next = family.has_room_for_next(cpu, self.pixel_bytes)

    def build(self, epilogue: Epilogue) -> loops.Stmt:
        self.epilogue = epilogue
        inner = [self.across.patches, dims.ceil_div(self.channels, self.lanes)]

        def vector(index: list[Expr]) -> loops.Stmt:
            size, dtype = self.patch.size * self.lanes, self.anchor.dtype
            return loops.with_scratch(size, dtype, lambda sums: self._vector(sums, *index))

        return loops.tasks(
            [self.anchor.axes[0].extent, self.down.patches],
            self.anchor.work,
            lambda outer: loops.nest(inner, lambda rest: vector([*outer, *rest])),
        )

    def _vector(
        self, sums: Buffer, batch: Expr, row: Expr, column: Expr, panel: Expr
    ) -> loops.Stmt:
        """`row` and `column` count patches."""
        top, left = self.down.start(row), self.across.start(column)
        first = dims.smaller(panel * self.lanes, self.channels - self.lanes)

        def total(y: Expr, x: Expr, lane: Expr) -> Expr:
            return loops.load(sums, (y * self.shape[1] + x) * self.lanes + lane)

        def in_assembly(rows: tuple[int, ...], columns: tuple[int, ...]) -> loops.Stmt:
            pixel, stride = self.pixel_bytes, self.across.taps.stride
            ahead, prefetched = _CHANNELS_AHEAD_BYTES, columns
            if self.prefetches_next:
                # As many columns as a patch moves on by.
                ahead = 8 * dims.ceil_div(self.columns_ahead * stride * pixel, 8)
                prefetched = columns[-self.shape[1] * stride :]
            line = self.across.size * pixel
            placed = PlacedPatch(self.patch, rows, columns, line, pixel, prefetched, ahead)
            corner = self.down.origin(top) + rows[0], self.across.origin(left) + columns[0]
            inputs = loops.load(self.source, batch, *corner, first)
            return placed.sum_into(sums, inputs, loops.load(self.weights, panel, 0, 0, 0, 0))

        def in_loops(y: Expr, x: Expr) -> loops.Stmt:
            def added(taps: list[Expr], lane: Expr) -> loops.Stmt:
                inputs = replace(self.anchor, value=self.anchor.value.a)
                value = inputs.value_at([batch, top + y, left + x, first + lane], taps)
                term = value * loops.load(self.weights, panel, *taps, 0, lane)
                return loops.assign(total(y, x, lane), term + total(y, x, lane))

            zero = loops.vector(
                self.lanes, lambda i: loops.assign(total(y, x, i), self.anchor.start)
            )
            kernel = [self.down.taps.kernel, self.across.taps.kernel]
            steps = loops.nest(kernel, lambda k: loops.vector(self.lanes, lambda i: added(k, i)))
            return loops.sequence([zero, steps])

        def store(y: Expr, x: Expr) -> loops.Stmt:
            def element(lane: Expr, _: Expr) -> loops.Stmt:
                index = [batch, top + y, left + x, first + lane]
                return self.epilogue.store(total(y, x, lane), index)

            return loops.in_vectors(self.lanes, self.epilogue.lanes(self.lanes), element)

        def prefetch(y: Expr, x: Expr) -> loops.Stmt:
            index = [batch, top + y, left + x, first]
            along_channels = 3, _CHANNELS_AHEAD_BYTES // self.patch.instructions.itemsize
            axis, ahead = (2, self.columns_ahead) if self.prefetches_next else along_channels
            return loops.sequence(self.epilogue.prefetches(index, axis, ahead))

        def each_output(body: Callable[[Expr, Expr], loops.Stmt]) -> loops.Stmt:
            return loops.nest(self.shape, lambda place: body(*place))

        if not self.in_assembly:
            return loops.sequence([each_output(in_loops), each_output(store)])
        chosen = _by_stretch(
            self.down,
            row,
            lambda rows: _by_stretch(self.across, column, lambda each: in_assembly(rows, each)),
        )
        return loops.sequence([chosen, each_output(store), each_output(prefetch)])


def _by_stretch(
    axis: _Axis, patch: Expr, body: Callable[[tuple[int, ...]], loops.Stmt]
) -> loops.Stmt:
    *others, (_, inputs) = axis.stretches()
    statement = body(inputs)
    for last, inputs in reversed(others):
        statement = loops.when(tirx.LE(patch, dims.as_expr(last)), body(inputs), statement)
    return statement
