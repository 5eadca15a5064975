"""When the method pays, and its definition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from deploykit.compiler.building.context import Context, cast, reshaped
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.values import Constant, Value, Weight, channels_last
from deploykit.compiler.kernels import geometry
from deploykit.compiler.kernels.epilogue import with_epilogue
from deploykit.compiler.kernels.family import Family, FusedKernel, Work, tagged
from deploykit.compiler.kernels.gemm.definition import packed, panel_width
from deploykit.compiler.kernels.gemm.instructions import instructions_for
from deploykit.compiler.kernels.gemm.parameters import TileParameters
from deploykit.compiler.kernels.gemm.tile_size import tile_sizes
from deploykit.compiler.kernels.winograd import schedule
from deploykit.compiler.kernels.winograd.transforms import F2X2, F4X4, Method, as_matrix
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import loads
from deploykit.compiler.tuning.choices import decided

_METHODS = {method.outputs: method for method in (F2X2, F4X4)}
# With fewer channels, or vectors of them, the loops around the products cost what is saved.
_LEAST_CHANNELS = 16
_LEAST_VECTORS = 2
_LEAST_OUTPUTS = 6
_TYPICAL_SIDE = 32
# The rounding of F(4x4) grows with the depth. Up to here it is a fifth of what `verify` allows.
# In float16 it would leave two digits.
_DEEPEST_F4X4 = 256
# In multiply-adds: to read a byte of weights from memory, and to store a register of products.
_BYTE_COST, _STORE_COST = 0.4, 3
# Larger weights must save this share of the time.
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class Winograd(Family):
    name: ClassVar[str] = "winograd"
    parameters: TileParameters
    outputs: int
    """Along each side of a tile."""
    by_points: bool
    """If so, weights are [point and slice, panel, channel, nr]. Or [panel, point, channel, nr]."""
    in_assembly: bool

    def schedule(self, kernel: FusedKernel, cpu: Cpu) -> loops.Stmt:
        anchor = kernel.anchor
        # Of the operands, one is a stage, and only the weights have four axes.
        (patches,) = (stage for stage in kernel.stages if loads(anchor.value, stage.buffer))
        (weights,) = (load.source for load in loads(anchor.value) if len(load.indices) == 4)
        operands = schedule.Operands(patches, weights, self.by_points)
        method = _METHODS[self.outputs]
        nest = schedule.WinogradLoops(method, operands, self.parameters, cpu, self.in_assembly)
        return with_epilogue(kernel, cpu, nest.build, prologue=[patches])

    def work(self, kernel: FusedKernel) -> Work:
        """As many as the direct method needs, so that rates can be compared."""
        anchor = kernel.anchor
        return 2 * 3 * 3, [*(axis.extent for axis in anchor.axes), anchor.steps[-1].extent]

    def portable(self) -> Self:
        return replace(self, in_assembly=False)


def winograd_method(
    context: Context, data: Value, filters: Value, window: Sequence[geometry.WindowAxis]
) -> Method | None:
    """None if the direct sum is better."""
    plain = [(a.kernel, a.stride, a.dilation, a.spread, dims.is_static(a.before)) for a in window]
    cpu, (depth, columns) = context.backend.cpu, filters.shape[-2:]
    possible = plain == [(3, 1, 1, 1, True)] * 2 and cpu.computes(data.dtype)
    if not (context.backend.uses_winograd and possible and isinstance(filters, Weight | Constant)):
        return None
    lanes, sizes = cpu.lanes(data.dtype), tile_sizes(cpu, TileParameters(), data.dtype)
    across = dims.ceil_div(columns, lanes)
    batch = max(1, data.shape[0]) if dims.is_static(data.shape[0]) else 1
    sides = [axis.outputs if dims.is_static(axis.outputs) else _TYPICAL_SIDE for axis in window]

    def cost(outputs: int, points: int) -> float:
        tiles = batch * math.prod(dims.ceil_div(side, outputs) for side in sides)
        vectors = sizes.choose_vectors(tiles, across)
        step = sizes.rows_cost(tiles, sizes.choose_mr(vectors, tiles), vectors) / vectors
        weights = _BYTE_COST * np.dtype(data.dtype).itemsize * depth * columns
        total = points * (step * depth * across + weights)
        if outputs in _METHODS:
            transforms = _METHODS[outputs].cost * (dims.ceil_div(depth, lanes) + across)
            total += tiles * (transforms + _STORE_COST * points * across)
        return float(total)

    best, least = F2X2, cost(F2X2.outputs, F2X2.points)
    larger = cost(F4X4.outputs, F4X4.points)
    if data.dtype == "float32" and depth <= _DEEPEST_F4X4 and larger < (1 - _LEAST_GAIN) * least:
        best, least = F4X4, larger
    pays = (
        min(depth, columns) >= max(_LEAST_CHANNELS, _LEAST_VECTORS * lanes)
        and min(sides) >= _LEAST_OUTPUTS
        and least < (1 - _LEAST_GAIN) * cost(1, 3 * 3)
    )
    if not decided(context.choices.get("winograd", 0), pays):
        return None
    # A record that overrules the estimate gets the smaller weights.
    return best if pays else F2X2


def winograd_convolution(
    context: Context,
    method: Method,
    data: Value,
    filters: Value,
    window: Sequence[geometry.WindowAxis],
) -> Value:
    cpu, (depth, columns) = context.backend.cpu, filters.shape[2:]
    step, side, grid = method.outputs, method.side, _tile_grid(data, window, method.outputs)
    nr = panel_width(context, data.dtype, grid, columns)
    family = Winograd(
        TileParameters.read(context.choices),
        method.outputs,
        by_points=schedule.goes_by_points(cpu, method, data.dtype, dims.product(grid), depth),
        in_assembly=instructions_for(cpu, data.dtype) is not None,
    )
    kc = depth
    if family.by_points:
        kc //= schedule.count_slices(cpu, data.dtype, dims.product(grid), depth)
    panels = packed(context, _transformed_filters(context, method, filters, kc), nr)
    if family.by_points:
        panels = context.apply("Transpose", panels, perm=[1, 0, 2, 3])
    assert isinstance(panels, Weight)
    context.emit.transform.record_growth(panels, filters)

    def definition(
        source: View, weights: View, inward: View, outward: View, sizes: Sequence[dims.Dim]
    ) -> Any:
        def patch(batch: Any, row: Any, column: Any, i: Any, j: Any, channel: Any) -> Any:
            places = step * row + i - window[0].before, step * column + j - window[1].before
            return geometry.guarded(source, batch, channel, places, 0)

        tiles = [source.shape[0], *(dims.ceil_div(size, step) for size in sizes)]
        patches = define([*tiles, side, side, depth], patch, "patches")
        extents = (side, side, side, side, depth)
        steps = [te.reduce_axis((dims.as_expr(0), dims.as_expr(n)), "k") for n in extents]
        down, across, i, j, channel = (each.var for each in steps)

        def total(batch: Any, y: Any, x: Any, column: Any) -> Any:
            panel, point = column // nr, down * side + across
            plane = point * (depth // kc) + channel // kc
            place = (plane, panel) if family.by_points else (panel, plane)
            value = patches(batch, y // step, x // step, i, j, channel)
            value = value * inward(down, i) * inward(across, j)
            product = value * weights(*place, channel % kc, column % nr)
            return te.sum(product * outward(y % step, down) * outward(x % step, across), steps)

        shape, notes = [source.shape[0], *sizes, columns], tagged(family, context.choices)
        return define(shape, define(shape, total, "accumulators", notes=notes), "conv")

    matrices = (as_matrix(each, side) for each in (method.of_input, method.of_products))
    return context.emit.kernel(
        "conv",
        definition,
        geometry.with_channels_last(context, data),
        panels,
        *(Constant(matrix.astype(data.dtype)) for matrix in matrices),
        [axis.outputs for axis in window],
        order=channels_last(4),
        fusion=Fusion.TAKES_EPILOGUE,
    )


def _transformed_filters(context: Context, method: Method, filters: Value, kc: int) -> Value:
    """[point and slice, kc, columns]."""
    (depth, columns), matrix = filters.shape[2:], as_matrix(method.of_filter, 3)
    spread = Constant(np.kron(matrix, matrix).astype(np.float32)[..., None])
    # A weighted sum, not a MatMul, whose rounding would depend on this machine's BLAS.
    taps = reshaped(context, cast(context, filters, "float32"), [9, -1])
    terms = context.apply("Mul", spread, taps)
    rows = [context.apply("Gather", terms, Constant(np.array(i)), axis=1) for i in range(9)]
    shape = [method.points * depth // kc, kc, columns]
    return cast(context, reshaped(context, context.apply("Sum", *rows), shape), filters.dtype)


def _tile_grid(data: Value, window: Sequence[geometry.WindowAxis], outputs: int) -> list[dims.Dim]:
    return [data.shape[0], *(dims.ceil_div(axis.outputs, outputs) for axis in window)]
