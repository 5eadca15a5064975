"""Writes an ONNX graph. It infers each value's shape, and computes what is constant."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend import graphs, own_operators
from deploykit.frontend.constants import can_fold, evaluate
from deploykit.frontend.translated import DETAIL, USERS_OPERATOR

OPSET = 21
END = 2**31 - 1
"""Of a slice that runs to the end of its axis."""

Shape = tuple[int | None, ...]
"""None for a size that is known only at run time."""

_ALWAYS_USERS = ("If", "Relu", "Sigmoid", "Tanh")
_LONGEST_SHAPE = 64
_LARGEST_FOLDED_GROWTH = 2**20
# Through these, the known entries of a shape stay known. Only so many operands are data.
_SHAPE_ARITHMETIC = dict.fromkeys(("Cast", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"), 1)
_SHAPE_ARITHMETIC |= dict.fromkeys(("Add", "Concat", "Mul", "Sub"), _LONGEST_SHAPE)


@dataclass(eq=False)
class Value:
    """A tensor of the graph. In its arithmetic, a number or an array takes its type."""

    builder: "Builder"
    dtype: str
    dims: Shape | None
    """None if not even its rank is known."""
    array: Array | None = None
    """If it is a constant."""
    entries: Array | None = None
    """If it is a shape of which part is known: its entries, with NaN for the others."""
    name: str = ""

    # So that NumPy leaves `array * value` to us.
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise Unsupported("the rank of one of its inputs is not known until it runs")
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    def fixed(self, axis: int) -> int:
        """A size that the translation depends on."""
        if (size := self.shape[axis]) is None:
            hint = "Fix the free sizes of the model's inputs with --shape."
            raise Unsupported(f"axis {axis % self.rank} of its input must have a fixed size", hint)
        return size

    def sizes(self) -> "Value":
        """The shape, as a vector."""
        if None not in self.shape:
            return self.builder.constant(self.shape, "int64")
        vector = self.apply("Shape")
        vector.entries = np.array(self.shape, np.float64)
        return vector

    def size(self, axis: int) -> "int | Value":
        known = self.shape[axis]
        return self.sizes().take(axis) if known is None else known

    def like(self, other: object) -> "Value":
        return other if isinstance(other, Value) else self.builder.constant(other, self.dtype)

    def apply(self, op_type: str, *others: object, **attributes: Any) -> "Value":
        operands = [None if other is None else self.like(other) for other in others]
        while operands and operands[-1] is None:
            operands.pop()
        return self.builder.node(op_type, [self, *operands], **attributes)[0]

    def cast(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else self.apply("Cast", to=graphs.element_type(dtype))

    def reshape(self, *sizes: "int | Value") -> "Value":
        return self.reshape_to(self.builder.vector(sizes))

    def reshape_to(self, sizes: "Value") -> "Value":
        """Unlike in ONNX, a size of 0 means 0."""
        is_empty = sizes.array is not None and not sizes.array.all()
        result = self.apply("Reshape", sizes, allowzero=int(is_empty))
        if result.array is None and sizes.entries is not None:
            result.refine(tuple(int(size) if size >= 0 else None for size in sizes.entries))
        return result

    def refine(self, shape: Shape) -> None:
        """Takes the sizes that it does not know yet."""
        if self.dims is None:
            self.dims = shape
        elif len(shape) == len(self.dims):
            pairs = zip(self.dims, shape, strict=True)
            self.dims = tuple(other if own is None else own for own, other in pairs)

    def transpose(self, *perm: int) -> "Value":
        return self if list(perm) == sorted(perm) else self.apply("Transpose", perm=perm)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.apply("Unsqueeze", self.builder.vector(axes)) if axes else self

    def squeeze(self, *axes: int) -> "Value":
        return self.apply("Squeeze", self.builder.vector(axes)) if axes else self

    def take(self, indices: "int | Array | Value", axis: int = 0) -> "Value":
        if not isinstance(indices, Value):
            indices = self.builder.constant(indices, "int64")
        return self.apply("Gather", indices, axis=axis)

    def cut(self, axis: int, start: "int | Value", end: "int | Value", step: int = 1) -> "Value":
        bounds = (self.builder.vector([bound]) for bound in (start, end, axis, step))
        result = self.apply("Slice", *bounds)
        result.refine(tuple(None if i == axis % self.rank else n for i, n in enumerate(self.shape)))
        return result

    def pad(self, widths: "Sequence[tuple[int | Value, int | Value]]", fill: object = 0) -> "Value":
        """`widths` has what goes before and after, for each axis."""
        pads = self.builder.vector([pair[side] for side in (0, 1) for pair in widths])
        if pads.array is not None and not pads.array.any():
            return self
        result = self.apply("Pad", pads, fill)
        pairs = zip(widths, self.shape, strict=True)
        result.refine(tuple(size if pair == (0, 0) else None for pair, size in pairs))
        return result

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = True) -> "Value":
        """`kind` is what follows Reduce in the operator's name."""
        if not axes:
            return self
        return self.apply(f"Reduce{kind}", self.builder.vector(axes), keepdims=int(keep))

    def clip(self, low: object, high: object) -> "Value":
        return self.apply("Clip", low, high)

    def select(self, if_true: object, if_false: object) -> "Value":
        """One of the two must be a Value."""
        typed = next(side for side in (if_true, if_false) if isinstance(side, Value))
        return self.apply("Where", typed.like(if_true), typed.like(if_false))

    def equals(self, other: object) -> "Value":
        return self.apply("Equal", other)

    def __add__(self, other: object) -> "Value":
        return self if isinstance(other, int) and other == 0 else self.apply("Add", other)

    def __sub__(self, other: object) -> "Value":
        return self if isinstance(other, int) and other == 0 else self.apply("Sub", other)

    def __mul__(self, other: object) -> "Value":
        return self if isinstance(other, int) and other == 1 else self.apply("Mul", other)

    def __truediv__(self, other: object) -> "Value":
        """Of integers, the quotient is rounded towards zero."""
        return self.apply("Div", other)

    def __floordiv__(self, other: object) -> "Value":
        """For sizes, which are not negative."""
        return self / other

    def __radd__(self, other: object) -> "Value":
        return self + other

    def __rsub__(self, other: object) -> "Value":
        return self.like(other) - self

    def __rmul__(self, other: object) -> "Value":
        return self * other

    def __rtruediv__(self, other: object) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.apply("Neg")

    def __lt__(self, other: object) -> "Value":
        return self.apply("Less", other)

    def __gt__(self, other: object) -> "Value":
        return self.apply("Greater", other)

    def __ge__(self, other: object) -> "Value":
        return self.apply("GreaterOrEqual", other)


@dataclass
class Node:
    op_type: str
    domain: str
    inputs: Sequence[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]
    name: str
    metadata: dict[str, str]


@dataclass
class Body:
    """A graph: the model's own, or a branch or loop body."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


class Builder:
    def __init__(self) -> None:
        self.body = Body()
        self.origin = "", ""
        """The name and the kind of the file's operator that new nodes are part of."""
        self.node_count = 0
        self._names = set[str]()
        self._initializers: dict[object, onnx.TensorProto] = {}

    def constant(self, data: object, dtype: str | None = None) -> Value:
        array = np.asarray(data, dtype)
        return Value(self, array.dtype.name, array.shape, array)

    def vector(self, entries: Sequence[int | Value]) -> Value:
        """Of int64, from numbers and scalars."""
        if not any(isinstance(entry, Value) for entry in entries):
            return self.constant(entries, "int64")
        parts = [
            entry.cast("int64").reshape(1) if isinstance(entry, Value) else self.vector([entry])
            for entry in entries
        ]
        return self.concat(parts, 0)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.node("Concat", parts, axis=axis)[0]

    def full(self, sizes: Value, fill: Value) -> Value:
        result = fill.apply("Expand", sizes.cast("int64"))
        if sizes.entries is not None:
            result.refine(tuple(int(size) if size >= 0 else None for size in sizes.entries))
        return result

    def arange(self, count: int | Value) -> Value:
        start = self.constant(0, "int64")
        return start.apply("Range", start.like(count).cast("int64"), 1)

    def node(
        self, op_type: str, inputs: Sequence[Value | None], count: int = 1, **attributes: Any
    ) -> list[Value]:
        """A standard operator with `count` results, which are constants if they can be."""
        names = [f"in{i}" if value else "" for i, value in enumerate(inputs)]
        proto = onnx.helper.make_node(op_type, names, [f"out{i}" for i in range(count)])
        proto.attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
        outputs = [Value(self, dtype, shape) for dtype, shape in _inferred(proto, inputs)]
        if _should_fold(proto, inputs, outputs):
            arrays = [value.array if value else None for value in inputs]
            return [self.constant(array) for array in evaluate(proto, arrays, OPSET)]
        entries = _known_entries(proto, inputs, outputs[0])
        if entries is not None and not np.isnan(entries).any():
            return [self.constant(entries, outputs[0].dtype)]
        outputs[0].entries = entries
        self.append(op_type, inputs, outputs, attributes)
        return outputs

    def append(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        outputs: list[Value],
        attributes: dict[str, Any],
        domain: str = "",
    ) -> Node:
        """A node whose results the caller describes. An attribute may be a Body."""
        name, kind = self.origin
        node = Node(op_type, domain, inputs, outputs, attributes, name, {USERS_OPERATOR: kind})
        if op_type not in _ALWAYS_USERS:
            node.metadata[DETAIL] = ""
        self.body.nodes.append(node)
        self.node_count += 1
        return node

    def copy(self, value: Value) -> Value:
        """The same value, made by a node of the present body."""
        result = Value(self, value.dtype, value.dims)
        self.append("Identity", [value], [result], {})
        return result

    @contextmanager
    def nested(self, body: Body | None = None) -> Iterator[Body]:
        """Meanwhile, nodes go into that body or a new one."""
        outer, self.body = self.body, body or Body()
        yield self.body
        self.body = outer

    def unique_name(self, wanted: str) -> str:
        name = wanted if wanted not in self._names else f"{wanted} ({len(self._names)})"
        if name in self._names:
            return self.unique_name(name)
        self._names.add(name)
        return name

    def store(self, name: str, array: Array) -> Value:
        """An initializer that nothing is computed from before the model runs."""
        value = Value(self, array.dtype.name, array.shape, name=self.unique_name(name))
        self._initializers[value] = onnx.numpy_helper.from_array(array, value.name)
        return value

    def model(self, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = self._graph(self.body)
        graph.input.extend(inputs)
        graph.initializer.extend(self._initializers.values())
        opsets = [("", OPSET), (own_operators.DOMAIN, own_operators.OPSET)]
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets]
        return onnx.ModelProto(ir_version=10, opset_import=imports, graph=graph)

    def _graph(self, body: Body) -> onnx.GraphProto:
        inputs = [self._declared(value) for value in body.inputs]
        nodes = [self._proto(node) for node in body.nodes]
        outputs = [self._declared(value) for value in body.outputs]
        return onnx.helper.make_graph(nodes, "translated", inputs, outputs)

    def _declared(self, value: Value) -> onnx.ValueInfoProto:
        return onnx.helper.make_value_info(self._name_of(value, "carried"), _type_of(value))

    def _proto(self, node: Node) -> onnx.NodeProto:
        inputs = [self._name_of(value, node.name) if value else "" for value in node.inputs]
        attributes: dict[str, Any] = {
            name: self._graph(item) if isinstance(item, Body) else item
            for name, item in node.attributes.items()
        }
        outputs = [self._name_of(value, f"{node.name}/{node.op_type}") for value in node.outputs]
        proto = onnx.helper.make_node(
            node.op_type, inputs, outputs, node.name, domain=node.domain, **attributes
        )
        for key, text in node.metadata.items():
            proto.metadata_props.add(key=key, value=text)
        return proto

    def _name_of(self, value: Value, otherwise: str) -> str:
        if value.array is None:
            value.name = value.name or self.unique_name(otherwise)
            return value.name
        key = value.dtype, value.shape, hashlib.sha256(value.array.tobytes()).digest()
        if key not in self._initializers:
            name = self.unique_name(value.name or f"{otherwise}/constant")
            self._initializers[key] = onnx.numpy_helper.from_array(value.array, name)
        return self._initializers[key].name


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)
        for sizes in axes
    )


def _type_of(value: Value) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(graphs.element_type(value.dtype), value.dims)


def _inferred(
    node: onnx.NodeProto, inputs: Sequence[Value | None]
) -> list[tuple[str, Shape | None]]:
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if value}
    data = {
        name: onnx.numpy_helper.from_array(value.array)
        for name, value in given.items()
        if value.array is not None and value.array.size <= _LONGEST_SHAPE
    }
    types = {name: _type_of(value) for name, value in given.items()}
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    try:
        results = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[onnx.helper.make_opsetid("", OPSET)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Unsupported(f"its inputs do not fit it: {str(error).splitlines()[0]}") from error
    return [_described(results[name].tensor_type) for name in node.output]


def _described(tensor: Any) -> tuple[str, Shape | None]:
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    if any(size is not None and size < 0 for size in sizes):
        raise Unsupported("its result would have a negative size")
    return graphs.dtype_name(tensor.elem_type), sizes if tensor.HasField("shape") else None


def _elements(value: Value) -> float:
    if value.dims is None or None in value.dims:
        return math.inf
    return math.prod(size or 0 for size in value.dims)


def _should_fold(
    node: onnx.NodeProto, inputs: Sequence[Value | None], outputs: Sequence[Value]
) -> bool:
    operands = [value for value in inputs if value]
    if not can_fold(node) or any(value.array is None for value in operands):
        return False
    return sum(map(_elements, outputs)) <= sum(map(_elements, operands)) + _LARGEST_FOLDED_GROWTH


def _known_entries(
    node: onnx.NodeProto, inputs: Sequence[Value | None], result: Value
) -> Array | None:
    """Follows a shape through its arithmetic, so that a free batch leaves other sizes fixed."""
    operands = [value for value in inputs if value]
    if node.op_type not in _SHAPE_ARITHMETIC or result.dtype not in ("int32", "int64"):
        return None
    count = _SHAPE_ARITHMETIC[node.op_type]
    data, settings = operands[:count], operands[count:]
    if any(_elements(value) > _LONGEST_SHAPE or "int" not in value.dtype for value in data):
        return None
    arrays = [_entries_of(value) for value in data]
    if all(np.isnan(array).all() for array in arrays) or any(v.array is None for v in settings):
        return None
    if node.op_type == "Cast":
        return arrays[0]
    with suppress(ValueError):
        return evaluate(node, [*arrays, *(value.array for value in settings)], OPSET)[0]
    return None


def _entries_of(value: Value) -> Array:
    known = value.entries if value.array is None else value.array
    # A float64 holds smaller integers exactly.
    if known is None or (np.abs(known.astype(np.float64)) > 2**24).any():
        return np.full([size or 0 for size in value.shape], np.nan)
    return known.astype(np.float64)
