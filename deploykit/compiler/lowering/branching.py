"""Walks a graph's nodes along every path that a run may take.

An If that decides at run time forks the path. Its arms are joined again as soon as the values that
are still needed have the same ranks in both. Until then, the nodes that follow are converted once
in each arm. An arm in which some node is refused becomes an error on the device.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from deploykit.compiler.building.context import Context, OverLimit, Retry, reshaped
from deploykit.compiler.building.values import Constant, Value, from_dims
from deploykit.compiler.graph.editing import describe
from deploykit.compiler.lowering.joining import joined
from deploykit.compiler.lowering.paths import DeadEnd, Fork, Path, Tree, Values, paths_of
from deploykit.compiler.tir import dims
from deploykit.errors import InputError, Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array

MAX_PATHS = 64


class IsItOne(Retry):
    """A node's rank depends on whether this size is 1."""

    def __init__(self, size: dims.Dim) -> None:
        self.size = size


def fact_key(size: dims.Dim) -> Hashable:
    """Under which a scope keeps whether the size is 1."""
    return "is one", dims.key(size)


def constants_of(graph: onnx.GraphProto) -> dict[str, Any]:
    return {tensor.name: Constant(to_array(tensor)) for tensor in graph.initializer}


@dataclass(frozen=True)
class Walker:
    context: Context
    convert: Callable[[onnx.NodeProto, Values], None]
    """Adds a node's results to the values."""

    def walk(self, start: Path, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> Tree:
        """It ends in a fork only if the ranks of the outputs differ between paths."""
        last_read = {name: i for i, node in enumerate(nodes) for name in graphs.names_read(node)}
        last_read |= dict.fromkeys(outputs, len(nodes))
        tree: Tree = start
        for index, node in enumerate(nodes):
            tree = self._advanced(tree, node)
            if isinstance(tree, Fork):
                needed = {name for name, last in last_read.items() if last > index}
                tree = joined(self.context, tree, needed)
            if len(list(paths_of(tree))) > MAX_PATHS:
                raise InputError(
                    f"cannot compile {describe(node)}: the ranks of its results depend on sizes "
                    f"or on data in more than {MAX_PATHS} ways",
                    "Fix the sizes of the inputs with --shape.",
                )
        return tree

    def _advanced(self, tree: Tree, node: onnx.NodeProto) -> Tree:
        if isinstance(tree, DeadEnd):
            return tree
        if isinstance(tree, Fork):
            return _with_arms(tree, lambda side: self._advanced(tree.arms[side], node))
        if node.op_type == "If" and not node.domain:
            return self._if(tree, node)
        try:
            with self.context.emit.inside(tree.scope):
                self.convert(node, tree.values)
        except IsItOne as question:
            return self._advanced(self._forked_on_size(tree, question.size), node)
        return tree

    def _if(self, path: Path, node: onnx.NodeProto) -> Tree:
        attributes = graphs.attributes(node)
        branches: list[Any] = [attributes.get(f"{name}_branch") for name in ("then", "else")]
        condition = path.values[node.input[0]] if len(node.input) == 1 else None
        if not all(branch and len(branch.output) == len(node.output) for branch in branches):
            raise _refusal(node, "it needs two branches, each with as many outputs as it has")
        if not condition or condition.dtype != "bool" or _is_never_single(condition):
            raise _refusal(node, "its condition is not one bool")
        if isinstance(condition, Constant):
            return self._branch(path, node, branches[0 if condition.array.item() else 1])
        fork = self._forked(path, condition, describe(node))

        def arm(side: int) -> Tree:
            start = fork.arms[side]
            assert isinstance(start, Path)
            return self._branch(start, node, branches[side])

        return _with_arms(fork, arm)

    def _branch(self, path: Path, node: onnx.NodeProto, branch: onnx.GraphProto) -> Tree:
        outputs = [value.name for value in branch.output]
        inner = Path(path.scope, path.values.new_child(constants_of(branch)))
        tree = self.walk(inner, branch.node, outputs)
        for end in paths_of(tree):
            results = [end.values[name] for name in outputs]
            end.values = path.values if end is tree else path.values.copy()
            end.values.update(zip(node.output, results, strict=True))
        return tree

    def _forked(self, path: Path, condition: Value, subject: str) -> Fork:
        with self.context.emit.inside(path.scope):
            flag = self.context.emit.expr(reshaped(self.context, condition, []))
        then, otherwise = (Path(path.scope.child(True), path.values.copy()) for _ in range(2))
        return Fork(path.scope, flag, subject, (then, otherwise))

    def _forked_on_size(self, path: Path, size: dims.Dim) -> Fork:
        with self.context.emit.inside(path.scope):
            is_one = self.context.apply("Equal", from_dims(size), from_dims(1))
        fork = self._forked(path, is_one, "a size that may be 1")
        for arm, answer in zip(fork.arms, (True, False), strict=True):
            arm.scope.shared[fact_key(size)] = answer
        return fork


def _with_arms(fork: Fork, arm_on: Callable[[int], Tree]) -> Fork:
    """Refuses only if no arm is left."""
    arms = []
    for side in range(2):
        try:
            arms.append(arm_on(side))
        except (InputError, Unsupported) as refusal:
            if any(isinstance(cause, OverLimit) for cause in (refusal, refusal.__cause__)):
                raise
            arms.append(DeadEnd(fork.scope.child(True), refusal))
    ends = [arm for arm in arms if isinstance(arm, DeadEnd)]
    if len(ends) == 2:
        # One that is valid ONNX says more of what the user can do.
        raise min(ends, key=lambda end: end.is_invalid).refusal
    return replace(fork, arms=(arms[0], arms[1]))


def _is_never_single(value: Value) -> bool:
    return any(dims.is_static(size) and size != 1 for size in value.shape)


def _refusal(node: onnx.NodeProto, cause: str) -> InputError:
    return InputError(f"cannot compile {describe(node)}: {cause}")
