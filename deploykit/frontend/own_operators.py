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
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx

from deploykit.frontend import graphs

DOMAIN = "deploykit"
OPSET = 1


class _Definition:
    """Collects the standard nodes that stand for one of ours."""

    def __init__(self, names: Iterator[str]) -> None:
        self._names = names
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, op_type: str, *operands: str | int, **attributes: Any) -> str:
        inputs = [x if isinstance(x, str) else self._number(x) for x in operands]
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def wide(self, name: str) -> str:
        return self("Cast", name, to=onnx.TensorProto.INT64)

    def _number(self, number: int) -> str:
        return self("Constant", value=onnx.numpy_helper.from_array(np.array(number, np.int64)))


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


_DEFINITIONS: dict[str, Callable[[_Definition, onnx.NodeProto], None]] = {
    "Lookup": _lookup,
    "Requantize": _requantize,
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
