"""Which rows of its operands each row of a node's result depends on.

An operator with no rule here is taken to need them all, which is always right.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.traits import operators_where, traits_of

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp FastGelu Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log
    Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow QLinearAdd QLinearLeakyRelu QLinearMul
    QLinearSigmoid QLinearWhere QuickGelu Reciprocal Relu Requantize Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
WINDOWED = (
    *("Conv", "ConvInteger", "FusedConv", "QLinearConv"),
    *("AveragePool", "LpPool", "MaxPool", "QLinearAveragePool"),
)
_END = 2**31 - 1


@dataclass(frozen=True)
class Reach:
    """Row `r` of the result reads `span` rows of each sliding operand, from `r * stride + offset`.

    The other fields make the node into one that is given exactly the rows that it reads.
    """

    axis: int | None
    """Of the result. None if it takes a single row, and drops the axis."""
    stride: int = 1
    span: int = 1
    offset: int = 0
    op_type: str | None = None
    """That of a node which keeps only the first operand, and no attributes."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[int, Array] = field(default_factory=dict)
    """By their positions among the operands."""

    def rows_read(self, rows: range) -> range:
        first, last = (row * self.stride + self.offset for row in (rows[0], rows[-1]))
        return range(first, last + self.span)

    def rows_within(self, given: range, length: int) -> range:
        """Those of the result's `length` that read only the `given` rows."""
        first = -((self.offset - given.start) // self.stride)
        last = (given.stop - self.span - self.offset) // self.stride
        return range(max(first, 0), min(last + 1, length))


@dataclass(frozen=True)
class Operation:
    """A node on whole windows, whose operands each slide or are constant."""

    node: onnx.NodeProto
    opset: int
    operands: Sequence[Array | None]
    result: Array
    axes: Mapping[int, int]
    """The sliding axis, by the position of each operand that has one."""

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return graphs.attributes(self.node)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_of(0)

    def shape_of(self, position: int) -> tuple[int, ...]:
        array = self.operand(position)
        return () if array is None else array.shape

    def operand(self, position: int) -> Array | None:
        return self.operands[position] if position < len(self.operands) else None

    def numbers(self, name: str, position: int) -> list[int]:
        """What older operator sets have as an attribute, and newer ones as an operand."""
        array = self.operand(position)
        return list(self.attributes.get(name, [])) if array is None else array.ravel().tolist()

    def axis(self, default: int) -> int:
        return int(self.attributes.get("axis", default)) % len(self.shape)

    def with_numbers(self, reach: Reach, **lists: tuple[int, Sequence[int]]) -> Reach:
        """Sets lists, each of which is given with its position, as `numbers` reads them."""
        if lists.keys() & self.attributes.keys():
            changed = {name: list(lists[name][1]) for name in lists.keys() & self.attributes.keys()}
            return replace(reach, attributes=changed)
        return replace(reach, constants={at: np.array(x, np.int64) for at, x in lists.values()})


def reach_of(operation: Operation) -> Reach | None:
    node = operation.node
    if not operation.result.size or (any(node.output[1:]) and node.op_type != "Split"):
        return None
    if rule := _OF_ANY_OPERANDS.get(node.op_type):
        return rule(operation)
    if node.op_type in _OF_FIRST_OPERAND and list(operation.axes) == [0]:
        return _OF_FIRST_OPERAND[node.op_type](operation, operation.axes[0])
    return None


def _elementwise(operation: Operation) -> Reach | None:
    shape = operation.result.shape
    from_end = {axis - len(operation.shape_of(i)) for i, axis in operation.axes.items()}
    if len(from_end) > 1:
        return None
    (axis,) = from_end
    for position in range(len(operation.operands)):
        given = operation.shape_of(position)
        size = given[axis] if len(given) >= -axis else 1
        if size != (shape[axis] if position in operation.axes else 1):
            return None
    return Reach(axis + len(shape))


def _concat(operation: Operation) -> Reach | None:
    first = 2 if operation.node.op_type == "QLinearConcat" else 0
    parts = range(first, len(operation.operands), 3 if first else 1)
    axes = {operation.axes.get(position) for position in parts}
    joined = operation.attributes["axis"] % operation.result.ndim
    is_alike = len(axes) == 1 and len(parts) == len(operation.axes)
    return Reach(axes.pop()) if is_alike and not axes & {None, joined} else None


def _gather(operation: Operation) -> Reach | None:
    gathered, index_rank = operation.axis(0), len(operation.shape_of(1))
    if 1 in operation.axes:
        return None if 0 in operation.axes else Reach(gathered + operation.axes[1])
    axis = operation.axes[0]
    if axis != gathered:
        return Reach(axis if axis < gathered else axis + index_rank - 1)
    if index_rank:
        return None
    row = operation.numbers("indices", 1)[0] % operation.shape[axis]
    return Reach(None, offset=row, constants={1: np.array(0, np.int64)})


def _matmul(operation: Operation) -> Reach | None:
    right = traits_of(operation.node.op_type).weights or 1
    if len(operation.axes) > 1 or min(len(operation.shape), len(operation.shape_of(right))) < 2:
        return None
    ((position, axis),) = operation.axes.items()
    axis -= len(operation.shape_of(position))
    # A scale or a zero point may have an entry for each row.
    own = (q for q in traits_of(operation.node.op_type).quantized if q.values == position)
    settings = (i for quantized in own for i in quantized[1:] if i is not None)
    if position not in (0, right) or any(math.prod(operation.shape_of(i)) > 1 for i in settings):
        return None
    other = operation.shape_of(0 if position else right)
    is_batch = axis < -2 and (len(other) < -axis or other[axis] == 1)
    is_free = axis == (-1 if position else -2)
    return Reach(axis + operation.result.ndim) if is_batch or is_free else None


def _gemm(operation: Operation, axis: int) -> Reach | None:
    bias = operation.shape_of(traits_of(operation.node.op_type).bias or 2)
    is_shared = len(bias) < 2 or bias[0] == 1
    return Reach(0) if is_shared and axis == operation.attributes.get("transA", 0) else None


def _windowed(operation: Operation, axis: int) -> Reach | None:
    attributes, op_type = operation.attributes, operation.node.op_type
    if op_type == "FusedConv" and operation.operand(3) is not None:
        return None
    if axis == 0:
        return Reach(0)
    first = 1 if attributes.get("channels_last") else 2
    count = len(operation.shape) - 2
    if not 0 <= (along := axis - first) < count:
        return None
    filters = operation.shape_of(traits_of(op_type).weights or 0)
    kernel = attributes.get("kernel_shape") or filters[2:]
    strides, dilations = (attributes.get(name) or [1] * count for name in ("strides", "dilations"))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    pads, mode = list(attributes.get("pads") or [0] * 2 * count), attributes.get("auto_pad", "")
    changes: dict[str, Any] = {"auto_pad": "NOTSET"}
    if mode.startswith("SAME"):
        for i, (stride, span) in enumerate(zip(strides, spans, strict=True)):
            given, made = operation.shape[first + i], operation.result.shape[first + i]
            total = max((made - 1) * stride + span - given, 0)
            pads[i] = (total + (mode == "SAME_LOWER")) // 2
            pads[count + i] = total - pads[i]
        if attributes.get("ceil_mode"):
            changes["ceil_mode"] = 0
    elif mode == "VALID":
        return Reach(axis, strides[along], spans[along])
    before = pads[along]
    pads[along] = pads[count + along] = 0
    return Reach(axis, strides[along], spans[along], -before, attributes=changes | {"pads": pads})


def _stft(operation: Operation, axis: int) -> Reach | None:
    if axis != 1:
        return Reach(0) if axis == 0 else None
    lengths = operation.numbers("frame_length", 3) or operation.shape_of(2)
    return Reach(1, operation.numbers("frame_step", 1)[0], lengths[0]) if lengths else None


def _dft(operation: Operation, axis: int) -> Reach | None:
    default = operation.attributes.get("axis", 1 if operation.opset < 20 else -2)
    (along,) = operation.numbers("", 2) or [default]
    rank = len(operation.shape)
    return None if axis in (along % rank, rank - 1) else Reach(axis)


def _slice(operation: Operation, axis: int) -> Reach | None:
    starts, ends = operation.numbers("starts", 1), operation.numbers("ends", 2)
    axes = [each % len(operation.shape) for each in operation.numbers("axes", 3)]
    axes = axes or list(range(len(starts)))
    steps = operation.numbers("steps", 4) or [1] * len(starts)
    if axis not in axes:
        return Reach(axis)
    at = axes.index(axis)
    if steps[at] < 1:
        return None
    first = range(operation.shape[axis])[starts[at] :].start
    if len(axes) == 1 and steps[at] == 1:
        return Reach(axis, offset=first, op_type="Identity")
    starts[at], ends[at] = 0, _END
    reach = Reach(axis, steps[at], offset=first)
    lists = {"starts": (1, starts), "ends": (2, ends), "axes": (3, axes), "steps": (4, steps)}
    return operation.with_numbers(reach, **lists)


def _pad(operation: Operation, axis: int) -> Reach | None:
    pads, rank = operation.numbers("pads", 1), len(operation.shape)
    axes = [each % rank for each in operation.numbers("axes", 3)] or list(range(rank))
    if axis not in axes:
        return Reach(axis)
    at = axes.index(axis)
    reach = Reach(axis, offset=-pads[at])
    pads[at] = pads[len(axes) + at] = 0
    if not any(pads):
        return replace(reach, op_type="Identity")
    return operation.with_numbers(reach, pads=(1, pads))


def _reshape(operation: Operation, axis: int) -> Reach | None:
    """Rows may be joined into longer ones, as samples are into frames, but not divided."""
    given, made = operation.shape, operation.result.shape
    outer, row = math.prod(given[:axis]), math.prod(given[axis + 1 :])
    for along, size in enumerate(made):
        joined, rest = divmod(math.prod(made[along + 1 :]), row)
        if math.prod(made[:along]) == outer and size > 1 and not rest:
            shape = np.array([*made[:along], -1, *made[along + 1 :]], np.int64)
            return Reach(along, joined, joined, op_type="Reshape", constants={1: shape})
    return None


def _transpose(operation: Operation, axis: int) -> Reach | None:
    return Reach(permutation_of(operation.node, len(operation.shape)).index(axis))


def permutation_of(transpose: onnx.NodeProto, rank: int) -> list[int]:
    return list(graphs.attributes(transpose).get("perm") or reversed(range(rank)))


def _reduction(operation: Operation, axis: int) -> Reach | None:
    if operation.node.op_type.startswith("Arg"):
        axes = [operation.axis(0)]
    else:
        axes = [each % len(operation.shape) for each in operation.numbers("axes", 1)]
    if not axes or axis in axes:
        return None
    keeps_axes = operation.attributes.get("keepdims", 1)
    return Reach(axis if keeps_axes else axis - sum(each < axis for each in set(axes)))


def _softmax(operation: Operation, axis: int) -> Reach | None:
    if operation.attributes.get("opset", operation.opset) < 13:
        return Reach(axis) if axis < operation.axis(1) else None
    return None if axis == operation.axis(-1) else Reach(axis)


def _layer_normalization(operation: Operation, axis: int) -> Reach | None:
    return _elementwise(operation) if axis < operation.axis(-1) else None


def _by_channel(operation: Operation, axis: int) -> Reach | None:
    is_plain = all(len(operation.shape_of(i)) < 2 for i in range(1, len(operation.operands)))
    is_training = operation.attributes.get("training_mode")
    return Reach(axis) if is_plain and axis != 1 and not is_training else None


def _scaling(operation: Operation, axis: int) -> Reach | None:
    if operation.attributes.get("block_size"):
        return None
    is_shared = math.prod(operation.shape_of(1)) == 1 or axis != operation.axis(1)
    return Reach(axis) if is_shared else None


def _across(default: int) -> Callable[[Operation, int], Reach | None]:
    """For an operator that works along the one axis that its attribute names."""
    return lambda operation, axis: None if axis == operation.axis(default) else Reach(axis)


_OF_ANY_OPERANDS: dict[str, Callable[[Operation], Reach | None]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("Concat", "QLinearConcat"), _concat),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    "Gather": _gather,
}
_OF_FIRST_OPERAND: dict[str, Callable[[Operation, int], Reach | None]] = {
    **dict.fromkeys(WINDOWED, _windowed),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(operators_where(lambda traits: traits.family == "reduction"), _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _reduction),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "QLinearSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_normalization),
    **dict.fromkeys(("BatchNormalization", "LRN"), _by_channel),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _scaling),
    **dict.fromkeys(("CastLike", "Lookup"), lambda _, axis: Reach(axis)),
    **dict.fromkeys(("Gemm", "QGemm"), _gemm),
    "DFT": _dft,
    "LpNormalization": _across(-1),
    "Pad": _pad,
    "STFT": _stft,
    "Slice": _slice,
    "Split": _across(0),
    "Transpose": _transpose,
}
