"""Writes a TFLite model as ncnn's layers of the same shapes, without weights.

It follows ncnn's own tools: padding is a part of the convolution, `x * Sigmoid(x)` is one layer,
and an int8 convolution that feeds only others hands them bytes. What ncnn's users do in their own
code, such as normalising and decoding, is left out, which is in ncnn's favour.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from deploykit.frontend.tflite.file import Operator, read_file

_CONVOLUTIONS = {"CONV_2D": "Convolution", "DEPTHWISE_CONV_2D": "ConvolutionDepthWise"}
_RESIZES = {"RESIZE_NEAREST_NEIGHBOR": 1, "RESIZE_BILINEAR": 2}
_FREE = {"CAST", "QUANTIZE", "DEQUANTIZE"}
_SAME_PADDING = -233
# Of the model's convolutions, by their multiply-adds.
_MOST_LEFT_OUT = 0.01


@dataclass
class Layer:
    kind: str
    inputs: list[str]
    outputs: list[str]
    options: dict[int, object] = field(default_factory=dict)


class Network:
    def __init__(self, model: Path) -> None:
        graph = read_file(model.read_bytes()).subgraphs[0]
        (given,) = graph.inputs
        self.layers = [Layer("Input", [], ["input"])]
        self._blobs = {given: "input"}
        for operator in graph.operators:
            self._add(operator)
        work = {o.outputs[0]: _work(o) for o in graph.operators if o.kind in _CONVOLUTIONS}
        left_out = sum(count for result, count in work.items() if result not in self._blobs)
        if left_out > _MOST_LEFT_OUT * sum(work.values()):
            raise NotImplementedError(f"{model.name} has layers that are not written for ncnn")
        sizes = given.shape[1:]
        self.shape = (sizes[1], sizes[0], sizes[2]) if len(sizes) == 3 else sizes
        """The input's, from its width outwards."""
        self.is_float = not any(8 in layer.options for layer in self.layers if _has_weights(layer))

    def write(self, path: Path) -> None:
        layers = _with_splits(self.layers)
        lines = ["7767517", f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
        for number, layer in enumerate(layers):
            counts = len(layer.inputs), len(layer.outputs)
            options = [f"{key}={value}" for key, value in layer.options.items()]
            words = [layer.kind, f"layer{number}", *counts, *layer.inputs, *layer.outputs, *options]
            lines.append(" ".join(map(str, words)))
        path.write_text("\n".join(lines) + "\n")

    def _add(self, operator: Operator) -> None:
        kind, source, result = operator.kind, operator.inputs[0], operator.outputs[0]
        inputs = [self._blobs[tensor] for tensor in operator.inputs if tensor in self._blobs]
        last = self.layers[-1]
        if source not in self._blobs:
            return
        pads_image = kind == "PAD" and source.shape[-1] == result.shape[-1]
        if kind in _FREE or pads_image or (kind in ("SUB", "MUL") and len(inputs) == 1):
            self._blobs[result] = inputs[0]
        elif (
            kind == "MUL" and last.kind == "Sigmoid" and {*last.inputs, *last.outputs} == {*inputs}
        ):
            last.kind = "Swish"
            self._blobs[result] = last.outputs[0]
        elif described := _describe(operator):
            name = self._blobs[result] = f"t{result.index}"
            self.layers.append(Layer(described[0], inputs, [name], described[1]))
            if kind == "ADD" and _has_relu(operator):
                self._blobs[result] = f"relu{result.index}"
                self.layers.append(Layer("ReLU", [name], [self._blobs[result]]))


def _describe(operator: Operator) -> tuple[str, dict[int, object]] | None:
    """The layer's kind and options, or None if it is left out."""
    kind, options = operator.kind, operator.options
    given, result = operator.inputs[0].shape, operator.outputs[0].shape
    if kind in _CONVOLUTIONS:
        return _CONVOLUTIONS[kind], _window(operator) | _weights(operator)
    if kind == "FULLY_CONNECTED":
        filters = operator.inputs[1].shape
        return "InnerProduct", {0: filters[0], 1: 1, 2: math.prod(filters)} | _weights(operator)
    if kind in ("RESHAPE", "SOFTMAX") and len(result) == 2:
        return ("Flatten" if kind == "RESHAPE" else "Softmax"), {}
    if len(given) != 4:
        return None
    if kind == "AVERAGE_POOL_2D" and result[1:3] == (1, 1):
        return "Pooling", {0: 1, 4: 1}
    if kind == "MAX_POOL_2D":
        return "Pooling", {1: options.filterWidth, 2: options.strideW, 5: 2}
    if kind in _RESIZES:
        return "Interp", {0: _RESIZES[kind], 3: result[1], 4: result[2]}
    if kind == "STRIDED_SLICE" and given[:3] == result[:3]:
        return "Crop", {2: operator.inputs[1].data[3], 3: -233, 4: -233, 5: result[3]}
    if kind == "PAD":
        return "Padding", {8: result[3] - given[3]}
    if kind == "CONCATENATION" and options.axis in (3, -1):
        return "Concat", {}
    if kind == "PRELU":
        return "PReLU", {0: result[3]}
    simple = {"ADD": "BinaryOp", "RELU": "ReLU", "LOGISTIC": "Sigmoid"}
    return (simple[kind], {}) if kind in simple else None


def _window(operator: Operator) -> dict[int, object]:
    """Its padding is taken to be SAME."""
    options, filters = operator.options, operator.inputs[1].shape
    channels = operator.outputs[0].shape[-1]
    window = {0: channels, 1: filters[2], 11: filters[1], 4: _SAME_PADDING}
    window |= {2: options.dilationWFactor, 12: options.dilationHFactor}
    window |= {3: options.strideW, 13: options.strideH, 5: 1, 6: math.prod(filters)}
    if operator.outputs[0].shape[1:3] == (1, 1):
        window[4] = 0
    if operator.kind == "DEPTHWISE_CONV_2D":
        window[7] = channels
    return window


def _weights(operator: Operator) -> dict[int, object]:
    options: dict[int, object] = {9: 1} if _has_relu(operator) else {}
    if "int8" in operator.inputs[1].dtype:
        options[8] = 1 if operator.kind == "DEPTHWISE_CONV_2D" else 2
    return options


def _work(convolution: Operator) -> int:
    return math.prod(convolution.inputs[1].shape) * math.prod(convolution.outputs[0].shape[:-1])


def _has_relu(operator: Operator) -> bool:
    return bool(operator.options and operator.options.fusedActivationFunction)


def _has_weights(layer: Layer) -> bool:
    return layer.kind in (*_CONVOLUTIONS.values(), "InnerProduct")


def _with_splits(layers: list[Layer]) -> list[Layer]:
    """Each of ncnn's blobs has one reader."""
    readers = defaultdict(list)
    for layer in layers:
        for name in layer.inputs:
            readers[name].append(layer.kind)
    copies: dict[str, list[str]] = {}
    written = []
    for layer in layers:
        (result,), options = layer.outputs, dict(layer.options)
        kinds = {layer.kind, *readers[result]}
        if 8 in options and readers[result] and kinds <= set(_CONVOLUTIONS.values()):
            options[8] += 100
        written.append(
            Layer(layer.kind, [copies[n].pop() for n in layer.inputs], [result], options)
        )
        copies[result] = [result]
        if len(readers[result]) > 1:
            copies[result] = [f"{result}_{copy}" for copy in range(len(readers[result]))]
            written.append(Layer("Split", [result], list(copies[result])))
    return written
