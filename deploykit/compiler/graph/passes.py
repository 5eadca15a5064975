"""Runs the graph passes in order, and checks the graph after each."""

from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir

from deploykit.compiler.failures import compiler_step
from deploykit.compiler.graph.attention import match_attention
from deploykit.compiler.graph.channels_last import channels_first
from deploykit.compiler.graph.clamps import drop_bounds_below_relus
from deploykit.compiler.graph.dequantized_products import match_dequantized_products
from deploykit.compiler.graph.frame_tables import extend_frame_tables
from deploykit.compiler.graph.fused_activations import split_fused_activations
from deploykit.compiler.graph.integer_only.fusion import fuse_quantized_operators
from deploykit.compiler.graph.integer_only.movement import hoist_quantizers, sink_dequantizers
from deploykit.compiler.graph.integer_only.neighbours import mark_neighbours
from deploykit.compiler.graph.integer_only.no_fpu import quantize_in_integers
from deploykit.compiler.graph.integer_only.requantized_products import fuse_requantized_products
from deploykit.compiler.graph.integer_only.shortcuts import take_shortcuts
from deploykit.compiler.graph.integer_only.tables import tabulate_floats, tabulate_functions
from deploykit.compiler.graph.narrow_types import widen_narrow_types
from deploykit.compiler.graph.opsets import to_latest_opset
from deploykit.compiler.graph.qlinear import qlinear_to_qdq
from deploykit.compiler.graph.tunable_nodes import mark_tunable_nodes
from deploykit.errors import InputError
from deploykit.frontend.graphs import all_nodes
from deploykit.frontend.traits import operators_where
from deploykit.frontend.translated import SHORTCUT, is_marked
from deploykit.profile.cpus import has_fpu
from deploykit.profile.schema import Profile

_ROUNDING = operators_where(lambda traits: traits.rounds == "by a given scale")
# A QGemm may give floats.
_QUANTIZED = (_ROUNDING - {"QGemm"}) | {"DequantizeLinear", "Requantize"}
_Pass = Callable[[ir.Model], None]

INTEGER_ONLY: tuple[_Pass, ...] = (
    sink_dequantizers,
    hoist_quantizers,
    extend_frame_tables,
    tabulate_functions,
    take_shortcuts,
    fuse_quantized_operators,
    fuse_requantized_products,
    mark_neighbours,
)
WITHOUT_FPU: tuple[_Pass, ...] = (tabulate_floats, quantize_in_integers)
"""For quantized models, after all the others."""
PASSES: tuple[_Pass, ...] = (
    to_latest_opset,
    widen_narrow_types,
    split_fused_activations,
    drop_bounds_below_relus,
    channels_first,
    mark_tunable_nodes,
    qlinear_to_qdq,
    *INTEGER_ONLY,
    match_dequantized_products,
    match_attention,
)


def run_passes(
    proto: onnx.ModelProto,
    dumps: Path | None = None,
    is_integer_only: bool = True,
    profile: Profile | None = None,
) -> onnx.ModelProto:
    """Given `dumps`, it writes the graph there as text, first as given and then after each pass."""
    try:
        model = ir.serde.deserialize_model(proto)
        check_graph(model.graph)
    except (ir.serde.SerdeError, ValueError) as error:
        raise InputError(f"its graph is not valid: {_root_cause(error)}") from error
    outputs = [value.name for value in model.graph.outputs]
    _dump(model, dumps, "00-given")
    in_integers = is_integer_only and (is_quantized(proto) or _has_tables_or_shortcuts(proto))
    passes = [run for run in PASSES if in_integers or run not in INTEGER_ONLY]
    if in_integers and profile and profile.gpu:
        # Their kernels are loops for a CPU.
        passes.remove(take_shortcuts)
    elif in_integers and profile and not has_fpu(profile):
        passes += WITHOUT_FPU
    for number, run in enumerate(passes, 1):
        with compiler_step(f"the graph pass {run.__name__}"):
            run(model)
            check_graph(model.graph)
            if [value.name for value in model.graph.outputs] != outputs:
                raise ValueError("it changed the outputs")
        _dump(model, dumps, f"{number:02}-{run.__name__}")
    return ir.serde.serialize_model(model)


def is_quantized(proto: onnx.ModelProto) -> bool:
    return any(node.op_type in _QUANTIZED for node in all_nodes(proto))


def _has_tables_or_shortcuts(proto: onnx.ModelProto) -> bool:
    return any(node.op_type == "Lookup" or is_marked(node, SHORTCUT) for node in all_nodes(proto))


def lifted_body(function: onnx.FunctionProto) -> onnx.GraphProto:
    """The body in which ONNX defines an operator, in the latest operator set."""
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names]
        for names in (function.input, function.output)
    )
    graph = onnx.helper.make_graph(function.node, function.name, inputs, outputs)
    proto = onnx.helper.make_model(graph, opset_imports=function.opset_import)
    model = ir.serde.deserialize_model(proto)
    to_latest_opset(model)
    match_attention(model)
    return ir.serde.serialize_graph(model.graph)


def check_graph(graph: ir.Graph, outer: frozenset[ir.Value] = frozenset()) -> None:
    """Raises ValueError unless each node has a name, and reads only what comes before it."""
    known = {*outer, *graph.inputs, *graph.initializers.values()}
    for node in graph:
        if not node.name:
            raise ValueError(f"a {node.op_type} node has no name")
        for value in node.inputs:
            if value is not None and value not in known:
                cause = f"reads '{value.name}', which nothing before it makes"
                raise ValueError(f"node '{node.name}' ({node.op_type}) {cause}")
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                check_graph(attribute.as_graph(), frozenset(known))
        known.update(node.outputs)


def _dump(model: ir.Model, folder: Path | None, name: str) -> None:
    if folder:
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.txt").write_text(f"{model.graph}\n", encoding="utf-8")


def _root_cause(error: BaseException) -> str:
    return _root_cause(error.__cause__) if error.__cause__ else str(error).partition("\n")[0]
