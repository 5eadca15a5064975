"""Loop, Scan, and Dropout's switch. An If forks the walk itself, in lowering/branching.py."""

from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np
import onnx

from deploykit.compiler.building.context import (
    Context,
    Converter,
    Node,
    Retry,
    TooLongToUnroll,
    reshaped,
)
from deploykit.compiler.building.looping import Body, Iteration, is_true, run_loop
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Computed, Constant, Listed, Ragged, Value, from_dims
from deploykit.compiler.operators.indexing import gathered
from deploykit.compiler.operators.sequences import concatenated, extended
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported
from deploykit.frontend import graphs

MAX_UNROLLED_ITERATIONS = 256
_MOST_NODES_OF_A_SHORT_LOOP = 512
# Beside fewer, what a loop itself costs in each iteration would show.
_LEAST_NODES_TO_ROLL = 24
_TRUE = Constant(np.array(True))

_Results = tuple[list[Value], Sequence[Listed | Ragged]]


class _BetterUnrolled(Retry):
    pass


def _repeated(
    context: Context,
    graph: onnx.GraphProto,
    limit: Value | None,
    starts: Value,
    states: list[Value],
    body: Body,
    reaches_limit: bool = True,
) -> _Results:
    """The last states, and each row's values. A short loop is written out, so that it folds."""
    count = int(limit.array.item()) if isinstance(limit, Constant) and is_true(starts) else 0
    if 0 < count <= MAX_UNROLLED_ITERATIONS:
        if reaches_limit and _is_slow_to_unroll(graph, count):
            with suppress(_BetterUnrolled, TooLongToUnroll, Unsupported), context.emit.attempt():
                return _rolled_if_nothing_folds(context, count, states, body)
        with suppress(TooLongToUnroll), context.emit.attempt():
            return _unrolled(context, count, states, body)
    return run_loop(context, limit, starts, states, body, reaches_limit)


def _is_slow_to_unroll(graph: onnx.GraphProto, count: int) -> bool:
    """Only of a plain body, since the trials of nested ones would multiply."""
    is_plain = not any(True for node in graph.node for _ in graphs.subgraphs(node))
    is_of_tensors = not any("Sequence" in node.op_type for node in graph.node)
    nodes = len(graph.node)
    is_long = nodes >= _LEAST_NODES_TO_ROLL and count * nodes > _MOST_NODES_OF_A_SHORT_LOOP
    return is_plain and is_of_tensors and is_long


def _rolled_if_nothing_folds(
    context: Context, count: int, states: list[Value], body: Body
) -> _Results:
    """As a loop, it must hide no constant and no size from the nodes that follow."""
    with context.looping(count), context.emit.discarded():
        first = body(from_dims(0), states)
    if not is_true(first.goes_on) or not all(
        isinstance(value, Computed) for value in (*first.states, *first.rows)
    ):
        raise _BetterUnrolled

    def with_fixed_sizes(number: Value, given: list[Value]) -> Iteration:
        made = body(number, given)
        if context.emit.scope.symbols:
            raise _BetterUnrolled
        return made

    return run_loop(context, from_dims(count), _TRUE, states, with_fixed_sizes, reaches_limit=True)


def _unrolled(context: Context, count: int, states: list[Value], body: Body) -> _Results:
    rows = []
    with closing(context.unrolling(count)) as numbers:
        for number in numbers:
            made = body(from_dims(number), states)
            states = made.states
            rows.append(made.rows)
            if number + 1 < count and not isinstance(made.goes_on, Constant):
                raise TooLongToUnroll
            if not is_true(made.goes_on):
                break
    return states, [Listed(column, column[0].dtype) for column in zip(*rows, strict=True)]


def _loop(context: Context, node: Node) -> list[Value]:
    graph, first = node.attributes["body"], [node[i] for i in range(2, len(node.inputs))]
    if not len(graph.input) - 2 == len(first) < len(graph.output):
        raise Unsupported("its body does not have an input and an output for each of its states")
    passed = [k for k in range(len(first)) if _passes_through(graph, k)]
    appended = [k for k in range(len(first)) if _is_only_appended_to(graph, k)]
    carried = [k for k in range(len(first)) if k not in passed + appended]

    def body(number: Value, states: list[Value]) -> Iteration:
        given = dict(enumerate(first)) | dict(zip(carried, states, strict=True))
        given |= {k: Listed((), "float32") for k in appended}
        first_two = [
            _as_declared(context, *pair) for pair in zip((number, _TRUE), graph.input, strict=False)
        ]
        goes_on, *made = context.convert_graph(graph, [*first_two, *given.values()])
        added = [made[k].items[0] for k in appended]  # type: ignore[union-attr]
        return Iteration(goes_on, [made[k] for k in carried], added + made[len(first) :])

    starts = node.optional(1) or _TRUE
    deciders = [n for n in graph.node if _source(graph, graph.output[0].name) in n.output]
    reaches_limit = all(decider.op_type == "Constant" for decider in deciders)
    states = [first[k] for k in carried]
    states, columns = _repeated(
        context, graph, node.optional(0), starts, states, body, reaches_limit
    )
    last = dict(enumerate(first)) | dict(zip(carried, states, strict=True))
    last |= {k: extended(context, first[k], new) for k, new in zip(appended, columns, strict=False)}
    stacks = [concatenated(context, column, 0, True) for column in columns[len(appended) :]]
    return [*last.values(), *stacks]


def _as_declared(context: Context, scalar: Value, declared: onnx.ValueInfoProto) -> Value:
    """A body may take its number and its condition as vectors of one element."""
    return reshaped(context, scalar, [1] * len(declared.type.tensor_type.shape.dim))


def _source(graph: onnx.GraphProto, name: str) -> str:
    """The value that this one is only another name for."""
    for node in reversed(graph.node):
        if node.op_type == "Identity" and node.output[0] == name:
            name = node.input[0]
    return name


def _passes_through(graph: onnx.GraphProto, state: int) -> bool:
    """Such a state stays a weight or a constant inside the loop."""
    return _source(graph, graph.output[1 + state].name) == graph.input[2 + state].name


def _is_only_appended_to(graph: onnx.GraphProto, state: int) -> bool:
    """Such a sequence is collected like a row, and not copied by every iteration."""
    given, result = graph.input[2 + state].name, graph.output[1 + state].name

    def readers(name: str) -> list[onnx.NodeProto]:
        return [node for node in graph.node if name in graphs.names_read(node)]

    outputs = [value.name for value in graph.output]
    if len(readers(given)) != 1 or given in outputs or outputs.count(result) > 1 or readers(result):
        return False
    (node,) = readers(given)
    is_append = node.op_type == "SequenceInsert" and not any(node.input[2:])
    return is_append and node.output[0] == result


def _scan(context: Context, node: Node) -> list[Value]:
    graph, split = node.attributes["body"], -node.attributes["num_scan_inputs"]
    first, scanned = node.operands[:split], node.operands[split:]

    def setting(name: str, index: int) -> int:
        values = node.attributes.get(f"scan_{name}")
        return int(values[index]) if values else 0

    axes = [setting("input_axes", k) for k in range(len(scanned))]
    lengths = [value.shape[axis] for value, axis in zip(scanned, axes, strict=True)]
    count = next(filter(dims.is_static, lengths), lengths[0])
    for k, axis in enumerate(axes):
        shape = list(scanned[k].shape)
        shape[axis] = count
        scanned[k] = context.emit.assume_shape(scanned[k], tuple(shape))

    def body(number: Value, states: list[Value]) -> Iteration:
        elements = []
        for k, value in enumerate(scanned):
            index = Tensor(context, number)
            if setting("input_directions", k):
                index = index.like(from_dims(count - 1)) - index
            if isinstance(index.value, Computed):
                # It is in range, so the device need not check it.
                elements.append(gathered(context, value, index.value, axes[k] % len(value.shape)))
            else:
                elements.append(Tensor(context, value).take(index, axes[k]).value)
        made = context.convert_graph(graph, states + elements)
        return Iteration(_TRUE, made[: len(states)], made[len(states) :])

    states, columns = _repeated(context, graph, from_dims(count), _TRUE, first, body)
    return states + [
        _scan_output(context, column, setting("output_axes", k), setting("output_directions", k))
        for k, column in enumerate(columns)
    ]


def _scan_output(context: Context, column: Listed | Ragged, axis: int, backwards: int) -> Value:
    whole = concatenated(context, column, axis, True)
    if not backwards:
        return whole
    bounds = (from_dims([bound]) for bound in (-1, -dims.LARGEST_DIM, axis, -1))
    return context.apply("Slice", whole, *bounds)


def _dropout(context: Context, node: Node) -> list[Value]:
    training = node.optional(2)
    if training is not None and node.integer(2):
        raise Unsupported("it is in training mode", "Export the model after calling eval().")
    if not any(node.proto.output[1:]):
        return [node[0]]
    keep = Constant(np.ones((), bool if node.op_type == "Dropout" else node[0].dtype))
    return [node[0], context.apply("Expand", keep, from_dims(node[0].shape))]


CONVERTERS: dict[str, Converter] = {"Dropout": _dropout, "Loop": _loop, "Scan": _scan}
OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {"DropoutWithTypedMask": _dropout}
