"""Walks an ONNX graph, and sends each node to compile time, the weight transform or the device."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import tvm
from tvm import relax, tirx

from deploykit.compiler import provenance
from deploykit.compiler.emitter import Emitter
from deploykit.compiler.operators import registry
from deploykit.compiler.operators.context import Node
from deploykit.compiler.symbolic import evaluate_symbolic
from deploykit.compiler.target import Cpu
from deploykit.compiler.values import Computed, Constant, Opaque, Symbolic, Value, Weight
from deploykit.compiler.weights import TransformRecorder
from deploykit.errors import InputError
from deploykit.model import graphs
from deploykit.model.loading import to_array
from deploykit.model.preparation import Graph
from deploykit.model.tensors import DLPACK_CODES, TensorSpec
from deploykit.model.transform import evaluate

# A larger Expand is better done on the device than stored.
_LARGEST_FOLDED_EXPANSION = 2**16


@dataclass(frozen=True)
class Imported:
    module: tvm.IRModule
    transform: onnx.ModelProto
    outputs: list[TensorSpec]
    max_sizes: dict[str, int]
    marks: list[tuple[str, ...]]
    """The ONNX nodes for which each provenance mark in the module stands."""


def import_graph(graph: Graph, cpu: Cpu) -> Imported:
    registry.check_supported(graph)
    return _Importer(graph, cpu).run()


class _Importer:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._graph = graph
        self._opsets = graphs.opsets(graph.proto)
        self._values: dict[str, Value] = {
            w.name: Weight(w.name, w.shape, w.dtype) for w in graph.weights
        }
        self._marks: list[tuple[str, ...]] = []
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
                    values = self.convert_graph(self._graph.proto.graph)
                    outputs = list(map(_output_spec, self._graph.output_names, values))
                    result = builder.emit_output(relax.Tuple(list(map(self._output, values))))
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
        return Imported(module, transform, outputs, self.max_sizes, self._marks)

    def convert_graph(self, graph: onnx.GraphProto) -> list[Value]:
        self._values |= {tensor.name: Constant(to_array(tensor)) for tensor in graph.initializer}
        for node in graph.node:
            try:
                self._convert_node(node)
            except (InputError, MemoryError):
                raise
            except Exception as error:  # TVM's converters fail with every type there is.
                cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
                message = f"cannot compile {graphs.describe(node)}: {cause[0]}"
                raise InputError(message, self._way_forward(node)) from error
        return [self._values[output.name] for output in graph.output]

    def convert_nodes(
        self, nodes: Sequence[onnx.NodeProto], scope: dict[str, Value | None]
    ) -> None:
        outer, self.dequantized = self.dequantized, {}
        for node in nodes:
            if graphs.subgraphs(node):
                raise ValueError(f"its definition uses {node.op_type}, which is not supported")
            results = self._results(node, [scope[name] if name else None for name in node.input])
            scope.update(zip(node.output, results, strict=False))
        self.dequantized = outer

    def apply(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        if op_type == "Slice" and self.opset < 10:
            # It took attributes then, and folding follows the model's operator set.
            lists = (value.array.tolist() for value in inputs[1:] if isinstance(value, Constant))
            inputs, attributes = (
                inputs[:1],
                dict(zip(("starts", "ends", "axes"), lists, strict=True)),
            )
        names = [f"input{index}" for index in range(len(inputs))]
        node = onnx.helper.make_node(op_type, names, ["output"], **attributes)
        return self._results(node, inputs)[0]

    def once(self, convert: Callable[..., Value], *arguments: Hashable) -> Value:
        if (key := (convert, arguments)) not in self._shared:
            self._shared[key] = convert(self, *arguments)
        return self._shared[key]

    def _way_forward(self, node: onnx.NodeProto) -> str:
        """A short input behind a node's later operands most likely supplies a shape or axes."""
        operands = node.input[len(node.input) > 1 and node.op_type != "Range" :]
        behind = graphs.needed_nodes(self._graph.proto.graph.node, operands)
        names = {
            *operands,
            *(n for other in behind if other.op_type != "Shape" for n in other.input),
        }
        short = [s.name for s in self._graph.inputs if s.name in names and len(s.shape) <= 1]
        if short:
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
        results = self._results(node, inputs)
        if node.op_type == "DequantizeLinear":
            self.dequantized[node.output[0]] = Node(node, inputs, graphs.attributes(node))
        if any(node.output[len(results) :]):
            raise ValueError(f"only its first {len(results)} outputs are supported")
        nodes = (*_deferred(inputs), node.name)
        read = [value.expr for value in inputs if isinstance(value, Computed)]
        for name, value in zip(node.output, results, strict=False):
            if isinstance(value, Computed) and any(value.expr.same_as(expr) for expr in read):
                value = replace(value, deferred_nodes=nodes)
            elif isinstance(value, Computed):
                value = Computed(self._marked(value.expr, nodes), value.order)
            self._values[name] = value

    def _marked(self, expr: relax.Expr, nodes: tuple[str, ...]) -> relax.Expr:
        self._marks.append(nodes)
        return self.emit.builder.emit(expr, provenance.mark_name(len(self._marks) - 1))

    def _output(self, value: Value) -> relax.Expr:
        """Restoring ONNX's axis order may take a kernel, which is credited to the value's node."""
        nodes = self._graph.proto.graph.node
        makers = (n.name for n in nodes if any(self._values.get(o) is value for o in n.output))
        return self._marked(self.emit.expr(value), _deferred([value]) or tuple(makers)[:1])

    def _results(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> Sequence[Value]:
        return self._folded(node, inputs) or registry.convert(
            self, Node(node, inputs, graphs.attributes(node))
        )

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


def _deferred(values: Sequence[Value | None]) -> tuple[str, ...]:
    return tuple(name for v in values if isinstance(v, Computed) for name in v.deferred_nodes)


def _output_spec(name: str, value: Value) -> TensorSpec:
    if value.dtype not in DLPACK_CODES:
        raise InputError(f"output '{name}' has the unsupported type {value.dtype}")
    return TensorSpec(
        name, value.dtype, tuple(d if isinstance(d, int) else _dim_name(d) for d in value.shape)
    )


def _dim_name(dim: tvm.ir.Expr) -> str:
    return str(dim.name) if isinstance(dim, tvm.ir.Var) else "?"
