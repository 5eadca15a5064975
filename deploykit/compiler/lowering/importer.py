"""Walks an ONNX graph, and sends each node to compile time, the weight transform or the device."""

from collections import ChainMap
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, tirx

from deploykit.compiler.building.backend import Backend
from deploykit.compiler.building.context import NeedsFixedShape, Node
from deploykit.compiler.building.emitter import Emitter
from deploykit.compiler.building.size_limits import SizeLimits
from deploykit.compiler.building.values import Computed, Constant, Value, Weight, identity_order
from deploykit.compiler.building.weights import TransformRecorder
from deploykit.compiler.graph.editing import LATEST_OPSET, users_nodes
from deploykit.compiler.graph.passes import lifted_body
from deploykit.compiler.lowering import provenance
from deploykit.compiler.lowering.branching import IsItOne, Walker, constants_of, fact_key
from deploykit.compiler.lowering.folding import fold
from deploykit.compiler.lowering.joining import called
from deploykit.compiler.lowering.likely_sizes import likely_sizes
from deploykit.compiler.lowering.limits import GrowthLimit, LoopLimits
from deploykit.compiler.lowering.paths import Path, Values, paths_of
from deploykit.compiler.lowering.provenance import HeldValue, Mark
from deploykit.compiler.lowering.refusals import explaining
from deploykit.compiler.lowering.sites import Site, own_inputs, site_of
from deploykit.compiler.lowering.specs import covering_spec, output_spec, spec_of
from deploykit.compiler.lowering.symbolic import with_known_entries
from deploykit.compiler.operators import registry
from deploykit.compiler.tir import dims
from deploykit.compiler.tuning.choices import EVERY_SITE, Choices
from deploykit.data.tensors import TensorSpec
from deploykit.errors import Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.preparation import Graph


@dataclass(frozen=True)
class Imported:
    module: tvm.IRModule
    transform: onnx.ModelProto
    outputs: list[TensorSpec]
    max_sizes: dict[str, int]
    likely_sizes: tuple[dict[str, int], ...]
    marks: list[Mark]
    sites: dict[str, Site]
    """By node."""
    notes: tuple[str, ...]
    size_limits: SizeLimits


def import_graph(
    graph: Graph, rewritten: onnx.ModelProto, backend: Backend, choices: Mapping[str, Choices]
) -> Imported:
    """`rewritten` is what the graph passes made of the user's `graph`."""
    registry.check_supported(rewritten.graph, graph.weights)
    return _Importer(graph, backend, choices).run(rewritten.graph)


class _Importer:
    def __init__(self, graph: Graph, backend: Backend, choices: Mapping[str, Choices]) -> None:
        self.backend = backend
        self.emit = Emitter(TransformRecorder(graph.weights, LATEST_OPSET))
        self.choices: Choices = {}
        self._graph = graph
        self._choices_by_site = choices
        self._sites: dict[str, Site] = {}
        self._opsets = graphs.opsets(graph.proto)
        self._makers = {name: node.name for node in graph.proto.graph.node for name in node.output}
        self._users_values = {*self._makers, *graph.output_names}
        # What --max-shape can name, which is nothing that a pass has made.
        self._boundable = {name for node in graphs.all_nodes(graph.proto) for name in node.output}
        self._boundable.discard("")
        weights = [Weight(spec.name, spec.shape, spec.dtype) for spec in graph.weights]
        self._values = ChainMap[str, Any]({weight.name: weight for weight in weights})
        self._growth_limit = GrowthLimit(weights)
        self._in_function = False
        self._loop_limits = LoopLimits()
        self._walker = Walker(self, self._convert)
        self._marks: list[Mark] = []
        self._symbols: dict[str, tirx.Var] = {}
        self._max_sizes: dict[str, int] = {}

    def run(self, graph: onnx.GraphProto) -> Imported:
        builder, inputs, scope = self.emit.builder, self._declare_inputs(), self.emit.scope
        self._values |= constants_of(graph)
        names = self._graph.output_names
        tree = self._walker.walk(Path(scope, self._values), graph.node, names)
        ends = [[output_spec(n, path.values[n]) for n in names] for path in paths_of(tree)]
        sizes = [size for path in paths_of(tree) for n in names for size in path.values[n].shape]
        tensors = called(self, tree, lambda path: [self._output(path, name) for name in names])
        with self.emit.inside(scope):
            result = builder.emit_output(relax.Tuple(tensors))
        # Only now is it known which weights the kernels read, and in which packing.
        packed = list(self.emit.parameters.values())
        body = relax.SeqExpr([relax.DataflowBlock(scope.bindings)], result)
        main = relax.Function([*inputs, *(var for _, var in packed)], body, relax.AnyType())
        builder.add_func(builder.normalize(main).with_attr("global_symbol", "main"), "main")
        growth = self.emit.transform.notes_on_growth([weight for weight, _ in packed])
        return Imported(
            module=builder.get(),
            transform=self.emit.transform.finish([weight for weight, _ in packed]),
            outputs=[covering_spec(specs) for specs in zip(*ends, strict=True)],
            max_sizes=self._max_sizes,
            likely_sizes=likely_sizes(
                self._graph.inputs, self._symbols, self._max_sizes, self.emit.equal_sizes, sizes
            ),
            marks=self._marks,
            sites=self._sites,
            notes=(*dict.fromkeys(scope.notes), *growth),
            size_limits=self.emit.size_limits,
        )

    def convert_graph(self, graph: onnx.GraphProto, inputs: Sequence[Value] = ()) -> list[Value]:
        own = constants_of(graph)
        own |= dict(zip((value.name for value in graph.input), inputs, strict=False))
        outputs = [output.name for output in graph.output]
        return self._convert_body(self._values.new_child(own), graph.node, outputs)

    def convert_function(
        self, function: onnx.FunctionProto, inputs: Sequence[Value | None]
    ) -> list[Value]:
        own: dict[str, Any] = dict.fromkeys(function.input)
        own.update(zip(function.input, inputs, strict=False))
        outer = self._opsets, self._in_function
        self._opsets = self._opsets | {item.domain: item.version for item in function.opset_import}
        self._in_function = True
        try:
            return self._convert_body(ChainMap(own), lifted_body(function).node, function.output)
        finally:
            self._opsets, self._in_function = outer

    def apply(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        names = [f"deploykit:{index}" if value else "" for index, value in enumerate(inputs)]
        proto = onnx.helper.make_node(op_type, names, ["deploykit:result"], **attributes)
        return self._results(Node(proto, inputs, LATEST_OPSET))[0]

    def once(self, convert: Callable[..., Value], *arguments: Hashable) -> Value:
        shared = self.emit.scope.shared
        if (key := (convert, arguments)) not in shared:
            shared[key] = convert(self, *arguments)
        value: Value = shared[key]
        return value

    def is_one(self, size: dims.Dim) -> bool:
        if dims.is_static(size) or dims.provably(size > 1):
            return dims.is_value(size, 1)
        if fact_key(size) not in self.emit.scope.shared:
            raise IsItOne(size)
        return bool(self.emit.scope.shared[fact_key(size)])

    def limit_size(self, size: dims.Dim, most: int) -> bool:
        if self.emit.scope.is_conditional:
            return False
        name = next((name for name, var in self._symbols.items() if var.same_as(size)), None)
        if name is not None:
            self._max_sizes[name] = min(most, self._max_sizes.get(name, most))
        return name is not None

    def unrolling(self, iterations: int) -> Generator[int]:
        return self._loop_limits.unrolled(iterations)

    def looping(self, iterations: int | None) -> AbstractContextManager[None]:
        return self._loop_limits.looping(iterations)

    def _convert_body(
        self, values: Values, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> list[Value]:
        with self.emit.attempt():
            end = self._walker.walk(Path(self.emit.scope, values), nodes, outputs)
            if not isinstance(end, Path):
                raise NeedsFixedShape("the ranks of its results are not known until it runs")
        return [end.values[name] for name in outputs]

    def _convert(self, proto: onnx.NodeProto, values: Values) -> None:
        inputs = [values[name] if name else None for name in proto.input]
        # The passes leave an operator that ONNX defines by others in its own operator set.
        is_lifted = not registry.is_defined_by_others(proto)
        node = Node(proto, inputs, LATEST_OPSET if is_lifted else self._opsets[proto.domain])
        self._loop_limits.count_node()
        outer, self._values = self._values, values
        try:
            if self._in_function:
                values.update(self._convert_node(node))
                return
            with explaining(node, self._graph):
                self._convert_users_node(node)
        finally:
            self._values = outer

    def _declare_inputs(self) -> list[relax.Var]:
        variables = []
        self.emit.reserve_names(d for spec in self._graph.inputs for d in spec.shape)
        for index, spec in enumerate(self._graph.inputs):
            shape = [
                self._symbols.setdefault(d, tirx.Var(d, "int64")) if isinstance(d, str) else d
                for d in spec.shape
            ]
            variables.append(relax.Var(f"input{index}", relax.TensorType(shape, spec.dtype)))
            given = Computed(variables[-1], identity_order(len(shape)))
            is_fixed = dims.is_static(*shape)
            self._values[spec.name] = self._without_kernel_if_empty(given) if is_fixed else given
        return variables

    def _convert_node(self, node: Node) -> dict[str, Value]:
        results = self._results(node)
        self._growth_limit.charge(node, results)
        if any(node.proto.output[len(results) :]):
            raise Unsupported(f"only its first {len(results)} outputs are supported")
        return dict(zip(node.proto.output, results, strict=False))

    def _convert_users_node(self, node: Node) -> None:
        """With what tuning chose for it, and marked so that its kernels remember it."""
        if site := site_of(node):
            self._sites[node.proto.name] = site
            by_site = self._choices_by_site
            self.choices = by_site.get(site.key) or by_site.get(EVERY_SITE, {})
        try:
            results = self._convert_node(node)
        finally:
            self.choices = {}
        followed = self.emit.take_followed()
        makers = (*followed, *_deferred(own_inputs(node)), *users_nodes(node.proto))
        read = [value.expr for value in node.inputs if isinstance(value, Computed)]
        for name, value in results.items():
            if isinstance(value, Computed) and any(value.expr.same_as(expr) for expr in read):
                value = replace(value, deferred_nodes=makers)
            elif isinstance(value, Computed):
                recipe = self.emit.recipe_of(value)
                value = Computed(self._marked(value, name, makers), value.order, known=value.known)
                if recipe:
                    self.emit.leave_recipe(value, recipe, makers)
            is_sized_by_run = isinstance(value, Computed) and not dims.is_static(*value.shape)
            if is_sized_by_run and name in self._boundable:
                self.emit.size_limits.values.append((name, value.shape))
            self._values[name] = value

    def _marked(self, value: Computed, name: str, nodes: tuple[str, ...]) -> relax.Expr:
        # A value in a subgraph, or one that a pass made, means nothing to the user's graph.
        is_top = len(self._values.maps) == 1 and not self.emit.scope.is_conditional
        named = is_top and name and name in self._users_values
        held = HeldValue(spec_of(name, value), value.order) if named else None
        self._marks.append(Mark(nodes, held))
        return self.emit.builder.emit(value.expr, provenance.mark_name(len(self._marks) - 1))

    def _output(self, path: Path, name: str) -> relax.Expr:
        """Restoring ONNX's axis order may take a kernel, which is credited to the value's node."""
        value = path.values[name]
        makers = _deferred([value]) or ((self._makers[name],) if name in self._makers else ())
        arranged = self.emit.builder.emit(self.emit.expr(value))
        return self._marked(Computed(arranged, identity_order(len(value.shape))), name, makers)

    def _results(self, node: Node) -> Sequence[Value]:
        results = fold(node, self.emit.transform) or registry.convert(self, node)
        results = with_known_entries(node.proto, node.inputs, results)
        return [self._without_kernel_if_empty(value) for value in results]

    def _without_kernel_if_empty(self, value: Value) -> Value:
        """Several of TVM's passes go wrong on a kernel with no elements."""
        if not any(dims.is_value(size, 0) for size in value.shape):
            return value
        if dims.is_static(*value.shape):
            return Constant(np.zeros(value.shape, value.dtype))
        return self.emit.view(Constant(np.zeros(0, value.dtype)), value.shape)


def _deferred(values: Sequence[Value | None]) -> tuple[str, ...]:
    return tuple(name for v in values if isinstance(v, Computed) for name in v.deferred_nodes)
