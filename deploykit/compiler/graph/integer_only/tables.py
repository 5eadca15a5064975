"""The passes that turn any function of one quantized value, or of two bytes, into a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.integer_only.code_types import code_types
from deploykit.compiler.graph.integer_only.scales import quantization_of
from deploykit.data.tensors import Array, TensorSpec, is_float
from deploykit.frontend import graphs, own_operators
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
_OPERATORS |= {(editing.DOMAIN, name) for name in ("Lookup", "Requantize")}
# None of those has changed since, and ONNX Runtime knows it.
_OPSETS = {"": 25, editing.MICROSOFT: 1, editing.DOMAIN: own_operators.OPSET}
_MOST_NODES = 128
_MOST_CHANNELS = 4
_RESCALING = {"Clip", "Constant", "CastLike", "DequantizeLinear", "QuantizeLinear", "Relu"}
_BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class _Function:
    """Nodes that compute a value from tensors of integers, and from single numbers."""

    arguments: Mapping[ir.Value, str]
    """With their types. A constant has none."""
    nodes: tuple[ir.Node, ...]
    rank: int = 0
    """The highest of any of those numbers."""
    channels: int = 1
    """Above 1, some of the numbers are that many, along the last axis."""

    @property
    def operators(self) -> set[str]:
        return {node.op_type for node in self.nodes}

    @property
    def takes_bytes(self) -> bool:
        return set(self.arguments.values()) <= set(_BYTES)

    @property
    def has_floats(self) -> bool:
        casts = (editing.attribute(node, "to") for node in self.nodes if node.op_type == "Cast")
        makes_floats = any(is_float(graphs.dtype_name(to)) for to in casts)
        return makes_floats or "DequantizeLinear" in self.operators


def tabulate_functions(model: ir.Model) -> None:
    for node, function, dtype in _functions(model, most_arguments=1):
        is_costly = function.has_floats or function.operators & {"Lookup", "Requantize"}
        maps_bytes = function.takes_bytes and dtype in _BYTES and len(function.nodes) > 1
        is_qdq = node.op_type == "QuantizeLinear" and "DequantizeLinear" in function.operators
        if (dtype and is_qdq) or (maps_bytes and is_costly):
            _tabulate(node, function)


def tabulate_floats(model: ir.Model) -> None:
    """For a CPU with no FPU: floats that follow from one byte, and bytes that follow from two."""
    stored = editing.stored_values(model)
    for node, function, dtype in _functions(model, most_arguments=2):
        is_worth_it = function.has_floats and function.takes_bytes and node.outputs[0] not in stored
        if is_worth_it and (len(function.arguments) == 1 or dtype in _BYTES):
            _tabulate(node, function)


def _functions(
    model: ir.Model, most_arguments: int
) -> Iterator[tuple[ir.Node, _Function, str | None]]:
    """With the type of a quantized result. From the end, so that steps inside one are left out."""
    types, nodes = code_types(model), list(model.graph.all_nodes())
    known = {value: _Function({value: dtype}, ()) for value, dtype in types.items()}
    functions: dict[ir.Node, _Function] = {}
    for node in nodes:
        function = _function_of(node, known)
        if function and len(function.arguments) <= most_arguments:
            functions[node], result = function, node.outputs[0]
            if not _is_best_argument(result, function, types):
                known[result] = function
    positions = {node: position for position, node in enumerate(nodes)}
    for node in reversed(nodes):
        if editing.is_dead(node):
            editing.remove(node)
        elif node in functions and functions[node].arguments:
            in_order = tuple(sorted(functions[node].nodes, key=positions.__getitem__))
            yield node, replace(functions[node], nodes=in_order), types.get(node.outputs[0])


def _is_best_argument(value: ir.Value, function: _Function, types: Mapping[ir.Value, str]) -> bool:
    """Whether the functions that follow should start from this value, and not go through it."""
    if value not in types or not function.arguments:
        return False
    readers = {(use.node.domain, use.node.op_type) for use in value.uses()}
    is_needed_anyway = value.is_graph_output() or not readers <= _OPERATORS
    is_long = len(function.arguments) > 1 or len(function.nodes) > _MOST_NODES // 2
    return is_long or (is_needed_anyway and types[value] in _BYTES)


def _function_of(node: ir.Node, known: Mapping[ir.Value, _Function]) -> _Function | None:
    if (node.domain, node.op_type) not in _OPERATORS:
        return None
    operands = [value for value in node.inputs if value is not None]
    if node.op_type == "Lookup" and editing.array_of(operands[1]) is not None:
        del operands[1]
    found = [_number(value) or known.get(value) for value in operands]
    parts = [part for part in found if part]
    nodes = (*dict.fromkeys(each for part in parts for each in part.nodes), node)
    if len(parts) < len(found) or len(nodes) > _MOST_NODES:
        return None
    arguments = {value: dtype for part in parts for value, dtype in part.arguments.items()}
    channels = max(part.channels for part in parts)
    if any(part.channels not in (1, channels) for part in parts):
        return None
    function = _Function(arguments, nodes, max(part.rank for part in parts), channels)
    if channels > 1 and not (len(arguments) <= 1 and function.takes_bytes):
        return None
    # A table has entries that no run reads, for which an integer's divisor may be 0.
    may_trap = node.op_type == "Div" and parts[1].arguments and not parts[1].has_floats
    return None if may_trap else function


def _number(value: ir.Value) -> _Function | None:
    """Or one for each colour, such as the means that a TFLite model subtracts from a picture."""
    if (array := editing.array_of(value)) is None:
        return None
    are_colours = array.dtype == np.int32 and array.shape[-1:] == (array.size,)
    if array.size == 1 or (are_colours and 1 < array.size <= _MOST_CHANNELS):
        return _Function({}, (), array.ndim, array.size)
    return None


def _tabulate(node: ir.Node, function: _Function) -> None:
    ranges = [_every_value(dtype) for dtype in function.arguments.values()]
    grids = np.meshgrid(*ranges, range(function.channels), indexing="ij")[:-1]
    columns = [grid.ravel() for grid in grids]
    table = columns[0] if _is_copy(function) else _evaluated(function, columns)
    if table is None or table.dtype.itemsize > 4 or table.dtype.kind not in "iuf":
        return
    codes, is_single = columns[0], len(columns) == function.channels == 1
    has_same_type = is_single and table.dtype == codes.dtype
    only_clamps = has_same_type and np.array_equal(table, codes.clip(*table[[0, -1]]))
    if not function.takes_bytes and function.operators <= _RESCALING and not only_clamps:
        # A multiplication is smaller than so long a table.
        return
    editing.add_users_nodes(node, function.nodes)
    argument, first = _position(node, function)
    if only_clamps and np.array_equal(table, codes):
        editing.rewrite(node, "Identity", [argument])
    elif only_clamps:
        bounds = [editing.constant(node, np.array(table[end])) for end in (0, -1)]
        editing.rewrite(node, "Clip", [argument, *bounds])
    elif is_single and table.dtype.name in _BYTES and _only_changes_sign(table):
        distance = editing.constant(node, np.array(int(table[0]) - first, np.int32))
        moved = editing.insert_before(node, "Add", [_widened(node, argument), distance])
        editing.rewrite(node, "Cast", [moved], {"to": graphs.element_type(table.dtype.name)})
    else:
        operands = [argument, editing.constant(node, table)]
        operator = "Lookup" if is_single else "LookupAtPosition"
        editing.rewrite(node, operator, operands, {"first": first}, editing.DOMAIN)


def _every_value(dtype: str) -> Array:
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def _is_copy(function: _Function) -> bool:
    if [node.op_type for node in function.nodes] != ["DequantizeLinear", "QuantizeLinear"]:
        return False
    given, result = map(quantization_of, function.nodes)
    return given is not None and given == result


def _only_changes_sign(table: Array) -> bool:
    return np.array_equal(table, _every_value(table.dtype.name))


def _position(node: ir.Node, function: _Function) -> tuple[ir.Value, int]:
    """What the table is indexed by, and the lowest that this can be."""
    (position, dtype), *others = function.arguments.items()
    first = int(np.iinfo(dtype).min)
    for other, dtype in others:
        length = editing.constant(node, np.array(256, np.int32))
        row = editing.insert_before(node, "Mul", [_widened(node, position), length])
        position = editing.insert_before(node, "Add", [row, _widened(node, other)])
        first = first * 256 + int(np.iinfo(dtype).min)
    if function.channels > 1:
        count = editing.constant(node, np.array(function.channels, np.int32))
        row = editing.insert_before(node, "Mul", [_widened(node, position), count])
        colours = editing.constant(node, np.arange(function.channels, dtype=np.int32))
        position = editing.insert_before(node, "Add", [row, colours])
        first *= function.channels
    if function.rank:
        rank = {"rank": function.rank}
        position = editing.insert_before(node, "AtLeastRank", [position], rank, editing.DOMAIN)
    return position, first


def _widened(node: ir.Node, value: ir.Value) -> ir.Value:
    return editing.insert_before(node, "Cast", [value], {"to": onnx.TensorProto.INT32})


def _evaluated(function: _Function, columns: list[Array]) -> Array | None:
    """None if ONNX Runtime refuses the nodes. Their converters then say what is wrong."""
    constants = {
        str(value.name): onnx.numpy_helper.from_array(array.squeeze(), value.name)
        for node in function.nodes
        for value in node.inputs
        if value is not None and value not in function.arguments
        if (array := editing.array_of(value)) is not None
    }
    nodes = [ir.serde.serialize_node(node) for node in function.nodes]
    for node in nodes:
        node.ClearField("name")
    rows = [column.reshape(-1, function.channels) for column in columns]
    given = dict(zip((str(value.name) for value in function.arguments), rows, strict=True))
    made = nodes[-1].output[0]
    graph = onnx.helper.make_graph(
        nodes,
        "table",
        [graphs.value_info(TensorSpec(name, a.dtype.name, a.shape)) for name, a in given.items()],
        [onnx.ValueInfoProto(name=made)],
        list(constants.values()),
    )
    imports = [onnx.helper.make_opsetid(*entry) for entry in _OPSETS.items()]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=11)
    try:
        table = Reference(model, [made], ONNX_RUNTIME, threads=1).run(given)[made]
    except ReferenceFailure:
        return None
    # CastLike reads an argument, and does not depend on it.
    return table.ravel() if table.shape == rows[0].shape else None
