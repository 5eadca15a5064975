"""Runs a model in the reference, and notes which branches and activations the inputs reach."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from deploykit.data.tensors import Array, Tensors, TensorSpec, dtype_name, is_float
from deploykit.frontend import graphs
from deploykit.frontend.ml_attributes import ML, class_labels
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.traits import traits_of
from deploykit.frontend.translated import DETAIL, USERS_OPERATOR, is_marked
from deploykit.frontend.trees import ENSEMBLES, Forest, read_forest
from deploykit.reference.coverage import saturation
from deploykit.reference.coverage.dependence import (
    COMPARISONS,
    GATES,
    Dependence,
    Dependences,
    merged,
)
from deploykit.reference.interpreter import Body, Interpreter, Operands, Step

Outcome = Literal[
    "true", "false", "responsive", "steep", "flat", "boundary", "read", "leaf", "class"
]
Goal = tuple[Step, Outcome]
Hits = dict[Goal, Array]
"""For each goal, which channels reached it."""

_MOST_ELEMENTS = 2**27
# In multiplications, for each further time that a loop runs a node, however small it is. A case
# takes the interpreter about eight runs, at 30 microseconds a node.
_REPEAT_COST = 40_000
# The operand from which each of these takes the size of its result.
_SIZE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "OneHot": 1, "Range": 1, "Tile": 1}
_UNDERFLOWS = ("Exp", "Sigmoid", "Softmax", "Softplus")
# These make much of the difference between a tiny operand, at this position, and zero.
_MAGNIFIES = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sign": 0, "Sqrt": 0}
_TINY = 1e-30


@dataclass(frozen=True)
class Margin:
    """How near a comparison came to another result, or a flat activation to its slope."""

    offset: float
    """The signed difference that is nearest to zero."""
    share: float
    """Of the elements, those that are true or responsive."""
    thresholds: tuple[float, ...] = ()
    """Some of the values that were compared with."""


@dataclass
class Trace:
    outputs: Tensors = field(default_factory=dict)
    """Empty if the model could not take the inputs."""
    hits: Hits = field(default_factory=dict)
    margins: dict[Step, Margin] = field(default_factory=dict)
    work: int = 0
    """About how many multiplications it took."""
    nodes_run: int = 0
    """A node in a loop counts each time."""
    has_floats: bool = False
    is_portable: bool = True
    """False if CPUs may differ on it: it cast a number out of range, or magnified an underflow."""
    has_underflowed: bool = False

    @cached_property
    def nan_share(self) -> float:
        """Of the output that has most. Infinite if the model did not run."""
        return self._largest_share(np.isnan) if self.outputs else math.inf

    @cached_property
    def infinite_share(self) -> float:
        return self._largest_share(np.isinf)

    def _largest_share(self, test: Callable[[Array], Array]) -> float:
        arrays = [a for a in self.outputs.values() if a.size and _holds_floats(a)]
        return max((float(test(array).mean()) for array in arrays), default=0.0)


class Tracer:
    def __init__(self, interpreter: Interpreter, specs: Sequence[TensorSpec]) -> None:
        self.interpreter = interpreter
        self.dependences = Dependences(interpreter.top, specs)
        self.choices: list[Step] = []
        """The branches, comparisons and gates whose result the inputs may decide."""
        self.activations: dict[Step, int] = {}
        """The nodes that can saturate, and which of their operands to follow."""
        self.forests: dict[Step, Forest] = {}
        """Of the tree ensembles that have run."""
        self.saturating_casts = set[Step]()
        """Those to integers whose format says what becomes of a number out of range."""
        self._lookups = set[Step]()
        self._labellers = _labellers(interpreter.top, self.dependences)
        for step, operands in self.dependences.operands.items():
            if _is_saturating_cast(step) and operands[0].inputs:
                self.saturating_casts.add(step)
            if is_marked(step.node, DETAIL):
                continue
            varying = [i for i, operand in enumerate(operands) if operand.inputs]
            # Whichever operand of such a Max wins, something is passed on.
            is_contest = step.op_type in ("Max", "Min") and len(varying) > 1
            if _is_choice(step, operands):
                self.choices.append(step)
            elif saturation.can_saturate(step) and varying and not is_contest:
                self.activations[step] = varying[0]
            elif step.op_type == "Gather" and varying == [1]:
                self._lookups.add(step)
        self._choices = set(self.choices)

    def trace(self, inputs: Tensors) -> Trace:
        """If the model fails on these inputs, the trace holds what ran until then."""
        trace, conditions = Trace(), dict[Step, Array]()
        has_run = set[Step]()

        def observe(step: Step, operands: Operands, results: Sequence[Array]) -> None:
            arrays = [np.zeros(0) if operand is None else operand for operand in operands]
            trace.work += results[0].size * terms_per_result(step, arrays)
            trace.work += _REPEAT_COST if step in has_run else 0
            has_run.add(step)
            trace.nodes_run += 1
            trace.has_floats = trace.has_floats or any(map(_holds_floats, (*arrays, *results)))
            _note_portability(trace, step, arrays, results[0])
            if step.node.domain == ML:
                self._note_classical(trace, step, arrays, results[0])
            elif step in self._choices and step.op_type == "If":
                self._note_choice(trace, step, arrays[0])
            elif step in self._choices and step.op_type in GATES:
                self._note_choice(trace, step, results[0] != 0)
            elif step in self._choices and step.op_type == "Where":
                conditions[step] = np.broadcast_to(arrays[0], results[0].shape)
            elif step in self._choices and results[0].size:
                self._note_comparison(trace, step, arrays, results[0])
            elif step in self.saturating_casts and results[0].size:
                _note_saturation(trace, step, results[0])
            elif step in self._lookups:
                _note_lookup(trace, step, *arrays)
            elif step in self.activations and results[0].size:
                self._note_activation(trace, step, arrays[self.activations[step]], results[0])

        try:
            trace.outputs = self.interpreter.run(inputs, self._compute, observe)
        except ReferenceFailure:
            return trace
        for step, condition in conditions.items():
            self._note_choice(trace, step, condition, self._picked(step, conditions))
        return trace

    def _compute(self, step: Step, operands: Operands) -> list[Array]:
        """Refuses what a made-up integer could do to this process."""
        is_division = step.op_type in ("Div", "Mod")
        if is_division and (divisor := np.asarray(operands[1])).dtype.kind in "iu":
            if not divisor.all():
                raise ReferenceFailure(f"{step} divides by zero")
        elif step.op_type in _SIZE_OPERANDS:
            sizes = np.asarray(operands[_SIZE_OPERANDS[step.op_type]], np.float64)
            if np.abs(sizes).prod() > _MOST_ELEMENTS:
                raise ReferenceFailure(f"{step} would make too many elements")
        return self.interpreter.compute(step, operands)

    def _note_classical(
        self, trace: Trace, step: Step, operands: Sequence[Array], result: Array
    ) -> None:
        if step.op_type in ENSEMBLES and self.dependences.operands[step][0].inputs:
            if step not in self.forests:
                self.forests[step] = read_forest(
                    step.op_type, step.attributes, operands[0].dtype.name
                )
            forest = self.forests[step]
            rows = np.atleast_2d(operands[0]).astype(forest.thresholds.dtype)
            reached = np.zeros(len(forest.leaves), bool)
            reached[forest.reached(rows)] = True
            trace.hits[step, "leaf"] = union(trace.hits.get((step, "leaf")), reached)
        if step in self._labellers:
            is_lookup = step.op_type == "ArrayFeatureExtractor"
            labels = operands[0] if is_lookup else class_labels(step.attributes)
            if step in self.forests and len(labels) > 2:
                labels = labels[self.forests[step].weighted_targets]
            reached = np.isin(np.unique(labels), result)
            trace.hits[step, "class"] = union(trace.hits.get((step, "class")), reached)

    def _picked(self, step: Step, conditions: dict[Step, Array]) -> Array:
        """The elements of a Where's result that no later Where throws away."""
        picked = np.array(True)
        while step in self.dependences.guards:
            step, side = self.dependences.guards[step]
            if step in conditions:
                picked = picked & (conditions[step] == side)
        return picked

    def _note_choice(
        self, trace: Trace, step: Step, condition: Array, picked: Array | bool = True
    ) -> None:
        self._note(trace, (step, "true"), np.logical_and(condition, picked))
        self._note(trace, (step, "false"), np.logical_and(~condition, picked))

    def _note_comparison(
        self, trace: Trace, step: Step, operands: Sequence[Array], result: Array
    ) -> None:
        self._note_choice(trace, step, result)
        left, right = (operand.astype(np.float64) for operand in operands)
        offsets = np.asarray(left - right)
        if operands[0].dtype.kind in "iu":
            trace.hits[step, "boundary"] = np.isin([-1, 0, 1], offsets)
        first, second = self.dependences.operands[step]
        is_left_fixed = len(first.inputs | first.sizes) < len(second.inputs | second.sizes)
        fixed = left if is_left_fixed else right
        values = np.unique(fixed[np.isfinite(fixed)])
        some = values[[0, len(values) // 2, -1]] if len(values) > 3 else values
        trace.margins[step] = Margin(_nearest(offsets), float(result.mean()), tuple(some.tolist()))

    def _note_activation(self, trace: Trace, step: Step, operand: Array, result: Array) -> None:
        responsive = saturation.responsive(step, operand, result)
        self._note(trace, (step, "responsive"), responsive)
        trace.hits[step, "flat"] = np.array([not responsive.all()])
        if step.op_type in ("Sigmoid", "Tanh"):
            # Near their limits they still respond, but too little to show a small fault.
            self._note(trace, (step, "steep"), (np.abs(result) > 0.1) & (np.abs(result) < 0.9))
        if step.op_type == "Clip":
            trace.hits[step, "flat"] = np.array(
                [(operand < result).any(), (operand > result).any()]
            )
        if responsive.any():
            trace.margins[step] = Margin(0, 1)
        else:
            offsets = saturation.offset_from_slope(step, operand, result)
            trace.margins[step] = Margin(_nearest(offsets), 0)

    def _note(self, trace: Trace, goal: Goal, reached: Array) -> None:
        reached = np.atleast_1d(reached)
        operands = self.dependences.operands[goal[0]]
        channels_first = "Conv" in goal[0].op_type or any(o.channels_first for o in operands)
        axis = 1 if channels_first and reached.ndim > 2 else reached.ndim - 1
        channels = reached.any(tuple(other for other in range(reached.ndim) if other != axis))
        trace.hits[goal] = union(trace.hits.get(goal), np.asarray(channels))


def union(first: Array | None, second: Array) -> Array:
    """Joins two sets of channels. If their number is symbolic, they count as one."""
    if first is None:
        return second
    if first.shape != second.shape:
        return np.array([first.any() or second.any()])
    result: Array = first | second
    return result


def terms_per_result(step: Step, operands: Sequence[Array]) -> int:
    """How many products the node sums for each element of its result."""
    traits = traits_of(step.op_type)
    if traits.family == "convolution" and traits.weights:
        return max(1, math.prod(operands[traits.weights].shape[1:]))
    if step.op_type in ("LSTM", "GRU", "RNN"):
        return 4 * int(operands[1].shape[-1] + operands[2].shape[-1])
    if traits.family == "matrix product":
        return max(1, operands[0].shape[0 if step.attributes.get("transA") else -1])
    return 1


def _is_choice(step: Step, operands: Sequence[Dependence]) -> bool:
    whole = merged(operands)
    if step.op_type == "Where":
        # One that reads only sizes is arithmetic on shapes.
        return bool(whole.inputs and (operands[0].inputs or operands[0].sizes))
    if step.op_type in GATES:
        return bool(whole.inputs) and all(operand.tests for operand in operands)
    return step.op_type in ("If", *COMPARISONS) and bool(whole.inputs or whole.sizes)


def _labellers(top: Body, dependences: Dependences) -> set[Step]:
    """The nodes that choose a class: classifiers, and lookups of what an ArgMax found."""
    read = {*top.outputs, *(name for step in top.steps for name in graphs.names_read(step.node))}
    best, found = set[str](), set[Step]()
    for step in top.steps:
        inputs, outputs = step.node.input, step.node.output
        if step.op_type == "ArgMax" or (step.op_type in ("Cast", "Reshape") and inputs[0] in best):
            best.update(outputs)
        elif step.node.domain == ML and outputs[0] in read:
            varying = [bool(operand.inputs) for operand in dependences.operands[step]]
            is_lookup = varying == [False, True] and inputs[1] in best
            if is_lookup or (step.op_type.endswith("Classifier") and varying == [True]):
                found.add(step)
    return found


def _note_lookup(trace: Trace, step: Step, table: Array, indices: Array) -> None:
    """The rows of a table take the place of channels."""
    rows = np.zeros(table.shape[step.attributes.get("axis", 0)], bool)
    rows[indices] = True
    trace.hits[step, "read"] = union(trace.hits.get((step, "read")), rows)


def _is_saturating_cast(step: Step) -> bool:
    """ONNX leaves a cast out of range undefined, and TFLite's CAST does not."""
    origins = {entry.value for entry in step.node.metadata_props if entry.key == USERS_OPERATOR}
    return step.op_type == "Cast" and "CAST" in origins


def _note_saturation(trace: Trace, step: Step, result: Array) -> None:
    if result.dtype.kind in "iu":
        limits = np.iinfo(result.dtype)
        ends = np.array([result.min() == limits.min, result.max() == limits.max])
        trace.hits[step, "flat"] = union(trace.hits.get((step, "flat")), ends)


def _holds_floats(array: Array) -> bool:
    return is_float(dtype_name(array.dtype))


def _note_portability(trace: Trace, step: Step, operands: Sequence[Array], result: Array) -> None:
    def has_tiny(array: Array) -> bool:
        return bool((np.abs(array.astype(np.float64)) < _TINY).any())

    if step.op_type == "Cast" and _holds_floats(operands[0]) and result.dtype.kind in "iu":
        is_in_range = np.array_equal(np.trunc(operands[0].astype(np.float64)), result)
        trace.is_portable &= is_in_range or _is_saturating_cast(step)
    elif step.op_type in _UNDERFLOWS:
        trace.has_underflowed |= has_tiny(result)
    elif step.op_type in _MAGNIFIES and trace.has_underflowed:
        trace.is_portable &= not has_tiny(operands[_MAGNIFIES[step.op_type]])


def _nearest(offsets: Array) -> float:
    finite = offsets[np.isfinite(offsets)]
    return float(finite[np.abs(finite).argmin()]) if finite.size else math.nan
