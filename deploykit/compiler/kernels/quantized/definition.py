"""Packs a quantized layer's weights for its kernel, and emits that.

With za and zb the zero points:
sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a).
The second term joins the bias at build time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploykit.compiler.building.broadcasting import common_shape, fitted
from deploykit.compiler.building.context import Context
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import (
    Constant,
    Value,
    Weight,
    channels_last,
    from_dims,
    identity_order,
    scalar,
)
from deploykit.compiler.kernels.family import Routine
from deploykit.compiler.kernels.gemm.tile_size import typical
from deploykit.compiler.kernels.geometry import WindowAxis
from deploykit.compiler.kernels.quantized import depthwise
from deploykit.compiler.kernels.quantized.dead_filters import may_skip_filters, sort_filters
from deploykit.compiler.kernels.quantized.epilogue import (
    Blocks,
    LayerWithEpilogue,
    emit_with_epilogue,
)
from deploykit.compiler.kernels.quantized.fused import emit_layer, unpadded
from deploykit.compiler.kernels.quantized.layer import Layer, Taps
from deploykit.compiler.kernels.quantized.packing import FREE_BLOCK_COLUMNS, pack_on_device
from deploykit.compiler.kernels.quantized.product import QuantizedProduct
from deploykit.compiler.kernels.quantized.scalar.choice import (
    choose_method,
    choose_window,
    rows_to_switch_at,
)
from deploykit.compiler.kernels.quantized.scalar.method import Method
from deploykit.compiler.kernels.quantized.scalar.product import ManyRows, ScalarProduct
from deploykit.compiler.kernels.quantized.stacking import by_columns, suits_stacking
from deploykit.compiler.kernels.quantized.staging import shifted_zero_point
from deploykit.compiler.kernels.quantized.tiles.choice import ProductParameters, choose_tile
from deploykit.compiler.kernels.quantized.tiles.scheduled import DotTile, ScheduledTile
from deploykit.compiler.kernels.quantized.tiles.tile import Tile, pack_dot_products
from deploykit.compiler.kernels.quantized.winograd.definition import pack_filters, plan_for
from deploykit.compiler.kernels.quantized.winograd.plan import Plan
from deploykit.compiler.kernels.quantized.winograd.routine import QuantizedWinograd, input_shift
from deploykit.compiler.kernels.rows import TYPICAL_ROWS, is_often_one_row, row_counts
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.microkernels.neon.requantizing import least_shift
from deploykit.compiler.microkernels.requantization import NO_REQUANTIZATION, Requantization
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims
from deploykit.frontend import transform

BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class Scaling:
    """From a layer's sums to its results. Each value has one entry, or one for each column."""

    bias: Value
    multiplier: Value
    shift: Value
    offset: Value | None
    requantization: Requantization

    @property
    def values(self) -> list[Value]:
        return [self.bias, self.multiplier, self.shift, *filter(None, [self.offset])]


# With a multiplier of 0, no panel is marked as slow.
NO_SCALING = Scaling(
    scalar(0, "int32"), scalar(0, "int32"), scalar(0, "int32"), None, NO_REQUANTIZATION
)
"""For a layer whose sums stay int32."""


@dataclass(frozen=True)
class Operands:
    data: Value
    """In ONNX's order."""
    zero_point: int
    filters: Value
    """[window..., input channels of a group, columns], or a matmul's [batch..., depth, columns]."""
    filter_zero_points: Value
    """One, or one for each column."""
    window: Sequence[WindowAxis] = ()
    """Empty for a matmul."""
    groups: int = 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.filters.shape[-2:] == (1, self.groups)

    @property
    def has_stored_filters(self) -> bool:
        """Whether the weight transform can pack them."""
        is_stored = isinstance(self.filters, Constant | Weight)
        return is_stored and len(self.filters.shape) == len(self.window) + 2


def suits_kernels(context: Context, operands: Operands, scaling: Scaling) -> bool:
    data, filters, window = operands.data, operands.filters, operands.window
    per_column = [operands.filter_zero_points, *scaling.values]
    if not all(isinstance(value, Constant | Weight) for value in per_column):
        return False
    if not {data.dtype, filters.dtype} <= set(BYTES):
        return False
    if scaling.requantization.dtype not in BYTES and scaling is not NO_SCALING:
        return False
    if min(len(data.shape), len(filters.shape)) < 2:
        return False
    if any(dims.is_value(size, 0) for size in filters.shape):
        return False
    shapes: list[dims.Shape] = [(), (1,)]
    if operands.has_stored_filters:
        shapes.append(filters.shape[-1:])
    elif window or not dims.is_static(filters.shape[-2]):
        return False
    if any(value.shape not in shapes for value in per_column):
        return False
    if not context.backend.microkernels or any(dims.is_value(n, 0) for n in data.shape):
        return False
    if not all(dims.is_static(axis.before) and axis.spread == 1 for axis in window):
        return False
    if not operands.is_depthwise or len(window) == 1:
        return True
    return (
        len(window) == 2
        and dims.is_static(window[1].size)
        and window[1].kernel <= depthwise.WIDEST_WINDOW
    )


def quantized_layer(context: Context, operands: Operands, scaling: Scaling) -> Value:
    if not operands.has_stored_filters:
        return _product_of_activations(context, operands, scaling)
    operands, scaling = _with_filters_settled(context, operands, scaling)
    data, window = operands.data, operands.window
    *_, channels, columns = operands.filters.shape
    order = channels_last(len(data.shape)) if window else identity_order(len(data.shape))
    shape = list(data.shape)
    shape[order[-1]] = channels * operands.groups
    source = context.emit.arranged(context.emit.assume_shape(data, tuple(shape)), order)
    source, window = unpadded(context, source, window, operands.zero_point)
    rows = [data.shape[0], *(axis.outputs for axis in window)] if window else shape[:-1]
    layer = _layer(operands, window, scaling)
    plan = plan_for(context, layer, rows, operands.filters, operands.filter_zero_points)
    if plan:
        routine, *packed = _winograd(context, operands, scaling, layer, plan)
    else:
        prepare = _depthwise if operands.is_depthwise else _product
        routine, *packed = prepare(context, operands, scaling, layer, rows)
    kind = "depthwise" if operands.is_depthwise else "conv" if window else "matmul"
    name, shape = f"quantized_{kind}", [*rows, columns]
    if scaling is NO_SCALING:
        family, depth = LayerWithEpilogue(routine, None), math.prod(operands.filters.shape[:-1])
        return emit_with_epilogue(context, name, family, source, packed, shape, depth)
    stages_its_input = not (plan or operands.is_depthwise)
    return emit_layer(context, name, routine, source, packed, shape, stages_its_input)


def _layer(operands: Operands, window: Sequence[WindowAxis], scaling: Scaling) -> Layer:
    return Layer(
        Taps.of(window),
        operands.groups,
        operands.zero_point,
        scaling.requantization,
        has_offset=scaling.offset is not None,
    )


def _product_of_activations(context: Context, operands: Operands, scaling: Scaling) -> Value:
    """Or of any whose right side is a batch of matrices."""
    data, matrices = operands.data, operands.filters
    depth, columns = matrices.shape[-2:]
    batch = common_shape(context, [data.shape[:-2], matrices.shape[:-2]])
    data = context.emit.assume_shape(data, (*data.shape[:-1], depth))
    data = fitted(context, data, (*batch, *data.shape[-2:]))
    matrices = fitted(context, matrices, (*batch, depth, columns))
    # With one matrix for the whole batch, the batch is just more rows.
    batch_rank = len(batch) if len(matrices.shape) > 2 else 0
    outer = [*batch, data.shape[-2]]

    # Some tiles depend on the weights' values, which only the weight transform can look into.
    microkernels = [row for row in context.backend.microkernels if row.tile != "saturating"]
    cpu = replace(context.backend.cpu, bounds_sums=False)
    width = columns if dims.is_static(columns) else FREE_BLOCK_COLUMNS
    rows = outer[batch_rank:]
    tile = _choose(context, microkernels, cpu, math.prod(map(typical, rows)), rows, depth, width)
    zero_point = shifted_zero_point(operands.zero_point, data.dtype, tile.microkernel)
    zero_points = Tensor(context, operands.filter_zero_points).astype("int32")
    zero_points = _moved(zero_points, matrices.dtype, tile.microkernel.rhs)
    bias = zero_points * (zero_point * depth) + scaling.bias
    layer = _layer(operands, (), scaling)
    layer, of_zeros = _columns_for(tile, layer, bias, scaling, zero_points, tile.nr)
    weights, biased, block = pack_on_device(context, matrices, tile, zero_point, of_zeros)
    routine, *constants = _routine(context, layer, tile)
    return emit_with_epilogue(
        context,
        "quantized_matmul",
        LayerWithEpilogue(routine, Blocks(batch_rank, block)),
        context.emit.arranged(data, identity_order(len(data.shape))),
        [weights, biased, *constants],
        [*outer, columns],
        depth,
    )


def _with_filters_settled(
    context: Context, operands: Operands, scaling: Scaling
) -> tuple[Operands, Scaling]:
    how, filters = scaling.requantization, _static(operands.filters)
    if scaling.offset is None or how.rounding not in ("even", "away", "up"):
        return operands, scaling
    zero_points, *rows = (
        per_column(context, value, filters.shape[-1])
        for value in (operands.filter_zero_points, *scaling.values)
    )
    filters, bias, multiplier, shift, offset = context.emit.transform.own_step(
        transform.SETTLE_FILTERS,
        [filters, zero_points, *rows],
        [(value.shape, value.dtype) for value in (filters, *rows)],
        low=how.low - how.zero_point,
        high=how.high - how.zero_point,
    )
    return replace(operands, filters=filters), Scaling(bias, multiplier, shift, offset, how)


def _product(
    context: Context, operands: Operands, scaling: Scaling, layer: Layer, rows: Sequence[dims.Dim]
) -> tuple[Routine, *tuple[Value, ...]]:
    backend = context.backend
    sizes = math.prod(operands.filters.shape[:-1]), operands.filters.shape[-1] // layer.groups
    few, many = row_counts(rows, bool(layer.window))
    tile = _choose(
        context, backend.microkernels, backend.cpu, few, rows, *sizes, bool(layer.window)
    )
    skips = may_skip_filters(layer, *sizes) and scaling is not NO_SCALING
    for_skipping: list[Value] = []
    if skips:
        operands, scaling, for_skipping = _live_filters_first(context, operands, scaling, layer)
    weights, zero_points = _wide_filters(context, operands)

    def columns_for(tile: Tile | Method) -> tuple[Layer, Value]:
        kernel, bias = tile.microkernel, weights.like(scaling.bias)
        if zero_point := shifted_zero_point(layer.zero_point, operands.data.dtype, kernel):
            bias -= (weights - zero_points).reduce("Sum", [0], keep=False) * zero_point
        moved = _moved(zero_points, operands.filters.dtype, kernel.rhs)
        return _columns_for(tile, layer, bias, scaling, moved, weights.shape[1])

    # Only beside dot products does staging take much of the time.
    stacks = isinstance(tile, DotTile) and suits_stacking(layer, rows, operands.filters.shape[-2])
    codes = _moved(weights, operands.filters.dtype, tile.microkernel.rhs)
    codes = by_columns(codes, layer) if stacks else codes
    packed = tile.packed(codes.astype(tile.microkernel.rhs), layer.groups)
    own_layer, packed_columns = columns_for(tile)
    if packed.surplus:
        packed_columns = _less_surplus(Tensor(context, packed_columns), packed.surplus)
    routine, *others = _routine(context, own_layer, tile, skips, stacks)
    others += [packed.excess] if packed.excess else []
    target = backend.cpu, backend.microkernels[0]
    if least_rows := rows_to_switch_at(*target, few, many):
        method = choose_method(*target, many, *sizes)
        assert method and isinstance(routine, ScalarProduct)
        other_layer, other_columns = columns_for(method)
        for_many = ManyRows(method, least_rows, other_layer.has_weight_zero_points)
        routine = replace(routine, for_many=for_many)
        others += [other_columns, *method.constants()]
    return routine, *[packed.weights, packed_columns, *others, *for_skipping]


def _choose(
    context: Context,
    microkernels: list[MicroKernel],
    cpu: Cpu,
    rows_for_method: int,
    rows: Sequence[dims.Dim],
    depth: int,
    columns: int,
    has_window: bool = False,
) -> Tile | Method:
    method = choose_method(cpu, microkernels[0], rows_for_method, depth, columns)
    parameters = ProductParameters.read(context.choices)
    count = TYPICAL_ROWS if is_often_one_row(rows, has_window) else dims.product(rows)
    return method or choose_tile(microkernels, cpu, parameters, count, depth, columns)


def _moved(values: Tensor, dtype: str, wanted: str) -> Tensor:
    """Bytes of one type, widened, as those of the other."""
    distance = int(np.iinfo(wanted).min - np.iinfo(dtype).min)
    return values + distance if distance else values


def _columns_for(
    tile: Tile | Method,
    layer: Layer,
    bias: Tensor,
    scaling: Scaling,
    zero_points: Tensor,
    columns: int,
) -> tuple[Layer, Value]:
    """The packed columns, and the layer that says how to read them."""
    is_symmetric = isinstance(zero_points.value, Constant) and not zero_points.value.array.any()
    layer = replace(
        layer,
        has_weight_zero_points=not is_symmetric,
        has_one_weight_zero_point=_is_uniform(zero_points.value),
        is_for_assembly=isinstance(tile, ScheduledTile),
    )
    rows = [bias.value, *scaling.values[1:], *[zero_points.value] * (not is_symmetric)]
    return layer, _packed_columns(bias.context, rows, layer, columns, tile.nr, layer.groups)


def _routine(
    context: Context, layer: Layer, tile: Tile | Method, skips: bool = False, stacks: bool = False
) -> tuple[Routine, *tuple[Value, ...]]:
    """With any constants that it reads."""
    mc = ProductParameters.read(context.choices).mc
    if isinstance(tile, Method):
        return ScalarProduct(layer, tile, mc, skips_dead_filters=skips), *tile.constants()
    return (QuantizedProduct(layer, tile, mc, skips_dead_filters=skips, stacks_its_input=stacks),)


def _less_surplus(columns: Tensor, surplus: Weight) -> Value:
    """Each panel's columns start with their biases."""
    nr, length = surplus.shape[1], columns.shape[1]
    biases = columns.cut(1, 0, nr) - surplus
    return biases.apply("Concat", columns.cut(1, nr, length), axis=1).value


def _live_filters_first(
    context: Context, operands: Operands, scaling: Scaling, layer: Layer
) -> tuple[Operands, Scaling, list[Value]]:
    """The same layer with its columns sorted, and the buffers that tell its kernel how."""
    rows = [per_column(context, value, operands.filters.shape[-1]) for value in scaling.values]
    order, buffers = sort_filters(layer, *_wide_filters(context, operands), rows)

    def arranged(value: Value) -> Value:
        if _is_uniform(value):
            return value
        return order.like(value).take(order, axis=len(value.shape) - 1).value

    filters, zero_points = arranged(operands.filters), arranged(operands.filter_zero_points)
    bias, multiplier, shift, *offset = map(arranged, scaling.values)
    return (
        replace(operands, filters=filters, filter_zero_points=zero_points),
        Scaling(bias, multiplier, shift, offset[0] if offset else None, scaling.requantization),
        buffers,
    )


def _is_uniform(value: Value) -> bool:
    is_even = isinstance(value, Constant) and np.ptp(value.array.astype(np.int64)) == 0
    return bool(is_even) or math.prod(value.shape) == 1


def _winograd(
    context: Context, operands: Operands, scaling: Scaling, layer: Layer, plan: Plan
) -> tuple[Routine, Value, Value]:
    weights, zero_points = _wide_filters(context, operands)
    centred, bias = weights - zero_points, weights.like(scaling.bias)
    if zero_point := layer.zero_point - input_shift(operands.data.dtype):
        bias -= centred.reduce("Sum", [0], keep=False) * zero_point
    rows_of_columns = [bias.value, *scaling.values[1:]]
    packed = pack_filters(plan, centred)
    if plan.stores_filters or plan.tap_dtype != "int8":
        context.emit.transform.record_growth(packed, operands.filters)
    return (
        QuantizedWinograd(layer, plan),
        packed,
        _packed_columns(context, rows_of_columns, layer, weights.shape[1], plan.product.nr, 1),
    )


def _depthwise(
    context: Context, operands: Operands, scaling: Scaling, layer: Layer, rows: Sequence[dims.Dim]
) -> tuple[Routine, Value, Value]:
    if len(layer.window) == 1:
        layer, rows = replace(layer, window=(*layer.window, Taps())), [*rows, 1]
    parameters = depthwise.DepthwiseParameters.read(context.choices)
    microkernels, cpu = context.backend.microkernels, context.backend.cpu
    own = choose_window(cpu, microkernels[0], layer, operands.data.shape[2:])
    routine = own or depthwise.choose_depthwise(microkernels, cpu, parameters, layer, rows[-1])
    weights, zero_points = _wide_filters(context, operands)
    return (
        routine,
        pack_dot_products((weights - zero_points).astype("int16"), routine.nr, 1, 1),
        _packed_columns(context, scaling.values, routine.layer, layer.groups, routine.nr, 1),
    )


def _wide_filters(context: Context, operands: Operands) -> tuple[Tensor, Tensor]:
    """[depth, columns] and the zero points, as int32."""
    filters = Tensor(context, context.emit.transform.as_weight(_static(operands.filters)))
    flat = filters.reshape(math.prod(filters.shape[:-1]), filters.shape[-1])
    return flat.astype("int32"), flat.like(operands.filter_zero_points).astype("int32")


def _packed_columns(
    context: Context, rows: Sequence[Value], layer: Layer, columns: int, nr: int, groups: int
) -> Value:
    shape = (groups * dims.ceil_div(columns // groups, nr), layer.column_rows * nr + 1)
    return context.emit.transform.own_step(
        transform.PACK_COLUMNS,
        [per_column(context, row, columns) for row in rows],
        [(shape, "int32")],
        width=nr,
        groups=groups,
        rounding=layer.requantization.rounding,
        has_offset=int(layer.has_offset),
        **({"least_shift": least_shift(layer.requantization)} if layer.is_for_assembly else {}),
    )[0]


def per_column(context: Context, value: Value, columns: int) -> Constant | Weight:
    """A vector, from one number or from that many."""
    if isinstance(value, Constant):
        return Constant(np.broadcast_to(value.array.ravel(), columns).copy())
    flat = Tensor(context, value).reshape(-1)
    if flat.shape != (columns,):
        flat = flat.apply("Tile", from_dims([columns]))
    return _static(flat.value)


def _static(value: Value) -> Constant | Weight:
    assert isinstance(value, Constant | Weight)
    return value
