"""Rounds a convolution's weights so that their errors cancel on the calibrating samples.

It is GPTQ: weights are rounded in turn, and those still to come make up for each error. Pixels and
channels are strongly correlated, so that removes most of what rounding to the nearest would add.
"""

import math

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.quantization.calibration import Watch

_WINDOWS_OF_A_SAMPLE = 128
# The time grows with the cube of a filter's length.
_LONGEST_FILTER = 1200
# With fewer, the weights would fit those windows and no others.
_LEAST_WINDOWS_OF_A_WEIGHT = 4
_DAMPING = 0.003
_LARGEST_STEP = 127


def compensated_weights(model: onnx.ModelProto, watch: Watch) -> dict[str, Array]:
    """By a convolution's result, its weights moved onto the steps of symmetric int8."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [
        _Convolution(node, to_array(weights))
        for node in model.graph.node
        if (node.domain, node.op_type) == ("", "Conv") and node.input[0] not in stored
        if (weights := stored.get(node.input[1])) and weights.data_type == onnx.TensorProto.FLOAT
        if 1 < math.prod(weights.dims[1:]) <= _LONGEST_FILTER
    ]
    random = np.random.default_rng(0)
    for values in watch([layer.node.input[0] for layer in layers]) if layers else ():
        for layer in layers:
            layer.add(values[layer.node.input[0]], random)
    return {layer.node.output[0]: layer.rounded() for layer in layers if layer.is_known}


class _Convolution:
    def __init__(self, node: onnx.NodeProto, weights: Array) -> None:
        self.node, self._weights = node, weights
        self._attributes = graphs.attributes(node)
        self._groups, self._length = self._attributes.get("group", 1), weights[0].size
        self._moments = np.zeros((self._groups, self._length, self._length))
        self._count = 0

    @property
    def is_known(self) -> bool:
        is_finite = np.isfinite(self._moments).all() and np.isfinite(self._weights).all()
        return bool(is_finite) and self._count >= _LEAST_WINDOWS_OF_A_WEIGHT * self._length

    def add(self, operand: Array, random: np.random.Generator) -> None:
        if operand.size:
            windows = self._some_windows(operand, random).astype(np.float64)
            columns = windows.reshape(len(windows), self._groups, -1).transpose(1, 2, 0)
            self._moments += columns @ columns.transpose(0, 2, 1)
            self._count += len(windows)

    def rounded(self) -> Array:
        weights = self._weights.reshape(self._groups, -1, self._length).astype(np.float64)
        largest = np.abs(weights).max(2, keepdims=True)
        scales = np.where(largest > 0, largest, 1) / _LARGEST_STEP
        powers = np.einsum("gii->gi", self._moments)
        damping = _DAMPING * (powers + powers.mean(1, keepdims=True) / 100) + 1e-30
        moments = self._moments + np.eye(self._length) * damping[:, np.newaxis]
        # The largest operands go first, while most weights are left to make up for them.
        order = np.argsort(-powers, axis=1, kind="stable")[:, np.newaxis]
        moments = np.take_along_axis(moments, order, 2)
        moments = np.take_along_axis(moments, order.transpose(0, 2, 1), 1)
        upper = np.linalg.cholesky(np.linalg.inv(moments), upper=True)
        steps = np.take_along_axis(weights / scales, order, 2)
        for index in range(self._length):
            nearest = np.rint(steps[..., index]).clip(-_LARGEST_STEP, _LARGEST_STEP)
            errors = (steps[..., index] - nearest) / upper[:, index, index, np.newaxis]
            steps[..., index:] -= errors[..., np.newaxis] * upper[:, np.newaxis, index, index:]
        steps = np.take_along_axis(np.rint(steps), np.argsort(order, axis=2), 2)
        return np.asarray(steps * scales).reshape(self._weights.shape)

    def _some_windows(self, operand: Array, random: np.random.Generator) -> Array:
        """Rows of im2col, each as `[channels, *kernel]`."""
        rank, attributes = operand.ndim - 2, self._attributes
        dilations, strides = (attributes.get(key, [1] * rank) for key in ("dilations", "strides"))
        spans = [
            (size - 1) * d + 1 for size, d in zip(self._weights.shape[2:], dilations, strict=True)
        ]
        pads = attributes.get("pads", [0] * 2 * rank)
        if "SAME" in attributes.get("auto_pad", ""):
            pads = [span // 2 for span in spans] * 2
        padded = operand
        if any(pads):
            padded = np.pad(operand, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        view = np.lib.stride_tricks.sliding_window_view(
            np.moveaxis(padded, 1, -1), spans, tuple(range(1, rank + 1))
        )
        places, taps = ([slice(None, None, n) for n in each] for each in (strides, dilations))
        view = view[:, *places, :, *taps]
        shape = view.shape[: rank + 1]
        count = min(math.prod(shape), _WINDOWS_OF_A_SAMPLE)
        return np.asarray(
            view[np.unravel_index(random.choice(math.prod(shape), count, False), shape)]
        )
