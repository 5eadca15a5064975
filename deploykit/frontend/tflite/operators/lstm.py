"""The fused LSTMs: in float, with quantized weights, and in integers with a 16-bit cell."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.tflite import fixed_point, gemmlowp
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.file import Tensor
from deploykit.frontend.tflite.fixed_point import rescale, shift_right
from deploykit.frontend.tflite.operators import products, recurrent
from deploykit.frontend.tflite.operators.activations import activated

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_INT16 = fixed_point.limits_of("int16")
_GATE_INTEGER_BITS = 3


@dataclass(frozen=True)
class _Layout:
    """Where one direction's operands are among the operator's inputs."""

    first: int
    states: tuple[int, int]
    first_norm: int | None = None

    def weights(self, gate: int) -> int:
        return self.first + gate

    def recurrent_weights(self, gate: int) -> int:
        return self.first + 4 + gate

    def peephole(self, gate: int) -> int:
        return self.first + 8 + min(gate, _CELL)

    def bias(self, gate: int) -> int:
        return self.first + 11 + gate

    @property
    def projection(self) -> int:
        """Its bias comes next."""
        return self.first + 15


_ONE_WAY = _Layout(1, (18, 19), 20)
_FORWARD, _BACKWARD = _Layout(1, (35, 36)), _Layout(18, (37, 38))


class _Cell(ABC):
    def __init__(self, call: Call, layout: _Layout) -> None:
        self.call, self.layout, self.options = call, layout, call.operator.options
        # Without weights of its own, the input gate is the complement of the forget gate.
        self.gates = [gate for gate in range(4) if gate or call.has(layout.weights(gate))]
        self.size = call[layout.weights(_FORGET)].fixed(0)

    def norm(self, gate: int) -> int | None:
        first = self.layout.first_norm
        return first + gate if first and self.call.has(first + gate) else None

    def has_peephole(self, gate: int) -> bool:
        return gate != _CELL and self.call.has(self.layout.peephole(gate))

    def part(self, row: Value, gate: int) -> Value:
        start = self.gates.index(gate) * self.size
        return row.cut(-1, start, start + self.size)

    def over(self, x: Value, is_backward: bool = False) -> Value:
        rows = self.from_input(x)
        return recurrent.over_time(self.call, self.step, rows, self.layout.states, is_backward)

    def stacked(self, index_of: Callable[[int], int]) -> tuple[Value, Tensor]:
        """Every gate's weights as one matrix, with a scale for each row. One product does all."""
        call, indices = self.call, [index_of(gate) for gate in self.gates]
        tensors = [call.tensor(index) for index in indices]
        if any(call[index].fixed(0) != self.size for index in indices):
            raise Unsupported("the weights of its gates differ in size")
        weights = call.builder.concat([call[index] for index in indices], 0)
        if weights.dtype == "float32":
            return weights, tensors[0]
        each = (products.channel_scales(tensor, self.size) for tensor in tensors)
        scales = np.concatenate([np.broadcast_to(scale, self.size) for scale in each])
        return weights, replace(tensors[0], scales=scales)

    def with_biases(self, sums: Value) -> Value:
        """A gate that is normalised takes its bias after that."""
        if all(map(self.norm, self.gates)):
            return sums
        nothing = sums.like(np.zeros(self.size))
        biases = [nothing if self.norm(g) else self.call[self.layout.bias(g)] for g in self.gates]
        return sums + self.call.builder.concat(biases, 0)

    @abstractmethod
    def from_input(self, x: Value) -> Value:
        """What the input gives the gates, for all times at once."""

    @abstractmethod
    def step(self, row: Value, states: Sequence[Value]) -> list[Value]:
        """The next hidden state and cell."""


class _FloatCell(_Cell):
    def from_input(self, x: Value) -> Value:
        return self.with_biases(self._linear(x, self.layout.weights))

    def _linear(self, x: Value, index_of: Callable[[int], int]) -> Value:
        weights, tensor = self.stacked(index_of)
        if weights.rank == 1:
            # Each matrix is given by its diagonal.
            return self.call.builder.concat([x] * len(self.gates), -1) * weights
        return products.linear(x, weights, tensor, self.options.asymmetricQuantizeInputs)

    def step(self, row: Value, states: Sequence[Value]) -> list[Value]:
        call, (hidden, cell) = self.call, states
        row = row + self._linear(hidden, self.layout.recurrent_weights)
        forget = self._gate(_FORGET, row, cell).apply("Sigmoid")
        if _INPUT in self.gates:
            admit = self._gate(_INPUT, row, cell).apply("Sigmoid")
        else:
            admit = 1 - forget
        cell = forget * cell + admit * activated(self._gate(_CELL, row, cell), call.activation)
        cell = _clipped(cell, self.options.cellClip)
        hidden = self._gate(_OUTPUT, row, cell).apply("Sigmoid") * activated(cell, call.activation)
        if call.has(projection := self.layout.projection):
            hidden = recurrent.linear(call, hidden, projection)
            hidden = hidden + call[projection + 1] if call.has(projection + 1) else hidden
            hidden = _clipped(hidden, self.options.projClip)
        return [hidden, cell]

    def _gate(self, gate: int, row: Value, cell: Value) -> Value:
        call, layout, sums = self.call, self.layout, self.part(row, gate)
        if self.has_peephole(gate):
            peephole = call[index := layout.peephole(gate)]
            if peephole.dtype != "float32":
                peephole = peephole.cast("int8").cast("float32") * call.tensor(index).scale
            sums = sums + cell * peephole
        if norm := self.norm(gate):
            sums = sums.apply(
                "LayerNormalization", call[norm], call[layout.bias(gate)], epsilon=1e-8
            )
        return sums


def _clipped(x: Value, limit: float) -> Value:
    return x.clip(-limit, limit) if limit > 0 else x


class _IntegerCell(_Cell):
    """Gates are int16 with 3 integer bits, and their activations have none."""

    def __init__(self, call: Call, layout: _Layout) -> None:
        super().__init__(call, layout)
        self._hidden, self._cell = map(call.tensor, layout.states)
        if len(call.operator.intermediates) != 5 or self._cell.dtype != "int16":
            raise Unsupported("of integer LSTMs, only those with a 16-bit cell are supported")
        self._cell_exponent = round(math.log2(self._cell.scale))
        if not -15 <= self._cell_exponent <= -9:
            raise Unsupported("the scale of its cell must be from 2**-15 to 2**-9")
        if self.has_peephole(_OUTPUT) and self._hidden.shape[-1:] != (self.size,):
            # It takes the length of the peepholes to be that of the projected state.
            raise Unsupported("LiteRT miscomputes integer LSTMs with peepholes and a projection")

    def from_input(self, x: Value) -> Value:
        source, index_of = self.call.tensor(0), self.layout.weights
        sums = self.with_biases(products.integer_linear(x, source, *self.stacked(index_of)))
        return rescale(sums, self._ratios(source.scale, index_of)).clip(*_INT16)

    def step(self, row: Value, states: Sequence[Value]) -> list[Value]:
        hidden, cell = states[0], states[1].cast("int32")
        index_of = self.layout.recurrent_weights
        sums = products.integer_linear(hidden, self._hidden, *self.stacked(index_of))
        row = (row + rescale(sums, self._ratios(self._hidden.scale, index_of))).clip(*_INT16)
        forget = _logistic(self._gate(_FORGET, row, cell))
        if _INPUT in self.gates:
            admit = _logistic(self._gate(_INPUT, row, cell))
        else:
            admit = _INT16[1] - forget
        update = _tanh(self._gate(_CELL, row, cell), _GATE_INTEGER_BITS)
        cell = shift_right(forget * cell, 15) + shift_right(
            admit * update, 30 + self._cell_exponent
        )
        limit = int(np.minimum(np.float32(self.options.cellClip) / self._cell.scale, _INT16[1]))
        cell = cell.clip(-limit, limit) if limit > 0 else cell.clip(*_INT16)
        product = _logistic(self._gate(_OUTPUT, row, cell)) * _tanh(cell, 15 + self._cell_exponent)
        return [self._projected(product), cell.cast("int16")]

    def _projected(self, product: Value) -> Value:
        call, inner, index = self.call, self.call.operator.intermediates[4], self.layout.projection
        ratio = np.float32(2.0**-30 / float(inner.scale))
        hidden = fixed_point.multiply(
            product, *fixed_point.quantize_multiplier(ratio), "int8", inner.zero_point
        )
        if not call.has(index):
            return hidden
        sums = products.integer_linear(hidden, inner, call[index], call.tensor(index))
        sums = sums + call[index + 1] if call.has(index + 1) else sums
        ratio = call.tensor(index).scale * inner.scale / self._hidden.scale
        hidden = fixed_point.rescale_to(sums, ratio, self._hidden)
        return _clipped(
            hidden, int(np.minimum(np.float32(self.options.projClip) / call.result.scale, 127))
        )

    def _gate(self, gate: int, row: Value, cell: Value) -> Value:
        total = self.part(row, gate)
        if self.has_peephole(gate):
            index = self.layout.peephole(gate)
            ratio = self._ratio(self._cell.scale, index, gate)
            seen = rescale(cell * self.call[index].cast("int32"), ratio)
            total = (total + seen).clip(*_INT16)
        norm = self.norm(gate)
        return self._normalised(total, norm, self.call[self.layout.bias(gate)]) if norm else total

    def _ratios(self, scale: np.float32, index_of: Callable[[int], int]) -> Array:
        """For each column of a product with the stacked weights."""
        return np.repeat([self._ratio(scale, index_of(g), g) for g in self.gates], self.size)

    def _ratio(self, scale: np.float32, index: int, gate: int) -> np.float32:
        """From the scale of a product with those weights, to the gate's."""
        gate_scale = np.float32(2.0 ** (_GATE_INTEGER_BITS - 15))
        if self.norm(gate):
            gate_scale = self.call.operator.intermediates[gate].scale
        # Unlike most of LiteRT, this divides in float32.
        return self.call.tensor(index).scale * scale / gate_scale

    def _normalised(self, x: Value, index: int, bias: Value) -> Value:
        """With 10 more bits for the mean and the deviations."""
        wide, weights = x.cast("int64"), self.call.tensor(index)
        mean = wide.reduce("Sum", [-1]) * 2**10 / self.size
        variance = ((wide * wide).reduce("Sum", [-1]) * (2**20 // self.size) - mean * mean) / 2**20
        least = max(1, int(np.float32(10_000) * weights.scale))
        variance = (variance < 1).select(least, variance).cast("int32")
        deviations = gemmlowp.times_inverse_root(x * 2**10 - mean.cast("int32"), variance)
        scaled = shift_right(deviations * self.call[index].cast("int32") + bias, 10)
        multiplier, exponent = fixed_point.quantize_multiplier(weights.scale)
        return fixed_point.multiply(scaled, multiplier, exponent + 12, limits=_INT16)


@functools.cache
def _table(function: str, integer_bits: int) -> Array:
    compute = getattr(gemmlowp.FixedPoint(16), function)
    return np.asarray(compute(fixed_point.every_value("int16"), integer_bits), np.int16)


def _logistic(x: Value) -> Value:
    return fixed_point.lookup(x, _table("logistic", _GATE_INTEGER_BITS), _INT16[0]).cast("int32")


def _tanh(x: Value, integer_bits: int) -> Value:
    return fixed_point.lookup(x, _table("tanh", integer_bits), _INT16[0]).cast("int32")


def _cell(call: Call, layout: _Layout) -> _Cell:
    if call[0].dtype not in ("float32", "int8") or call.operator.options is None:
        raise call.unsupported_types()
    return (_FloatCell if call[0].dtype == "float32" else _IntegerCell)(call, layout)


def _lstm(call: Call) -> Value:
    if call.options("LSTM").kernelType:
        raise Unsupported("its basic kernel is not supported")
    return _cell(call, _ONE_WAY).over(call[0].unsqueeze(0)).take(0)


def _unidirectional(call: Call) -> Value:
    return recurrent.time_first(
        call, _cell(call, _ONE_WAY).over(recurrent.time_first(call, call[0]))
    )


def _bidirectional(call: Call) -> list[Value]:
    if call.has(39):
        raise Unsupported("an auxiliary input is not supported")
    x = recurrent.time_first(call, call[0])
    forward, backward = (
        _cell(call, _FORWARD).over(x),
        _cell(call, _BACKWARD).over(x, is_backward=True),
    )
    return recurrent.joined(call, forward, backward)


TRANSLATORS: dict[str, Translator] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional,
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _unidirectional,
}
