"""What `graph/narrow_types.py` leaves: unpacking stored values, and rounding to a narrow type."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.graph.narrow_types import carrier_of
from deploykit.compiler.operators.quantization import quantized, steps_and_zero
from deploykit.compiler.tir import dims
from deploykit.data.tensors import NARROW_BITS, is_float
from deploykit.errors import Unsupported
from deploykit.frontend.graphs import dtype_name, element_type

_EXPONENT_BITS = 0x7F800000


def _unpack(context: Context, node: Node) -> Value:
    """Each code is looked up in a table of all the type's values."""
    dtype, count = dtype_name(node.attributes["dtype"]), node.attributes["count"]
    bits = NARROW_BITS[dtype]
    with np.errstate(invalid="ignore"):
        values = np.arange(2**bits, dtype=np.uint8).view(dtype).astype(carrier_of(dtype))

    def definition(packed: View, table: View) -> Any:
        def element(*index: Any) -> Any:
            *outer, last = index
            byte = packed(*outer, last // (8 // bits)).astype("int32")
            shift = (last % (8 // bits) * bits).astype("int32")
            return table(tirx.bitwise_and(byte >> shift, 2**bits - 1).astype("int64"))

        return define([*packed.shape[:-1], dims.as_expr(count)], element, "unpack")

    return context.emit.kernel("unpack", definition, node[0], Constant(values))


def _rounded(data: Tensor, dtype: str, saturates: bool) -> Tensor:
    """The nearest value of a narrow float, with ties to even."""
    limits = ml_dtypes.finfo(dtype)
    largest = float(limits.max)
    tame = data.clip(-2 * largest, 2 * largest)
    bits = tame.apply("BitCast", to=element_type("int32")).apply("BitwiseAnd", _EXPONENT_BITS)
    power = bits.apply("BitCast", to=element_type("float32")).apply("Max", float(limits.tiny))
    step = power * 2.0**-limits.nmant
    nearest = (tame / step).apply("Round") * step
    if dtype.endswith("uz"):
        nearest = nearest.replaced(nearest.equals(0), 0)
    if saturates or NARROW_BITS[dtype] == 4:
        return nearest.clip(-largest, largest)
    beyond = nearest * math.inf if dtype == "float8_e5m2" else math.nan
    return nearest.replaced(abs(nearest) > largest, beyond)


def _cast(context: Context, node: Node) -> Value:
    if node[0].dtype == "float64":
        raise Unsupported("from float64, it would have to round twice")
    data, dtype = Tensor(context, node[0]), dtype_name(node.attributes["output_dtype"])
    return _rounded(data.astype("float32"), dtype, node.attributes.get("saturate", 1)).value


def _quantize(context: Context, node: Node) -> Value:
    steps, zero = steps_and_zero(context, node)
    dtype = dtype_name(node.attributes["output_dtype"])
    if is_float(dtype):
        # A float's zero point must be 0.
        return _rounded(steps.astype("float32"), dtype, node.attributes.get("saturate", 1)).value
    limits = ml_dtypes.iinfo(dtype)
    wide = steps.like(quantized(context, steps.value, zero, carrier_of(dtype)))
    return wide.clip(int(limits.min), int(limits.max)).value


OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {
    "CastNarrow": _cast,
    "QuantizeNarrow": _quantize,
    "Unpack": _unpack,
}
