"""MaxPool and AveragePool of any rank."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import View, define
from deploykit.compiler.operators import panels, windows
from deploykit.compiler.operators.context import Context, Converter, Node
from deploykit.compiler.operators.stock import convert_stock
from deploykit.compiler.schedules.generic import WINDOW
from deploykit.compiler.values import Value, channels_last
from deploykit.model.tensors import is_float


def _pool(context: Context, node: Node) -> Value | list[Value]:
    if any(node.proto.output[1:]):
        return convert_stock(context, node)
    data, average = node[0], node.proto.op_type == "AveragePool"
    window = windows.sliding_window(node, node.attributes["kernel_shape"])
    overhangs = any(
        a.dilation > 1 and not dims.provably(a.padded_size <= a.before + a.size + a.after)
        for a in window
    )
    if overhangs and node.attributes.get("count_include_pad") and node.attributes.get("ceil_mode"):
        raise ValueError(
            "ONNX and ONNX Runtime disagree on how many values a dilated window counts past the "
            "padding; set count_include_pad or ceil_mode to 0"
        )
    rows = [data.shape[0], *(axis.outputs for axis in window)]
    width = panels.panel_width(context, data.dtype, rows, data.shape[1])
    small, fill = windows.is_small(window), 0 if average else _lowest(data.dtype)
    # The part of each padded axis that an average counts.
    spans = [
        [0, axis.before + axis.size + axis.after]
        if node.attributes.get("count_include_pad")
        else [axis.before, axis.before + axis.size]
        for axis in window
    ]

    def definition(source: View, rows: Sequence[dims.Dim], spans: Sequence[Any]) -> Any:
        wide = panels.accumulator_type(source.dtype)

        def term(row: Sequence[Any], _: Any, panel: Any, lane: Any, steps: Sequence[Any]) -> Any:
            channel = panels.column_of(panel, lane, width, source.shape[1])
            return source(row[0], channel, *windows.positions(window, row[1:], steps)).astype(wide)

        def finish(total: Any, row: Sequence[Any]) -> Any:
            for axis, output, span in zip(window, row[1:], spans, strict=True) if average else ():
                total /= _count_inside(axis, output, *span).astype(wide)
            return total.astype(source.dtype)

        def element(*index: Any) -> Any:
            values = (value.astype(wide) for _, value in windows.taps(source, window, index, fill))
            return finish(functools.reduce(tirx.Add if average else tirx.Max, values), index[:-1])

        if small:
            return define(
                [*rows, source.shape[1]],
                element,
                "pool",
                **{WINDOW: 1},
                **context.cpu.choices.notes,
            )
        return panels.panel_reduction(
            "pool",
            rows=rows,
            columns=source.shape[1],
            width=width,
            extents=[axis.kernel for axis in window],
            term=term,
            reducer=te.sum if average else largest,
            finish=finish,
            **context.cpu.choices.notes,
        )

    return context.emit.kernel(
        "average_pool" if average else "max_pool",
        definition,
        windows.with_channels_last(context, data)
        if small
        else windows.padded(context, data, window, fill),
        rows,
        spans if average else [],
        order=channels_last(len(data.shape)),
        **panels.FUSES_WHAT_FOLLOWS,
    )


def _lowest(dtype: str) -> float:
    return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)


# TVM's own maximum starts from the lowest finite number, and so never gives minus infinity.
largest = te.comm_reducer(
    lambda a, b: tirx.Max(a, b), lambda dtype: tirx.const(_lowest(str(dtype)), dtype), "largest"
)


def _count_inside(axis: windows.WindowAxis, output: Any, low: dims.Dim, high: dims.Dim) -> Any:
    start = axis.position(output, 0)
    first = tirx.max((low - start + axis.dilation - 1) // axis.dilation, 0)
    last = tirx.min((high - 1 - start) // axis.dilation, axis.kernel - 1)
    return last - first + 1


CONVERTERS: dict[str, Converter] = {"AveragePool": _pool, "MaxPool": _pool}
