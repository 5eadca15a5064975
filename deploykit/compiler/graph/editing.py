"""What passes edit a graph with. A new node keeps the name of the user's node that it is for."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.frontend.preparation import INPUT_COUNT
from deploykit.support.terminal import one_line

LATEST_OPSET = 29
"""Of the graph after its passes, of the nodes that converters make, and of the weight transform."""
DOMAIN = "deploykit"
MICROSOFT = "com.microsoft"

_USERS_OP_TYPE = "deploykit.op_type"
_USERS_NODES = "deploykit.nodes"
_REWRITTEN = "deploykit.rewritten"
_numbers = itertools.count()


def nodes_of(model: ir.Model, domain: str = "") -> Iterator[ir.Node]:
    """Those in subgraphs too. The graph may be edited meanwhile."""
    return (node for node in list(model.graph.all_nodes()) if node.domain == domain)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def set_attributes(node: ir.Node, **values: Any) -> None:
    for name, value in values.items():
        node.attributes[name] = ir.convenience.convert_attribute(name, value)


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int) -> ir.Value:
    if (value := operand(node, index)) is None:
        raise refusal(node, f"its input {index} is missing")
    return value


def array_of(value: ir.Value | None) -> Array | None:
    """If the value is a constant, which a weight is not."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def stored_values(model: ir.Model) -> set[ir.Value]:
    """Weights and constants, and what is computed from those alone."""
    count = int(model.metadata_props.get(INPUT_COUNT, len(model.graph.inputs)))
    stored = set(model.graph.inputs[count:])
    for graph in model.graphs():
        stored.update(graph.initializers.values())
    for node in model.graph.all_nodes():
        has_body = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
        if not has_body and all(value is None or value in stored for value in node.inputs):
            stored.update(node.outputs)
    return stored


def maker_of(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that makes the value, if it is that operator of ONNX's."""
    node = None if value is None else value.producer()
    return node if node is not None and (node.domain, node.op_type) == ("", op_type) else None


def producer_of(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def private_maker_of(node: ir.Node, index: int = 0) -> ir.Node | None:
    """The node that makes an operand, if it is in the same graph and nothing else reads that."""
    value = operand(node, index)
    maker = None if value is None or value.is_graph_output() else value.producer()
    if value is None or maker is None or maker.graph is not node.graph:
        return None
    # CastLike reads only a type from its second input.
    readers = [use for use in value.uses() if (use.node.op_type, use.idx) != ("CastLike", 1)]
    return maker if sum(not is_dead(use.node) for use in readers) == 1 else None


def is_dead(node: ir.Node) -> bool:
    return not any(value.uses() or value.is_graph_output() for value in node.outputs)


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def remove_dead_nodes(model: ir.Model) -> None:
    for node in reversed(list(model.graph.all_nodes())):
        if is_dead(node):
            remove(node)


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    node.resize_inputs(len(given))
    for index, value in enumerate(given):
        node.replace_input_with(index, value)


def set_operator(node: ir.Node, op_type: str, domain: str = "") -> None:
    node.metadata_props.setdefault(_USERS_OP_TYPE, node.op_type)
    node.op_type, node.domain = op_type, domain


def rewrite(
    node: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any] | None = None,
    domain: str = "",
) -> None:
    """Has the node compute its results in another way."""
    converted = ir.convenience.convert_attributes(attributes or {})
    node.attributes.clear()
    node.attributes.update({each.name: each for each in converted})
    set_inputs(node, inputs)
    set_operator(node, op_type, domain)
    node.metadata_props[_REWRITTEN] = ""


def is_rewritten(node: ir.Node) -> bool:
    return _REWRITTEN in node.metadata_props


def add_users_nodes(node: ir.Node, others: Iterable[ir.Node]) -> None:
    """Notes that the node now does their work too."""
    names = [
        name
        for each in (*others, node)
        for name in json.loads(each.metadata_props.get(_USERS_NODES, "[]")) or [each.name]
    ]
    node.metadata_props[_USERS_NODES] = json.dumps(list(dict.fromkeys(names)))


def stand_for(node: ir.Node, other: ir.Node) -> None:
    """Has messages about the node name the other."""
    node.name = other.name
    node.metadata_props[_USERS_OP_TYPE] = other.metadata_props.get(_USERS_OP_TYPE, other.op_type)


def take_over(node: ir.Node, other: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    """Makes the node a copy of the one before it, on other inputs, and removes that one."""
    add_users_nodes(node, [other])
    stand_for(node, other)
    rewrite(node, other.op_type, inputs, other.attributes, other.domain)
    if is_dead(other):
        remove(other)


def insert_after(value: ir.Value, like: ir.Node, operands: Sequence[ir.Value | None]) -> ir.Node:
    """Puts a copy of `like` between the value and all that read it. Its result takes the name."""
    result = ir.Value(name=value.name, type=value.type, shape=value.shape)
    maker = producer_of(value)
    origin = {_USERS_OP_TYPE: maker.metadata_props.get(_USERS_OP_TYPE, maker.op_type)}
    new = ir.node(like.op_type, [], dict(like.attributes), outputs=[result], name=maker.name)
    new.metadata_props.update(origin)
    value.name, value.type, value.shape = _new_name(maker.op_type), None, None
    maker.append(new)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    set_inputs(new, [value, *operands])
    return new


def _new_name(op_type: str) -> str:
    return f"{DOMAIN}:{op_type}:{next(_numbers)}"


def insert_before(
    node: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any] | None = None,
    domain: str = "",
) -> ir.Value:
    result = ir.Value(name=_new_name(op_type))
    origin = {_USERS_OP_TYPE: node.metadata_props.get(_USERS_OP_TYPE, node.op_type)}
    new = ir.node(op_type, [], attributes, outputs=[result], name=node.name, metadata_props=origin)
    new.domain = domain
    set_inputs(new, inputs)
    node.prepend(new)
    return result


def constant(node: ir.Node, array: Array, like: ir.Value | None = None) -> ir.Value:
    """An operand for the node. With `like`, it takes that value's type."""
    value = insert_before(node, "Constant", [], {"value": ir.tensor(array)})
    return value if like is None else insert_before(node, "CastLike", [value, like])


def refusal(node: ir.Node, cause: str, hint: str | None = None) -> InputError:
    op_type = node.metadata_props.get(_USERS_OP_TYPE, node.op_type)
    return InputError(one_line(f"cannot compile node '{node.name}' ({op_type}): {cause}"), hint)


def metadata(node: onnx.NodeProto, key: str) -> str | None:
    return next((entry.value for entry in node.metadata_props if entry.key == key), None)


def users_nodes(node: onnx.NodeProto) -> list[str]:
    """The names of all those whose work it does."""
    return list(json.loads(metadata(node, _USERS_NODES) or "[]")) or [node.name]


def describe(node: onnx.NodeProto) -> str:
    """Names the user's node, whatever the passes have made of it."""
    return one_line(f"node '{node.name}' ({metadata(node, _USERS_OP_TYPE) or node.op_type})")
