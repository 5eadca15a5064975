"""Decides which nodes of a model compute in integers, and at what precision each value is kept.

A layer's precision is that of what it reads. A value is kept as its widest reader needs it, and
nodes that only move values follow their readers. So each loss belongs to one layer.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import onnx

from deploykit.data.state import State
from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.traits import PRODUCTS, READS_ONLY_SHAPE
from deploykit.quantization import heads
from deploykit.quantization.calibration import Range
from deploykit.quantization.operators import (
    LAYERS,
    MOVES,
    SELECTS,
    SQUASHES,
    TWO_OPERANDS,
    WEIGHTED,
)


class Precision(IntEnum):
    INT4 = 4
    """Of weights in blocks."""
    INT8 = 8
    INT16 = 16
    """Of activations. Weights keep 8 bits."""
    FLOAT16 = INT16
    """The same width, in a model of floats."""
    INT16_WEIGHTS = 24
    """Of a product's weights as well as its activations."""
    FLOAT = 32

    @property
    def of_values(self) -> "Precision":
        return Precision.INT16 if self == Precision.INT16_WEIGHTS else self


Precisions = Mapping[int, Precision]
"""One for each layer, by its position in the graph."""

# Past these, a Sigmoid is within a quarter of an 8-bit step of 0 or 1.
LOGITS = (-7.0, 7.0)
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
        self,
        model: onnx.ModelProto,
        ranges: Mapping[str, Range],
        states: Sequence[State] = (),
        mixed: Collection[str] = (),
        compensated: Mapping[str, Array] | None = None,
    ) -> None:
        """No one scale suits the `mixed` values, so only a product may round them."""
        self.model = model
        self.nodes = graphs.sorted_nodes(model.graph)
        self.constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
        self.outputs = [value.name for value in model.graph.output]
        self.ranges = dict(ranges)
        self.mixed = set(mixed)
        self.compensated = compensated or {}
        """By a layer's result, its weights as they are to be rounded to 8 bits."""
        for state in states:
            self._unite(state.input, state.output)
        self.makers = {name: i for i, node in enumerate(self.nodes) for name in node.output}
        self._readers = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for name in graphs.names_read(node):
                self._readers[name].append(position)
        self._selected = heads.selected_values(model)
        possible = [
            position
            for position, node in enumerate(self.nodes)
            if self._can_be_integer(node) and not self._would_round_mixed(node)
        ]
        self.layers = [i for i in possible if self._is_layer(self.nodes[i])]
        self._moves = set(possible) - set(self.layers)
        self.rounded = {*self.outputs, *self._probabilities_in_mixed_outputs()} - self.mixed
        """The values that are quantized although they are read as floats."""
        self._cover_probabilities()
        self._keep_within_clips()
        self._share_ranges(possible)
        self._leave_out_feeders_of_float()

    @property
    def weighted(self) -> list[int]:
        """The layers that multiply by weights or, if there are none, all."""
        return [i for i in self.layers if self.nodes[i].op_type in PRODUCTS] or self.layers

    def choices(self, layer: int) -> list[Precision]:
        node = self.nodes[layer]
        has_weights = node.op_type in PRODUCTS and node.input[1] in self.constants
        wide_weights = [Precision.INT16_WEIGHTS] if has_weights else []
        return [Precision.INT8, Precision.INT16, *wide_weights, Precision.FLOAT]

    def left_in_float(self) -> list[onnx.NodeProto]:
        """The nodes that compute on data, and have no integer form or feed one that has none."""
        return [
            node
            for position, node in enumerate(self.nodes)
            if position not in self.layers
            and node.op_type not in (*MOVES, *READS_ONLY_SHAPE, "Cast")
            and any(name in self.ranges for name in graphs.names_read(node))
        ]

    def assign(self, precisions: Precisions) -> Assignment:
        nodes: dict[int, Precision] = {}
        values = dict.fromkeys(self.outputs, Precision.FLOAT)
        values |= {name: self._made_at(name, precisions) for name in self.rounded}
        settled = self.rounded.difference(self.outputs)
        for position, node in reversed(list(enumerate(self.nodes))):
            precision = precisions.get(position, Precision.FLOAT).of_values
            if position in self._moves:
                read = [values[name] for name in node.output if name in values]
                precision = max(read, default=Precision.FLOAT)
            nodes[position] = precision
            if node.op_type in READS_ONLY_SHAPE:
                continue
            operands = self.operands(node)
            for name in graphs.names_read(node):
                needed = precision if name in operands else Precision.FLOAT
                if name not in settled or needed != Precision.FLOAT:
                    values[name] = max(values.get(name, needed), needed)
        return Assignment(nodes, values)

    def operands(self, node: onnx.NodeProto) -> list[str]:
        """The leading inputs of a node, which are quantized if it is. A bias is not among them."""
        if node.op_type == "Concat":
            return list(node.input)
        return list(node.input[: 2 if node.op_type in TWO_OPERANDS else 1])

    def is_fused_activation(self, node: onnx.NodeProto) -> bool:
        """Whether it is a Relu, or a Clip from 0, that alone reads a layer's result."""
        if node.op_type not in ("Clip", "Relu"):
            return False
        bounds = [self.constants.get(name) for name in node.input[1:]]
        starts_at_zero = bool(bounds) and bounds[0] == 0 and all(b is not None for b in bounds)
        source = node.input[0]
        return (
            (node.op_type == "Relu" or starts_at_zero)
            and self.makers.get(source) in self.layers
            and len(self._readers[source]) == 1
            and source not in self.outputs
        )

    def _unite(self, *names: str) -> None:
        if all(name in self.ranges for name in names):
            lows, highs = zip(*(self.ranges[name] for name in names), strict=True)
            self.ranges |= dict.fromkeys(names, (min(lows), max(highs)))

    def _would_round_mixed(self, node: onnx.NodeProto) -> bool:
        if node.op_type in WEIGHTED and self._is_layer(node):
            return False
        is_move = node.op_type in MOVES
        return not self.mixed.isdisjoint([*self.operands(node), *(node.output if is_move else ())])

    def _probabilities_in_mixed_outputs(self) -> list[str]:
        """They have a scale of their own, so that a Sigmoid is a table, and no exponential."""

        def decodes(node: onnx.NodeProto) -> bool:
            return node.op_type not in (*PRODUCTS, *SQUASHES) and self._can_be_integer(node)

        mixed = [name for name in heads.judged_values(self.model) if name in self.mixed]
        found = heads.upstream(heads.makers_of(self.model), mixed, decodes)
        squashes = (self.nodes[i] for i in self.layers if self.nodes[i].op_type in SQUASHES)
        return [node.output[0] for node in squashes if node.output[0] in found]

    def _cover_probabilities(self) -> None:
        """A probability that the model gives must not be clipped to what calibration saw."""

        def only_moves(node: onnx.NodeProto) -> bool:
            return node.op_type in (*SELECTS, "Concat")

        makers = heads.makers_of(self.model)
        given = heads.upstream(makers, self.rounded, only_moves)
        for node in self.nodes:
            if node.op_type not in SQUASHES or node.output[0] not in given & self.ranges.keys():
                continue
            self._extend(given & heads.downstream(self.model, node.output), (0, 1))
            self.ranges[node.output[0]] = (0, 1)
            if node.op_type == "Sigmoid":
                logits = heads.upstream(makers, node.input, only_moves)
                self._extend(logits, LOGITS)
                self._narrow_logits(node.input[0])

    def _keep_within_clips(self) -> None:
        """A fused Clip is left to the quantization, whose range must not pass its bound."""
        for node in self.nodes:
            name = node.output[0]
            if self.is_fused_activation(node) and node.input[2:] and name in self.ranges:
                self.ranges[name] = (
                    0,
                    min(self.ranges[name][1], self.constants[node.input[2]].item()),
                )

    def _extend(self, names: Collection[str], bounds: Range) -> None:
        for name in self.ranges.keys() & names:
            low, high = self.ranges[name]
            self.ranges[name] = min(low, bounds[0]), max(high, bounds[1])

    def _narrow_logits(self, name: str) -> None:
        """What only a Sigmoid reads spends no steps on where that is flat."""
        is_private = len(self._readers[name]) == 1 and name not in self.outputs
        if not is_private or name not in self.makers or name not in self.ranges:
            return
        self.ranges[name] = LOGITS
        maker = self.nodes[self.makers[name]]
        if maker.op_type in (*SELECTS, "Concat") and len(maker.output) == 1:
            for operand in self.operands(maker):
                self._narrow_logits(operand)

    def _leave_out_feeders_of_float(self) -> None:
        """A layer without weights gains nothing in integers if only float nodes read it.

        And it may lose much: a variance that is rounded to zero ends in a division by it.
        """
        wanted = self.rounded.union(heads.judged_values(self.model)) - self.mixed
        for position, node in reversed(list(enumerate(self.nodes))):
            is_wanted = bool(wanted.intersection(node.output))
            if position in self.layers and not is_wanted and node.op_type not in WEIGHTED:
                self.layers.remove(position)
            elif position in self.layers or (position in self._moves and is_wanted):
                wanted.update(self.operands(node))

    def _share_ranges(self, positions: Sequence[int]) -> None:
        for node in (self.nodes[position] for position in positions):
            if node.op_type in SELECTS and (shared := self._range_of(node.input[0])):
                self.ranges |= {name: shared for name in node.output if name in self.ranges}

    def _range_of(self, name: str) -> Range | None:
        """None unless it is float32 data or a float32 constant."""
        if name not in self.constants:
            return self.ranges.get(name)
        array = self.constants[name]
        return range_of(array) if array.dtype == np.float32 else None

    def _can_be_integer(self, node: onnx.NodeProto) -> bool:
        if node.domain or node.op_type not in (*LAYERS, *MOVES) or node.output[0] in self._selected:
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
        return node.op_type in LAYERS or is_embedding

    def _made_at(self, name: str, precisions: Precisions) -> Precision:
        """The widest of the layers whose results are moved into a value."""
        widest, waiting, seen = Precision.INT8, [name], set[int]()
        while waiting:
            value = waiting.pop()
            if value not in self.ranges or value not in self.makers:
                # Beside a layer's result, an input or a constant can take any precision.
                if value == name:
                    return Precision.FLOAT
            elif (position := self.makers[value]) not in self._moves:
                widest = max(widest, precisions.get(position, Precision.FLOAT).of_values)
            elif position not in seen:
                seen.add(position)
                waiting += self.operands(self.nodes[position])
        return widest


def range_of(array: Array) -> Range:
    return float(array.min(initial=0)), float(array.max(initial=0))
