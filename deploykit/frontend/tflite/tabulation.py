"""Makes a table of a quantized function of one value, by having LiteRT compute every entry."""

from typing import Any

import numpy as np

from deploykit.errors import Unsupported
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call
from deploykit.frontend.tflite.file import Tensor
from deploykit.frontend.tflite.fixed_point import every_value, lookup
from deploykit.frontend.tflite.litert import run_plainly
from deploykit.frontend.tflite.schema import operator_code, packed, schema

# LiteRT stops the run at a negative operand of these.
_OF_POSITIVE_VALUES = ("RSQRT", "SQRT")


def tabulated(call: Call) -> Value:
    source = call.tensor(0)
    if source.dtype not in ("int8", "uint8", "int16"):
        raise call.unsupported_types()
    domain = every_value(source.dtype)
    operands = np.maximum(domain, source.zero_point) if call.kind in _OF_POSITIVE_VALUES else domain
    try:
        table = run_plainly(_model_of(call, domain.size), operands.astype(source.dtype))
    except ReferenceFailure as failure:
        raise Unsupported(f"it is not valid. {failure}") from failure
    return lookup(call[0], table, int(domain[0]))


def _model_of(call: Call, length: int) -> bytes:
    """The operator alone, on a vector."""
    types = schema()
    operator = types.OperatorT(inputs=[0], outputs=[1])
    table = type(call.operator.options).__name__.removesuffix("T")
    if hasattr(types.BuiltinOptions, table):
        operator.builtinOptions = call.operator.options
        operator.builtinOptionsType = getattr(types.BuiltinOptions, table)
    tensors = [_vector_like(tensor, length) for tensor in (call.tensor(0), call.result)]
    subgraph = types.SubGraphT(tensors, [0], [1], [operator])
    return packed(
        types.ModelT(3, [operator_code(call.kind)], [subgraph], buffers=[types.BufferT()])
    )


def _vector_like(tensor: Tensor, length: int) -> Any:
    types = schema()
    quantization = types.QuantizationParametersT(
        scale=[tensor.scale], zeroPoint=[tensor.zero_point]
    )
    kind = getattr(types.TensorType, tensor.dtype.upper())
    return types.TensorT([length], kind, quantization=quantization)
