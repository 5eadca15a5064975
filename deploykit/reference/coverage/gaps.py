"""Says what a set of cases leaves unexercised, in the words that `verify` prints."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array, is_float
from deploykit.frontend.randomness import DRAWN_BY
from deploykit.reference.coverage.dependence import BRANCHES, COMPARISONS, merged
from deploykit.reference.coverage.tracing import Goal, Hits, Trace, Tracer, union
from deploykit.reference.interpreter import Step

# Values that differ by less than this share of their size are the same to `verify`.
_SAME = 1e-4
_DECIDES = (
    *("ArgMax", "ArgMin", "Ceil", "Floor", "Hardmax", "NonMaxSuppression", "Round", "Sign", "TopK"),
    *COMPARISONS,
)
_PARTS = {"leaf": "leaves", "class": "classes"}
_NEVER = {
    ("If", "true"): "the then_branch of {} never ran",
    ("If", "false"): "the else_branch of {} never ran",
    ("Where", "true"): "{} never picked its first value",
    ("Where", "false"): "{} never picked its second value",
}


def all_hits(traces: Iterable[Trace]) -> Hits:
    hits: Hits = {}
    for trace in traces:
        for goal, channels in trace.hits.items():
            hits[goal] = union(hits.get(goal), channels)
    return hits


def required_goals(tracer: Tracer, probes: Sequence[Trace]) -> list[Goal]:
    """Both sides of each branch, and the slope of each activation.

    `probes` are runs at different sizes. They tell a condition on a symbolic size from one on a
    fixed size of the same tensor, which is no branch at all.
    """
    operands = tracer.dependences.operands
    branches = [step for step in tracer.choices if step.op_type in BRANCHES]
    deciding = {test for step in branches for test, _ in operands[step][0].tests}

    def can_change(branch: Step) -> bool:
        condition = operands[branch][0]
        offsets = [
            {probe.margins[test].offset for probe in probes if test in probe.margins}
            for test, _ in condition.tests
        ]
        return bool(condition.inputs) or any(len(seen) > 1 for seen in offsets)

    goals: list[Goal] = []
    for step in tracer.choices:
        if step.op_type in BRANCHES:
            is_required = can_change(step)
        else:
            # A condition on its own is a branch too, as when it is cast and multiplies something.
            whole = merged(operands[step])
            tests = {step} if step.op_type in COMPARISONS else {test for test, _ in whole.tests}
            is_required = bool(whole.inputs) and not tests <= deciding
        if is_required:
            goals += [(step, "true"), (step, "false")]
    return goals + [(step, "responsive") for step in tracer.activations]


@dataclass(frozen=True)
class Coverage:
    tracer: Tracer
    goals: Sequence[Goal]
    searched: bool
    """Whether a search chose the cases, and so varied every input."""

    def unexercised(self, traces: Sequence[Trace]) -> list[str]:
        found = [
            output_gap(name, [trace.outputs[name] for trace in traces], self.searched)
            for name in traces[0].outputs
            if self.tracer.dependences.values[name].inputs
        ]
        hits = all_hits(trace for trace in traces if trace.nan_share < 1)
        with_nan = all_hits(traces)
        # A node that never ran is left out, since the branch that holds it is listed.
        for goal in self.goals:
            if goal in with_nan and not with_nan[goal].any():
                found.append(_never(goal))
            elif hits and goal in with_nan and not (goal in hits and hits[goal].any()):
                found.append(f"{_never(goal)} without giving NaN")
        for (step, outcome), reached in hits.items():
            if outcome in _PARTS and not reached.all():
                share = f"{reached.sum():,} of its {reached.size:,} {_PARTS[outcome]}"
                found.append(f"{step} reached only {share}")
        for step, (flat, count) in _flat_channels(hits).items():
            if self.searched and step.node.output[0] in traces[0].outputs:
                found.append(f"{step} was flat for every input in {flat} of its {count} channels")
        return [*filter(None, found), *self._random_nodes()]

    def _random_nodes(self) -> list[str]:
        return [
            f"the random numbers of {entry.value} cannot be compared, "
            "so the reference was given deploykit's own"
            for step in self.tracer.dependences.operands
            for entry in step.node.metadata_props
            if entry.key == DRAWN_BY
        ]

    def hidden_values(self, traces: Sequence[Trace]) -> list[str]:
        """The operands of the top-level nodes that let little of them through to an output."""
        hits = all_hits(traces)
        outputs = traces[0].outputs
        has_decisions = not all(is_float(array.dtype.name) for array in outputs.values())
        hidden = []
        for step, operands in self.tracer.dependences.operands.items():
            channels = hits.get((step, "responsive"), np.array([True]))
            is_output = step.node.output[0] in outputs
            is_flat = not (channels.all() if is_output and self.searched else channels.any())
            if is_flat or (step.op_type in _DECIDES and (has_decisions or is_output)):
                pairs = zip(step.node.input, operands, strict=True)
                hidden += [name for name, operand in pairs if operand.inputs]
        return hidden

    def notes(self, traces: Sequence[Trace]) -> list[str]:
        """Says what the search reached only in part."""
        hits = all_hits(traces) if self.searched else {}
        notes = [
            f"The cases read {rows.sum():,} of the {rows.size:,} rows in the table of {step}."
            for (step, outcome), rows in hits.items()
            if outcome == "read" and not rows.all()
        ]
        if leaves := [reached for (_, outcome), reached in hits.items() if outcome == "leaf"]:
            reached = np.concatenate(leaves)
            notes.append(f"The cases reach {reached.sum():,} of the {reached.size:,} leaves.")
        if flat := sum(count for count, _ in _flat_channels(hits).values()):
            notes.append(f"No input woke {flat:,} of the channels in the model's activations.")
        return notes


def _never(goal: Goal) -> str:
    step, outcome = goal
    if outcome == "responsive":
        return f"{step} never left its flat range"
    return _NEVER.get((step.op_type, outcome), f"{{}} was never {outcome}").format(step)


def _flat_channels(hits: Hits) -> dict[Step, tuple[int, int]]:
    """For each activation that is flat in some channels only: how many, and how many it has."""
    return {
        step: (int(np.count_nonzero(~channels)), channels.size)
        for (step, outcome), channels in hits.items()
        if outcome == "responsive" and channels.any() and not channels.all()
        # A class may never be likely, but its logit is a kernel's result, and is compared inside.
        if step.op_type != "Softmax"
    }


def output_gap(name: str, arrays: Sequence[Array], should_move: bool = False) -> str | None:
    """Why an output's values in these cases prove little. With `should_move`, all inputs varied."""
    values = np.concatenate([array.astype(np.float64).ravel() for array in arrays])
    if not values.size:
        return f"output '{name}' was always empty"
    numbers = values[~np.isnan(values)]
    if not numbers.size:
        return f"output '{name}' was always NaN"
    if len({array.shape for array in arrays}) == 1:
        never = np.isnan(values.reshape(len(arrays), -1)).all(0)
        if never.any():
            return f"output '{name}' was always NaN in {never.sum()} of its {never.size} elements"
    first = numbers[0]
    is_exact = not is_float(arrays[0].dtype.name)
    is_limit = first == 0 or np.isinf(first) or abs(abs(first) - 1) < _SAME
    if numbers.size == 1 and not is_exact and not is_limit:
        return None
    if (numbers == first).all() or (not is_exact and np.allclose(numbers, first, _SAME, 0)):
        return f"output '{name}' was always {first:g}"
    if should_move and len(arrays) > 1 and all(same(array, arrays[0]) for array in arrays):
        return f"output '{name}' was the same for every input"
    return None


def same(first: Array, second: Array) -> bool:
    if first.shape != second.shape or not is_float(first.dtype.name):
        return np.array_equal(first, second)
    return np.allclose(first.astype(np.float64), second.astype(np.float64), _SAME, 0, True)
