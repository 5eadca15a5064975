"""Writes a float32 model with layers in float16. Its inputs and outputs stay as they are."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx.helper import make_node

from deploykit.data.state import State
from deploykit.frontend import graphs
from deploykit.frontend.half_sums import count_terms
from deploykit.frontend.traits import PRODUCTS, READS_ONLY_SHAPE
from deploykit.quantization import heads
from deploykit.quantization.calibration import Range
from deploykit.quantization.layers import Layers, Precision, Precisions, range_of
from deploykit.quantization.operators import WEIGHTED
from deploykit.quantization.writer import Writer

# Other samples, and the sums on the way to a result, may be this much larger before they overflow.
_HEADROOM = 16
LARGEST = float(np.finfo(np.float16).max) / _HEADROOM
# In multiply-adds: to compute one element of a layer that is no product, and to convert one.
_ELEMENT_COST = 4


class HalfLayers(Layers):
    """Those that would have an integer form, and whose values fit float16.

    What follows the last weights stays in float32, since that costs next to nothing.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        ranges: Mapping[str, Range],
        shapes: Mapping[str, tuple[int, ...]],
        states: Sequence[State] = (),
        mixed: Collection[str] = (),
    ) -> None:
        super().__init__(model, ranges, states, mixed)
        self.shapes = {**shapes, **{name: array.shape for name, array in self.constants.items()}}
        results = [node.output[0] for node in self.nodes if node.op_type in WEIGHTED]
        early = heads.upstream(heads.makers_of(model), results, lambda _: True)

        def fits(name: str) -> bool:
            found = range_of(self.constants[name]) if name in self.constants else ranges[name]
            return all(abs(end) <= LARGEST for end in found)

        self.layers = [
            layer
            for layer in self.layers
            for node in [self.nodes[layer]]
            if node.output[0] in early
            and all(map(fits, filter(self.is_float, (*node.input, *node.output))))
        ]

    def choices(self, layer: int) -> list[Precision]:
        return [Precision.FLOAT16, Precision.FLOAT]

    def is_float(self, name: str) -> bool:
        return self._range_of(name) is not None

    def cost(self, precisions: Precisions) -> float:
        """Of the time that all layers take in float32. A layer that stays so converts its ends."""
        spent = whole = 0.0
        for layer, precision in precisions.items():
            node = self.nodes[layer]
            elements = math.prod(self.shapes[node.output[0]])
            work = elements * _ELEMENT_COST
            if node.op_type in PRODUCTS:
                work = elements * count_terms(node, self.shapes[node.input[1]])
            whole += work
            spent += work + elements * _ELEMENT_COST if precision == Precision.FLOAT else work / 2
        return spent / (whole or 1)


def in_float16(layers: HalfLayers, precisions: Precisions) -> onnx.ModelProto:
    writer, assignment = _Writer(layers), layers.assign(precisions)
    for position, node in enumerate(layers.nodes):
        if assignment.nodes[position] == Precision.FLOAT:
            writer.add_in_float32(node)
        else:
            writer.add_in_float16(node)
    return writer.finish()


class _Writer(Writer):
    """A value keeps its name in float32. Each of its forms is made when it is first read."""

    def __init__(self, layers: HalfLayers) -> None:
        super().__init__(layers.model)
        self._layers = layers
        self._halves: dict[str, str] = {}
        self._only_half: set[str] = set()

    def add_in_float32(self, node: onnx.NodeProto) -> None:
        copy = onnx.NodeProto.FromString(node.SerializeToString())
        if node.op_type in READS_ONLY_SHAPE and node.input[0] in self._only_half:
            copy.input[0] = self._halves[node.input[0]]
        self._widen(graphs.names_read(copy))
        self.nodes.append(copy)

    def add_in_float16(self, node: onnx.NodeProto) -> None:
        copy = onnx.NodeProto.FromString(node.SerializeToString())
        # Resize's scales are float32 whatever it resizes.
        for position, name in enumerate(node.input[:1] if node.op_type == "Resize" else node.input):
            if self._layers.is_float(name):
                copy.input[position] = self._half(name)
        for position, name in enumerate(node.output):
            if self._layers.is_float(name):
                copy.output[position] = self._halves[name] = self.new_name(name, "float16")
                self._only_half.add(name)
        self._widen(graphs.names_read(copy))
        self.nodes.append(copy)

    def finish(self) -> onnx.ModelProto:
        self._widen([*self._layers.outputs, *heads.judged_values(self._layers.model)])
        return self.model(gone=self._only_half)

    def _half(self, name: str) -> str:
        if name in self._halves:
            return self._halves[name]
        if name in self._layers.constants:
            # Only the bound of a Clip or the like can be too large, and infinity then does as well.
            with np.errstate(over="ignore"):
                array = self._layers.constants[name].astype(np.float16)
            self._halves[name] = self.constant(name, "float16", array)
        else:
            half = self._halves[name] = self.new_name(name, "float16")
            self.nodes.append(make_node("Cast", [name], [half], half, to=onnx.TensorProto.FLOAT16))
        return self._halves[name]

    def _widen(self, names: Collection[str]) -> None:
        for name in sorted(self._only_half.intersection(names)):
            self._only_half.remove(name)
            label = self.new_name(name, "float32")
            self.nodes.append(
                make_node("Cast", [self._halves[name]], [name], label, to=onnx.TensorProto.FLOAT)
            )
