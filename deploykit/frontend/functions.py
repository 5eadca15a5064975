"""Replaces calls of a model's own functions by their bodies."""

import graphlib
from collections.abc import Iterable

import onnx
import onnx.inliner
import onnx.version_converter

from deploykit.errors import InputError
from deploykit.frontend import graphs

MAX_INLINED_NODES = 50_000

_Key = tuple[str, str, str]


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    _check_inlined_size(model)
    _share_opsets(model)
    opsets = graphs.opsets(model)
    differs = any(
        opsets[entry.domain] != entry.version
        for function in model.functions
        for entry in function.opset_import
    )
    try:
        if differs:
            # Converting an operator to another version takes the types of its inputs.
            model = onnx.shape_inference.infer_shapes(model)
        return onnx.inliner.inline_local_functions(model, convert_version=differs)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.checker.ValidationError) as e:
        raise InputError(f"cannot inline its functions: {e}", "Export it again.") from e


def _check_inlined_size(model: onnx.ModelProto) -> None:
    """Functions that each call the next twice double the graph at every level."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    callees = {
        key: bodies.keys() & map(_callee, graphs.nested_nodes(body)) for key, body in bodies.items()
    }
    sizes: dict[_Key, int] = {}

    def size_of(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(sizes.get(_callee(node), 1) for node in graphs.nested_nodes(nodes))

    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            sizes[key] = size_of(bodies[key])
    except graphlib.CycleError as error:
        raise InputError(f"its function '{error.args[1][0][1]}' calls itself") from error
    total = 0
    for node in graphs.nested_nodes(model.graph.node):
        total += sizes.get(_callee(node), 0)
        if total > MAX_INLINED_NODES:
            raise InputError(
                f"with {graphs.describe(node)}, its functions come to {total:,} nodes, "
                f"and the limit is {MAX_INLINED_NODES:,}"
            )


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _share_opsets(model: onnx.ModelProto) -> None:
    """Gives a function the model's operator set, if its operators are the same in both."""
    for function in model.functions:
        for entry in function.opset_import:
            entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
            if entry.domain not in graphs.opsets(model):
                model.opset_import.append(entry)
            wanted = graphs.opsets(model)[entry.domain]
            nodes = [n for n in graphs.nested_nodes(function.node) if n.domain == entry.domain]
            if all(_version(node, entry.version) == _version(node, wanted) for node in nodes):
                entry.version = wanted


def _version(node: onnx.NodeProto, opset: int) -> int | None:
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    return int(onnx.defs.get_schema(node.op_type, opset, node.domain).since_version)
