"""softmax(steps(Q Kᵀ)) V as one kernel, which chooses its path by the number of queries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from tvm import tirx

from deploykit.compiler.building.broadcasting import fitted
from deploykit.compiler.building.context import Context, cast, reshaped
from deploykit.compiler.building.values import Computed, Value
from deploykit.compiler.kernels.attention.few_queries import FewQueries
from deploykit.compiler.kernels.attention.heads import TOKENS_FIRST, Heads, as_stored
from deploykit.compiler.kernels.attention.many_queries import ManyQueries
from deploykit.compiler.kernels.attention.problem import Problem
from deploykit.compiler.kernels.attention.softmax import Scoring, Softmax, Step
from deploykit.compiler.kernels.family import Routine, Work, tagged
from deploykit.compiler.kernels.gemm.instructions import instructions_for
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code
from deploykit.compiler.tir.stages import Buffer

# Up to so many rows for each head of keys, packing those costs more than it saves.
_MOST_UNPACKED_ROWS = 6
_NARROWEST_VECTOR = 4


@dataclass(frozen=True)
class Attention(Routine):
    """It takes the queries, the keys, the values, and then the tensors of its scoring."""

    name: ClassVar[str] = "attention"
    has_functions: ClassVar[bool] = True

    scoring: Scoring
    have_tokens_first: tuple[bool, ...]
    lanes: int
    uses_assembly: bool

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        problem, code = self._problem(buffers), Code()
        length, most = problem.queries.extent(2), max(1, _MOST_UNPACKED_ROWS // problem.group)
        if dims.is_static(length):
            are_many = int(length > most)
            few = 0 if are_many else length
        else:
            are_many = tirx.Select(length > most, dims.as_expr(1), dims.as_expr(0))
            few = tirx.Select(length > most, dims.as_expr(0), tirx.min(length, most))
        if not dims.is_value(few, 0):
            FewQueries(problem, cpu, few).write(code)
        if not dims.is_value(are_many, 0):
            instructions = instructions_for(cpu, "float32") if self.uses_assembly else None
            ManyQueries(problem, cpu, instructions, are_many).write(code)
        return code.finish()

    def work(self, buffers: Sequence[Buffer]) -> Work:
        return 2, self._problem(buffers).factors_of_work

    def portable(self) -> Self:
        return replace(self, uses_assembly=False)

    def _problem(self, buffers: Sequence[Buffer]) -> Problem:
        queries, keys, values = map(Heads, buffers[:3], self.have_tokens_first)
        softmax = Softmax(self.scoring, buffers[3:-1], keys.shape[2], self.lanes)
        return Problem(queries, keys, values, Heads(buffers[-1], True), softmax, self.lanes)


@dataclass
class Scores:
    """What becomes of the products of queries and keys. `Scoring` says what each tensor means."""

    steps: list[Step] = field(default_factory=list)
    tensors: dict[str, Value] = field(default_factory=dict)
    is_padded: bool = False
    zeroes_nan: bool = False

    def add_step(self, step: Step, operand: Value | None = None) -> None:
        if operand is not None:
            step = replace(step, operand=f"operand{len(self.steps)}")
            self.tensors[step.operand] = operand
        self.steps.append(step)


def lanes_for(context: Context, *heads: Value) -> int:
    """For kernels on those. 0 if there are none, or if they would be slower than separate ones."""
    if not context.backend.fuses_attention:
        return 0
    for each in heads:
        if len(each.shape) != 4 or each.dtype != "float32":
            return 0
        is_empty = any(dims.is_value(size, 0) for size in each.shape)
        if is_empty or not dims.is_static(each.shape[1], each.shape[3]):
            return 0
    widest = context.backend.cpu.lanes("float32")
    lanes = math.gcd(widest, *(each.shape[3] for each in heads))
    return lanes if lanes >= min(widest, _NARROWEST_VECTOR) else 0


def attend(context: Context, queries: Value, keys: Value, values: Value, scores: Scores) -> Value:
    """All are [batch, head, token, width]. Neighbouring heads of queries may share their keys."""
    batch, heads, length, width = queries.shape
    _, groups, count, _ = keys.shape
    keys = context.emit.assume_shape(keys, (batch, groups, count, width))
    values = context.emit.assume_shape(values, (batch, groups, count, values.shape[3]))
    parts, have_tokens_first = zip(*map(as_stored, (queries, keys, values)), strict=True)
    tensors = [
        fitted(context, context.once(_as_operand, tensor), (batch, heads, length, count))
        for tensor in scores.tensors.values()
    ]
    lanes = lanes_for(context, queries, keys, values)
    family = Attention(
        Scoring(tuple(scores.steps), tuple(scores.tensors), scores.is_padded, scores.zeroes_nan),
        have_tokens_first,
        lanes,
        uses_assembly=instructions_for(context.backend.cpu, "float32") is not None,
    )
    shape = batch, length, heads, values.shape[3]
    (result,) = context.emit.routine(
        "attention",
        Routine.unscheduled,
        [*parts, *tensors],
        [(shape, "float32")],
        tagged(family, {}),
    )
    return Computed(context.emit.expr(result), TOKENS_FIRST)


def _as_operand(context: Context, tensor: Value) -> Value:
    dtype = {"bool": "uint8", "int64": "int32"}.get(tensor.dtype, tensor.dtype)
    shape = (1,) * (4 - len(tensor.shape)) + tensor.shape
    return reshaped(context, cast(context, tensor, dtype), shape)
