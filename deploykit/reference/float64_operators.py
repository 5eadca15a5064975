"""Operators in NumPy, for those that ONNX Runtime has no exact float64 kernel for.

Each takes its node's attributes, its inputs, and the shape that ONNX Runtime gives its result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deploykit.data.tensors import Array

Attributes = Mapping[str, Any]
Shape = tuple[int, ...]
Operator = Callable[[Attributes, Sequence[Array], Shape], Array]


def _each(function: Callable[[float], float], x: Array) -> Array:
    """Unlike np.vectorize, it keeps no object for each element, and takes under half the time."""
    values = np.ascontiguousarray(x, np.float64).ravel()
    return np.fromiter(map(function, values.data), np.float64, values.size).reshape(np.shape(x))


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _selu(attributes: Attributes, x: Array) -> Array:
    gamma: float = attributes.get("gamma", 1.05070102214813232421875)
    return gamma * _elu(x, attributes.get("alpha", 1.67326319217681884765625))


def _gelu(attributes: Attributes, x: Array) -> Array:
    share: Array
    if attributes.get("approximate") == "tanh":
        share = _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        share = _each(math.erfc, -x / math.sqrt(2)) / 2
    result: Array = x * share
    return result


def _standardized(x: Array, axes: Sequence[int], epsilon: float) -> Array:
    centred = x - x.mean(tuple(axes), keepdims=True)
    result: Array = centred / np.sqrt(np.square(centred).mean(tuple(axes), keepdims=True) + epsilon)
    return result


def _group_normalization(attributes: Attributes, inputs: Sequence[Array], shape: Shape) -> Array:
    """Also InstanceNormalization, whose groups are single channels."""
    x, scale, bias = inputs
    groups = x.reshape(len(x), attributes.get("num_groups", x.shape[1]), -1)
    standard = _standardized(groups, [2], attributes.get("epsilon", 1e-5))
    # The scale has one value a group before operator set 21, and one a channel since.
    result: Array = standard.reshape(len(x), len(scale), -1) * scale[:, None] + bias[:, None]
    return result.reshape(shape)


def _mean_variance(attributes: Attributes, inputs: Sequence[Array], shape: Shape) -> Array:
    return _standardized(inputs[0], attributes.get("axes", (0, 2, 3)), 0)


def _global_average(attributes: Attributes, inputs: Sequence[Array], shape: Shape) -> Array:
    result: Array = inputs[0].reshape(*shape[:2], -1).mean(2)
    return result.reshape(shape)


class _Windows:
    """Where the windows of a convolution or a pooling lie."""

    def __init__(self, attributes: Attributes, kernel: Sequence[int], sizes: Shape, counts: Shape):
        rank = len(kernel)
        self.counts = counts
        self.strides = np.array(attributes.get("strides", [1] * rank))
        self.dilations = np.array(attributes.get("dilations", [1] * rank))
        self.spans = (np.array(kernel) - 1) * self.dilations + 1
        self.reach = (np.array(counts) - 1) * self.strides + self.spans
        pads = attributes.get("pads", [0] * 2 * rank)
        self.before = np.array(pads[:rank])
        self.after = np.array(pads[rank:])
        if attributes.get("auto_pad", "").startswith("SAME"):
            total = np.maximum(self.reach - sizes, 0)
            is_upper = attributes["auto_pad"] == "SAME_UPPER"
            self.before = total // 2 if is_upper else total - total // 2
            self.after = total - self.before

    def padded(self, x: Array, value: float = 0) -> Array:
        pads = [(0, 0), (0, 0), *zip(self.before, self.after, strict=True)]
        return np.pad(x, pads, constant_values=value)

    def of(self, padded: Array) -> Array:
        """[batch, channel, *position, *offset]. With ceil_mode, the last ones end in zeros."""
        missing = np.maximum(self.reach - padded.shape[2:], 0)
        whole = np.pad(padded, [(0, 0), (0, 0), *((0, count) for count in missing)])
        view = sliding_window_view(whole, tuple(self.spans), tuple(range(2, whole.ndim)))
        positions = (slice(0, n * s, s) for n, s in zip(self.counts, self.strides, strict=True))
        offsets = (slice(None, None, dilation) for dilation in self.dilations)
        return view[:, :, *positions, *offsets]


def _average_pool(attributes: Attributes, inputs: Sequence[Array], shape: Shape) -> Array:
    (x,) = inputs
    windows = _Windows(attributes, attributes["kernel_shape"], x.shape[2:], shape[2:])
    offsets = tuple(range(x.ndim, 2 * x.ndim - 2))
    counted = windows.padded(np.ones_like(x[:1, :1]), attributes.get("count_include_pad", 0))
    result: Array = windows.of(windows.padded(x)).sum(offsets) / windows.of(counted).sum(offsets)
    return result


def _conv(attributes: Attributes, inputs: Sequence[Array], shape: Shape) -> Array:
    x, weight, *bias = inputs
    groups = attributes.get("group", 1)
    windows = _Windows(attributes, weight.shape[2:], x.shape[2:], shape[2:])
    order = (0, 1, *range(x.ndim, 2 * x.ndim - 2), *range(2, x.ndim))
    patches = windows.of(windows.padded(x)).transpose(order)
    columns = patches.reshape(len(x), groups, weight[0].size, -1)
    products = weight.reshape(groups, -1, weight[0].size) @ columns
    return _biased(products.reshape(shape), bias)


def _conv_transpose(attributes: Attributes, inputs: Sequence[Array], shape: Shape) -> Array:
    x, weight, *bias = inputs
    groups = attributes.get("group", 1)
    kernel = weight.shape[2:]
    windows = _Windows(attributes, kernel, shape[2:], x.shape[2:])
    rows = weight.reshape(groups, len(weight) // groups, -1).transpose(0, 2, 1)
    products = rows @ x.reshape(len(x), groups, len(weight) // groups, -1)
    products = products.reshape(*shape[:2], *kernel, *x.shape[2:])
    ends = windows.before + shape[2:]
    total = np.zeros((*shape[:2], *np.maximum(windows.reach, ends)))
    for offset in np.ndindex(*kernel):
        starts = windows.dilations * offset
        stops = starts + windows.reach - windows.spans + 1
        total[:, :, *map(slice, starts, stops, windows.strides)] += products[:, :, *offset]
    return _biased(total[:, :, *map(slice, windows.before, ends)], bias)


def _biased(result: Array, bias: Sequence[Array]) -> Array:
    return result + bias[0].reshape(-1, *[1] * (result.ndim - 2)) if bias else result


def _elementwise(function: Callable[[Attributes, Array], Array]) -> Operator:
    return lambda attributes, inputs, _: np.asarray(function(attributes, inputs[0]))


OPERATORS: dict[str, Operator] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Elu": _elementwise(lambda attributes, x: _elu(x, attributes.get("alpha", 1.0))),
    "Erf": _elementwise(lambda _, x: _each(math.erf, x)),
    "Gelu": _elementwise(_gelu),
    "GlobalAveragePool": _global_average,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _group_normalization,
    "MeanVarianceNormalization": _mean_variance,
    "Mish": _elementwise(lambda _, x: x * np.tanh(np.logaddexp(0, x))),
    "Selu": _elementwise(_selu),
    "Sigmoid": _elementwise(lambda _, x: _sigmoid(x)),
    "Softplus": _elementwise(lambda _, x: np.logaddexp(0, x)),
    "Swish": _elementwise(lambda attributes, x: x * _sigmoid(attributes.get("alpha", 1.0) * x)),
}
