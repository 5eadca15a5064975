"""The gates of an RNN, a GRU or an LSTM, around the product of its state and its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.tir import loops, scalars
from deploykit.compiler.tir.activations import ACTIVATIONS
from deploykit.compiler.tir.loops import load, sequence, store
from deploykit.compiler.tir.stages import Buffer, Expr

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

Element = Callable[[Expr, Expr], Expr]
"""Takes a row, which is one of the sequences that advance together, and a column."""


@dataclass(frozen=True)
class Activation:
    name: str
    parameters: tuple[tuple[str, float], ...] = ()

    def __call__(self, x: Expr) -> Expr:
        return ACTIVATIONS[self.name](x, **dict(self.parameters))


@dataclass(frozen=True)
class Cell:
    """One direction of a layer, by ONNX's attributes."""

    kind: str
    size: int
    activations: tuple[Activation, ...]
    is_backwards: bool = False
    clip: float = 0
    input_forget: bool = False
    linear_before_reset: bool = False

    @property
    def width(self) -> int:
        return GATES[self.kind] * self.size

    @property
    def state_count(self) -> int:
        return 2 if self.kind == "LSTM" else 1

    @property
    def products(self) -> list[range]:
        """The columns of each product in a step. A GRU's last gate may wait for its reset gate."""
        if self.kind == "GRU" and not self.linear_before_reset:
            return [range(2 * self.size), range(2 * self.size, self.width)]
        return [range(self.width)]


@dataclass(frozen=True)
class Step:
    """Advances a few sequences by one step. Each state has `size` elements for each of them."""

    cell: Cell
    rows: int
    lanes: int
    states: Sequence[Buffer]
    multiply: Callable[[int, Buffer], loops.Stmt]
    """Computes one of the cell's `products`, from a buffer like a state."""
    given: Element
    """The input's share of a gate's column."""
    recalled: Element
    """The state's share, once it is multiplied."""
    peephole: Callable[[Expr], Expr] | None = None

    def advance(self) -> loops.Stmt:
        return sequence({"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[self.cell.kind]())

    def each(self, body: Callable[[Expr, Expr], loops.Stmt]) -> loops.Stmt:
        """Visits each row and column of a state."""
        return loops.loop(
            self.rows,
            lambda row: loops.in_vectors(self.cell.size, self.lanes, lambda j, _: body(row, j)),
        )

    def fill(self, state: Buffer, value: Element) -> loops.Stmt:
        return self.each(lambda row, j: store(state, [row * self.cell.size + j], value(row, j)))

    def read(self, state: Buffer) -> Element:
        return lambda row, j: load(state, row * self.cell.size + j)

    def _rnn(self) -> list[loops.Stmt]:
        (hidden,) = self.states
        return [
            self.multiply(0, hidden),
            self.fill(hidden, lambda *at: self._activated(0, self._gate(0, *at))),
        ]

    def _gru(self) -> list[loops.Stmt]:
        (hidden,), size = self.states, self.cell.size
        declaration, spare = loops.scratch(self.rows * size, hidden.dtype)
        old, held = self.read(hidden), self.read(spare)

        def reset(*at: Expr) -> Expr:
            return self._activated(0, self._gate(1, *at))

        def reset_late(row: Expr, j: Expr) -> Expr:
            return self.recalled(row, 2 * size + j) * held(row, j) + self.given(row, 2 * size + j)

        def mixed(*at: Expr) -> Expr:
            return held(*at) + self._activated(0, self._gate(0, *at)) * (old(*at) - held(*at))

        if self.cell.linear_before_reset:
            fresh = [
                self.fill(spare, reset),
                self.fill(spare, lambda *at: self._activated(1, reset_late(*at))),
            ]
        else:
            fresh = [
                self.fill(spare, lambda *at: reset(*at) * old(*at)),
                self.multiply(1, spare),
                self.fill(spare, lambda *at: self._activated(1, self._gate(2, *at))),
            ]
        return [declaration, self.multiply(0, hidden), *fresh, self.fill(hidden, mixed)]

    def _lstm(self) -> list[loops.Stmt]:
        hidden, memory = self.states
        held = self.read(memory)

        def opened(index: int, row: Expr, j: Expr) -> Expr:
            value = self._gate(index, row, j)
            if self.peephole:
                value += self.peephole(index * self.cell.size + j) * held(row, j)
            return self._activated(0, value)

        def remembered(*at: Expr) -> Expr:
            admitted = opened(0, *at)
            one = tirx.const(1, memory.dtype)
            kept = one - admitted if self.cell.input_forget else opened(2, *at)
            return kept * held(*at) + admitted * self._activated(1, self._gate(3, *at))

        return [
            self.multiply(0, hidden),
            self.fill(memory, remembered),
            self.fill(hidden, lambda *at: opened(1, *at) * self.cell.activations[2](held(*at))),
        ]

    def _gate(self, index: int, row: Expr, j: Expr) -> Expr:
        column = index * self.cell.size + j
        return self.recalled(row, column) + self.given(row, column)

    def _activated(self, which: int, value: Expr) -> Expr:
        if limit := self.cell.clip:
            value = scalars.maximum(value, scalars.number(-limit, value))
            value = scalars.minimum(value, scalars.number(limit, value))
        return self.cell.activations[which](value)
