"""Writes a model in QDQ form: QuantizeLinear and DequantizeLinear around each integer node."""

from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.old_opsets import at_opset
from deploykit.frontend.traits import PRODUCTS, READS_ONLY_SHAPE
from deploykit.quantization.calibration import Range
from deploykit.quantization.layers import Layers, Precision, Precisions, range_of
from deploykit.quantization.simplification import INT16_OPSET

# This leaves half of an accumulator to the products.
_LARGEST_BIAS = 2**30
_LEAST_SCALE = 2.0**-60
# 16 bits have one to spare for values beyond those of calibration.
_HEADROOM = 2


@dataclass(frozen=True)
class _Quantized:
    """The names of integers and of what gives them their meaning."""

    integers: str
    scale: str
    zero_point: str
    axis: int | None = None


def parameters(bounds: Range, precision: Precision) -> tuple[Array, Array]:
    """The scale and zero point of an activation. Zero is exact, and 16 bits are symmetric."""
    low, high = min(bounds[0], 0), max(bounds[1], 0)
    if high - low < _LEAST_SCALE:
        low, high = 0, 1
    if precision == Precision.INT16:
        return np.array(_HEADROOM * max(-low, high) / 32767, np.float32), np.array(0, np.int16)
    scale = (high - low) / 255
    return np.array(scale, np.float32), np.array(round(-128 - low / scale), np.int8)


def in_qdq_form(layers: Layers, precisions: Precisions) -> onnx.ModelProto:
    """Inputs and outputs stay float."""
    if all(each.of_values != Precision.INT16 for each in precisions.values()):
        return _Writer(layers, precisions).model()
    # The conversion knows nothing of 16-bit types, and leaves these two operators as they are.
    return at_opset(_Writer(layers, precisions).model(), INT16_OPSET)


class _Writer:
    def __init__(self, layers: Layers, precisions: Precisions) -> None:
        self._layers, self._precisions = layers, precisions
        self._assignment = layers.assign(precisions)
        self._nodes: list[onnx.NodeProto] = []
        self._stored: dict[str, Array] = dict(layers.constants)
        self._quantized: dict[tuple[str, Precision], _Quantized] = {}
        self._floats: dict[str, str] = {}
        """What holds a value before it is quantized, where that has another name."""
        self._taken = {value.name for value in layers.model.graph.input} | self._stored.keys()
        for node in graphs.all_nodes(layers.model):
            self._taken.update([node.name, *node.output])

    def model(self) -> onnx.ModelProto:
        source = self._layers.model
        for position, node in enumerate(self._layers.nodes):
            has_wide_weights = self._precisions.get(position) == Precision.INT16_WEIGHTS
            weights = np.dtype(np.int16 if has_wide_weights else np.int8)
            self._write(node, self._assignment.nodes[position], weights)
        used = {name for node in self._nodes for name in graphs.names_read(node)}
        stored = [
            onnx.numpy_helper.from_array(array, name)
            for name, array in self._stored.items()
            if name in used or name in self._layers.outputs
        ]
        graph = onnx.helper.make_graph(
            self._nodes, "quantized", source.graph.input, source.graph.output, stored
        )
        return onnx.ModelProto(
            ir_version=source.ir_version,
            producer_name="deploykit",
            opset_import=source.opset_import,
            metadata_props=source.metadata_props,
            graph=graph,
        )

    def _write(self, original: onnx.NodeProto, precision: Precision, weights: np.dtype) -> None:
        node = onnx.NodeProto.FromString(original.SerializeToString())
        is_fused = self._layers.is_fused_activation(node)
        if node.op_type in READS_ONLY_SHAPE and self._kept_at(node.input[0]) != Precision.FLOAT:
            node.input[0] = self._integers(node.input[0], self._kept_at(node.input[0])).integers
        elif precision != Precision.FLOAT and not is_fused:
            self._read_integers(node, precision, weights)
        if is_fused and precision == Precision.INT8:
            # Its result's range starts at zero, so to quantize is to clip.
            self._floats[node.output[0]] = node.input[0]
        else:
            for index, name in enumerate(node.output):
                if name in self._layers.rounded and self._kept_at(name) != Precision.FLOAT:
                    node.output[index] = self._floats[name] = self._fresh(f"{name}_float")
            self._nodes.append(node)
        for name in original.output:
            if name in self._layers.rounded and self._kept_at(name) != Precision.FLOAT:
                self._dequantize(self._integers(name, self._kept_at(name)), name)

    def _kept_at(self, name: str) -> Precision:
        if name not in self._layers.ranges:
            return Precision.FLOAT
        return self._assignment.values.get(name, Precision.FLOAT)

    def _read_integers(self, node: onnx.NodeProto, precision: Precision, weights: np.dtype) -> None:
        operands = self._layers.operands(node)
        read: list[_Quantized] = []
        for index, name in enumerate(operands):
            if index == 1 and node.op_type in PRODUCTS and name in self._layers.constants:
                read += self._weight_and_bias(node, self._stored[read[0].scale], weights)
            else:
                read.append(self._integers(name, precision))
        for index, quantized in enumerate(read):
            # Each reader has a node of its own, which is how runtimes match the pattern.
            node.input[index] = self._dequantize(quantized, self._fresh(f"{node.input[index]}_dq"))

    def _integers(self, name: str, precision: Precision) -> _Quantized:
        if (name, precision) in self._quantized:
            return self._quantized[name, precision]
        constant = self._layers.constants.get(name)
        bounds = self._layers.ranges[name] if constant is None else range_of(constant)
        scale, zero_point = parameters(bounds, precision)
        found = self._declare(name, scale, zero_point)
        if constant is not None:
            limits = np.iinfo(zero_point.dtype)
            steps = np.clip(np.rint(constant / scale) + zero_point, limits.min, limits.max)
            self._stored[found.integers] = np.asarray(steps, zero_point.dtype)
        else:
            source = self._floats.get(name, name)
            if precision < self._kept_at(name) < Precision.FLOAT:
                wider = self._integers(name, self._kept_at(name))
                source = self._dequantize(wider, self._fresh(f"{name}_dq"))
            self._emit("QuantizeLinear", [source, found.scale, found.zero_point], found.integers)
        self._quantized[name, precision] = found
        return found

    def _weight_and_bias(
        self, node: onnx.NodeProto, input_scale: Array, dtype: np.dtype
    ) -> list[_Quantized]:
        """Symmetric weights with a scale for each channel, and an int32 bias if it has one."""
        weight = self._layers.constants[node.input[1]].astype(np.float64)
        axis = _channel_axis(node, weight.ndim)
        others = tuple(other for other in range(weight.ndim) if other != axis)
        largest = np.abs(weight).max(others, initial=0)
        fallback = largest.max(initial=0) or 1
        # Without -128, two products fit 16 bits, as some dot-product instructions need.
        scale = np.where(largest > _LEAST_SCALE, largest, fallback) / np.iinfo(dtype).max
        bias = self._bias_of(node, scale.size if axis is not None else None)
        if bias is not None:
            # A channel with tiny weights gets a coarser scale, so that its bias fits.
            needed = np.abs(bias) / (float(input_scale) * _LARGEST_BIAS)
            scale = np.maximum(scale, needed if axis is not None else needed.max())
        scale = np.asarray(scale, np.float32)
        found = [self._declare(node.input[1], scale, np.zeros(scale.shape, dtype), axis)]
        if dtype == np.int8:
            weight = self._layers.compensated.get(node.output[0], weight)
        steps = np.rint(weight / np.expand_dims(scale, others))
        self._stored[found[0].integers] = steps.astype(dtype)
        if bias is not None:
            scale = np.asarray(scale * input_scale)
            zero_point = np.zeros(scale.shape, np.int32)
            found.append(
                self._declare(node.input[2], scale, zero_point, None if axis is None else 0)
            )
            self._stored[found[1].integers] = np.rint(bias / scale).astype(np.int32)
        return found

    def _bias_of(self, node: onnx.NodeProto, channels: int | None) -> Array | None:
        """As a vector. None unless it is a constant that is the same for every row."""
        bias = self._layers.constants.get(node.input[2]) if len(node.input) > 2 else None
        if bias is None or not np.isfinite(bias).all() or any(n != 1 for n in bias.shape[:-1]):
            return None
        return np.broadcast_to(bias.astype(np.float64).ravel(), channels or bias.size)

    def _declare(
        self, name: str, scale: Array, zero_point: Array, axis: int | None = None
    ) -> _Quantized:
        names = [self._fresh(f"{name}_{part}") for part in ("q", "scale", "zero_point")]
        self._stored |= {names[1]: scale, names[2]: zero_point}
        return _Quantized(names[0], names[1], names[2], axis)

    def _dequantize(self, value: _Quantized, name: str) -> str:
        inputs = [value.integers, value.scale, value.zero_point]
        self._emit("DequantizeLinear", inputs, name, value.axis)
        return name

    def _emit(self, op_type: str, inputs: list[str], output: str, axis: int | None = None) -> None:
        name = self._fresh(f"{op_type}:{output}")
        self._nodes.append(onnx.helper.make_node(op_type, inputs, [output], name, axis=axis))

    def _fresh(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}{number}"
        self._taken.add(name)
        return name


def _channel_axis(node: onnx.NodeProto, rank: int) -> int | None:
    """The axis of a weight that counts the result's channels, if one alone does."""
    attributes = graphs.attributes(node)
    if node.op_type == "Conv":
        return 0
    if node.op_type == "Gemm":
        return 0 if attributes.get("transB") else 1
    if node.op_type == "ConvTranspose":
        return 1 if attributes.get("group", 1) == 1 else None
    return 1 if rank == 2 else None
