"""Writes MediaPipe's custom operators with built-in ones, so that LiteRT can run the file.

This is their reference, so it shares only the reading of their options with the translation.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deploykit.errors import InputError
from deploykit.frontend.tflite.file import DAMAGED_HINT, File, Operator, integers, unpacked
from deploykit.frontend.tflite.operators import mediapipe
from deploykit.frontend.tflite.schema import operator_code, packed, schema

_Operand = int | np.ndarray
"""A tensor's index, or a constant."""


def with_stand_ins(file: File) -> tuple[bytes, list[str]]:
    """The file, or a copy with a note. Each of its tensors keeps its index."""
    kinds = {op.kind for each in file.subgraphs for op in each.operators if _has_stand_in(op)}
    if not kinds:
        return file.content, []
    model = unpacked(file.content)
    for subgraph, record in zip(file.subgraphs, model.subgraphs, strict=True):
        originals, record.operators = record.operators or [], []
        for operator, original in zip(subgraph.operators, originals, strict=True):
            if _has_stand_in(operator):
                _write(_Writer(model, record), operator, original)
            else:
                record.operators.append(original)
    note = (
        f"LiteRT has no reference kernel for MediaPipe's {', '.join(sorted(kinds))}. "
        "It ran a copy of the file in which built-in operators do the same."
    )
    return packed(model), [note]


def _has_stand_in(operator: Operator) -> bool:
    return operator.is_custom and operator.kind in _STAND_INS


class _Writer:
    """Appends operators to a subgraph."""

    def __init__(self, model: Any, subgraph: Any) -> None:
        self._model, self._subgraph = model, subgraph

    def __call__(
        self, kind: str, *operands: _Operand, to: str | int = "int32", options: Any = None
    ) -> int:
        """`to` is the type of the result, or the tensor that is to hold it."""
        inputs = [self._constant(x) if isinstance(x, np.ndarray) else x for x in operands]
        result = self._tensor(to) if isinstance(to, str) else to
        self._model.operatorCodes.append(operator_code(kind))
        operator = schema().OperatorT(len(self._model.operatorCodes) - 1, inputs, [result])
        if options is not None:
            table = type(options).__name__.removesuffix("T")
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema().BuiltinOptions, table)
        self._subgraph.operators.append(operator)
        return result

    def shape_of(self, x: int) -> int:
        return self("SHAPE", x, options=schema().ShapeOptionsT(schema().TensorType.INT32))

    def stacked(self, parts: Sequence[int], axis: int, dtype: str) -> int:
        return self("PACK", *parts, to=dtype, options=schema().PackOptionsT(len(parts), axis))

    def _constant(self, array: np.ndarray) -> int:
        self._model.buffers.append(schema().BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        return self._tensor(array.dtype.name, array.shape, len(self._model.buffers) - 1)

    def _tensor(self, dtype: str, shape: Sequence[int] = (), buffer: int = 0) -> int:
        kind = getattr(schema().TensorType, dtype.upper())
        self._subgraph.tensors.append(schema().TensorT(list(shape), kind, buffer))
        return len(self._subgraph.tensors) - 1


def _write(write: _Writer, operator: Operator, record: Any) -> None:
    stand_in, counts = _STAND_INS[operator.kind]
    if (len(operator.inputs), len(operator.outputs)) != counts or None in operator.inputs:
        message = f"operator '{operator.name}' needs {counts[0]} inputs and {counts[1]} outputs"
        raise InputError(message, DAMAGED_HINT)
    stand_in(write, operator, *integers(record.inputs), *integers(record.outputs))


def _ints(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int32)


def _spatial(sizes: Sequence[int], otherwise: int = 1) -> np.ndarray:
    """For arithmetic on the shape of an image."""
    return _ints(otherwise, *sizes, otherwise)


def _transposed_convolution(
    write: _Writer, operator: Operator, x: int, filters: int, bias: int, result: int
) -> None:
    assert operator.inputs[1]
    channels, *kernel, _ = operator.inputs[1].shape
    window = mediapipe.transposed_window(operator.options, kernel)
    last = write("SUB", write.shape_of(x), _ints(1))
    reach = write("MUL", last, _ints(1, *window.strides, 0))
    whole = write("ADD", reach, _ints(1, *kernel, channels))
    options = schema().TransposeConvOptionsT(schema().Padding.VALID, *window.strides[::-1])
    sums = write("TRANSPOSE_CONV", whole, filters, x, bias, to="float32", options=options)
    within_stride = write("FLOOR_MOD", last, _spatial(window.strides))
    excess = write("SUB", _spatial(kernel) - 1, within_stride)
    cut: _Operand = write("MAXIMUM", excess, _ints(0)) if window.is_padded else _ints(0, 0, 0, 0)
    write("SLICE", sums, write("FLOOR_DIV", cut, _ints(2)), write("SUB", whole, cut), to=result)


def _max_pool_with_indices(
    write: _Writer, operator: Operator, x: int, largest: int, indices: int
) -> None:
    types = schema()
    window, activation = mediapipe.pool_window(operator.options)
    padding = types.Padding.SAME if window.is_padded else types.Padding.VALID
    options = types.Pool2DOptionsT(padding, *window.strides[::-1], *window.kernel[::-1], activation)
    write("MAX_POOL_2D", x, to=largest, options=options)
    strides = _spatial(window.strides)
    last_start = write("MUL", write("SUB", write.shape_of(largest), _ints(1)), strides)
    reach = write("ADD", last_start, _spatial(window.kernel))
    total = write("MAXIMUM", write("SUB", reach, write.shape_of(x)), _ints(0))
    before = write("FLOOR_DIV", total, _ints(2))
    widths = write.stacked([before, write("SUB", total, before)], 1, "int32")
    padded = write("PADV2", x, widths, np.array(-np.inf, np.float32), to="float32")
    elements = []
    for offsets in itertools.product(*map(range, window.kernel)):
        start = _spatial(offsets, 0)
        bounds = start, write("ADD", last_start, start + 1), strides
        options = types.StridedSliceOptionsT()
        elements.append(write("STRIDED_SLICE", padded, *bounds, to="float32", options=options))
    options = types.ArgMaxOptionsT(types.TensorType.INT32)
    places = write("ARG_MAX", write.stacked(elements, 0, "float32"), _ints(0), options=options)
    excess = np.array(mediapipe.INDEX_EXCESS, np.float32)
    write("ADD", write("CAST", places, to="float32"), excess, to=indices)


def _max_unpool(write: _Writer, operator: Operator, x: int, indices: int, result: int) -> None:
    rows, columns = mediapipe.pool_window(operator.options)[0].kernel
    size = write("SLICE", write.shape_of(x), _ints(1), _ints(2))
    new_size = write("MUL", size, _ints(rows, columns))
    options = schema().ResizeNearestNeighborOptionsT(halfPixelCenters=True)
    values, chosen = (
        write("RESIZE_NEAREST_NEIGHBOR", each, new_size, to="float32", options=options)
        for each in (x, indices)
    )
    places = write("TILE", np.arange(rows * columns, dtype=np.int32).reshape(rows, columns), size)
    is_chosen = write(
        "EQUAL", write("CAST", chosen), write("EXPAND_DIMS", places, _ints(2)), to="bool"
    )
    write("SELECT_V2", is_chosen, values, np.array(0, np.float32), to=result)


# Each with the numbers of its inputs and of its outputs.
_STAND_INS: dict[str, tuple[Callable[..., None], tuple[int, int]]] = {
    "Convolution2DTransposeBias": (_transposed_convolution, (3, 1)),
    "MaxPoolingWithArgmax2D": (_max_pool_with_indices, (1, 2)),
    "MaxUnpooling2D": (_max_unpool, (2, 1)),
}
