"""The steps in standard operators on int64, for this machine. `steps.py` says what each gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.signal import formulas
from deploykit.frontend.signal.formulas import Complex, Integer

Emit = Callable[..., str]
"""Adds a node, and gives its result's name. An operand may be a number or an array."""

_POWERS = 1 << np.arange(63, dtype=np.int64)


@dataclass(frozen=True)
class _Tensor(Integer):
    emit: Emit
    name: str
    table: Sequence[int] = ()

    def node(self, op_type: str, *others: Any, **attributes: Any) -> Self:
        return self.of(self.emit(op_type, self.name, *map(_operand, others), **attributes))

    def of(self, name: str) -> Self:
        return replace(self, name=name)

    def constant(self, array: Array) -> Self:
        return self.of(self.emit("Identity", np.asarray(array, np.int64)))

    def cast(self, dtype: str) -> Self:
        return self.node("Cast", to=graphs.element_type(dtype))

    def take(self, indices: Any, axis: int = 1) -> Self:
        return self.node("Gather", np.asarray(indices, np.int64), axis=axis)

    def apply(self, operator: str, other: Self | int) -> Self:
        if not operator.endswith("shift"):
            return self.node(operator.capitalize(), other)
        power = 1 << other if isinstance(other, int) else self.emit("Gather", _POWERS, other.name)
        if operator == "lshift":
            return self.node("Mul", power)
        return (self - self.node("Mod", power)).node("Div", power)

    def if_less(self, other: Self | int, then: Self | int, otherwise: Self | int) -> Self:
        return self.node("Less", other).node("Where", then, otherwise)

    def wrapped(self, dtype: str) -> Self:
        return self.cast(dtype).cast("int64")

    def bit_length(self) -> Self:
        length = self * 0
        for bits in (32, 16, 8, 4, 2, 1):
            longer = (length + bits).at_most(32)
            length = self.if_less(self.constant(np.array(1)) << (longer - 1), length, longer)
        return length

    def entry(self) -> Self:
        return self.constant(np.array(self.table)).node("Gather", self)

    def nearest_root(self) -> Self:
        root = self.cast("uint64").cast("float64").node("Sqrt").cast("int64")
        return root.if_less(self - root * root, root + 1, root)


def _operand(value: Any) -> Any:
    return value.name if isinstance(value, _Tensor) else value


def _elementwise(kind: str, operands: Sequence[_Tensor], attributes: dict[str, Any]) -> Integer:
    return formulas.ELEMENTWISE[kind](*operands, **formulas.settings_among(attributes))


def _headroom(operands: Sequence[_Tensor], attributes: dict[str, Any]) -> Integer:
    (x,), length = operands, attributes["length"]

    def largest(values: _Tensor) -> _Tensor:
        return values.node("GatherElements", values.cast("int32").node("ArgMax", axis=1), axis=1)

    sizes = x.if_less(-(2**15) + 1, -1, x.node("Abs"))
    if attributes["is_operator"]:
        # Nothing counts up to the last -32768, nor while the samples after it rise towards zero.
        places = x.constant(np.arange(length))
        last = largest(sizes.if_less(0, places, -1))
        before = x.take(np.arange(length) - 1)
        counts = x.if_less(0, before.if_less(x, length, places), places)
        first = largest(last.if_less(places, counts, length) * -1) * -1
        sizes = places.if_less(last.if_less(0, 0, first), -1, sizes)
    else:
        sizes = sizes.at_least(0)
    return formulas.headroom(largest(sizes), attributes["is_operator"])


def _fft(operands: Sequence[_Tensor], attributes: dict[str, Any]) -> Integer:
    (x,), plan = operands, formulas.FftPlan(attributes["shape"][1] - 2)
    points = plan.points

    def joined(parts: Sequence[Any]) -> _Tensor:
        return x.of(x.emit("Concat", *(part.name for part in parts), axis=1))

    def read(places: Array) -> Complex:
        return Complex(*(data.take(columns[places, part]) for part in (0, 1)))

    def written(places: Array, values: Sequence[Complex]) -> tuple[_Tensor, Array]:
        """All of them, and the columns that hold each place's parts. The last write counts."""
        found = np.zeros((points + 1, 2), np.int64)
        for number, place in enumerate(places):
            found[place] = number, number + len(places)
        return joined([value[part] for part in (0, 1) for value in values]), found

    def factors(table: Array) -> Complex:
        return Complex(*map(x.constant, table.T))

    data = x.node("Pad", np.array([0, 0, 0, 2 * points - attributes["length"]]))
    columns = 2 * plan.order[:, None] + np.arange(2)
    for radix, length in plan.passes:
        places = np.arange(points).reshape(-1, radix, length).swapaxes(0, 1).reshape(radix, -1)
        turns = places[0] % length * (points // (radix * length))
        twiddles = [factors(plan.twiddles[k * turns]) for k in range(1, radix)]
        data, columns = written(places.ravel(), formulas.butterfly([*map(read, places)], twiddles))
    low = np.arange(1, points // 2 + 1)
    ends = [Complex(end, end * 0) for end in formulas.ends_of_spectrum(read(np.array([0])))]
    others = formulas.unmixed(read(low), read(points - low), factors(plan.unmixing[low]))
    data, columns = written(np.concatenate([[0, points], low, points - low]), [*ends, *others])
    return data.take(columns.ravel())


def _filter_bank(operands: Sequence[_Tensor], attributes: dict[str, Any]) -> Integer:
    weights = onnx.numpy_helper.to_array(attributes["weights"])
    return operands[0].node("MatMul", weights.T.astype(np.int64))


def _noise(operands: Sequence[_Tensor], attributes: dict[str, Any]) -> Integer:
    x, first, smoothing, keeping = operands
    settings, estimates = formulas.settings_among(attributes), list[Any]([first])
    for row in range(attributes["shape"][0]):
        signal = x.take([row], axis=0)
        estimates.append(formulas.next_noise(signal, estimates[-1], smoothing, keeping, **settings))
    return x.of(x.emit("Concat", *(each.name for each in estimates[1:]), axis=0))


def _define(step: Callable[..., Integer], emit: Emit, node: onnx.NodeProto) -> None:
    attributes = graphs.attributes(node)
    table = attributes.get("table", ())
    result = step([_Tensor(emit, name, table).cast("int64") for name in node.input], attributes)
    shaped = emit("Reshape", _operand(result), np.array(attributes["shape"]))
    emit("Cast", shaped, to=attributes["to"])


_STEPS: dict[str, Callable[..., Integer]] = {
    **{kind: partial(_elementwise, kind) for kind in formulas.ELEMENTWISE},
    formulas.HEADROOM: _headroom,
    formulas.FFT: _fft,
    formulas.FILTER_BANK: _filter_bank,
    formulas.NOISE: _noise,
}
DEFINITIONS = {kind: partial(_define, step) for kind, step in _STEPS.items()}
