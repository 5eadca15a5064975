"""The pass itself: each node computes its new rows, and variables hold the older ones.

A variable starts with what its rows are while the window holds nothing yet. So the results are
those of the model on its whole window from the first run on.
"""

import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from deploykit.compiler.sliding.analysis import Analysis, Task
from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.translated import STATE, USERS_OPERATOR, is_marked, metadata_of
from deploykit.frontend.variables import add_variable, variable_pairs
from deploykit.frontend.windows import WINDOW, added_node, slice_node
from deploykit.support.terminal import one_line


class Rows(NamedTuple):
    """Part of a value of the model on its whole window."""

    value: str
    axis: int
    rows: range

    def of(self, array: Array) -> Array:
        return np.take(array, self.rows, self.axis)


@dataclass(frozen=True)
class Slid:
    model: onnx.ModelProto
    parts: dict[str, Rows]
    """What each new value is."""
    histories: list[str]
    """The variables that hold rows."""
    blanks: dict[str, Array]
    """For the new rows of each window, some that hold nothing."""
    fill_steps: int
    """The first run, counted from 1, to whose results no blank row contributes."""
    frontier: list[str]
    """For each node from which whole values are kept, a phrase that names it and says why."""


def slide(model: onnx.ModelProto) -> Slid:
    """For a model with the windows of `add_windows`, and with its nodes in order."""
    return _Rewriter(model).run()


class _Rewriter:
    def __init__(self, given: onnx.ModelProto) -> None:
        self._model = model = onnx.ModelProto()
        model.CopyFrom(given)
        metadata = metadata_of(model)
        replaced = {node.input[0] for node in given.graph.node if is_marked(node, WINDOW)}
        others = [v for v in json.loads(metadata[STATE]) if v["initial"] not in replaced]
        onnx.helper.set_model_props(model, {**metadata, STATE: json.dumps(others)})
        for tensor in [tensor for tensor in model.graph.initializer if tensor.name in replaced]:
            model.graph.initializer.remove(tensor)
        del model.graph.node[:]
        del model.graph.value_info[:]
        self._outputs = [value.name for value in model.graph.output]
        self._analysis = Analysis(given, [*self._outputs, *variable_pairs(model).values()])
        self._streams = self._analysis.streams
        self._names: dict[Rows, str] = {}
        self._histories: list[str] = []
        self._blanks: dict[str, Array] = {}
        self._slid = set[str]()
        """The values that have rows from earlier runs."""
        self._frontier: list[str] = []

    def run(self) -> Slid:
        for task in self._analysis.tasks:
            if task.is_folded:
                self._store(task.node.output[0], self._analysis.arrays[task.node.output[0]])
            elif task.kept is None or task.made is None:
                self._copy(task)
            elif task.reach is None:
                self._open(task.node, task.kept, task.made)
            else:
                self._narrow(task, task.kept, task.made)
        kept = [f"for the output '{name}'" for name in self._outputs if name in self._slid]
        parts = {name: part for part, name in self._names.items() if name != part.value}
        frontier = list(dict.fromkeys([*self._frontier, *kept]))
        return Slid(self._model, parts, self._histories, self._blanks, self._fill_steps(), frontier)

    def _copy(self, task: Task) -> None:
        node = task.node
        self._model.graph.node.append(node)
        for name in filter(self._streams.__contains__, node.output):
            self._name(name, self._streams[name].whole)
        if self._slid.isdisjoint(graphs.names_read(node)):
            return
        stream = self._streams.get(node.output[0])
        if stream and stream.is_never_kept and stream.steady == stream.whole:
            self._slid.update(node.output)
        else:
            self._frontier.append(f"from {_described(node)}, which {task.why_whole}")

    def _open(self, node: onnx.NodeProto, kept: range, made: range) -> None:
        window, new = node.output[0], node.input[1]
        part = Rows(window, self._streams[window].axis, made)
        self._names[part] = new
        self._blanks[new] = part.of(self._analysis.arrays[window])
        self._keep(window, kept, made)

    def _narrow(self, task: Task, kept: range, made: range) -> None:
        reach, node = task.reach, onnx.NodeProto()
        assert reach
        node.CopyFrom(task.node)
        read = reach.rows_read(made)
        node.input[:] = [self._rows(x, read) if x in self._streams else x for x in node.input]
        results = [name for name in node.output if name in self._streams]
        node.output[:] = [self._name(x, made) if x in results else x for x in node.output]
        if reach.op_type:
            if not is_marked(node, USERS_OPERATOR):
                node.metadata_props.add(key=USERS_OPERATOR, value=node.op_type)
            node.op_type = reach.op_type
            del node.input[1:]
            del node.attribute[:]
        for item in [item for item in node.attribute if item.name in reach.attributes]:
            node.attribute.remove(item)
        node.attribute.extend(onnx.helper.make_attribute(*x) for x in reach.attributes.items())
        for position, array in reach.constants.items():
            node.input.extend([""] * (position + 1 - len(node.input)))
            node.input[position] = self._store(f"{node.output[0]}/{position}", array)
        self._model.graph.node.append(node)
        for name in results:
            self._keep(name, kept, made)

    def _keep(self, value: str, kept: range, made: range) -> None:
        """Puts the rows that earlier runs made before the new ones."""
        stream, older = self._streams[value], len(kept) - len(made)
        if not older:
            return
        self._slid.add(value)
        name, new = f"{value} (kept)", self._name(value, made)
        stored = f"{name}/read"
        self._add("Transpose", [name], stored, perm=np.argsort(stream.order).tolist())
        if older > len(made):
            # The joined rows serve as the next state too, which spares a copy of most of them.
            saved, history = kept, f"{name}/older"
            self._cut(stored, history, stream.axis, range(len(made), len(kept)))
        else:
            saved, history = kept[-older:], stored
        self._add("Concat", [history, new], self._name(value, kept), axis=stream.axis)
        self._add("Transpose", [self._rows(value, saved)], f"{name}/next", perm=stream.order)
        initial = Rows(value, stream.axis, saved).of(self._analysis.arrays[value])
        add_variable(self._model, name, initial.transpose(stream.order), f"{name}/next")
        self._histories.append(name)

    def _rows(self, value: str, rows: range) -> str:
        """The name of those rows of a stream, cut from the fewest that include them."""
        axis = self._streams[value].axis
        if Rows(value, axis, rows) not in self._names:
            there = (part.rows for part in self._names if part.value == value)
            source = min((each for each in there if rows[0] in each and rows[-1] in each), key=len)
            within = range(rows.start - source.start, rows.stop - source.start)
            self._cut(self._name(value, source), self._name(value, rows), axis, within)
        return self._name(value, rows)

    def _name(self, value: str, rows: range) -> str:
        stream = self._streams[value]
        name = value if rows == stream.whole else f"{value} (rows {rows.start}:{rows.stop})"
        return self._names.setdefault(Rows(value, stream.axis, rows), name)

    def _add(self, op_type: str, inputs: list[str], result: str, **attributes: object) -> None:
        self._model.graph.node.append(added_node(op_type, inputs, result, **attributes))

    def _cut(self, source: str, result: str, axis: int, rows: range) -> None:
        self._model.graph.node.append(slice_node(self._model, source, result, axis, rows))

    def _store(self, name: str, array: Array) -> str:
        self._model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def _fill_steps(self) -> int:
        """One window may take its rows from what another has given."""
        delays: dict[str, int] = {}
        for node in (task.node for task in self._analysis.tasks):
            delay = max((delays.get(name, 0) for name in graphs.names_read(node)), default=0)
            if is_marked(node, WINDOW):
                stream = self._streams[node.output[0]]
                delay += (stream.length - 1) // stream.step
            delays |= dict.fromkeys(node.output, delay)
        return 1 + max(delays.values(), default=0)


def _described(node: onnx.NodeProto) -> str:
    kinds = (mark.value for mark in node.metadata_props if mark.key == USERS_OPERATOR)
    return one_line(f"node '{node.name}' ({next(kinds, node.op_type)})")
