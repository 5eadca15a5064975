"""Appends new keys or values to a cache.

The kernel's last stage copies the past, and nothing else. A plan that keeps the past where the
result is to be skips that stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from tvm import tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.values import Value
from deploykit.compiler.kernels.attention.definition import lanes_for
from deploykit.compiler.kernels.attention.heads import Heads, as_stored
from deploykit.compiler.kernels.attention.softmax import number
from deploykit.compiler.kernels.family import Routine, Work, tagged
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, load, splat
from deploykit.compiler.tir.stages import Buffer, Expr


@dataclass(frozen=True)
class Append(Routine):
    """It takes the new tokens, then any past, and then any lengths."""

    name: ClassVar[str] = "cache"

    has_tokens_first: bool
    has_past: bool
    has_lengths: bool
    """Whether each sequence has a past of its own length, and zeros after its new tokens."""
    lanes: int

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        new, present = Heads(buffers[0], self.has_tokens_first), Heads(buffers[-1])
        past = Heads(buffers[1]) if self.has_past else None
        batch, heads, length, _ = new.shape
        stored, capacity = index(past.shape[2] if past else 0), present.shape[2]

        def kept(sequence: Expr) -> Expr:
            return load(buffers[-2], sequence).astype("int32") if self.has_lengths else stored

        code = Code()
        if self.has_lengths:
            with code.loop(batch) as sequence:
                given = load(buffers[-2], sequence)
                fits = tirx.all(given <= stored, given + length <= capacity)
                fault = "a sequence is longer than its key-value cache"
                code.add(loops.require(fits, "ValueError", fault))
        with code.loop(batch) as sequence, code.loop(heads) as head:
            first = code.let(kept(sequence))
            self._copy(code, new, present, (sequence, head), first, length)
            if self.has_lengths:
                end = first + length
                self._copy(code, None, present, (sequence, head), end, capacity - end)
        if past:
            task, inner = tirx.Var("i", "int64"), Code()
            place = [inner.let(index(each)) for each in loops.unflatten(task, [batch, heads])]
            self._copy(inner, past, present, place, 0, inner.let(kept(place[0])))
            count = dims.as_expr(dims.product([new.extent(0), heads]))
            code.add(tirx.For(task, dims.as_expr(0), count, tirx.ForKind.PARALLEL, inner.finish()))
        return code.finish()

    def _copy(
        self,
        code: Code,
        source: Heads | None,
        target: Heads,
        head: Sequence[Expr],
        first: Expr,
        count: Expr,
    ) -> None:
        """So many tokens from the start of the source, or zeros."""
        lanes, (sequence, own) = self.lanes, head
        with code.loop(count) as token, code.loop(target.shape[3] // lanes) as step:
            value = splat(number(0), lanes)
            if source:
                value = source.load(sequence, own, token, step * lanes, lanes)
            place = target.load(sequence, own, first + token, step * lanes, lanes)
            code.add(loops.assign(place, value))

    def work(self, buffers: Sequence[Buffer]) -> Work:
        return 0, []

    def portable(self) -> Self:
        return self


def appended(
    context: Context,
    past: Value | None,
    new: Value,
    lengths: Value | None = None,
    capacity: dims.Dim | None = None,
) -> Value:
    """`lengths` has the part of the past that each sequence keeps, as int64 and not negative."""
    batch, heads, length, width = new.shape
    stored = past.shape[2] if past else 0
    operand, has_tokens_first = as_stored(new)
    operands = [operand]
    if past and not dims.is_value(stored, 0):
        operands.append(context.emit.assume_shape(past, (batch, heads, stored, width)))
    family = Append(has_tokens_first, len(operands) > 1, bool(lengths), lanes_for(context, new))
    if lengths:
        operands.append(lengths)
    shape = batch, heads, dims.plain(stored + length) if capacity is None else capacity, width
    return context.emit.routine(
        "append", Routine.unscheduled, operands, [(shape, "float32")], tagged(family, {})
    )[0]
