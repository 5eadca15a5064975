"""Decides which nodes of a model compute in integers, and at what precision each value is kept.

A layer's precision is that of what it reads. A value is kept as its widest reader needs it, and
nodes that only move values follow their readers. So each loss belongs to one layer.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import onnx

from deploykit.data.state import State
from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.quantization.calibration import Range


class Precision(IntEnum):
    INT8 = 8
    INT16 = 16
    """Of activations. Weights keep 8 bits."""
    FLOAT = 32


PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
READS_ONLY_SHAPE = ("Shape", "Size")
_WEIGHTED = (*PRODUCTS, "Gather")
_SQUASHES = ("Sigmoid", "Softmax")
_TWO_OPERANDS = (*PRODUCTS, "Add", "Mul", "PRelu", "Sub")
_LAYERS = (
    *_TWO_OPERANDS,
    *("ArgMax", "AveragePool", "GlobalAveragePool", "ReduceMean", "Softmax"),
    *("Abs", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Neg"),
    *("Selu", "Sigmoid", "Softplus", "Tanh"),
)
# Each result is one of the operand's elements, so both have one scale.
_SELECTS = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GlobalMaxPool", "Identity", "MaxPool"),
    *("ReduceMax", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
    "Unsqueeze",
)
_MOVES = (*_SELECTS, "Clip", "Concat", "Pad", "Relu", "Resize")
# A value that goes below this, and nowhere near as far above zero, holds an attention mask.
_MASK = -9_000


@dataclass(frozen=True)
class Assignment:
    nodes: Mapping[int, Precision]
    """By position in the graph."""
    values: Mapping[str, Precision]


class Layers:
    """A simplified float model, with the ranges of its values."""

    def __init__(
        self, model: onnx.ModelProto, ranges: Mapping[str, Range], states: Sequence[State] = ()
    ) -> None:
        self.model = model
        self.nodes = graphs.sorted_nodes(model.graph)
        self.constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
        self.outputs = [value.name for value in model.graph.output]
        self.ranges = {name: ranges[name] for name in self._data() if name in ranges}
        for state in states:
            self._unite(state.input, state.output)
        self._makers = {name: i for i, node in enumerate(self.nodes) for name in node.output}
        self._readers = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for name in graphs.names_read(node):
                self._readers[name].append(position)
        possible = [i for i, node in enumerate(self.nodes) if self._can_be_integer(node)]
        self.layers = [i for i in possible if self._is_layer(self.nodes[i])]
        self._moves = set(possible) - set(self.layers)
        self._cover_probabilities()
        self._share_ranges(possible)
        self._leave_out_feeders_of_float()

    @property
    def weighted(self) -> list[int]:
        """The layers that multiply by weights or, if there are none, all."""
        return [i for i in self.layers if self.nodes[i].op_type in PRODUCTS] or self.layers

    def left_in_float(self) -> list[onnx.NodeProto]:
        """The nodes that compute on data, and have no integer form or feed one that has none."""
        return [
            node
            for position, node in enumerate(self.nodes)
            if position not in self.layers
            and node.op_type not in (*_MOVES, *READS_ONLY_SHAPE, "Cast")
            and any(name in self.ranges for name in graphs.names_read(node))
        ]

    def assign(self, precisions: Mapping[int, Precision]) -> Assignment:
        """`precisions` has one for each layer."""
        nodes: dict[int, Precision] = {}
        values = {name: self._made_at(name, precisions) for name in self.outputs}
        for position, node in reversed(list(enumerate(self.nodes))):
            precision = precisions.get(position, Precision.FLOAT)
            if position in self._moves:
                read = [values[name] for name in node.output if name in values]
                precision = max(read, default=Precision.FLOAT)
            nodes[position] = precision
            if node.op_type in READS_ONLY_SHAPE:
                continue
            operands = self.operands(node)
            for name in graphs.names_read(node):
                needed = precision if name in operands else Precision.FLOAT
                values[name] = max(values.get(name, needed), needed)
        return Assignment(nodes, values)

    def operands(self, node: onnx.NodeProto) -> list[str]:
        """The leading inputs of a node, which are quantized if it is. A bias is not among them."""
        if node.op_type == "Concat":
            return list(node.input)
        return list(node.input[: 2 if node.op_type in _TWO_OPERANDS else 1])

    def is_fused_activation(self, node: onnx.NodeProto) -> bool:
        """Whether it is a Relu, or a Clip from 0, that alone reads a layer's result."""
        if node.op_type not in ("Clip", "Relu"):
            return False
        bounds = [self.constants.get(name) for name in node.input[1:]]
        starts_at_zero = bool(bounds) and bounds[0] == 0 and all(b is not None for b in bounds)
        source = node.input[0]
        return (
            (node.op_type == "Relu" or starts_at_zero)
            and self._makers.get(source) in self.layers
            and len(self._readers[source]) == 1
            and source not in self.outputs
        )

    def _data(self) -> set[str]:
        """The values that depend on the inputs' elements. Arithmetic on sizes must stay exact."""
        data = {value.name for value in self.model.graph.input} - self.constants.keys()
        for node in self.nodes:
            if node.op_type not in READS_ONLY_SHAPE and data.intersection(graphs.names_read(node)):
                data.update(node.output)
        return data

    def _unite(self, *names: str) -> None:
        if all(name in self.ranges for name in names):
            lows, highs = zip(*(self.ranges[name] for name in names), strict=True)
            self.ranges |= dict.fromkeys(names, (min(lows), max(highs)))

    def _cover_probabilities(self) -> None:
        """A probability that the model gives must not be clipped to what calibration saw."""
        for name in filter(self.ranges.__contains__, self.outputs):
            source = name
            while source in self._makers and self.nodes[self._makers[source]].op_type in _SELECTS:
                source = self.nodes[self._makers[source]].input[0]
            if source in self._makers and self.nodes[self._makers[source]].op_type in _SQUASHES:
                self.ranges[source] = (0, 1)

    def _leave_out_feeders_of_float(self) -> None:
        """A layer without weights gains nothing in integers if only float nodes read it.

        And it may lose much: a variance that is rounded to zero ends in a division by it.
        """
        wanted = set(self.outputs)
        for position, node in reversed(list(enumerate(self.nodes))):
            is_wanted = bool(wanted.intersection(node.output))
            if position in self.layers and not is_wanted and node.op_type not in _WEIGHTED:
                self.layers.remove(position)
            elif position in self.layers or (position in self._moves and is_wanted):
                wanted.update(self.operands(node))

    def _share_ranges(self, positions: Sequence[int]) -> None:
        for node in (self.nodes[position] for position in positions):
            if node.op_type in _SELECTS and (shared := self._range_of(node.input[0])):
                self.ranges |= {name: shared for name in node.output if name in self.ranges}

    def _range_of(self, name: str) -> Range | None:
        """None unless it is float32 data or a float32 constant."""
        if name not in self.constants:
            return self.ranges.get(name)
        array = self.constants[name]
        return range_of(array) if array.dtype == np.float32 else None

    def _can_be_integer(self, node: onnx.NodeProto) -> bool:
        if node.domain or node.op_type not in (*_LAYERS, *_MOVES):
            return False
        names = self.operands(node) + ([] if node.op_type == "ArgMax" else [node.output[0]])
        for found in map(self._range_of, names):
            if found is None or not all(map(math.isfinite, found)):
                return False
            if found[0] < _MASK and found[1] < -found[0] / 100:
                return False
        return True

    def _is_layer(self, node: onnx.NodeProto) -> bool:
        is_embedding = node.op_type == "Gather" and node.input[0] in self.constants
        return node.op_type in _LAYERS or is_embedding

    def _made_at(self, name: str, precisions: Mapping[int, Precision]) -> Precision:
        """The widest of the layers whose results are moved into a value."""
        widest, waiting, seen = Precision.INT8, [name], set[int]()
        while waiting:
            value = waiting.pop()
            if value not in self.ranges or value not in self._makers:
                # Beside a layer's result, an input or a constant can take any precision.
                if value == name:
                    return Precision.FLOAT
            elif (position := self._makers[value]) not in self._moves:
                widest = max(widest, precisions.get(position, Precision.FLOAT))
            elif position not in seen:
                seen.add(position)
                waiting += self.operands(self.nodes[position])
        return widest


def range_of(array: Array) -> Range:
    return float(array.min(initial=0)), float(array.max(initial=0))
