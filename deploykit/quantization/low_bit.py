"""Writes a float32 model whose matrices and embeddings are in blocks of 4 bits, or else of 8."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_graph, make_node, make_tensor_value_info

from deploykit.data.state import State
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend import graphs
from deploykit.frontend.low_bit import BYTES_LEVEL
from deploykit.quantization.block_weights import BLOCK, BlockWeights, Moments, rounded
from deploykit.quantization.calibration import Range, Watch
from deploykit.quantization.layers import Layers, Precision, Precisions
from deploykit.quantization.writer import Writer

_VENDOR = "com.microsoft"
_SWITCHES = "deploykit.switches"
# A shorter sum would be mostly padding.
LEAST_DEPTH = BLOCK // 2


class LowBitLayers(Layers):
    """The products by a constant matrix, and the embeddings. All else stays in float32."""

    def __init__(
        self,
        model: onnx.ModelProto,
        ranges: Mapping[str, Range],
        states: Sequence[State],
        watch: Watch,
    ) -> None:
        super().__init__(model, ranges, states)
        matrices = {position: self._matrix_of(node) for position, node in enumerate(self.nodes)}
        self._matrices = {layer: each for layer, each in matrices.items() if each is not None}
        self.layers = list(self._matrices)
        self._moments = {
            self.nodes[layer].input[0]: Moments(len(matrix))
            for layer, matrix in self._matrices.items()
            if self.nodes[layer].op_type != "Gather"
        }
        for values in watch(list(self._moments)) if self._moments else ():
            for name, moments in self._moments.items():
                moments.add(values[name])
        self._rounded: dict[tuple[int, Precision], BlockWeights] = {}

    def choices(self, layer: int) -> list[Precision]:
        return [Precision.INT4, Precision.INT8, Precision.FLOAT]

    def cost(self, precisions: Precisions) -> float:
        """The size of the weights beside that in float32. A token's time is that to read them."""
        sizes = {layer: self._matrices[layer].size for layer in precisions}
        bits = sum(size * precisions[layer] for layer, size in sizes.items())
        return bits / (Precision.FLOAT * sum(sizes.values()) or 1)

    def weights_at(self, layer: int, precision: Precision) -> BlockWeights:
        if (layer, precision) not in self._rounded:
            moments = self._moments.get(self.nodes[layer].input[0])
            self._rounded[layer, precision] = rounded(self._matrices[layer], precision, moments)
        return self._rounded[layer, precision]

    def depth_of(self, layer: int) -> int:
        return len(self._matrices[layer])

    def _matrix_of(self, node: onnx.NodeProto) -> Array | None:
        """[depth, column]. An embedding's rows are its columns."""
        if node.domain or node.op_type not in ("Gather", "Gemm", "MatMul"):
            return None
        attributes, is_table = graphs.attributes(node), node.op_type == "Gather"
        data, stored = reversed(node.input[:2]) if is_table else node.input[:2]
        matrix = self.constants.get(stored)
        if matrix is None or data in self.constants or attributes.get("transA"):
            return None
        if matrix.ndim != 2 or matrix.dtype != np.float32 or not np.isfinite(matrix).all():
            return None
        if is_table and (attributes.get("axis", 0) % 2 or matrix.shape[1] % BLOCK):
            return None
        if is_table or attributes.get("transB"):
            matrix = matrix.T
        if "alpha" in attributes:
            matrix = matrix * np.float32(attributes["alpha"])
        return matrix if len(matrix) >= LEAST_DEPTH and matrix.size else None


def in_blocks(layers: LowBitLayers, precisions: Precisions) -> onnx.ModelProto:
    writer = _Writer(layers)
    for position, node in enumerate(layers.nodes):
        if position in precisions:
            writer.nodes += writer.layer(position, precisions[position], node.output[0])
        else:
            writer.nodes.append(node)
    return writer.model()


def with_switches(layers: LowBitLayers) -> onnx.ModelProto:
    """Every layer at every precision. The input of `switches_for` chooses among them as it runs."""
    writer, places = _Writer(layers), {layer: place for place, layer in enumerate(layers.layers)}
    for position, node in enumerate(layers.nodes):
        writer.nodes += writer.switch(position, places[position]) if position in places else [node]
    model = writer.model()
    model.graph.input.append(make_tensor_value_info(_SWITCHES, onnx.TensorProto.INT64, [None]))
    return model


def switches_for(layers: LowBitLayers, precisions: Precisions) -> Tensors:
    return {_SWITCHES: np.array([precisions[layer] for layer in layers.layers], np.int64)}


def has_room_for_switches(layers: LowBitLayers) -> bool:
    """Blocks of 4 and of 8 bits together take under half of float32, and a model holds 2 GB."""
    return 1.5 * layers.model.ByteSize() < onnx.checker.MAXIMUM_PROTOBUF


class _Writer(Writer):
    def __init__(self, layers: LowBitLayers) -> None:
        super().__init__(layers.model)
        self._layers = layers

    def model(self, gone: Collection[str] = ()) -> onnx.ModelProto:
        model = super().model(gone)
        if _VENDOR not in graphs.opsets(model):
            model.opset_import.append(onnx.helper.make_opsetid(_VENDOR, 1))
        return model

    def layer(self, layer: int, precision: Precision, result: str) -> list[onnx.NodeProto]:
        node = onnx.NodeProto.FromString(self._layers.nodes[layer].SerializeToString())
        node.output[0] = result
        if precision == Precision.FLOAT:
            return [node]
        write = self._embedding if node.op_type == "Gather" else self._product
        return write(node, layer, precision)

    def switch(self, layer: int, place: int) -> list[onnx.NodeProto]:
        """Nested Ifs, on the entry of the switches at that place."""
        node = self._layers.nodes[layer]

        def branch(write: Callable[[str], list[onnx.NodeProto]]) -> onnx.GraphProto:
            result = self.new_name(node.name, "branch")
            output = make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)
            return make_graph(write(result), result, [], [output])

        def among(choices: list[Precision], result: str) -> list[onnx.NodeProto]:
            first, *others = choices
            if not others:
                return self.layer(layer, first, result)
            chosen, test = (self.new_name(node.name, kind) for kind in ("chosen", "test"))
            number, bits = (self.constant(node.name, "n", np.array(n)) for n in (place, int(first)))
            branches: dict[str, Any] = {
                "then_branch": branch(functools.partial(self.layer, layer, first)),
                "else_branch": branch(functools.partial(among, others)),
            }
            return [
                make_node("Gather", [_SWITCHES, number], [chosen]),
                make_node("Equal", [chosen, bits], [test]),
                make_node("If", [test], [result], **branches),
            ]

        return among(self._layers.choices(layer), node.output[0])

    def _embedding(self, node: onnx.NodeProto, layer: int, bits: Precision) -> list[onnx.NodeProto]:
        weights = self._layers.weights_at(layer, bits)
        codes = self.constant(node.name, "codes", weights.codes.reshape(len(weights.codes), -1))
        inputs = [codes, node.input[1], self.constant(node.name, "scales", weights.scales)]
        options: dict[str, Any] = {"domain": _VENDOR, "bits": int(bits), "block_size": BLOCK}
        return [make_node("GatherBlockQuantized", inputs, node.output, node.name, **options)]

    def _product(self, node: onnx.NodeProto, layer: int, bits: Precision) -> list[onnx.NodeProto]:
        weights = self._layers.weights_at(layer, bits)
        codes = self.constant(node.name, "codes", weights.codes)
        inputs = [node.input[0], codes, self.constant(node.name, "scales", weights.scales)]
        bias = node.input[2] if len(node.input) > 2 else ""
        result = self.new_name(node.name, "product") if bias else node.output[0]
        nodes = [
            make_node(
                "MatMulNBits",
                inputs,
                [result],
                node.name,
                domain=_VENDOR,
                K=self._layers.depth_of(layer),
                N=len(weights.codes),
                bits=int(bits),
                block_size=BLOCK,
                accuracy_level=BYTES_LEVEL,
            )
        ]
        if not bias:
            return nodes
        if (beta := graphs.attributes(node).get("beta", 1)) != 1:
            factors = [bias, self.constant(node.name, "beta", np.array(beta, np.float32))]
            bias = self.new_name(node.name, "scaled_bias")
            nodes.append(make_node("Mul", factors, [bias], bias))
        name = self.new_name(node.name, "add_bias")
        return [*nodes, make_node("Add", [result, bias], node.output, name)]
