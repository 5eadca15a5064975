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
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from deploykit.data.state import GENERATOR
from deploykit.data.tensors import TensorSpec, is_float
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.functions import inline_functions
from deploykit.frontend.translated import STATE, mark_as_added, metadata_of

DRAWN_BY = "deploykit.drawn_by"
"""The metadata of the last node that stands for a random one, which describes that one."""

_OLDEST_OPSET = 9
# A square of what is below this, plus a key, fits an int64.
_LIMIT = 2**31
_ROUNDS = 4
_FLOAT = onnx.TensorProto.FLOAT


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
    _write_out(graph, opset, types, [])
    final = f"{GENERATOR}/final"
    step = f"{GENERATOR}/step"
    for name, values in ((GENERATOR, [0, 0]), (step, [0, 1])):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.int64), name))
    graph.node.append(onnx.helper.make_node("Add", [GENERATOR, step], [final], final))
    mark_as_added(graph.node[-1])
    model.ir_version = max(model.ir_version, 4)
    variables = [{"name": GENERATOR, "initial": GENERATOR, "final": final}]
    onnx.helper.set_model_props(model, {**metadata_of(model), STATE: json.dumps(variables)})


def _write_out(
    graph: onnx.GraphProto, opset: int, types: dict[str, int], iterations: list[str]
) -> None:
    """`iterations` names the count of each loop around the graph."""
    nodes = []
    for node in graph.node:
        if _draws(node):
            nodes += _Draw(node, opset, types, iterations).written_out()
            continue
        if drawing := next(filter(_draws, graphs.nested_nodes([node])), None):
            inner = iterations
            if node.op_type == "Loop":
                inner = [*iterations, graphs.subgraphs(node)[0].input[0].name]
            elif node.op_type == "Scan":
                inner = [*iterations, _counted(node, graph)]
            elif node.op_type != "If":
                raise _refusal(drawing, f"in a {node.op_type}, it would repeat its numbers")
            for body in graphs.subgraphs(node):
                _write_out(body, opset, types, inner)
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


class _Draw:
    """The nodes for one random node."""

    def __init__(
        self, node: onnx.NodeProto, opset: int, types: dict[str, int], iterations: list[str]
    ) -> None:
        self._node, self._opset, self._types, self._iterations = node, opset, types, iterations
        self._options = graphs.attributes(node)
        self._nodes: list[onnx.NodeProto] = []
        if not isinstance(self._options["seed"], float | int):
            raise _refusal(node, "its seed is not a number")
        self._seed = struct.pack("<d", self._options["seed"])
        self._keys_taken = 0

    def written_out(self) -> list[onnx.NodeProto]:
        node = self._node
        takes_shape = node.op_type in ("RandomNormal", "RandomUniform")
        if len(node.output) != 1 or not ("shape" in self._options if takes_shape else node.input):
            raise _refusal(node, "it lacks its shape, its input or its output")
        values = _DISTRIBUTIONS[node.op_type](self)
        usual: int = onnx.TensorProto.INT32 if node.op_type == "Multinomial" else _FLOAT
        if node.input and node.op_type != "Multinomial":
            usual = self._types.get(node.input[0]) or _FLOAT
        self._emit("Cast", values, to=self._options.get("dtype") or usual)
        self._nodes[-1].output[0] = node.output[0]
        self._nodes[-1].metadata_props.add(key=DRAWN_BY, value=_described(node))
        return self._nodes

    def uniform(self) -> str:
        low, high = self._options.get("low", 0.0), self._options.get("high", 1.0)
        return self._scaled(self._fractions(self._shape()), high - low, low)

    def normal(self) -> str:
        """By the Box-Muller transform."""
        shape = self._shape()
        logarithms = self._emit("Log", self._fractions(shape))
        radii = self._emit("Sqrt", self._emit("Mul", logarithms, -2.0))
        cosines = self._emit("Cos", self._emit("Mul", self._fractions(shape), 2 * math.pi))
        options = self._options.get("scale", 1.0), self._options.get("mean", 0.0)
        return self._scaled(self._emit("Mul", radii, cosines), *options)

    def bernoulli(self) -> str:
        chances = self._emit("Cast", self._node.input[0], to=_FLOAT)
        return self._emit("Less", self._fractions(self._shape()), chances)

    def multinomial(self) -> str:
        """The class whose logit is largest once Gumbel noise is added."""
        logits = self._emit("Cast", self._node.input[0], to=_FLOAT)
        rows = self._emit("Reshape", logits, np.array([0, 1, -1]))
        samples = np.array([1, self._options.get("sample_size", 1), 1])
        shape = self._emit("Mul", self._emit("Shape", rows), samples)
        noise = self._emit("Log", self._emit("Neg", self._emit("Log", self._fractions(shape))))
        return self._emit("ArgMax", self._emit("Sub", rows, noise), axis=2, keepdims=0)

    def _shape(self) -> str:
        if self._node.input:
            return self._emit("Shape", self._node.input[0])
        return self._constant(np.array(self._options["shape"], np.int64))

    def _scaled(self, values: str, scale: float, shift: float) -> str:
        return self._emit("Add", self._emit("Mul", values, float(scale)), float(shift))

    def _fractions(self, shape: str) -> str:
        """Uniform between 0 and 1, and never either. Each call gives other numbers."""
        first, second = self._context
        state = self._folded(self._emit("Add", self._positions(shape), first))
        for key in (second, *(self._key() for _ in range(_ROUNDS - 1))):
            state = self._squared_plus(state, key)
        # 23 bits and a half, which float32 holds exactly.
        steps = self._emit("Cast", self._emit("Div", state, 2**8), to=_FLOAT)
        return self._emit("Mul", self._emit("Add", steps, 0.5), 2.0**-23)

    @cached_property
    def _context(self) -> list[str]:
        """Two hashes of the seed, the run and each loop's count. One alone would soon repeat."""
        words = [self._emit("Gather", GENERATOR, position) for position in (0, 1)]
        hashes = self._constant([self._key(), self._key()])
        for word in (*words, *self._iterations):
            mixed = self._folded(self._emit("Add", hashes, word))
            hashes = self._squared_plus(mixed, [self._key(), self._key()])
        return [self._emit("Gather", hashes, lane) for lane in (0, 1)]

    def _key(self) -> int:
        self._keys_taken += 1
        digest = hashlib.sha256(self._seed + str(self._keys_taken).encode()).hexdigest()
        return int(digest, 16) % _LIMIT

    def _squared_plus(self, value: str, key: Any) -> str:
        return self._folded(self._emit("Add", self._emit("Mul", value, value), key))

    def _positions(self, shape: str) -> str:
        one = onnx.numpy_helper.from_array(np.ones(1, np.float32))
        ones = self._emit("ConstantOfShape", shape, value=one)
        if self._opset >= 11:
            flat = self._emit("Range", 0, self._emit("Size", ones), 1)
        else:
            flat = self._emit("NonZero", self._emit("Reshape", ones, np.array([-1])))
        return self._emit("Reshape", flat, shape)

    def _folded(self, value: str) -> str:
        """Adds the high half to the low one. A prime modulus would take a real division."""
        total = self._emit("Add", value, self._emit("Div", value, _LIMIT))
        if self._opset >= 10:
            return self._emit("Mod", total, _LIMIT)
        return self._emit("Sub", total, self._emit("Mul", self._emit("Div", total, _LIMIT), _LIMIT))

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if is_float(array.dtype.name) else np.int64)
        return self._emit("Constant", value=onnx.numpy_helper.from_array(array))

    def _emit(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        result = f"{self._node.output[0]}:{self._node.op_type}:{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(op_type, inputs, [result], result, **attributes))
        return result


_DISTRIBUTIONS: dict[str, Callable[[_Draw], str]] = {
    "Bernoulli": _Draw.bernoulli,
    "Multinomial": _Draw.multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _Draw.normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _Draw.uniform),
}
