"""Plans branches and loops. What leaves either is copied to a place that every path shares."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm

from deploykit.compiler.backends.aot.plan import (
    Block,
    Control,
    Copy,
    Operand,
    SetSize,
    Size,
    Step,
    Variable,
)
from deploykit.compiler.backends.aot.recording import Recorder
from deploykit.compiler.backends.aot.sizes import Range, covering
from deploykit.compiler.tir import dims
from deploykit.errors import InputError

# Of a loop, planned one by one to see how its states grow.
_MOST_TRIAL_ITERATIONS = 32

Axis = tuple[int, int]
"""A position among a loop's states, and an axis of that state."""


@dataclass(frozen=True)
class Closure:
    name: str
    trace: Callable[..., Any]
    """Records its steps on these arguments, and gives its results."""
    fails: bool


@dataclass(frozen=True)
class _Arm:
    steps: list[Step]
    results: list[Operand]
    ranges: list[list[Range]]
    sizes: list[int]
    """The most bytes of each result."""


def branch(recorder: Recorder, condition: Operand, *choices: Closure) -> list[Operand]:
    arms = [_arm(recorder, closure) for closure in choices]
    passing = [arm for arm in arms if arm.results] or arms
    shared = []
    for position, results in enumerate(zip(*(arm.results for arm in passing), strict=True)):
        if len({len(result.shape) for result in results}) > 1:
            raise InputError("the rank of an output differs between branches, which needs the VM")
        shape: list[Size] = []
        for axis, sizes in enumerate(zip(*(result.shape for result in results), strict=True)):
            if len(set(sizes)) == 1 and recorder.sizes.is_defined(sizes[0]):
                shape.append(sizes[0])
            else:
                shape.append(
                    recorder.sizes.new(covering([a.ranges[position][axis] for a in passing]))
                )
        most = max(arm.sizes[position] for arm in passing)
        block = Block("workspace", most, made_by=results[0].block.made_by)
        shared.append(Operand(block, results[0].dtype, tuple(shape)))
    for opening, arm in zip((Control("if", condition), Control("else")), arms, strict=True):
        for step in (opening, *arm.steps):
            recorder.emit(step)
        if arm.results:
            assign(recorder, arm.results, shared)
    recorder.emit(Control("end"))
    return shared


def _arm(recorder: Recorder, closure: Closure) -> _Arm:
    steps: list[Step] = []
    with recorder.recording(steps):
        results = closure.trace()
        if closure.fails:
            results = []
        ranges = [list(map(recorder.sizes.range_of, result.shape)) for result in results]
        return _Arm(
            steps, results, ranges, [recorder.most_bytes(r.shape, r.dtype) for r in results]
        )


def assign(recorder: Recorder, sources: Sequence[Operand], targets: Sequence[Operand]) -> None:
    """Copies all at once, as it were: a source may be one of the targets, and so may its sizes."""
    pairs = list(zip(sources, targets, strict=True))
    blocks = {target.block for target in targets}
    copies = [
        Copy(recorder.copied(source) if source.block in blocks else source, target)
        for source, target in pairs
        if source.block is not target.block
    ]
    changes = {
        new: old
        for source, target in pairs
        for old, new in zip(source.shape, target.shape, strict=True)
        if isinstance(new, Variable) and old != new
    }
    for new, old in changes.items():
        if old in changes:
            changes[new] = kept = recorder.sizes.new(recorder.sizes.range_of(old))
            recorder.emit(SetSize(kept, str(old)))
    for copy in copies:
        recorder.emit(copy)
    for new, old in changes.items():
        recorder.emit(SetSize(new, str(old)))


@dataclass(frozen=True)
class _Iteration:
    """A loop's body, planned for states whose sizes are within some ranges."""

    steps: list[Step]
    carried: list[Operand]
    """The flag, and then the states."""
    rows: list[Operand]
    """Each block has room for one iteration's."""
    after: dict[Axis, Range]
    """Of the sizes that it changes."""


def repeat(
    recorder: Recorder, step: Closure, progress: list[Any], shapes: Mapping[int, Sequence[dims.Dim]]
) -> list[Any]:
    """`shapes` are those of the states after the loop, whose symbols the user may have bounded."""
    flag, states, no_rows = progress
    first = [flag, *states]
    count = recorder.bounds.of_loop(step.name, recorder.sizes, recorder.symbols)
    recorder.loop_counts |= dict.fromkeys(recorder.bounds.counts_of(step.name), count)
    symbols = {(i + 1, axis): dim for i, dims_ in shapes.items() for axis, dim in enumerate(dims_)}
    iteration = _settled(recorder, step, first, count, symbols)
    assign(recorder, first, iteration.carried)
    for row in iteration.rows:
        (length,) = row.shape
        assert isinstance(length, Variable)
        most = row.block.size // row.itemsize * count if row.block.size else 0
        recorder.sizes.set_range(
            length, Range(0, most, frozenset(recorder.bounds.counts_of(step.name)))
        )
        row.block.size = recorder.most_bytes(row.shape, row.dtype)
        row.block.rows = int(count) if row.block.size else 0
        recorder.emit(SetSize(length, "0"))
    lengths = {row.shape[0]: row.block.size // row.itemsize for row in iteration.rows}
    recorder.emit(Control("while", iteration.carried[0]))
    for each in iteration.steps:
        if isinstance(each, SetSize) and each.variable in lengths:
            recorder.emit(replace(each, most=lengths[each.variable]))
        else:
            recorder.emit(each)
    recorder.emit(Control("end"))
    assert len(no_rows) == len(iteration.rows)
    return [iteration.carried[0], iteration.carried[1:], iteration.rows]


def _settled(
    recorder: Recorder,
    step: Closure,
    first: Sequence[Operand],
    count: float,
    symbols: Mapping[Axis, dims.Dim],
) -> _Iteration:
    """Widens the ranges of the sizes that the loop changes, until they hold for every iteration."""
    ranges: dict[Axis, Range] = {}
    final: set[Axis] = set()
    growth: dict[Axis, float] = {}
    variable_count, trials = recorder.sizes.count, 0
    while True:
        recorder.sizes.count = variable_count
        iteration = _iteration(recorder, step, first, ranges)
        trials += 1
        wider = {}
        for axis, after in iteration.after.items():
            start = recorder.sizes.range_of(first[axis[0]].shape[axis[1]])
            before = ranges.get(axis, start).high
            if axis in final or (axis in ranges and after.high <= before):
                continue
            symbol, most = symbols.get(axis), max(before, after.high)
            if not math.isinf(given := recorder.bounds.given(symbol)):
                most = max(given, start.high)
                final.add(axis)
            elif most - before == growth.get(axis) or trials >= min(count, _MOST_TRIAL_ITERATIONS):
                is_steady = most - before == growth.get(axis)
                if most > before and trials < count:
                    most = most + (most - before) * (count - trials) if is_steady else math.inf
                final.add(axis)
            growth[axis] = most - before
            names = {str(symbol.name)} if isinstance(symbol, tvm.ir.Var) else after.origins
            wider[axis] = Range(0, most, frozenset(names))
        if not wider:
            return iteration
        ranges |= wider


def _iteration(
    recorder: Recorder, step: Closure, first: Sequence[Operand], ranges: Mapping[Axis, Range]
) -> _Iteration:
    varying = {axis: recorder.sizes.new(span) for axis, span in ranges.items()}
    carried = []
    for position, operand in enumerate(first):
        shape = [varying.get((position, axis), size) for axis, size in enumerate(operand.shape)]
        carried.append(
            recorder.fresh(shape, operand.dtype, f"a state of the loop after {recorder.subject}")
        )
    steps: list[Step] = []
    with recorder.recording(steps):
        flag, states, parts = step.trace(carried[1:])
        rows = [_appended(recorder, part) for part in parts]
        after = {}
        for position, (old, new) in enumerate(zip(carried, [flag, *states], strict=True)):
            for axis, size in enumerate(new.shape):
                if size != old.shape[axis]:
                    after[position, axis] = recorder.sizes.range_of(size)
        for (position, axis), span in ranges.items():
            if after.get((position, axis), span).high > span.high:
                size = [flag, *states][position].shape[axis]
                recorder.sizes.limit(size, span.high)
        if after.keys() <= ranges.keys():
            assign(recorder, [flag, *states], carried)
    return _Iteration(steps, carried, rows, after)


def _appended(recorder: Recorder, part: Operand) -> Operand:
    """Adds a vector to those of earlier iterations. `repeat` sets how long they may get."""
    length, start = (recorder.sizes.new(Range(0, math.inf)) for _ in range(2))
    block = Block(
        "workspace", recorder.most_bytes(part.shape, part.dtype), made_by=recorder.subject
    )
    rows = Operand(block, part.dtype, (length,))
    recorder.emit(SetSize(start, str(length)))
    recorder.emit(SetSize(length, f"{start} + {part.count}"))
    recorder.emit(Copy(part, rows, start))
    return rows
