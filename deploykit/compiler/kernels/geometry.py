"""The geometry of a sliding window, shared by convolution and pooling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, NeedsFixedShape, Node
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.values import Computed, Value, channels_last, from_dims, scalar
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.stages import is_call
from deploykit.errors import Unsupported

_MOST_TAPS = 49


@dataclass(frozen=True)
class WindowAxis:
    kernel: int
    stride: int
    dilation: int
    size: dims.Dim
    before: dims.Dim
    after: dims.Dim
    outputs: dims.Dim
    spread: int = 1
    """The distance between input elements, once a transposed convolution has put zeros in."""

    @property
    def padded_size(self) -> dims.Dim:
        """As far as the last window reaches."""
        return dims.plain((self.outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1)

    @property
    def needs_padding(self) -> bool:
        fits = dims.is_value(self.before, 0) and self.spread == 1
        return not (fits and dims.provably(self.padded_size <= self.size))

    def position(self, output: Any, step: Any) -> Any:
        return output * self.stride + step * self.dilation


def per_axis(node: Node, name: str, rank: int, default: int) -> list[int]:
    values = list(node.attributes.get(name) or [default] * rank)
    if len(values) != rank:
        raise Unsupported(f"its '{name}' has {len(values)} entries, not {rank}")
    if min(values, default=default) < default:
        raise Unsupported(f"its '{name}' has an entry below {default}")
    return values


def auto_pad(node: Node) -> str:
    if not node.attributes.get("auto_pad"):
        return "NOTSET"
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def check_window(node: Node, kernel: Sequence[int]) -> None:
    if not dims.is_static(*kernel):
        raise NeedsFixedShape("the size of its window is symbolic")
    if len(kernel) + 2 != len(node[0].shape) or min(kernel, default=0) < 1:
        axes = len(node[0].shape)
        raise Unsupported(f"its window {list(kernel)} does not suit an input of {axes} axes")


def sliding_window(node: Node, kernel: Sequence[int]) -> list[WindowAxis]:
    sizes = node[0].shape[2:]
    check_window(node, kernel)
    rank, mode = len(sizes), auto_pad(node)
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    pads = [0] * 2 * rank if mode == "VALID" else per_axis(node, "pads", 2 * rank, 0)
    axes = []
    for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (kernel[i] - 1) * dilations[i] + 1
        before, after = pads[i], pads[i + rank]
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            outputs = dims.ceil_div(size, stride)
            total = dims.larger(0, dims.plain((outputs - 1) * stride + reach - size))
            before = dims.plain(total // 2 if mode == "SAME_UPPER" else (total + 1) // 2)
            after = dims.plain(total - before)
        elif node.attributes.get("ceil_mode"):
            # The last window must start inside the input or its leading padding.
            outputs = dims.ceil_div(size + before + after - reach, stride) + 1
            outputs = dims.smaller(dims.plain(outputs), dims.ceil_div(size + before, stride))
        else:
            outputs = dims.plain((size + before + after - reach) // stride + 1)
        if dims.provably(outputs < 1):
            raise Unsupported(f"its window of {reach} is larger than its input of {size}")
        axes.append(WindowAxis(kernel[i], stride, dilations[i], size, before, after, outputs))
    return axes


def with_channels_last(context: Context, data: Value) -> Value:
    order = channels_last(len(data.shape))
    return Computed(context.emit.builder.emit(context.emit.expr(data, order)), order)


def padded(
    context: Context, data: Value, window: Sequence[WindowAxis], fill: float | Value
) -> Value:
    """The data, channels last, with as much padding as the windows reach."""
    order = channels_last(len(data.shape))
    if not any(axis.needs_padding for axis in window):
        return with_channels_last(context, data)

    if any(dims.is_value(axis.size, 0) for axis in window):
        # TVM would take the kernel below for a reshape.
        shape = from_dims([*data.shape[:2], *(axis.padded_size for axis in window)])
        filler = fill if isinstance(fill, Value) else scalar(fill, data.dtype)
        return with_channels_last(context, context.apply("Expand", filler, shape))

    def definition(
        source: View, befores: Sequence[dims.Dim], sizes: Sequence[dims.Dim], *given: View
    ) -> Any:
        def element(batch: Any, *index: Any) -> Any:
            places, inside = [], []
            for i, axis in enumerate(window):
                offset = index[i] - befores[i]
                places.append(offset // axis.spread)
                inside += [offset >= 0, places[-1] < source.shape[i + 2]]
                if axis.spread > 1:
                    inside.append(tirx.EQ(offset % axis.spread, dims.as_expr(0)))
            outside = given[0]() if given else tirx.const(fill, source.dtype)
            return tirx.if_then_else(tirx.all(*inside), source(batch, index[-1], *places), outside)

        return define((source.shape[0], *sizes, source.shape[1]), element, "pad")

    geometry = [axis.before for axis in window], [axis.padded_size for axis in window]
    given = [fill] if isinstance(fill, Value) else []
    return context.emit.kernel("pad", definition, data, *geometry, *given, order=order)


def positions(
    window: Sequence[WindowAxis], outputs: Sequence[Any], steps: Sequence[Any]
) -> list[Any]:
    return [axis.position(outputs[i], steps[i]) for i, axis in enumerate(window)]


def taps(
    source: View, window: Sequence[WindowAxis], index: Sequence[Any], fill: float
) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each step of a small window, and the value under it. `index` is channels last.

    With the sizes taken from `source`, this needs no padded copy of it.
    """
    for steps in np.ndindex(*(axis.kernel for axis in window)):
        places = [
            p - axis.before
            for p, axis in zip(positions(window, index[1:-1], steps), window, strict=True)
        ]
        yield steps, guarded(source, index[0], index[-1], places, fill)


def guarded(source: View, batch: Any, channel: Any, places: Sequence[Any], fill: float) -> Any:
    inside = [
        test
        for p, size in zip(places, source.shape[2:], strict=True)
        for test in (p >= 0, p < size)
    ]
    value = source(batch, channel, *places)
    return tirx.if_then_else(tirx.all(*inside), value, tirx.const(fill, source.dtype))


def unguarded(value: Any) -> tuple[Any, Any]:
    """The test and the load of a `guarded` value. There is no test where TVM has proved it."""
    return (value.args[0], value.args[1]) if is_call(value, "if_then_else") else (None, value)


def is_small(window: Sequence[WindowAxis]) -> bool:
    """Whether its steps can be written out one by one."""
    simple = all(axis.spread == 1 and dims.is_static(axis.before) for axis in window)
    return simple and math.prod(axis.kernel for axis in window) <= _MOST_TAPS
