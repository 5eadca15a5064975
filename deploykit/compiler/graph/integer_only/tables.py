"""The pass that turns any function of one quantized value into a table."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.integer_only.scales import Quantization, dequantized, quantization_of
from deploykit.data.tensors import Array, TensorSpec
from deploykit.frontend import graphs
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.onnx_runtimes import ONNX_RUNTIME, Reference

_ELEMENTWISE = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos Cosh DequantizeLinear
    Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity LeakyRelu
    Less LessOrEqual Log Max Min Mish Mul Neg Not Pow PRelu QuantizeLinear Reciprocal Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Swish Tan Tanh ThresholdedRelu
    Where
"""
_OPERATORS = {("", name) for name in _ELEMENTWISE.split()}
_OPERATORS |= {(editing.MICROSOFT, name) for name in ("FastGelu", "Gelu", "QuickGelu")}
# None of those has changed since, and ONNX Runtime knows it.
_OPSETS = {"": 25, editing.MICROSOFT: 1}
_MOST_NODES = 64
_RESCALING = {"Clip", "Constant", "CastLike", "DequantizeLinear", "QuantizeLinear", "Relu"}


@dataclass(frozen=True)
class _Function:
    """Nodes that compute a value from one tensor of integers, and from single numbers."""

    argument: ir.Value | None
    """None for a constant."""
    quantization: Quantization | None
    nodes: tuple[ir.Node, ...]
    rank: int = 0
    """The highest of any of those numbers."""


def tabulate_functions(model: ir.Model) -> None:
    functions: dict[ir.Value, _Function] = {}
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if function := _function_of(node, functions):
            functions[node.outputs[0]] = function
    # From the end, so that no table is made for a step inside a longer function.
    for node in reversed(nodes):
        function = functions.get(node.outputs[0]) if node.outputs else None
        if editing.is_dead(node):
            editing.remove(node)
        elif function and node.op_type == "QuantizeLinear" and (known := quantization_of(node)):
            _tabulate(node, known, function)


def _function_of(node: ir.Node, functions: dict[ir.Value, _Function]) -> _Function | None:
    if (node.domain, node.op_type) not in _OPERATORS:
        return None
    parts = [functions.get(value) or _number(value) for value in node.inputs if value is not None]
    known = [part for part in parts if part]
    varying = {part.argument: part for part in known if part.argument is not None}
    nodes = (*dict.fromkeys(each for part in known for each in part.nodes), node)
    if len(known) == len(parts) and len(varying) <= 1 and len(nodes) <= _MOST_NODES:
        first = next(iter(varying.values()), known[0])
        return _Function(first.argument, first.quantization, nodes, max(p.rank for p in known))
    source = dequantized(node.outputs[0])
    return _Function(*source, (node,)) if source else None


def _number(value: ir.Value) -> _Function | None:
    array = editing.array_of(value)
    return _Function(None, None, (), array.ndim) if array is not None and array.size == 1 else None


def _tabulate(node: ir.Node, result: Quantization, function: _Function) -> None:
    argument, given = function.argument, function.quantization
    if argument is None or given is None:
        return
    codes = np.arange(given.limits[0], given.limits[1] + 1).astype(given.dtype)
    is_copy = len(function.nodes) == 2 and given == result
    table = codes if is_copy else _evaluated(function, argument, codes, result.dtype)
    if table is None:
        return
    only_clamps = given.dtype == result.dtype and np.array_equal(table, codes.clip(*table[[0, -1]]))
    only_rescales = {each.op_type for each in function.nodes} <= _RESCALING
    if given.bits > 8 and only_rescales and not only_clamps:
        # A multiplication is smaller than so long a table.
        return
    editing.add_users_nodes(node, function.nodes)
    if function.rank:
        rank = {"rank": function.rank}
        argument = editing.insert_before(node, "AtLeastRank", [argument], rank, editing.DOMAIN)
    if not only_clamps:
        operands = [argument, editing.constant(node, table)]
        editing.rewrite(node, "Lookup", operands, {"first": given.limits[0]}, editing.DOMAIN)
    elif np.array_equal(table, codes):
        editing.rewrite(node, "Identity", [argument])
    else:
        bounds = [editing.constant(node, np.array(table[end])) for end in (0, -1)]
        editing.rewrite(node, "Clip", [argument, *bounds])


def _evaluated(function: _Function, argument: ir.Value, codes: Array, dtype: str) -> Array | None:
    """None if ONNX Runtime refuses the nodes. Their converters then say what is wrong."""
    numbers = {
        str(value.name): onnx.numpy_helper.from_array(array.reshape(()), value.name)
        for node in function.nodes
        for value in node.inputs
        if value is not None and value is not argument
        if (array := editing.array_of(value)) is not None
    }
    nodes = [ir.serde.serialize_node(node) for node in function.nodes]
    for node in nodes:
        node.ClearField("name")
    given, made = str(argument.name), nodes[-1].output[0]
    graph = onnx.helper.make_graph(
        nodes,
        "table",
        [graphs.value_info(TensorSpec(given, codes.dtype.name, codes.shape))],
        [graphs.value_info(TensorSpec(made, dtype, codes.shape))],
        list(numbers.values()),
    )
    imports = [onnx.helper.make_opsetid(*entry) for entry in _OPSETS.items()]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=11)
    try:
        return Reference(model, [made], ONNX_RUNTIME, threads=1).run({given: codes})[made]
    except ReferenceFailure:
        return None
