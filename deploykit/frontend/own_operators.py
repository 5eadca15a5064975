"""The integer operators that loaders use and ONNX lacks, each defined by standard ones.

The compiler has converters for them. The host runs the definitions, which share no code with those.

`Requantize(x, multiplier, shift)` is `x * multiplier / 2**shift`, rounded as `rounding` says, plus
`zero_point`, kept within `low` and `high`, as type `to`. The operands are integers that broadcast,
their product fits 63 bits, and the shift is from 0 to 62.

| `rounding` | Ties go |
|---|---|
| `down` | Down, as does every other fraction |
| `up` | Up |
| `even` | To the even number |
| `away` | Away from zero |
| `twice` | Up at a shift of 31, and then away from zero at the rest of the shift |

`Lookup(x, table)` is `table[x - first]`. The table has an entry for every value that `x` takes.

`ReadFrame(frame)` is described in `frame_reading.py`, and the `Signal` operators in `signal/`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import frame_reading, graphs
from deploykit.frontend.signal import definitions as signal

DOMAIN = "deploykit"
OPSET = 1


class _Definition:
    """Collects the standard nodes that stand for one of ours."""

    def __init__(self, names: Iterator[str]) -> None:
        self._names = names
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, op_type: str, *operands: str | int | Array, **attributes: Any) -> str:
        inputs = [x if isinstance(x, str) else self._number(x) for x in operands]
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def wide(self, name: str) -> str:
        return self("Cast", name, to=onnx.TensorProto.INT64)

    def _number(self, number: int | Array) -> str:
        array = np.array(number, np.int64) if isinstance(number, int) else number
        return self("Constant", value=onnx.numpy_helper.from_array(array))


def _requantize(emit: _Definition, node: onnx.NodeProto) -> None:
    attributes = graphs.attributes(node)
    x, multiplier, shift = map(emit.wide, node.input)

    def power_of_two(exponent: str) -> str:
        powers = onnx.numpy_helper.from_array(1 << np.arange(63, dtype=np.int64))
        return emit("Gather", emit("Constant", value=powers), exponent)

    def down(value: str, divisor: str | int) -> str:
        return emit("Div", emit("Sub", value, emit("Mod", value, divisor)), divisor)

    def ties_up(value: str, divisor: str | int) -> str:
        return down(emit("Add", value, emit("Div", divisor, 2)), divisor)

    def ties_away(value: str, divisor: str) -> str:
        half = emit("Div", divisor, 2)
        signed_half = emit("Where", emit("Less", value, 0), emit("Neg", half), half)
        return emit("Div", emit("Add", value, signed_half), divisor)

    def ties_even(value: str, divisor: str) -> str:
        rest = emit("Mod", value, divisor)
        is_tie = emit("Equal", emit("Add", rest, rest), divisor)
        up = ties_up(value, divisor)
        return emit("Where", is_tie, emit("Sub", up, emit("Mod", up, 2)), up)

    product = emit("Mul", x, multiplier)
    if attributes["rounding"] == "twice":
        result = ties_away(ties_up(product, 2**31), power_of_two(emit("Sub", shift, 31)))
    else:
        roundings = {"away": ties_away, "down": down, "even": ties_even, "up": ties_up}
        result = roundings[attributes["rounding"]](product, power_of_two(shift))
    result = emit("Add", result, attributes["zero_point"])
    low, high = attributes["low"], attributes["high"]
    result = emit("Where", emit("Less", result, low), low, result)
    result = emit("Where", emit("Greater", result, high), high, result)
    emit("Cast", result, to=attributes["to"])


def _lookup(emit: _Definition, node: onnx.NodeProto) -> None:
    x, table = node.input
    emit("Gather", table, emit("Sub", emit.wide(x), graphs.attributes(node)["first"]))


def _read_frame(emit: _Definition, node: onnx.NodeProto) -> None:
    attributes = graphs.attributes(node)
    reading = frame_reading.FrameReading.of(attributes)
    table = onnx.numpy_helper.to_array(attributes[frame_reading.TABLE])
    rows, columns = reading.taps(0), reading.taps(1)
    flat = emit("Reshape", node.input[0], np.array([-1]))

    def clipped(value: str, low: int, high: int) -> str:
        value = emit("Where", emit("Less", value, low), low, value)
        return emit("Where", emit("Greater", value, high), high, value)

    def weighted_sum(values: Iterable[str], weights: Iterable[int | Array]) -> str:
        products = (emit("Mul", *pair) for pair in zip(values, weights, strict=True))
        return functools.reduce(lambda total, term: emit("Add", total, term), products)

    def colours(row: int, column: int) -> list[str]:
        samples = []
        for component in reading.components:
            starts = component.rows(rows.pixels[row])[:, None]
            places = emit("Add", starts, component.columns(columns.pixels[column]))
            samples.append(emit.wide(emit("Gather", flat, places)))
        if not reading.is_yuv:
            return samples
        luma = clipped(emit("Sub", samples[0], frame_reading.LUMA_BLACK), 0, 255)
        chroma = [emit("Sub", sample, frame_reading.CHROMA_ZERO) for sample in samples[1:]]
        unit = 2**frame_reading.YUV_BITS
        sums = (
            weighted_sum([luma, *chroma], [frame_reading.LUMA_GAIN, *gains])
            for gains in frame_reading.CHROMA_GAINS
        )
        return [clipped(emit("Div", emit("Add", each, unit // 2), unit), 0, 255) for each in sums]

    def lines(row: int) -> list[str]:
        pairs = zip(colours(row, 0), colours(row, 1), strict=True)
        sums = [emit("Div", weighted_sum(p, columns.weights.astype(np.int64)), 16) for p in pairs]
        weights = rows.weights[row].astype(np.int64)[:, None]
        return [emit("Div", emit("Mul", each, weights), 2**16) for each in sums]

    pairs = zip(lines(0), lines(1), strict=True)
    resized = [emit("Div", emit("Add", emit("Add", *pair), 2), 4) for pair in pairs]
    if (order := reading.colour_order) is None:
        unit = 2**frame_reading.GREY_BITS
        grey = emit("Add", weighted_sum(resized, frame_reading.GREY_WEIGHTS), unit // 2)
        resized, order = [emit("Div", grey, unit)], (0,)
    after = np.subtract(reading.image_size, reading.picture_size) - reading.picture_start
    widths = np.array([*reading.picture_start, *after])
    axis = 1 if reading.channels_first else 3
    shape = np.insert([1, *reading.image_size], axis, 1)
    planes = []
    for colour, entries in zip(order, table, strict=True):
        padded = emit("Pad", resized[colour], widths, reading.fill)
        planes.append(emit("Reshape", emit("Gather", entries, padded), shape))
    emit("Concat", *planes, axis=axis)


_DEFINITIONS: dict[str, Callable[[_Definition, onnx.NodeProto], None]] = {
    "Lookup": _lookup,
    frame_reading.OPERATOR: _read_frame,
    "Requantize": _requantize,
    **signal.DEFINITIONS,
}


def has_own_operators(model: onnx.ModelProto) -> bool:
    return DOMAIN in graphs.opsets(model)


def in_standard_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that any ONNX runtime loads. Its nodes have no names, which would have to differ."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    names = (f"{DOMAIN}.defined{number}" for number in itertools.count())
    # Inner graphs first, because storing a node copies the graphs in it.
    for graph in reversed(list(graphs.all_graphs(result.graph))):
        nodes = [new for node in graph.node for new in _defined(node, names)]
        del graph.node[:]
        graph.node.extend(nodes)
    return result


def _defined(node: onnx.NodeProto, names: Iterator[str]) -> list[onnx.NodeProto]:
    if node.domain != DOMAIN or node.op_type not in _DEFINITIONS:
        copy = onnx.NodeProto.FromString(node.SerializeToString())
        copy.ClearField("name")
        return [copy]
    definition = _Definition(names)
    _DEFINITIONS[node.op_type](definition, node)
    definition.nodes[-1].output[0] = node.output[0]
    return definition.nodes
