"""Which layers can go by Winograd's method, and how their filters are packed for it."""

from collections.abc import Sequence

import numpy as np

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, Weight
from deploykit.compiler.kernels.quantized.layer import Layer
from deploykit.compiler.kernels.quantized.tiles.choice import ProductParameters
from deploykit.compiler.kernels.quantized.tiles.tile import pack_dot_products
from deploykit.compiler.kernels.quantized.winograd.algorithms import TAPS
from deploykit.compiler.kernels.quantized.winograd.plan import Plan, Problem, choose_plan
from deploykit.compiler.kernels.quantized.winograd.products import multiplier_for
from deploykit.compiler.tir import dims
from deploykit.compiler.tuning.choices import NO, YES

_LIKELY_FREE_SIDE = 48


def plan_for(
    context: Context, layer: Layer, rows: Sequence[dims.Dim], filters: Value, zero_points: Value
) -> Plan | None:
    """None if the layer should go the direct way. `filters` are [3, 3, channels, columns]."""
    backend, wanted = context.backend, context.choices.get("winograd", 0)
    if not backend.uses_winograd or wanted == NO or layer.groups != 1 or len(layer.window) != 2:
        return None
    stride = layer.window[0].stride
    if any((axis.kernel, axis.stride, axis.dilation) != (TAPS, stride, 1) for axis in layer.window):
        return None
    multiplier = multiplier_for(backend.cpu, backend.microkernels[0])
    if multiplier is None:
        return None
    batch, *sides = rows
    height, width = (side if dims.is_static(side) else _LIKELY_FREE_SIDE for side in sides)
    low, high = _range_of_taps(filters, zero_points)
    problem = Problem(
        batch=batch if dims.is_static(batch) else 1,
        height=height,
        width=width,
        channels=filters.shape[-2],
        columns=filters.shape[-1],
        stride=stride,
        largest_weight=max(-low, high),
        tap_dtype="int8" if low >= -128 and high <= 127 else "int16",
        has_free_image=not dims.is_static(*sides),
    )
    parameters = ProductParameters.read(context.choices)
    return choose_plan(problem, multiplier, backend.cpu, parameters, is_forced=wanted == YES)


def _range_of_taps(filters: Value, zero_points: Value) -> tuple[int, int]:
    """Less their zero points, and for any weights that could take their place."""
    limits = np.iinfo(filters.dtype)
    zeros = zero_points.array if isinstance(zero_points, Constant) else [limits.min, limits.max]
    return limits.min - int(np.max(zeros)), limits.max - int(np.min(zeros))


def pack_filters(plan: Plan, centred: Tensor) -> Weight:
    """From int32 [tap * channel, column], less their zero points."""
    product, columns = plan.product, centred.shape[-1]
    taps = centred.reshape(TAPS**2, -1, columns)
    if plan.depth > taps.shape[1]:
        order = plan.channel_order(taps.shape[1])
        is_first = np.isin(np.arange(plan.depth), np.unique(order, return_index=True)[1])
        taps = taps.take(Tensor(taps.context, Constant(order)), axis=1)
        taps *= Constant(is_first.astype(np.int32)[:, None])
    kr = product.multiplier.kr
    if plan.stores_filters:
        matrix = np.kron(plan.algorithm.filter_matrix, plan.algorithm.filter_matrix)
        points = taps.like(Constant(matrix)) @ taps.reshape(TAPS**2, -1)
        arranged = points.astype("int16").reshape(plan.points, plan.slices, -1)
    else:
        arranged = taps.astype(plan.tap_dtype).reshape(TAPS**2, -1, kr * columns)
    return pack_dot_products(arranged.transpose(1, 0, 2).reshape(-1, columns), product.nr, 1, kr)
