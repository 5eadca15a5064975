"""Runs an ONNX graph one node at a time, so that a caller can see or change every value."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from deploykit.data.tensors import DLPACK_CODES, Array, Tensors, dtype_name
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference import sequences
from deploykit.reference.onnx_runtimes import Reference

Operands = Sequence[Array | None]
"""None for an optional input that is left out."""

_MOST_ITERATIONS = 100_000
_NO_RESULT = np.zeros(0)


@dataclass(eq=False)
class Step:
    """A node, with its subgraphs ready to run."""

    node: onnx.NodeProto
    bodies: dict[str, "Body"]

    @cached_property
    def op_type(self) -> str:
        return self.node.op_type

    @cached_property
    def inputs(self) -> list[str]:
        return list(self.node.input)

    @cached_property
    def outputs(self) -> list[str]:
        return list(self.node.output)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return graphs.attributes(self.node)

    @cached_property
    def signature(self) -> bytes:
        """Equal for nodes that differ only in names."""
        return _anonymous(self.node).SerializeToString()

    def __str__(self) -> str:
        name = self.node.name or f"{self.op_type}:{self.node.output[0]}"
        return f"node '{name}' ({self.op_type})"


class Body:
    """A graph's nodes in order of running, and the tensors that it stores."""

    def __init__(self, graph: onnx.GraphProto, is_top: bool = False) -> None:
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self.declared_outputs = list(graph.output)
        self.stored = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
        self.stored |= {t.values.name: _dense(t) for t in graph.sparse_initializer}
        self.steps: list[Step] = []
        for node in graphs.needed_nodes(_in_order(graph, is_top), self.outputs):
            if graphs.holds_tensor(node):
                self.stored[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
            else:
                bodies = {item.name: Body(item.g) for item in node.attribute if item.HasField("g")}
                self.steps.append(Step(node, bodies))
        last_readers = {name: step for step in self.steps for name in graphs.names_read(step.node)}
        self.dead_after: dict[Step, list[str]] = {step: [] for step in self.steps}
        for name, step in last_readers.items():
            if name not in self.outputs:
                self.dead_after[step].append(name)


Compute = Callable[[Step, Operands], list[Array]]
Observer = Callable[[Step, Operands, list[Array]], None]
"""It is given a node's results, and may replace some."""


class Interpreter:
    """Follows If, Loop, Scan and sequences itself, and has the reference compute the rest."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.opsets = graphs.opsets(model)
        self._references: dict[tuple[object, ...], Reference | str] = {}
        """By kind of node: what computes it, or why nothing does."""
        try:
            if model.functions:
                model = onnx.inliner.inline_local_functions(model, convert_version=True)
                self.opsets = graphs.opsets(model)
            self.top = Body(model.graph, is_top=True)
        except (InputError, RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise ReferenceFailure(f"the graph cannot be read: {error}") from error

    def run(
        self, inputs: Tensors, compute: Compute | None = None, observe: Observer | None = None
    ) -> dict[str, Array]:
        """The model's outputs. `observe` sees each node that runs, in subgraphs too."""
        run = _Run(compute or self.compute, observe)
        with np.errstate(all="ignore"):
            return dict(zip(self.top.outputs, run.body(self.top, {}, inputs), strict=True))

    def compute(self, step: Step, operands: Operands, evaluator: str | None = None) -> list[Array]:
        """One node's results, by the named evaluator or else the first that can load it."""
        fed, held = {}, {}
        key: list[object] = [step.signature, evaluator]
        for position, array in enumerate(operands):
            if array is None:
                continue
            key.append(array.dtype)
            if dtype_name(array.dtype) in DLPACK_CODES:
                fed[f"in{position}"] = array
            else:
                # ONNX Runtime's Python API cannot pass such types as int4, so the model holds them.
                held[f"in{position}"] = array
                key += [array.shape, array.tobytes()]
        if not (reference := self._references.get(tuple(key))):
            reference = self._references[tuple(key)] = self._load(step, fed, held, evaluator)
        if isinstance(reference, str):
            raise ReferenceFailure(f"{step}: {reference}")
        results = reference.run(fed)
        return [results.get(f"out{i}", _NO_RESULT) for i in range(len(step.outputs))]

    def _load(
        self, step: Step, fed: Tensors, held: Tensors, evaluator: str | None
    ) -> Reference | str:
        node = _anonymous(step.node)
        outputs = [name for name in node.output if name]
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [
                onnx.helper.make_tensor_value_info(name, graphs.element_type(a.dtype.name), None)
                for name, a in fed.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [onnx.numpy_helper.from_array(array, name) for name, array in held.items()],
        )
        imports = [onnx.helper.make_opsetid(*opset) for opset in self.opsets.items()]
        model = onnx.ModelProto(ir_version=10, opset_import=imports, graph=graph)
        try:
            return Reference(model, outputs, evaluator, threads=1)
        except ReferenceFailure as failure:
            return str(failure)


@dataclass(frozen=True)
class _Run:
    compute: Compute
    observe: Observer | None

    def body(self, body: Body, outer: Tensors, inputs: Tensors) -> list[Array]:
        values = {**outer, **body.stored, **inputs}
        for step in body.steps:
            operands = [values[name] if name else None for name in step.inputs]
            results = self._step(step, operands, values)
            if self.observe:
                self.observe(step, operands, results)
            values.update(zip(step.outputs, results, strict=False))
            for name in body.dead_after[step]:
                values.pop(name, None)
        return [values[name] for name in body.outputs]

    def _step(self, step: Step, operands: Operands, outer: Tensors) -> list[Array]:
        if step.op_type in sequences.OPERATORS:
            try:
                return [sequences.OPERATORS[step.op_type](step.attributes, *operands)]
            except (IndexError, ValueError) as error:
                raise ReferenceFailure(f"{step}: {error}") from error
        if step.op_type == "Identity":
            return [np.asarray(operands[0])]
        if not step.bodies:
            return self.compute(step, operands)
        if step.op_type == "If":
            branch = "then_branch" if np.asarray(operands[0]).all() else "else_branch"
            return self.body(step.bodies[branch], outer, {})
        if step.op_type == "Loop":
            return self._loop(step.bodies["body"], operands, outer)
        if step.op_type == "Scan" and operands[0] is not None:
            return self._scan(step, [np.asarray(operand) for operand in operands], outer)
        raise ReferenceFailure(f"{step} cannot be run one node at a time")

    def _call(self, body: Body, outer: Tensors, arguments: Sequence[Array]) -> list[Array]:
        return self.body(body, outer, dict(zip(body.inputs, arguments, strict=True)))

    def _loop(self, body: Body, operands: Operands, outer: Tensors) -> list[Array]:
        count, condition, *first = operands
        goes_on = np.array(True) if condition is None else condition
        states = [np.asarray(state) for state in first]
        rows = []
        for i in itertools.count() if count is None else range(int(count.item())):
            if not goes_on.all():
                break
            if i == _MOST_ITERATIONS:
                raise ReferenceFailure(f"a Loop runs more than {_MOST_ITERATIONS:,} times")
            goes_on, *made = self._call(body, outer, [np.array(i, np.int64), goes_on, *states])
            states = made[: len(states)]
            rows.append(made[len(states) :])
        if not rows:
            return states + [_no_rows(value) for value in body.declared_outputs[1 + len(states) :]]
        return states + [np.stack(c) for c in _columns(rows, len(body.outputs) - 1 - len(states))]

    def _scan(self, step: Step, operands: list[Array], outer: Tensors) -> list[Array]:
        def setting(name: str, index: int) -> int:
            values = step.attributes.get(f"scan_{name}")
            return int(values[index]) if values else 0

        body = step.bodies["body"]
        state_count = len(operands) - step.attributes["num_scan_inputs"]
        states = operands[:state_count]
        sequences = []
        for k, operand in enumerate(operands[state_count:]):
            sequence = np.moveaxis(operand, setting("input_axes", k), 0)
            sequences.append(sequence[::-1] if setting("input_directions", k) else sequence)
        rows = []
        for elements in zip(*sequences, strict=True):
            made = self._call(body, outer, [*states, *map(np.asarray, elements)])
            states = made[:state_count]
            rows.append(made[state_count:])
        stacked = []
        for k, column in enumerate(_columns(rows, len(body.outputs) - state_count)):
            ordered = column[::-1] if setting("output_directions", k) else column
            stacked.append(np.stack(ordered, setting("output_axes", k)))
        return states + stacked


def _columns(rows: list[list[Array]], count: int) -> Iterator[list[Array]]:
    if count and not rows:
        raise ReferenceFailure("a loop that never runs leaves its outputs' shapes unknown")
    return ([row[k] for row in rows] for k in range(count))


def _no_rows(row: onnx.ValueInfoProto) -> Array:
    spec = graphs.spec_of(row)
    sizes = [size for size in spec.shape if isinstance(size, int)]
    is_declared = row.type.tensor_type.HasField("shape") and spec.dtype in DLPACK_CODES
    if not is_declared or len(sizes) < len(spec.shape):
        raise ReferenceFailure("a loop that never runs leaves its outputs' shapes unknown")
    return np.zeros((0, *sizes), spec.dtype)


def _in_order(graph: onnx.GraphProto, is_top: bool) -> list[onnx.NodeProto]:
    can_sort = is_top and not graph.sparse_initializer
    return graphs.sorted_nodes(graph) if can_sort else list(graph.node)


def _anonymous(node: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=node.op_type,
        domain="" if node.domain == "ai.onnx" else node.domain,
        input=[name and f"in{i}" for i, name in enumerate(node.input)],
        output=[name and f"out{i}" for i, name in enumerate(node.output)],
        attribute=node.attribute,
    )


def _dense(sparse: onnx.SparseTensorProto) -> Array:
    values = onnx.numpy_helper.to_array(sparse.values)
    indices = onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense
