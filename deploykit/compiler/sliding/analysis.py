"""Finds the values that slide with a window, and which of their rows a run must compute.

Rows are numbered as in the model on its whole window. Going forwards, a value slides if its next
run has the same rows, a step earlier. Going backwards, each node asks for the rows that it reads.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.compiler.sliding.reach import WINDOWED, Operation, Reach, permutation_of, reach_of
from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.traits import READS_ONLY_SHAPE, movers
from deploykit.frontend.translated import is_marked
from deploykit.frontend.variables import variable_pairs
from deploykit.frontend.windows import WINDOW
from deploykit.reference.interpreter import Interpreter, Step

_MOVES = movers("rearranges", "selects") | {"Pad"}


@dataclass(frozen=True)
class Stream:
    """A value that slides."""

    axis: int
    length: int
    step: int
    steady: range
    """The rows that no padding reaches. Only those come again."""
    order: tuple[int, ...]
    """Of its axes in memory, as kernels will have them."""
    is_dequantized: bool = False
    is_interior: bool = False
    """Whether it is a step in the translation of one operator."""

    @property
    def is_never_kept(self) -> bool:
        """What it is made of is kept instead, so that the compiler still finds whole layers."""
        return self.is_dequantized or self.is_interior

    @property
    def whole(self) -> range:
        return range(self.length)


@dataclass(eq=False)
class Task:
    """A node, and what it is to compute in each run."""

    node: onnx.NodeProto
    reach: Reach | None = None
    kept: range | None = None
    """The rows of its results that others read. None if it runs as it is."""
    made: range | None = None
    """The last of those, which are new."""
    why_whole: str = "needs all of it"
    is_folded: bool = False
    """Whether it only reads a shape, which must stay that of the whole window."""


class Analysis:
    def __init__(self, model: onnx.ModelProto, results: Sequence[str]) -> None:
        """The model's nodes must be in order. `results` are the values that a run must give."""
        self._interpreter = Interpreter(model)
        self._variables = variable_pairs(model)
        self.arrays = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
        """Each constant, and each stream as it is while its window holds nothing yet."""
        self._constants = self.arrays.keys() - self._variables.keys()
        self.streams: dict[str, Stream] = {}
        self._needed: dict[str, range] = {}
        nodes = graphs.needed_nodes(model.graph.node, results)
        self._readers = defaultdict(set, {name: {""} for name in results})
        for node in nodes:
            for name in graphs.names_read(node):
                self._readers[name].add(node.name)
        tasks = [self._followed(node) for node in nodes]
        self._ask_whole(results)
        self.tasks = [task for task in reversed(tasks) if self._settle(task)][::-1]

    def _followed(self, node: onnx.NodeProto) -> Task:
        task, read = Task(node), graphs.names_read(node)
        sliding = [name for name in read if name in self.streams]
        if is_marked(node, WINDOW):
            self._open(node)
        elif graphs.subgraphs(node):
            pass
        elif not all(name in self.streams or name in self._constants for name in read):
            task.why_whole = "also reads a value that does not slide"
        elif self._evaluate(node):
            task.is_folded = bool(sliding) and node.op_type in READS_ONLY_SHAPE
            if task.is_folded or not sliding:
                self._constants.update(node.output)
            else:
                self._slide(task)
        return task

    def _open(self, node: onnx.NodeProto) -> None:
        history, axis = self.arrays[node.input[0]], graphs.attributes(node)["axis"]
        step = next(int(mark.value) for mark in node.metadata_props if mark.key == WINDOW)
        length = history.shape[axis] + step
        self.arrays[node.output[0]] = np.take(history, [0] * length, axis)
        order = tuple(range(history.ndim))
        self.streams[node.output[0]] = Stream(axis, length, step, range(length), order)

    def _evaluate(self, node: onnx.NodeProto) -> bool:
        try:
            results = self._interpreter.compute(Step(node, {}), self._operands(node))
        except ReferenceFailure:
            return False
        self.arrays.update(zip(node.output, results, strict=True))
        return True

    def _operands(self, node: onnx.NodeProto) -> list[Array | None]:
        return [self.arrays[name] if name else None for name in node.input]

    def _slide(self, task: Task) -> None:
        node, result = task.node, self.arrays[task.node.output[0]]
        given = {i: self.streams[name] for i, name in enumerate(node.input) if name in self.streams}
        axes = {position: stream.axis for position, stream in given.items()}
        opset = self._interpreter.opsets.get("", 0)
        if not (reach := reach_of(Operation(node, opset, self._operands(node), result, axes))):
            return
        first, *others = given.values()
        if any(other.step != first.step for other in others):
            task.why_whole = "joins values that slide at different rates"
            return
        if reach.axis is None:
            task.reach, task.kept, task.made = reach, range(1), range(1)
            return
        if first.step % reach.stride:
            task.why_whole = f"has a stride of {reach.stride}, and each run brings it {first.step}"
            task.why_whole += " new row" if first.step == 1 else " new rows"
            return
        task.reach, length = reach, result.shape[reach.axis]
        is_padded = reach.rows_within(first.whole, length) != range(length)
        task.why_whole = "pads along it" if is_padded else "also reads a value that is padded"
        steadies = [stream.steady for stream in given.values()]
        shared = range(max(each.start for each in steadies), min(each.stop for each in steadies))
        stream = Stream(
            reach.axis,
            length,
            first.step // reach.stride,
            reach.rows_within(shared, length),
            _order_of(node, first.order, result.ndim),
            node.op_type == "DequantizeLinear" or (first.is_dequantized and node.op_type in _MOVES),
            all(self._readers[name] == {node.name} for name in node.output),
        )
        self.streams |= dict.fromkeys(filter(None, node.output), stream)

    def _settle(self, task: Task) -> bool:
        """Chooses the rows that it makes, and asks for those that they read. False if none."""
        node = task.node
        if task.is_folded:
            return True
        if stream := self.streams.get(node.output[0]):
            asked = [self._needed[name] for name in node.output if name in self._needed]
            if not asked:
                return False
            _choose_rows(task, stream, _hull(*asked))
        if task.made is None or task.reach is None:
            self._ask_whole(graphs.names_read(node))
        else:
            for name in node.input:
                self._ask(name, task.reach.rows_read(task.made))
        return True

    def _ask_whole(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.streams:
                self._ask(name, self.streams[name].whole)

    def _ask(self, name: str, rows: range) -> None:
        if name in self.streams:
            self._needed[name] = _hull(rows, self._needed.get(name, rows))


def _choose_rows(task: Task, stream: Stream, asked: range) -> None:
    if is_marked(task.node, WINDOW):
        task.made = stream.whole[-stream.step :]
        task.kept = _hull(asked, task.made)
    elif asked[0] in stream.steady and asked[-1] in stream.steady:
        made = asked if stream.is_never_kept else asked[-stream.step :]
        if made == stream.whole and task.node.op_type != "Slice":
            task.why_whole = "gives nothing but new rows"
        else:
            task.kept, task.made = asked, made


def _hull(*ranges: range) -> range:
    return range(min(rows.start for rows in ranges), max(rows.stop for rows in ranges))


def _order_of(node: onnx.NodeProto, given: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """A wrong guess costs a transpose, and nothing else."""
    if node.op_type in WINDOWED and not graphs.attributes(node).get("channels_last"):
        return (0, *range(2, rank), 1)
    if node.op_type == "Transpose":
        return tuple(map(permutation_of(node, rank).index, given))
    return given if len(given) == rank and node.op_type != "Reshape" else tuple(range(rank))
