"""Makes a table of a quantized function of one value, by having LiteRT compute every entry."""

from contextlib import suppress
from typing import Any

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call
from deploykit.frontend.tflite.file import Operator, Tensor
from deploykit.frontend.tflite.fixed_point import every_value, limits_of, lookup
from deploykit.frontend.tflite.litert import run_plainly
from deploykit.frontend.tflite.schema import operator_code, packed, schema

# LiteRT stops the run at a negative operand of these.
_OF_POSITIVE_VALUES = ("RSQRT", "SQRT")


def tabulated(call: Call) -> Value:
    source = call.tensor(0)
    if source.dtype not in ("int8", "uint8", "int16"):
        raise call.unsupported_types()
    tables, operator = call.context.tables, call.operator
    if operator not in tables:
        # A process for each would take a second in all.
        alike = _alike(call)
        tables.update(dict.fromkeys(alike))
        with suppress(ReferenceFailure, Unsupported):
            tables.update(zip(alike, run_plainly(*map(_run_of, alike)), strict=True))
    if (table := tables.get(operator)) is None:
        try:
            (table,) = run_plainly(_run_of(operator))
        except ReferenceFailure as failure:
            raise Unsupported(f"it is not valid. {failure}") from failure
    return lookup(call[0], table, limits_of(source.dtype)[0])


def _alike(call: Call) -> list[Operator]:
    """The file's operators of the same kind and types."""

    def signature(operator: Operator) -> object:
        tensors = (*operator.inputs, *operator.outputs)
        return (
            operator.kind,
            len(operator.inputs),
            [t and (t.dtype, t.is_quantized) for t in tensors],
        )

    operators = (each for subgraph in call.context.file.subgraphs for each in subgraph.operators)
    return [each for each in operators if signature(each) == signature(call.operator)]


def _run_of(operator: Operator) -> tuple[bytes, Array]:
    source = operator.inputs[0]
    assert source
    operands = every_value(source.dtype)
    if operator.kind in _OF_POSITIVE_VALUES:
        operands = np.maximum(operands, source.zero_point)
    return _model_of(operator, source, operands.size), operands.astype(source.dtype)


def _model_of(original: Operator, source: Tensor, length: int) -> bytes:
    """The operator alone, on a vector."""
    types = schema()
    operator = types.OperatorT(inputs=[0], outputs=[1])
    table = type(original.options).__name__.removesuffix("T")
    if hasattr(types.BuiltinOptions, table):
        operator.builtinOptions = original.options
        operator.builtinOptionsType = getattr(types.BuiltinOptions, table)
    tensors = [_vector_like(tensor, length) for tensor in (source, original.outputs[0])]
    subgraph = types.SubGraphT(tensors, [0], [1], [operator])
    return packed(
        types.ModelT(3, [operator_code(original.kind)], [subgraph], buffers=[types.BufferT()])
    )


def _vector_like(tensor: Tensor, length: int) -> Any:
    types = schema()
    quantization = types.QuantizationParametersT(
        scale=[tensor.scale], zeroPoint=[tensor.zero_point]
    )
    kind = getattr(types.TensorType, tensor.dtype.upper())
    return types.TensorT([length], kind, quantization=quantization)
