"""From a query's products with the keys to its weights: scaling, masks and the softmax."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm import tirx

from deploykit.compiler.kernels.attention.heads import scratch
from deploykit.compiler.tir import dims, scalars
from deploykit.compiler.tir.code import Code, Register, index, lanes_of, load, size, splat, split
from deploykit.compiler.tir.stages import Buffer, Expr


@dataclass(frozen=True)
class Step:
    """What is done to each score. Hide and Keep put `number` where a mask is, or is not, set."""

    kind: Literal["Mul", "Div", "Add", "Tanh", "Hide", "Keep"]
    number: float = 0
    operand: str = ""
    """The tensor that it takes. Arithmetic without one takes the number."""


@dataclass(frozen=True)
class Scoring:
    """Its tensors broadcast to [batch, head, query, key], and it knows some by name.

    A query sees the keys from `begins` up to `ends`. `sinks` is one more score, whose share goes
    nowhere. The weights of a query in `zeroed` are zeros.
    """

    steps: tuple[Step, ...]
    operands: tuple[str, ...]
    is_padded: bool = False
    """Whether keys that the last query does not see are padding, which nothing may depend on."""
    zeroes_nan: bool = False
    """Whether weights that are NaN become zeros."""


class Row(NamedTuple):
    batch: Expr
    head: Expr
    query: Expr


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


def reduced(code: Code, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while lanes_of(vector) > 1:
        vector = code.let(combine(*split(code.let(vector), lanes_of(vector) // 2)))
    return vector


class Softmax:
    """Weights are left unnormalised, so that stretches of a row can be weighed apart."""

    def __init__(self, scoring: Scoring, buffers: Sequence[Buffer], keys: Expr, lanes: int) -> None:
        self._scoring, self._keys, self._lanes = scoring, keys, lanes
        self._buffers = dict(zip(scoring.operands, buffers, strict=True))

    def has(self, name: str) -> bool:
        return name in self._buffers

    def bound(self, name: str, row: Row) -> Expr:
        """A number of keys from that tensor. Without it, all of them."""
        if not self.has(name):
            return index(self._keys)
        return tirx.max(tirx.min(self._of_row(name, row), index(self._keys)), 0)

    def key_count(self, batch: Expr, queries: Expr) -> Expr:
        """Without any padding."""
        if not self._scoring.is_padded:
            return index(self._keys)
        return self.bound("ends", Row(batch, 0, queries - 1))

    def weigh(
        self, code: Code, scores: Buffer, start: Expr, row: Row, keys: tuple[Expr, Expr], room: Expr
    ) -> tuple[Expr, Expr]:
        """Turns the products at `start` into weights, and gives the top score and their sum.

        `keys` are the first and the number. Zeros follow the weights up to `room`, which must be
        a number of whole vectors.
        """
        lanes, (first, count) = self._lanes, keys
        seen = code.let(tirx.max(tirx.min(self.bound("ends", row) - first, count), 0))
        top = self._score(code, scores, start, row, first, seen)
        shift = code.let(tirx.Select(top > -math.inf, top, number(0)))
        used = code.let(tirx.truncdiv(seen + (lanes - 1), lanes))
        sums = scratch(code, lanes)
        code.store(sums, 0, splat(number(0), lanes))
        with code.loop(used) as vector:

            def exponentiate(inner: Code, lane: Expr) -> None:
                place = start + vector * lanes + lane
                inner.store(scores, place, tirx.exp(load(scores, place) - shift))

            self._in_lanes(code, exponentiate)
            code.store(sums, 0, load(sums, 0, lanes) + load(scores, start + vector * lanes, lanes))
        total = code.let(reduced(code, load(sums, 0, lanes), tirx.Add))
        kept = code.let(self._unless_zeroed(row, total, used))
        with code.loop(tirx.truncdiv(index(room), lanes) - kept) as vector:
            code.store(scores, start + (kept + vector) * lanes, splat(number(0), lanes))
        return top, total

    def normalise(self, code: Code, row: Row, parts: Buffer, start: Expr, count: Expr) -> None:
        """At `start` are so many pairs from `weigh`. Each top score becomes its part's factor."""
        sink = self._of_row("sinks", row) if self.has("sinks") else None
        if sink is None and dims.is_value(count, 1):
            total = code.let(load(parts, start + 1))
            code.store(parts, start, number(1))
        else:
            top = Register(code, number(-math.inf) if sink is None else sink)
            with code.loop(count) as part:
                top.set(tirx.max(top.value, load(parts, start + 2 * part)))
            sums = Register(code, number(0) if sink is None else tirx.exp(sink - top.value))
            with code.loop(count) as part:
                place = start + 2 * part
                code.store(parts, place, tirx.exp(load(parts, place) - top.value))
                sums.set(sums.value + load(parts, place) * load(parts, place + 1))
            total = sums.value
        kept, inverse = code.let(self._unless_zeroed(row, total, index(1))), code.let(1.0 / total)
        with code.loop(count) as part:
            factor = load(parts, start + 2 * part) * inverse
            code.store(parts, start + 2 * part, tirx.Select(kept > 0, factor, number(0)))

    def _unless_zeroed(self, row: Row, total: Expr, count: Expr) -> Expr:
        if self._scoring.zeroes_nan:
            count = tirx.Select(total > 0.0, count, index(0))
        if self.has("zeroed"):
            count = tirx.Select(self._of_row("zeroed", row) > 0, index(0), count)
        return count

    def _score(
        self, code: Code, scores: Buffer, start: Expr, row: Row, first: Expr, count: Expr
    ) -> Expr:
        """Takes the steps, hides the rest of the last vector, and gives the top score."""
        lanes, hidden = self._lanes, number(-math.inf)
        starts = {name: code.let(self._start(name, row)) for name in self._buffers}
        begin = code.let(self.bound("begins", row) - first) if self.has("begins") else None
        tops = scratch(code, lanes)
        code.store(tops, 0, splat(hidden, lanes))

        def one_vector(offset: Expr, is_whole: bool) -> None:
            def one_lane(inner: Code, lane: Expr) -> None:
                key = offset + lane
                score = load(scores, start + key)
                for step in self._scoring.steps:
                    read = first + (key if is_whole else tirx.min(key, count - 1))
                    score = self._after(step, score, starts, read)
                if begin is not None:
                    score = tirx.Select(key < begin, hidden, score)
                if not is_whole:
                    score = tirx.Select(key < count, score, hidden)
                inner.store(scores, start + key, score)

            self._in_lanes(code, one_lane)
            code.store(tops, 0, tirx.max(load(tops, 0, lanes), load(scores, start + offset, lanes)))

        whole = code.let(tirx.truncdiv(count, lanes))
        with code.loop(whole) as vector:
            one_vector(vector * lanes, is_whole=True)
        if lanes > 1:
            with code.when(whole * lanes < count):
                one_vector(whole * lanes, is_whole=False)
        return code.let(reduced(code, load(tops, 0, lanes), tirx.max))

    def _after(self, step: Step, score: Expr, starts: dict[str, Expr], key: Expr) -> Expr:
        other = number(step.number)
        if step.operand:
            buffer = self._buffers[step.operand]
            has_keys = not dims.is_value(size(buffer.shape[3]), 1)
            other = load(buffer, starts[step.operand] + (key if has_keys else 0))
        match step.kind:
            case "Add":
                return scalars.add(score, other)
            case "Mul":
                return scalars.multiply(score, other)
            case "Div":
                return tirx.Div(score, scalars.opaque(other))
            case "Tanh":
                return tirx.tanh(score)
            case "Hide":
                return tirx.Select(other > 0, number(step.number), score)
            case "Keep":
                return tirx.Select(other > 0, score, number(step.number))

    def _start(self, name: str, row: Row) -> Expr:
        *outer, length = map(size, self._buffers[name].shape)
        place = index(0)
        for position, extent in zip(row, outer, strict=True):
            place = place if dims.is_value(extent, 1) else place * extent + position
        return place * length

    def _of_row(self, name: str, row: Row) -> Expr:
        return load(self._buffers[name], self._start(name, row))

    def _in_lanes(self, code: Code, write: Callable[[Code, Expr], None]) -> None:
        """As a loop for TVM to vectorise, since the approximations are written for one number."""
        if self._lanes == 1:
            write(code, index(0))
            return
        inner, lane = Code(), tirx.Var("lane", "int32")
        write(inner, lane)
        code.add(
            tirx.For(lane, index(0), index(self._lanes), tirx.ForKind.VECTORIZED, inner.finish())
        )
