"""Writes a plain int8 TFLite model as ncnn's layers of the same shapes, without weights.

It follows ncnn's own int8 tool: a convolution that feeds only another hands it bytes.
"""

import math
from collections import defaultdict
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter, OpResolverType

_CONVOLUTIONS = {"CONV_2D": "Convolution", "DEPTHWISE_CONV_2D": "ConvolutionDepthWise"}
_SAME_PADDING = -233


def write_network(model: Path, output: Path) -> tuple[int, ...]:
    """Returns the input's shape, from its width outwards."""
    interpreter = Interpreter(str(model), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    operators = interpreter._get_ops_details()
    readers = defaultdict(list)
    for operator in operators:
        for index in operator["inputs"]:
            readers[index].append(operator["op_name"])
    layers, blobs = [], {}

    def add(kind: str, inputs: list[str], result: int, options: str = "") -> None:
        layers.append((kind, inputs, [f"t{result}"], options))
        blobs[result] = [f"t{result}"]
        # Each of ncnn's blobs has one reader.
        if len(readers[result]) > 1:
            blobs[result] = [f"t{result}_{copy}" for copy in range(len(readers[result]))]
            layers.append(("Split", [f"t{result}"], list(blobs[result]), ""))

    (given,) = interpreter.get_input_details()
    add("Input", [], given["index"])
    for operator in operators:
        name, (result,) = operator["op_name"], operator["outputs"]
        inputs = [blobs[index].pop() for index in operator["inputs"] if index in blobs]
        shapes = [tensors[index]["shape"] for index in [*operator["inputs"][:2], result]]
        # A fused ReLU shows in the range of the result.
        has_relu = tensors[result]["quantization"][1] == -128
        activation = " 9=1" if has_relu else ""
        if name in _CONVOLUTIONS:
            hands_bytes = len(readers[result]) == 1 and readers[result][0] in _CONVOLUTIONS
            options = _convolution(name, *shapes, hands_bytes)
            add(_CONVOLUTIONS[name], inputs, result, options + activation)
        elif name == "FULLY_CONNECTED":
            options = f"0={shapes[1][0]} 1=1 2={math.prod(shapes[1])} 8=2"
            add("InnerProduct", inputs, result, options + activation)
        elif name == "ADD":
            layers.append(("BinaryOp", inputs, [f"sum{result}"], ""))
            add("ReLU" if has_relu else "Noop", [f"sum{result}"], result)
        elif name == "AVERAGE_POOL_2D" and math.prod(shapes[-1][1:3]) == 1:
            add("Pooling", inputs, result, "0=1 4=1")
        elif name in ("RESHAPE", "SOFTMAX") and len(shapes[-1]) == 2:
            add("Flatten" if name == "RESHAPE" else "Softmax", inputs, result)
        else:
            raise NotImplementedError(f"{model.name} has {name}")

    lines = ["7767517", f"{len(layers)} {sum(len(outputs) for _, _, outputs, _ in layers)}"]
    for number, (kind, inputs, outputs, options) in enumerate(layers):
        words = [kind, f"layer{number}", len(inputs), len(outputs), *inputs, *outputs, options]
        lines.append(" ".join(map(str, words)))
    output.write_text("\n".join(lines) + "\n")
    _, *sizes = given["shape"].tolist()
    return (sizes[1], sizes[0], sizes[2]) if len(sizes) == 3 else tuple(sizes)


def _convolution(name: str, given, filters, result, hands_bytes: bool) -> str:
    """Its padding is taken to be SAME, and its strides are read from the shapes."""
    down, across = (math.ceil(given[axis] / result[axis]) for axis in (1, 2))
    window = f"1={filters[2]} 11={filters[1]} 3={across} 13={down} 4={_SAME_PADDING}"
    groups, scales = (f" 7={result[3]}", 1) if name == "DEPTHWISE_CONV_2D" else ("", 2)
    weights = f"5=1 6={math.prod(filters)}{groups} 8={scales + 100 * hands_bytes}"
    return f"0={result[3]} {window} {weights}"
