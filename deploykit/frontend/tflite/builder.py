"""Collects the nodes of an ONNX graph, from formulas on its values."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.expressions import Expression
from deploykit.frontend.tflite.inference import Facts, Shape, infer
from deploykit.frontend.translated import DETAIL, SHORTCUT, USERS_OPERATOR

END = 2**31 - 1
"""Of a slice that runs to the end of its axis."""

_ALWAYS_USERS = ("If", "Relu", "Sigmoid", "Tanh")


@dataclass(eq=False)
class Value(Facts, Expression):
    """A tensor of the graph."""

    builder: "Builder" = field(kw_only=True)
    name: str = ""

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

    def indices(self, numbers: Any) -> "Value":
        return self.builder.constant(numbers, "int64")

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
        return self if list(perm) == sorted(perm) else super().transpose(*perm)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.apply("Unsqueeze", self.builder.vector(axes)) if axes else self

    def squeeze(self, *axes: int) -> "Value":
        return self.apply("Squeeze", self.builder.vector(axes)) if axes else self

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

    def clip(self, low: object, high: object) -> "Value":
        return self.apply("Clip", low, high)

    def select(self, if_true: object, if_false: object) -> "Value":
        """One of the two must be a Value."""
        typed = next(side for side in (if_true, if_false) if isinstance(side, Value))
        return self.apply("Where", typed.like(if_true), typed.like(if_false))

    def __add__(self, other: object) -> "Value":
        return self if isinstance(other, int) and other == 0 else super().__add__(other)

    def __sub__(self, other: object) -> "Value":
        return self if isinstance(other, int) and other == 0 else super().__sub__(other)

    def __mul__(self, other: object) -> "Value":
        return self if isinstance(other, int) and other == 1 else super().__mul__(other)

    def __floordiv__(self, other: object) -> "Value":
        """For sizes, which are not negative."""
        return self / other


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
        self.stored: dict[str, Array] = {}
        """The initializers that are no constants, by name."""

    def constant(self, data: object, dtype: str | None = None) -> Value:
        array = np.asarray(data, dtype)
        return Value(array.dtype.name, array.shape, array, builder=self)

    def unknown(self, dtype: str, dims: Shape | None) -> Value:
        """An input of a graph, or a result of a node that is about to be appended."""
        return Value(dtype, dims, builder=self)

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
        outputs = [
            Value(facts.dtype, facts.dims, facts.array, facts.entries, builder=self)
            for facts in infer(op_type, inputs, count, attributes)
        ]
        if outputs[0].array is None:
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

    def offer_shortcut(
        self, result: Value, operator: str, operands: Sequence[Value], **attributes: Any
    ) -> Value:
        """Tells the compiler that its `operator` gives `result`, which this returns."""
        own = itertools.takewhile(lambda n: n.name == self.origin[0], reversed(self.body.nodes))
        nodes = list(own)
        paths: dict[Value, list[int]] = {result: []}
        for node in nodes:
            if node.outputs[0] in paths:
                for index, value in enumerate(node.inputs):
                    if value is not None:
                        paths.setdefault(value, [*paths[node.outputs[0]], index])
        if nodes and nodes[0].outputs == [result] and all(map(paths.get, operands)):
            ways = [paths[operand] for operand in operands]
            shortcut = {"operator": operator, "operands": ways, "attributes": attributes}
            nodes[0].metadata[SHORTCUT] = json.dumps(shortcut)
        return result

    def copy(self, value: Value) -> Value:
        """The same value, made by a node of the present body."""
        result = self.unknown(value.dtype, value.dims)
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
        value = self.unknown(array.dtype.name, array.shape)
        value.name = self.unique_name(name)
        self.stored[value.name] = array
        return value
