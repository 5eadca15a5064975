"""Walks an ONNX graph, and sends each node to compile time, the weight transform or the device."""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, tirx

from deploykit.compiler import dims, provenance
from deploykit.compiler.choices import EVERY_SITE, Choices
from deploykit.compiler.emitter import Emitter
from deploykit.compiler.operators import registry
from deploykit.compiler.operators.context import NeedsValue, Node
from deploykit.compiler.provenance import HeldValue, Mark
from deploykit.compiler.sites import Site, site_of
from deploykit.compiler.symbolic import evaluate_symbolic
from deploykit.compiler.target import Cpu
from deploykit.compiler.values import (
    Computed,
    Constant,
    Opaque,
    Symbolic,
    Value,
    Weight,
    identity_order,
)
from deploykit.compiler.weights import TransformRecorder
from deploykit.errors import InputError
from deploykit.model import graphs
from deploykit.model.loading import to_array
from deploykit.model.preparation import Graph
from deploykit.model.tensors import DLPACK_CODES, TensorSpec
from deploykit.model.transform import evaluate

# A larger Expand is better done on the device than stored.
_LARGEST_FOLDED_EXPANSION = 2**16
# The operator set from which these lists are inputs.
_ONCE_ATTRIBUTES = {"Slice": (10, ("starts", "ends", "axes")), "Unsqueeze": (13, ("axes",))}


@dataclass(frozen=True)
class Imported:
    module: tvm.IRModule
    transform: onnx.ModelProto
    outputs: list[TensorSpec]
    max_sizes: dict[str, int]
    marks: list[Mark]
    sites: dict[str, Site]
    """By node."""


def import_graph(graph: Graph, cpu: Cpu, choices: Mapping[str, Choices]) -> Imported:
    registry.check_supported(graph)
    return _Importer(graph, cpu, choices).run()


class _Importer:
    def __init__(self, graph: Graph, cpu: Cpu, choices: Mapping[str, Choices]) -> None:
        self._choices, self._sites = choices, dict[str, Site]()
        self._graph = graph
        self._opsets = graphs.opsets(graph.proto)
        self._values = ChainMap[str, Any](
            {w.name: Weight(w.name, w.shape, w.dtype) for w in graph.weights}
        )
        self._in_function = False
        self._marks: list[Mark] = []
        self.cpu = cpu
        self.opset = self._opsets.setdefault("", onnx.defs.onnx_opset_version())
        self.emit = Emitter(TransformRecorder(graph.weights, self._opsets))
        self.max_sizes: dict[str, int] = {}
        self.dequantized: dict[str, Node] = {}
        self._shared: dict[Hashable, Value] = {}

    def run(self) -> Imported:
        builder, inputs = self.emit.builder, self._declare_inputs()
        with builder.function("main", inputs):
            try:
                with builder.dataflow():
                    graph, names = self._graph.proto.graph, self._graph.output_names
                    self._values |= {t.name: Constant(to_array(t)) for t in graph.initializer}
                    self._convert_all(graph.node)
                    outputs = [_output_spec(name, self._values[name]) for name in names]
                    result = builder.emit_output(relax.Tuple(list(map(self._output, names))))
            except BaseException:
                # Left open, the builder prints a warning when it is destroyed.
                builder._end_block()
                raise
            builder.emit_func_output(result)
        module = builder.get()
        # Only now is it known which weights the kernels read, and in which packing.
        packed = list(self.emit.parameters.values())
        main = relax.Function([*inputs, *(var for _, var in packed)], module["main"].body)
        module["main"] = main.with_attr("global_symbol", "main")
        transform = self.emit.transform.finish([weight for weight, _ in packed])
        return Imported(module, transform, outputs, self.max_sizes, self._marks, self._sites)

    def convert_graph(self, graph: onnx.GraphProto, inputs: Sequence[Value] = ()) -> list[Value]:
        own: dict[str, Any] = {
            tensor.name: Constant(to_array(tensor)) for tensor in graph.initializer
        }
        own |= dict(zip((value.name for value in graph.input), inputs, strict=False))
        with self._scope(self._values.new_child(own), self._in_function):
            self._convert_all(graph.node)
            return [self._values[output.name] for output in graph.output]

    def convert_nodes(
        self, nodes: Sequence[onnx.NodeProto], scope: dict[str, Value | None]
    ) -> None:
        with self._scope(ChainMap(scope), True):
            self._convert_all(nodes)

    def apply(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        # Folding follows the model's operator set, in which some inputs may be attributes.
        since, lists = _ONCE_ATTRIBUTES.get(op_type, (0, ()))
        if self.opset < since and all(isinstance(value, Constant) for value in inputs[1:]):
            given = (value.array.tolist() for value in inputs[1:] if isinstance(value, Constant))
            inputs, attributes = inputs[:1], attributes | dict(zip(lists, given, strict=False))
        names = [f"input{index}" for index in range(len(inputs))]
        node = onnx.helper.make_node(op_type, names, ["output"], **attributes)
        return self._results(node, inputs)[0]

    @contextmanager
    def _scope(self, values: ChainMap[str, Any], in_function: bool) -> Iterator[None]:
        outer = self._values, self.dequantized, self._in_function
        self._values, self._in_function = values, in_function
        self.dequantized = {} if in_function else dict(self.dequantized)
        yield
        self._values, self.dequantized, self._in_function = outer

    def _convert_all(self, nodes: Sequence[onnx.NodeProto]) -> None:
        in_function = self._in_function
        for node in nodes:
            try:
                self._convert_node(node)
            except (InputError, MemoryError):
                raise
            except Exception as error:  # TVM fails with every type there is.
                if in_function:
                    raise
                cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
                message = f"cannot compile {graphs.describe(node)}: {cause[0]}"
                raise InputError(message, self._way_forward(node, error)) from error

    def once(self, convert: Callable[..., Value], *arguments: Hashable) -> Value:
        if (key := (convert, arguments)) not in self._shared:
            self._shared[key] = convert(self, *arguments)
        return self._shared[key]

    def _way_forward(self, node: onnx.NodeProto, error: Exception) -> str:
        """A short input behind a node's later operands most likely supplies a shape or axes."""
        operands = node.input[len(node.input) > 1 and node.op_type != "Range" :]
        behind = graphs.needed_nodes(self._graph.proto.graph.node, operands)
        names = {
            *operands,
            *(n for other in behind if other.op_type != "Shape" for n in other.input),
        }
        short = [s.name for s in self._graph.inputs if s.name in names and len(s.shape) <= 1]
        if short and isinstance(error, NeedsValue):
            flags = " ".join(f"--const {name}=FILE.npy" for name in short)
            return f"If it never changes, freeze it: {flags}"
        return "Fix symbolic dimensions with --shape, or export the model without this node."

    def _declare_inputs(self) -> list[relax.Var]:
        symbols: dict[str, tirx.Var] = {}
        variables = []
        for index, spec in enumerate(self._graph.inputs):
            shape = [
                symbols.setdefault(dim, tirx.Var(dim, "int64")) if isinstance(dim, str) else dim
                for dim in spec.shape
            ]
            variables.append(relax.Var(f"input{index}", relax.TensorType(shape, spec.dtype)))
            self._values[spec.name] = self.emit.value(variables[-1])
        return variables

    def _convert_node(self, node: onnx.NodeProto) -> None:
        inputs = [self._values[name] if name else None for name in node.input]
        whole, usual = Node(node, inputs, graphs.attributes(node)), self.cpu
        if not self._in_function and (site := site_of(whole, self.dequantized)):
            self._sites[node.name] = site
            chosen = self._choices.get(site.key) or self._choices.get(EVERY_SITE, Choices())
            self.cpu = replace(usual, choices=chosen)
        results, self.cpu = self._results(node, inputs), usual
        if node.op_type == "DequantizeLinear":
            self.dequantized[node.output[0]] = whole
        if any(node.output[len(results) :]):
            raise ValueError(f"only its first {len(results)} outputs are supported")
        if self._in_function:
            self._values.update(zip(node.output, results, strict=False))
            return
        nodes = (*_deferred(inputs), node.name)
        read = [value.expr for value in inputs if isinstance(value, Computed)]
        for name, value in zip(node.output, results, strict=False):
            if isinstance(value, Computed) and any(value.expr.same_as(expr) for expr in read):
                value = replace(value, deferred_nodes=nodes)
            elif isinstance(value, Computed):
                value = Computed(self._marked(value, name, nodes), value.order)
            self._values[name] = value

    def _marked(self, value: Computed, name: str, nodes: tuple[str, ...]) -> relax.Expr:
        named = name and len(self._values.maps) == 1
        held = HeldValue(_spec(name, value), value.order) if named else None
        self._marks.append(Mark(nodes, held))
        return self.emit.builder.emit(value.expr, provenance.mark_name(len(self._marks) - 1))

    def _output(self, name: str) -> relax.Expr:
        """Restoring ONNX's axis order may take a kernel, which is credited to the value's node."""
        value, nodes = self._values[name], self._graph.proto.graph.node
        makers = _deferred([value]) or tuple(node.name for node in nodes if name in node.output)
        arranged = self.emit.builder.emit(self.emit.expr(value))
        return self._marked(Computed(arranged, identity_order(len(value.shape))), name, makers)

    def _results(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> Sequence[Value]:
        results = self._folded(node, inputs) or registry.convert(
            self, Node(node, inputs, graphs.attributes(node))
        )
        return [_constant_if_empty(value) for value in results]

    def _folded(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None]
    ) -> Sequence[Value] | None:
        kinds = {type(value) for value in inputs if value is not None}
        if (
            kinds & {Computed, Opaque}
            or node.op_type in ("Shape", "Size")
            or not registry.can_fold(node)
        ):
            return None
        if Symbolic in kinds:
            return evaluate_symbolic(node, inputs, self._opsets)
        shape = inputs[1] if node.op_type == "Expand" else None
        if (
            isinstance(shape, Constant)
            and math.prod(shape.array.tolist()) > _LARGEST_FOLDED_EXPANSION
        ):
            return None
        static = [value if isinstance(value, Constant | Weight) else None for value in inputs]
        if Weight in kinds:
            return self.emit.transform.derive(node, static)
        arrays = [value.array if isinstance(value, Constant) else None for value in inputs]
        return [Constant(array) for array in evaluate(node, arrays, self._opsets)]


def _constant_if_empty(value: Value) -> Value:
    """Several of TVM's passes go wrong on a kernel with no elements."""
    is_empty = isinstance(value, Computed) and dims.is_static(*value.shape) and 0 in value.shape
    return Constant(np.zeros(value.shape, value.dtype)) if is_empty else value


def _deferred(values: Sequence[Value | None]) -> tuple[str, ...]:
    return tuple(name for v in values if isinstance(v, Computed) for name in v.deferred_nodes)


def _output_spec(name: str, value: Value) -> TensorSpec:
    if value.dtype not in DLPACK_CODES:
        hint = "Make it a tensor of a standard type, as with a Cast or a ConcatFromSequence."
        raise InputError(f"output '{name}' has the unsupported type {value.dtype}", hint)
    return _spec(name, value)


def _spec(name: str, value: Value) -> TensorSpec:
    return TensorSpec(
        name, value.dtype, tuple(d if isinstance(d, int) else _dim_name(d) for d in value.shape)
    )


def _dim_name(dim: tvm.ir.Expr) -> str:
    return str(dim.name) if isinstance(dim, tvm.ir.Var) else "?"
