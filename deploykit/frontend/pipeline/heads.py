"""A model's outputs as decoders read them: in their quantized form, for as long as they can."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from deploykit.data.quantization import Ends, Quantization
from deploykit.data.tensors import Array, TensorSpec, format_shape, is_float
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.own_operators import in_standard_operators
from deploykit.frontend.pipeline.running import Part
from deploykit.frontend.pipeline.splicing import is_fixed, part_of
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.tflite.builder import Builder, Value
from deploykit.frontend.traits import movers, traits_of
from deploykit.frontend.translated import USERS_OPERATOR

DECODE = "Decode"
"""The operator that reports give for a decoder's nodes."""
CANDIDATES = "deploykit.candidates"
"""Marks a node that tells which of a detector's rows are worth decoding."""

_REARRANGING = movers("rearranges")
_CODES = ("int8", "uint8", "int16", "uint16")
_TFLITE_NAMES = {"LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax", "EXP": "Exp", "ARG_MAX": "ArgMax"}


@dataclass(frozen=True)
class Head:
    """Numbers of the model's. Where there is a `quantization`, `value` has their integers."""

    value: Value
    quantization: Quantization | None
    row_axis: int = 0
    """In a table, the axis that has an entry for each anchor."""

    @property
    def rows(self) -> int:
        return self.value.fixed(self.row_axis)

    @property
    def width(self) -> int:
        return self.value.fixed(1 - self.row_axis)

    def real(self) -> Value:
        if not self.quantization:
            return self.value.cast("float32")
        (scale,), (zero_point,) = self.quantization.scales, self.quantization.zero_points
        return (self.value.cast("int32") - zero_point).cast("float32") * scale

    def ordered(self) -> Value:
        """Numbers in the same order as the real ones, of a type that every operator takes."""
        return self.value.cast("float32" if is_float(self.value.dtype) else "int32")

    def columns(self, start: int, stop: int) -> "Head":
        is_whole = (start, stop) == (0, self.width)
        return (
            self
            if is_whole
            else replace(self, value=self.value.cut(1 - self.row_axis, start, stop))
        )

    def at(self, rows: Value) -> Value:
        """Those rows, in floats."""
        taken = self.value.take(rows, self.row_axis)
        return replace(self, value=taken.transpose(self.row_axis, 1 - self.row_axis)).real()

    def best(self) -> Value:
        """Of each row, as `ordered`."""
        if self.width == 1:
            return self.ordered().reshape(self.rows)
        return self.ordered().reduce("Max", [1 - self.row_axis], keep=False)

    def bound(self, real: float, is_difference: bool = False) -> float:
        """What `ordered` exceeds wherever the real number exceeds `real`, and seldom elsewhere."""
        if is_float(self.value.dtype):
            return real - 1e-4 * (1 + abs(real))
        known = self.quantization or Quantization((1.0,), (0,), self.value.dtype)
        steps: int = math.floor(np.clip(real / known.scales[0] - 0.01, -(2**30), 2**30))
        return steps if is_difference else steps + known.zero_points[0]


def rows_where(passes: Value) -> Value:
    """The numbers of the candidates."""
    passes.builder.body.nodes[-1].metadata[CANDIDATES] = ""
    return passes.apply("NonZero").reshape(-1)


def decoding_values(pipeline: onnx.ModelProto) -> set[str]:
    """Those that its decoders make."""
    return {
        name for node in pipeline.graph.node if _kind_of(node) == DECODE for name in node.output
    }


def _kind_of(node: onnx.NodeProto) -> str:
    """The operator of the user's that it is part of."""
    marks = (entry.value for entry in node.metadata_props if entry.key == USERS_OPERATOR)
    return next(marks, node.op_type)


class Network:
    """What the steps after a model can ask of it. It may grow, as models are spliced on."""

    def __init__(
        self, model: onnx.ModelProto, ends: Ends, builder: Builder, sees_through: bool
    ) -> None:
        """With `sees_through`, a float that is only dequantized is read as its integers."""
        self.model, self.builder = model, builder
        self._ends, self._sees_through = ends, sees_through
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        constants = filter(graphs.holds_tensor, model.graph.node)
        self._stored |= {node.output[0]: node.attribute[0].t for node in constants}
        self._declared = {value.name: graphs.spec_of(value) for value in model.graph.output}

    def spec(self, name: str) -> TensorSpec:
        """With fixed sizes."""
        if (declared := self._declared.get(name)) and is_fixed(declared):
            return declared
        if (inferred := self._inferred.get(name)) and is_fixed(inferred):
            return inferred
        array = self.sample(name)
        return TensorSpec(name, array.dtype.name, array.shape)

    def sample(self, name: str) -> Array:
        """What an output holds when all inputs are zero."""
        return self._samples[name]

    def value(self, spec: TensorSpec) -> Value:
        shape = tuple(size if isinstance(size, int) else None for size in spec.shape)
        value = self.builder.unknown(spec.dtype, shape)
        value.name = spec.name
        return value

    def head(self, name: str) -> Head:
        return self._head(self.spec(name))

    def table(self, name: str, is_row_count: Callable[[int], bool] | None = None) -> Head:
        """An output as rows and columns. The rows come first, unless `is_row_count` denies it."""
        return self._table(self.spec(name), is_row_count)

    def columns(self, name: str, table: Head, start: int, stop: int) -> Head:
        """Where a model joins boxes and scores in floats, the scores may still be quantized."""
        node, rank = self._makers.get(name), len(self.spec(name).shape)
        if node and node.op_type == "Concat" and self._sees_through and not table.quantization:
            axis, first = graphs.attributes(node)["axis"] % rank, 0
            for part in map(self._inferred.get, node.input):
                if not part or not is_fixed(part) or axis != rank - 1 - table.row_axis:
                    break
                if (first, first + int(part.shape[axis])) == (start, stop):
                    head = self._head(part)
                    shape = map(int, part.shape[-2:])
                    return Head(head.value.reshape(*shape), head.quantization, table.row_axis)
                first += int(part.shape[axis])
        return table.columns(start, stop)

    def operators_in(self, name: str) -> set[str]:
        """Those between a value and the last layers before it, by ONNX's names."""
        found, seen, waiting = set[str](), set[str](), [name]
        while waiting:
            node = self._makers.get(current := waiting.pop())
            if current in seen or not node or traits_of(node.op_type).weights:
                continue
            seen.add(current)
            kind = _kind_of(node)
            found.add(_TFLITE_NAMES.get(kind, kind.removeprefix("QLinear")))
            waiting += [] if traits_of(node.op_type).reads_only_shape else node.input
        return found

    def classes_behind(self, name: str) -> int | None:
        """How many scores an ArgMax chose from, if the value is its result."""
        node = self._makers.get(name)
        while node and node.op_type in (*_REARRANGING, "Cast"):
            node = self._makers.get(node.input[0])
        if node and node.op_type == "ArgMax" and (spec := self._inferred.get(node.input[0])):
            size = spec.shape[graphs.attributes(node).get("axis", 0)] if spec.shape else None
            return size if isinstance(size, int) else None
        return None

    def _table(self, spec: TensorSpec, is_row_count: Callable[[int], bool] | None) -> Head:
        sizes = list(map(int, spec.shape))
        while len(sizes) > 2 and 1 in sizes[:-1]:
            sizes.remove(1)
        if len(sizes) != 2:
            raise InputError(
                f"'{spec.name}' is {format_shape(spec.shape)}, and no table of anchors"
            )
        head = self._head(spec)
        is_turned = (
            is_row_count is not None and not is_row_count(sizes[0]) and is_row_count(sizes[1])
        )
        return Head(head.value.reshape(*sizes), head.quantization, int(is_turned))

    def _head(self, spec: TensorSpec) -> Head:
        given = self._ends.get(spec.name, ())
        if len(given) > 1 or any(max(len(q.scales), len(q.zero_points)) != 1 for q in given):
            raise InputError(f"'{spec.name}' must have one scale, or be floats")
        if not given and self._sees_through and (found := self._codes_of(spec.name)):
            name, quantization = found
            return Head(self.value(TensorSpec(name, quantization.dtype, spec.shape)), quantization)
        return Head(self.value(spec), given[0] if given else None)

    def _codes_of(self, name: str) -> tuple[str, Quantization] | None:
        """The integers that a value is dequantized from, rearranged as it is."""
        if not (node := self._makers.get(name)):
            return None
        if node.op_type not in _REARRANGING:
            return self._dequantized_by(node)
        if not (found := self._codes_of(node.input[0])):
            return None
        moved = self.model.graph.node.add()
        moved.CopyFrom(node)
        moved.input[0], moved.output[0] = found[0], self.builder.unique_name(f"{name}/codes")
        moved.name = moved.name and f"{moved.name}/codes"
        return moved.output[0], found[1]

    def _dequantized_by(self, node: onnx.NodeProto) -> tuple[str, Quantization] | None:
        if node.op_type == "DequantizeLinear" and len(node.input) == 3:
            scale, zero_point = self._numbers(node.input[1:])
            if scale is not None and zero_point is not None and zero_point.dtype.name in _CODES:
                known = Quantization((scale.item(),), (zero_point.item(),), zero_point.dtype.name)
                return (node.input[0], known) if scale.dtype == "float32" and scale > 0 else None
        return self._dequantized_by_tflite(node)

    def _dequantized_by_tflite(self, node: onnx.NodeProto) -> tuple[str, Quantization] | None:
        """The translation casts, subtracts any zero point, casts again, and multiplies."""
        operator = node.name
        if not operator.startswith("DEQUANTIZE:") or node.op_type != "Mul":
            return None
        numbers = {"Sub": np.zeros((), int)}
        while True:
            if node.op_type in ("Mul", "Sub") and (n := self._numbers(node.input)[1]) is not None:
                numbers[node.op_type] = n
            elif node.op_type != "Cast":
                return None
            maker = self._makers.get(node.input[0])
            if not maker or maker.name != operator:
                break
            node = maker
        # Only the width of its type matters, since it is cast before anything else reads it.
        known = Quantization((numbers["Mul"].item(),), (numbers["Sub"].item(),), "int16")
        return node.input[0], known

    def _numbers(self, names: Sequence[str]) -> list[Array | None]:
        """None for all but a constant of one element."""
        tensors = map(self._stored.get, names)
        return [to_array(t).reshape(()) if t and math.prod(t.dims) == 1 else None for t in tensors]

    @cached_property
    def _inferred(self) -> dict[str, TensorSpec]:
        model = in_standard_operators(self.model)
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
        try:
            graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}
        values = (*graph.input, *graph.value_info, *graph.output)
        return {value.name: graphs.spec_of(value) for value in values}

    @cached_property
    def _samples(self) -> dict[str, Array]:
        inputs = [value for value in self.model.graph.input if value.name not in self._stored]
        zeros = {
            spec.name: np.zeros([n if isinstance(n, int) else 1 for n in spec.shape], spec.dtype)
            for spec in map(graphs.spec_of, inputs)
        }
        model = part_of(self.model, inputs, list(self._declared))
        for value in model.graph.output:
            value.ClearField("type")
        try:
            return Part(model).run(zeros)
        except ReferenceFailure as failure:
            raise InputError(
                f"the model must run once to show what it gives: {failure}"
            ) from failure
