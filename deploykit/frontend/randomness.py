"""Writes ONNX's random operators out as a seeded generator, in ordinary operators.

No two runtimes draw the same numbers, so nothing after such a node could be compared. Written out,
the device and the reference share them. The generator has no state: element i is a hash of i, so
every run gives the same numbers.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import is_float
from deploykit.errors import InputError
from deploykit.frontend import graphs

DRAWN_BY = "deploykit.drawn_by"
"""The metadata of the last node that stands for a random one, which describes that one."""

_OLDEST_OPSET = 9
# A square of what is below this prime, plus a key, fits an int64.
_PRIME = 2**31 - 1
_ROUNDS = 4
_FLOAT = onnx.TensorProto.FLOAT


def write_out_random_numbers(model: onnx.ModelProto) -> bool:
    """Says whether the model had any."""
    drawing = [node for node in graphs.all_nodes(model) if _draws(node)]
    if not drawing:
        return False
    opset = graphs.opsets(model).get("", 0)
    if opset < _OLDEST_OPSET:
        raise _refusal(drawing[0], f"it needs operator set {_OLDEST_OPSET} or later")
    repeated = [node for function in model.functions for node in graphs.nested_nodes(function.node)]
    for loop in graphs.all_nodes(model):
        if loop.op_type in ("Loop", "Scan", "SequenceMap"):
            repeated += graphs.nested_nodes([loop])
    for node in filter(_draws, repeated):
        raise _refusal(node, "in a loop or a function, it would draw the same numbers each time")
    types, count = _element_types(model), 0
    # Inner graphs first, because storing a node copies the graphs in it.
    for graph in reversed(list(graphs.all_graphs(model.graph))):
        nodes = []
        for node in graph.node:
            count += _draws(node)
            nodes += _Draw(node, opset, count, types).written_out() if _draws(node) else [node]
        copies = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(copies.node)
    return True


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
    """The nodes for one random node. Without a seed, its `number` among them serves as one."""

    def __init__(self, node: onnx.NodeProto, opset: int, number: int, types: dict[str, int]):
        self._node, self._opset, self._types = node, opset, types
        self._options = graphs.attributes(node)
        self._nodes: list[onnx.NodeProto] = []
        seed = [1, number]
        if isinstance(self._options.get("seed"), float):
            seed = [0, *struct.unpack("<I", struct.pack("<f", self._options["seed"]))]
        # Unlike NumPy's generators, this is certain to give the same in every release.
        self._keys = iter(np.random.SeedSequence(seed).generate_state(2 * _ROUNDS + 2) % _PRIME)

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
        state = self._modulo(self._emit("Add", self._positions(shape), int(next(self._keys))))
        for _ in range(_ROUNDS):
            square = self._emit("Mul", state, state)
            state = self._modulo(self._emit("Add", square, int(next(self._keys))))
        # 23 bits and a half, which float32 holds exactly.
        steps = self._emit("Cast", self._emit("Div", state, 2**8), to=_FLOAT)
        return self._emit("Mul", self._emit("Add", steps, 0.5), 2.0**-23)

    def _positions(self, shape: str) -> str:
        one = onnx.numpy_helper.from_array(np.ones(1, np.float32))
        ones = self._emit("ConstantOfShape", shape, value=one)
        if self._opset >= 11:
            flat = self._emit("Range", 0, self._emit("Size", ones), 1)
        else:
            flat = self._emit("NonZero", self._emit("Reshape", ones, np.array([-1])))
        return self._emit("Reshape", flat, shape)

    def _modulo(self, value: str) -> str:
        if self._opset >= 10:
            return self._emit("Mod", value, _PRIME)
        return self._emit("Sub", value, self._emit("Mul", self._emit("Div", value, _PRIME), _PRIME))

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
