"""Writes ONNX's random operators out as a seeded generator, in ordinary operators.

No two runtimes draw the same numbers, so nothing after such a node could be compared. Written out,
the device and the reference share them. The generator is counter-based: element i is a hash of i,
of the node's seed, of the step of each loop around it, and of a variable that counts the runs.
"""

import hashlib
import itertools
import json
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from deploykit.data.state import GENERATOR
from deploykit.data.tensors import TensorSpec, is_float
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.functions import inline_functions
from deploykit.frontend.translated import STATE, USERS_OPERATOR, mark_as_added, metadata_of

DRAWN_BY = "deploykit.drawn_by"
"""The metadata of the last node that stands for a random one, which describes that one."""

_OLDEST_OPSET = 9
# A square of what is below this, plus a key, fits an int64.
_LIMIT = 2**31
_ROUNDS = 4
_FLOAT = onnx.TensorProto.FLOAT

_Context = Sequence[str | int]
"""Two hashes of the seed, the run and each loop's step. One alone would soon repeat."""


def seed_random_nodes(model: onnx.ModelProto) -> bool:
    """Gives a seed to each random node that has none. Says whether the model has any such node."""
    if any(_draws(node) for f in model.functions for node in graphs.nested_nodes(f.node)):
        # Each call must draw numbers of its own.
        model.CopyFrom(inline_functions(model))
    drawing = [node for node in graphs.nested_nodes(model.graph.node) if _draws(node)]
    taken = {graphs.attributes(node).get("seed") for node in drawing}
    free = (float(number) for number in itertools.count(1) if number not in taken)
    for node in drawing:
        if "seed" not in graphs.attributes(node):
            node.attribute.append(onnx.helper.make_attribute("seed", next(free)))
    return bool(drawing)


def write_out_random_numbers(model: onnx.ModelProto) -> None:
    """For a model that `seed_random_nodes` found some in. The generator becomes its variable."""
    opset = graphs.opsets(model).get("", 0)
    if opset < _OLDEST_OPSET:
        first = next(filter(_draws, graphs.all_nodes(model)))
        raise _refusal(first, f"it needs operator set {_OLDEST_OPSET} or later")
    types, graph = _element_types(model), model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(2, np.int64), GENERATOR))
    start = _Nodes(GENERATOR, opset, b"run")
    final = start.emit("Add", GENERATOR, np.array([0, 1]))
    context = start.hashed((0, 0), [start.emit("Gather", GENERATOR, index) for index in (0, 1)])
    _write_out(graph, start.nodes, context, opset, types)
    model.ir_version = max(model.ir_version, 4)
    variables = [{"name": GENERATOR, "initial": GENERATOR, "final": final}]
    onnx.helper.set_model_props(model, {**metadata_of(model), STATE: json.dumps(variables)})


def _write_out(
    graph: onnx.GraphProto,
    first: Sequence[onnx.NodeProto],
    context: _Context,
    opset: int,
    types: dict[str, int],
) -> None:
    """The `first` nodes go before the graph's own."""
    nodes = list(first)
    for node in graph.node:
        if _draws(node):
            nodes += _Draw(node, opset, types, context).written_out()
            continue
        if drawing := next(filter(_draws, graphs.nested_nodes([node])), None):
            bodies = graphs.subgraphs(node)
            if node.op_type == "If":
                for branch in bodies:
                    _write_out(branch, [], context, opset, types)
            elif node.op_type in ("Loop", "Scan"):
                step = bodies[0].input[0].name if node.op_type == "Loop" else _counted(node, graph)
                start = _Nodes(f"{context[0]}:{''.join(drawing.output)}", opset, b"step")
                # Some bodies declare their step as a list of one.
                inner = start.hashed(context, [start.emit("Reshape", step, np.zeros(0, int))])
                _write_out(bodies[0], start.nodes, inner, opset, types)
            else:
                raise _refusal(drawing, f"in a {node.op_type}, it would repeat its numbers")
        nodes.append(node)
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def _counted(scan: onnx.NodeProto, graph: onnx.GraphProto) -> str:
    """Gives a Scan a first state that counts its steps, and returns that one's name in the body."""
    (body,) = graphs.subgraphs(scan)
    first, one, count, following, last = (
        f"{''.join(scan.output)}:{name}" for name in ("first", "one", "count", "next", "last")
    )
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(0, np.int64), first))
    body.initializer.append(onnx.numpy_helper.from_array(np.array(1, np.int64), one))
    body.node.append(onnx.helper.make_node("Add", [count, one], [following], following))
    body.input.insert(0, graphs.value_info(TensorSpec(count, "int64", ())))
    body.output.insert(0, graphs.value_info(TensorSpec(following, "int64", ())))
    scan.input.insert(0, first)
    scan.output.insert(0, last)
    return count


def _draws(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx") and node.op_type in _DISTRIBUTIONS


def _refusal(node: onnx.NodeProto, cause: str) -> InputError:
    hint = "Make the random numbers an input of the model."
    return InputError(f"cannot compile {_described(node)}: {cause}", hint)


def _described(node: onnx.NodeProto) -> str:
    name = node.name or f"{node.op_type}:{''.join(node.output[:1])}"
    return graphs.describe(onnx.NodeProto(name=name, op_type=node.op_type))


def _element_types(model: onnx.ModelProto) -> dict[str, int]:
    types: dict[str, int] = {}
    for graph in graphs.all_graphs(onnx.shape_inference.infer_shapes(model).graph):
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        values = (*graph.input, *graph.value_info, *graph.output)
        types |= {value.name: value.type.tensor_type.elem_type for value in values}
    return types


class _Nodes:
    """Collects nodes whose names start alike, and hashes with keys that a seed gives."""

    def __init__(self, prefix: str, opset: int, seed: bytes) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix, self._opset, self._seed = prefix, opset, seed
        self._keys_taken = 0
        self._constants: dict[bytes, str] = {}

    def emit(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        result = f"{self._prefix}:{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [result], result, **attributes))
        mark_as_added(self.nodes[-1])
        return result

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if is_float(array.dtype.name) else np.int64)
        tensor = onnx.numpy_helper.from_array(array)
        if (content := tensor.SerializeToString()) not in self._constants:
            self._constants[content] = self.emit("Constant", value=tensor)
        return self._constants[content]

    def hashed(self, context: _Context, words: Sequence[str]) -> _Context:
        hashes = []
        for value in context:
            for word in words:
                mixed = self.emit("Add", self.emit("Add", word, self.key()), value)
                value = self.squared_plus(self.wrapped(mixed), self.key())
            hashes.append(value)
        return hashes

    def key(self) -> int:
        self._keys_taken += 1
        digest = hashlib.sha256(self._seed + str(self._keys_taken).encode()).hexdigest()
        return int(digest, 16) % _LIMIT

    def squared_plus(self, value: str, key: str | int) -> str:
        """The high half is added to the low one. A prime modulus would take a real division."""
        square = self.emit("Add", self.emit("Mul", value, value), key)
        return self.wrapped(self.emit("Add", square, self.emit("Div", square, _LIMIT)))

    def wrapped(self, value: str) -> str:
        if self._opset >= 10:
            return self.emit("Mod", value, _LIMIT)
        return self.emit("Sub", value, self.emit("Mul", self.emit("Div", value, _LIMIT), _LIMIT))


class _Draw(_Nodes):
    """The nodes for one random node."""

    def __init__(
        self, node: onnx.NodeProto, opset: int, types: dict[str, int], context: _Context
    ) -> None:
        self._node, self._types, self._context = node, types, context
        self._options = graphs.attributes(node)
        if not isinstance(self._options["seed"], float | int):
            raise _refusal(node, "its seed is not a number")
        prefix = f"{''.join(node.output[:1])}:{node.op_type}"
        super().__init__(prefix, opset, struct.pack("<d", self._options["seed"]))

    def written_out(self) -> list[onnx.NodeProto]:
        node = self._node
        takes_shape = node.op_type in ("RandomNormal", "RandomUniform")
        if len(node.output) != 1 or not ("shape" in self._options if takes_shape else node.input):
            raise _refusal(node, "it lacks its shape, its input or its output")
        values = _DISTRIBUTIONS[node.op_type](self)
        usual: int = onnx.TensorProto.INT32 if node.op_type == "Multinomial" else _FLOAT
        if node.input and node.op_type != "Multinomial":
            usual = self._types.get(node.input[0]) or _FLOAT
        self.emit("Cast", values, to=self._options.get("dtype") or usual)
        last = self.nodes[-1]
        last.output[0] = node.output[0]
        last.ClearField("metadata_props")
        last.metadata_props.add(key=USERS_OPERATOR, value=node.op_type)
        last.metadata_props.add(key=DRAWN_BY, value=_described(node))
        return self.nodes

    def uniform(self) -> str:
        low, high = self._options.get("low", 0.0), self._options.get("high", 1.0)
        return self._scaled(self._fractions(self._shape()), high - low, low)

    def normal(self) -> str:
        """By the Box-Muller transform."""
        shape = self._shape()
        logarithms = self.emit("Log", self._fractions(shape))
        radii = self.emit("Sqrt", self.emit("Mul", logarithms, -2.0))
        cosines = self.emit("Cos", self.emit("Mul", self._fractions(shape), 2 * math.pi))
        options = self._options.get("scale", 1.0), self._options.get("mean", 0.0)
        return self._scaled(self.emit("Mul", radii, cosines), *options)

    def bernoulli(self) -> str:
        chances = self.emit("Cast", self._node.input[0], to=_FLOAT)
        return self.emit("Less", self._fractions(self._shape()), chances)

    def multinomial(self) -> str:
        """The class whose logit is largest once Gumbel noise is added."""
        logits = self.emit("Cast", self._node.input[0], to=_FLOAT)
        rows = self.emit("Reshape", logits, np.array([0, 1, -1]))
        samples = np.array([1, self._options.get("sample_size", 1), 1])
        shape = self.emit("Mul", self.emit("Shape", rows), samples)
        noise = self.emit("Log", self.emit("Neg", self.emit("Log", self._fractions(shape))))
        return self.emit("ArgMax", self.emit("Sub", rows, noise), axis=2, keepdims=0)

    def _shape(self) -> str:
        if self._node.input:
            return self.emit("Shape", self._node.input[0])
        return self.constant(np.array(self._options["shape"], np.int64))

    def _scaled(self, values: str, scale: float, shift: float) -> str:
        return self.emit("Add", self.emit("Mul", values, float(scale)), float(shift))

    def _fractions(self, shape: str) -> str:
        """Uniform between 0 and 1, and never either. Each call gives other numbers."""
        first, second = self._context
        start = self.emit("Add", self._positions(shape), self.emit("Add", first, self.key()))
        state = self.squared_plus(self.wrapped(start), second)
        for _ in range(_ROUNDS - 1):
            state = self.squared_plus(state, self.key())
        # 23 bits and a half, which float32 holds exactly.
        steps = self.emit("Cast", self.emit("Div", state, 2**8), to=_FLOAT)
        return self.emit("Mul", self.emit("Add", steps, 0.5), 2.0**-23)

    def _positions(self, shape: str) -> str:
        one = onnx.numpy_helper.from_array(np.ones(1, np.float32))
        ones = self.emit("ConstantOfShape", shape, value=one)
        if self._opset >= 11:
            flat = self.emit("Range", 0, self.emit("Size", ones), 1)
        else:
            flat = self.emit("NonZero", self.emit("Reshape", ones, np.array([-1])))
        return self.emit("Reshape", flat, shape)


_DISTRIBUTIONS: dict[str, Callable[[_Draw], str]] = {
    "Bernoulli": _Draw.bernoulli,
    "Multinomial": _Draw.multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _Draw.normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _Draw.uniform),
}
