"""Writes a plain ONNX network as TFLite's layers of the same shapes, with seeded weights.

LiteRT cannot read ONNX, and its time does not depend on the weights. A model in QDQ becomes int8.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from tflite_files import ACTIVATIONS, SAME, VALID, Subgraph

_PASSED_THROUGH = {"QuantizeLinear", "DequantizeLinear", "Relu", "Clip"}
_LAYERS = {"Conv", "Add", "MaxPool", "GlobalAveragePool", "Flatten", "Gemm"}
_CONSTANTS = {"Constant"}
_SCALE, _WEIGHT_SCALE = 0.05, 0.002


def write_tflite(model: Path, output: Path) -> Path:
    graph = onnx.shape_inference.infer_shapes(onnx.load(model)).graph
    if others := {node.op_type for node in graph.node} - _PASSED_THROUGH - _LAYERS - _CONSTANTS:
        raise NotImplementedError(f"{model.name} has {', '.join(sorted(others))}")
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
    is_int8 = any(node.op_type == "QuantizeLinear" for node in graph.node)
    dtype, scale = ("int8", _SCALE) if is_int8 else ("float32", None)
    made = Subgraph()

    def channels_last(name: str) -> list[int]:
        first, channels, *rest = shapes[name]
        return [first, *rest, channels]

    def weights(shape: list[int], count: int, axis: int = 0) -> list:
        if not is_int8:
            return [made.weights(dtype, shape, bound=0.05), made.weights(dtype, [count])]
        scales = np.full(count if len(shape) == 4 else 1, _WEIGHT_SCALE)
        filters = made.weights(dtype, shape, scales, axis=axis, bound=127)
        return [filters, made.weights("int32", [count], scales * _SCALE)]

    (given,) = graph.input
    tensors = {given.name: made.input(dtype, channels_last(given.name), scale)}
    relu = {"fusedActivationFunction": ACTIVATIONS.RELU}
    for node in graph.node:
        kind, name = node.op_type, node.output[0]
        inputs = [tensors[each] for each in node.input if each in tensors]
        if not inputs:
            continue
        if kind in _PASSED_THROUGH:
            tensors[name] = inputs[0]
            continue
        options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        down, across = options.get("strides", (1, 1))
        window = {"padding": SAME, "strideH": down, "strideW": across}
        result = tensors[name] = made.tensor(dtype, channels_last(name), scale)
        count = shapes[name][1]
        if kind == "Conv" and options.get("group", 1) == 1:
            inputs += weights(channels_last(node.input[1]), count)
            made.add("CONV_2D", inputs, result, "Conv2D", **window, **relu)
        elif kind == "Conv":
            inputs += weights([1, *options["kernel_shape"], count], count, axis=3)
            window["depthMultiplier"] = 1
            made.add("DEPTHWISE_CONV_2D", inputs, result, "DepthwiseConv2D", **window, **relu)
        elif kind == "Add":
            made.add("ADD", inputs, result, "Add", **relu)
        elif kind == "MaxPool":
            window["filterHeight"], window["filterWidth"] = options["kernel_shape"]
            made.add("MAX_POOL_2D", inputs, result, "Pool2D", **window)
        elif kind == "GlobalAveragePool":
            window["filterHeight"], window["filterWidth"] = shapes[node.input[0]][2:]
            made.add("AVERAGE_POOL_2D", inputs, result, "Pool2D", **window | {"padding": VALID})
        elif kind == "Flatten":
            made.add("RESHAPE", [*inputs, shapes[name]], result)
        elif kind == "Gemm":
            inputs += weights([count, shapes[node.input[0]][1]], count)
            made.add("FULLY_CONNECTED", inputs, result, "FullyConnected")
        else:
            raise NotImplementedError(f"{model.name} has {kind}")
    made.returns(*(tensors[value.name] for value in graph.output))
    return made.save(output)
