"""What each value of a graph depends on, found without running it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from deploykit.data.tensors import TensorSpec
from deploykit.frontend.traits import READS_ONLY_SHAPE, movers, traits_of
from deploykit.reference.interpreter import Body, Step

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
BRANCHES = ("If", "Where")
GATES = ("And", "Or", "Mul")
"""Where all their operands are conditions, these join them."""
_PASSES_CONDITIONS = movers("rearranges") | {
    *("And", "Or", "Xor", "Not", "Cast", "CastLike", "Add", "Mul", "If"),
    *("Concat", "Expand", "Gather", "Slice", "Tile"),
    *("ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd", *COMPARISONS),
}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Neg", "Cast", "Identity", "Relu", "Tanh", "Sigmoid"}
_SHAPED_BY_VALUES = ("Compress", "NonMaxSuppression", "NonZero", "Unique")

Test = tuple[Step, bool]
"""A comparison, and the result that is wanted of it."""


@dataclass(frozen=True)
class Dependence:
    inputs: frozenset[str] = frozenset()
    """The model's inputs whose values can change it."""
    sizes: frozenset[str] = frozenset()
    """The symbolic dimensions that may change it or its shape."""
    shaped_by: frozenset[str] = frozenset()
    """The inputs whose values can change its shape."""
    tests: tuple[Test, ...] = ()
    """If it is a condition, the results of comparisons that tend to make it true."""
    channels_first: bool = False
    """Whether its channels are axis 1, as after a convolution, rather than the last axis."""


def merged(parts: Iterable[Dependence]) -> Dependence:
    parts = list(parts)
    return Dependence(
        frozenset().union(*(part.inputs for part in parts)),
        frozenset().union(*(part.sizes for part in parts)),
        frozenset().union(*(part.shaped_by for part in parts)),
        tuple(dict.fromkeys(test for part in parts for test in part.tests)),
        any(part.channels_first for part in parts),
    )


class Dependences:
    def __init__(self, top: Body, specs: Sequence[TensorSpec]) -> None:
        self.operands: dict[Step, list[Dependence]] = {}
        """Of every node, those in subgraphs too, in the order of the file."""
        self.guards: dict[Step, tuple[Step, bool]] = {}
        """For a Where whose result only another Where can pick, that one and its condition."""
        inputs = {
            spec.name: Dependence(
                frozenset([spec.name]),
                frozenset(dim for dim in spec.shape if isinstance(dim, str)),
                channels_first=len(spec.shape) == 4,
            )
            for spec in specs
        }
        self.values = self._follow(top, inputs)
        """Of the top-level graph, by name."""

    def _follow(self, body: Body, outer: Mapping[str, Dependence]) -> dict[str, Dependence]:
        values = defaultdict(Dependence, outer)
        for step in body.steps:
            self.operands[step] = operands = [values[name] for name in step.node.input]
            parts = list(operands)
            for inner in step.bodies.values():
                found = self._follow(inner, values | dict.fromkeys(inner.inputs, merged(operands)))
                parts += [found[name] for name in inner.outputs]
            values.update(dict.fromkeys(filter(None, step.node.output), _result(step, parts)))
        self._find_guards(body)
        return values

    def _find_guards(self, body: Body) -> None:
        readers = defaultdict(list)
        for step in body.steps:
            for position, name in enumerate(step.node.input):
                readers[name].append((step, position))
        guard_of: dict[Step, tuple[Step, bool]] = {}
        for step in reversed(body.steps):
            name = step.node.output[0]
            if len(readers[name]) != 1 or name in body.outputs:
                continue
            reader, position = readers[name][0]
            if reader.op_type == "Where" and position:
                guard_of[step] = reader, position == 1
            elif reader.op_type in _ELEMENTWISE and reader in guard_of:
                guard_of[step] = guard_of[reader]
        self.guards |= {step: guard for step, guard in guard_of.items() if step.op_type == "Where"}


def _result(step: Step, operands: Sequence[Dependence]) -> Dependence:
    result = merged(operands)
    if step.op_type in READS_ONLY_SHAPE:
        return Dependence(result.shaped_by, result.sizes)
    if step.op_type in _SHAPED_BY_VALUES:
        result = replace(result, shaped_by=result.inputs)
    family = traits_of(step.op_type).family
    if family in ("convolution", "matrix product"):
        result = replace(result, channels_first=family == "convolution")
    if step.op_type not in _PASSES_CONDITIONS:
        return replace(result, tests=())
    if step.op_type == "Not":
        return replace(result, tests=negated(result.tests))
    if step.op_type in COMPARISONS and (result.inputs or result.sizes):
        return replace(result, tests=(*result.tests, (step, True)))
    return result


def negated(tests: Iterable[Test]) -> tuple[Test, ...]:
    return tuple((comparison, not wanted) for comparison, wanted in tests)
