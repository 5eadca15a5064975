"""Evens out features of very different sizes before a product, and undoes that in its weights.

The scaling is SmoothQuant's, which shares the difference equally between features and weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.quantization import heads
from deploykit.quantization.calibration import Range, Watch
from deploykit.quantization.mixing import joins_unlike
from deploykit.quantization.operators import SELECTS

# The share of a result's variance that rounding its operand may add: 25 dB.
_MOST_NOISE = 10**-2.5
# A feature that hardly varied in calibration is given room for this share of the largest effect.
_LEAST_EFFECT = 1 / 16


@dataclass
class _Product:
    node: onnx.NodeProto
    weights: Array
    """By group, result, feature, and place in the window."""

    @property
    def axis(self) -> int:
        """That of the operand's features."""
        return 1 if self.node.op_type == "Conv" else -1

    @property
    def is_padded(self) -> bool:
        attributes = graphs.attributes(self.node)
        return any(attributes.get("pads", ())) or "SAME" in attributes.get("auto_pad", "")

    def by_feature(self, array: Array) -> Array:
        """One number for each feature, in a shape that broadcasts over the weights."""
        return array.reshape(len(self.weights), 1, -1, 1)


class _Features:
    def __init__(self) -> None:
        self._rows: list[Array] = []

    def add(self, array: Array, axis: int) -> None:
        if array.size:
            values = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).astype(np.float64)
            self._rows.append(
                np.stack([values.min(1), values.max(1), values.mean(1), values.var(1)])
            )

    def summary(self) -> tuple[Array, Array, Array]:
        """The least and the greatest of each, and its variance."""
        lows, highs, means, variances = np.stack(self._rows, axis=1)
        return lows.min(0), highs.max(0), variances.mean(0) + means.var(0)


def equalized(
    model: onnx.ModelProto, ranges: Mapping[str, Range], watch: Watch
) -> tuple[onnx.ModelProto, set[str]]:
    """A model that computes the same, and the values of it that must stay in float.

    Only a product that reads the inputs, or a Concat of unlike values, is changed, and only if one
    scale for its operand would cost it much.
    """
    result = onnx.ModelProto.FromString(model.SerializeToString())
    products = _candidates(result, ranges)
    features = [_Features() for _ in products]
    for values in watch([each.node.input[0] for each in products]) if products else ():
        for product, seen in zip(products, features, strict=True):
            seen.add(values[product.node.input[0]], product.axis)
    editor = _Editor(result)
    for product, seen in zip(products, features, strict=True):
        lows, highs, variances = seen.summary()
        if _suffers(product, ranges[product.node.input[0]], variances):
            editor.equalize(product, lows, highs)
    if not editor.unequal:
        return model, set()
    nodes = onnx.GraphProto(node=graphs.sorted_nodes(result.graph))
    del result.graph.node[:]
    result.graph.node.extend(nodes.node)
    return result, editor.unequal


def _candidates(model: onnx.ModelProto, ranges: Mapping[str, Range]) -> list[_Product]:
    makers, raw = heads.makers_of(model), heads.raw_values(model)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    found = []
    for node in model.graph.node:
        if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
            continue
        low, high = ranges.get(node.input[0], (0, 0))
        if not 0 < high - low < np.inf or not all(n in stored for n in node.input[1:] if n):
            continue
        sources = heads.upstream(makers, node.input[:1], lambda each: each.op_type in SELECTS)
        is_joined = any(joins_unlike(makers[name], ranges) for name in sources if name in makers)
        if node.input[0] in raw or is_joined:
            weights = _grouped(node, to_array(stored[node.input[1]]).astype(np.float64))
            if weights is not None:
                found.append(_Product(node, weights))
    return found


def _grouped(node: onnx.NodeProto, weights: Array) -> Array | None:
    attributes = graphs.attributes(node)
    if node.op_type == "Conv":
        groups = attributes.get("group", 1)
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    is_scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
    if weights.ndim != 2 or is_scaled or attributes.get("transA"):
        return None
    return (weights if attributes.get("transB") else weights.T)[np.newaxis, :, :, np.newaxis]


def _suffers(product: _Product, bounds: Range, variances: Array) -> bool:
    """Whether rounding the features to one scale, and the weights to one a result, is noisy."""
    weights, variance = product.weights, product.by_feature(variances)
    step = (bounds[1] - bounds[0]) / 255
    weight_steps = np.abs(weights).max((2, 3), keepdims=True) / 127
    weight_errors = np.minimum(weight_steps**2 / 12, weights**2)
    noise = (weights**2 * step**2 / 12 + weight_errors * variance).sum()
    return bool(noise > _MOST_NOISE * (weights**2 * variance).sum() > 0)


class _Editor:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.unequal = set[str]()

    def equalize(self, product: _Product, lows: Array, highs: Array) -> None:
        node, weights = product.node, product.weights
        # Padding is zero before the shift, and would not be after it.
        centres = np.zeros_like(lows) if product.is_padded else (lows + highs) / 2
        centres = centres.astype(np.float32).astype(np.float64)
        largest = np.abs(weights).max((1, 3)).ravel()
        effects = largest * np.maximum(highs - centres, centres - lows)
        factors = largest / np.sqrt(np.maximum(effects, _LEAST_EFFECT * effects.max()))
        dims = tuple(self._stored[node.input[1]].dims)
        shape = (-1, *[1] * (len(dims) - 2))
        if not product.is_padded:
            self._before(node, "Sub", centres.reshape(shape))
            self._add_to_result(node, (weights * product.by_feature(centres)).sum((2, 3)).ravel())
        self._before(node, "Mul", factors.reshape(shape))
        weights = weights / product.by_feature(np.where(factors > 0, factors, 1))
        if node.op_type != "Conv" and not graphs.attributes(node).get("transB"):
            weights = weights[0, :, :, 0].T
        node.input[1] = self._constant(f"{node.name}/equalized.weight", weights.reshape(dims))

    def _before(self, node: onnx.NodeProto, op_type: str, operand: Array) -> None:
        self.unequal.add(node.input[0])
        name = f"{node.name}/equalized.{op_type}"
        self._append(op_type, node.input[0], operand, self._value(f"{name}_output"), name)
        node.input[0] = f"{name}_output"

    def _add_to_result(self, node: onnx.NodeProto, offsets: Array) -> None:
        """In the bias if there is one, since the two are large, and nearly cancel."""
        name, result = f"{node.name}/equalized.bias", node.output[0]
        if node.op_type != "MatMul":
            has_bias = len(node.input) > 2 and node.input[2]
            bias = to_array(self._stored[node.input[2]]) if has_bias else 0
            node.input[2:] = [self._constant(name, bias + offsets)]
            return
        readers = [each for each in self._graph.node if result in graphs.names_read(each)]
        is_private = len(readers) == 1 and all(value.name != result for value in self._graph.output)
        if is_private and readers[0].op_type == "Add":
            for index, operand in enumerate(readers[0].input):
                if operand in self._stored:
                    bias = to_array(self._stored[operand])
                    readers[0].input[index] = self._constant(name, bias + offsets)
                    return
        node.output[0] = self._value(f"{node.name}/equalized.product")
        self._append("Add", node.output[0], offsets, result, name)

    def _append(self, op_type: str, x: str, operand: Array, result: str, name: str) -> None:
        inputs = [x, self._constant(f"{name}.operand", operand)]
        self._graph.node.append(onnx.helper.make_node(op_type, inputs, [result], name))

    def _constant(self, name: str, array: Array) -> str:
        self._graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
        return name

    def _value(self, name: str) -> str:
        declared = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        self._graph.value_info.append(declared)
        return name
