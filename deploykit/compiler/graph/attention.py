"""The pass that finds attention where it is spelled as MatMul, scaling, masks, Softmax and MatMul.

The last MatMul gains, as further inputs, all that its weights were computed from. Whether the types
and shapes suit one kernel shows only in lowering, which reads the one set or the other.
"""

import json
from dataclasses import dataclass, field

import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.dequantized_products import LHS

_MOST_STEPS = 12
_ARITHMETIC = {"Add": (0, 1), "Mul": (0, 1), "Div": (0,), "Tanh": (0,)}
"""Where each may take the scores."""
_SWAP_OF_LAST_AXES = [0, 1, 3, 2]


@dataclass
class _Match:
    nodes: list[ir.Node] = field(default_factory=list)
    steps: list[tuple[str, list[ir.Value | None]]] = field(default_factory=list)
    """Each with its other operands, from the first product on."""
    operands: dict[str, ir.Value | None] = field(default_factory=dict)


def match_attention(model: ir.Model) -> None:
    for node in editing.nodes_of(model):
        if node.op_type == "MatMul" and (match := _match(node)):
            _rewrite(node, match)


def _match(product: ir.Node) -> _Match | None:
    match = _Match()
    node = _maker(product.inputs[0], match, product)
    if node is not None and _is(node, "Where"):
        # Rows that are wholly masked are set to zero, either by the mask or by their NaNs.
        condition, match.operands["zero"], weights = node.inputs
        test = editing.maker_of(condition, "IsNaN")
        if test is None or test.inputs[0] is not weights:
            match.operands["zeroed"], test = condition, None
        node = _maker(weights, match, node, test)
    if node is None or not (_is(node, "Softmax") or _is(node, "FlatSoftmax", editing.DOMAIN)):
        return None
    axis = editing.attribute(node, "axis", -1)
    if not _find_scores(node.inputs[0], match, node):
        return None
    editing.set_attributes(product, softmax_axis=axis)
    return match


def _find_scores(value: ir.Value | None, match: _Match, reader: ir.Node, depth: int = 0) -> bool:
    """Follows the value back to a MatMul. If there is none, `match` is left as it was."""
    known = len(match.nodes)
    node = _maker(value, match, reader)
    if node is not None and _is(node, "MatMul"):
        match.operands |= {"queries": node.inputs[0], "keys": node.inputs[1]}
        return True
    if node is not None and not node.domain and depth < _MOST_STEPS:
        is_where = node.op_type == "Where"
        for position in (1, 2) if is_where else _ARITHMETIC.get(node.op_type, ()):
            if _find_scores(node.inputs[position], match, node, depth + 1):
                kind = ("Keep", "Hide")[position - 1] if is_where else node.op_type
                match.steps.append((kind, [v for i, v in enumerate(node.inputs) if i != position]))
                return True
    del match.nodes[known:]
    return False


def _maker(value: ir.Value | None, match: _Match, *readers: ir.Node | None) -> ir.Node | None:
    """The node that computes the value, past any aliases, if only `readers` need its elements."""
    node = None if value is None or value.is_graph_output() else value.producer()
    if value is None or node is None or not readers[0] or node.graph is not readers[0].graph:
        return None
    for use in value.uses():
        reads_only_type = (use.node.op_type, use.idx) in (("Shape", 0), ("CastLike", 1))
        if not reads_only_type and use.node not in readers:
            return None
    match.nodes.append(node)
    is_cast = _is(node, "Cast") and editing.attribute(node, "to") == ir.DataType.FLOAT
    return _maker(node.inputs[0], match, node) if is_cast or _is(node, "Identity") else node


def _is(node: ir.Node, op_type: str, domain: str = "") -> bool:
    return (node.domain, node.op_type) == (domain, op_type)


def _rewrite(node: ir.Node, match: _Match) -> None:
    operands = match.operands
    if scaling := editing.maker_of(operands["keys"], "Mul"):
        operands["unscaled_keys"], operands["scale_of_keys"] = scaling.inputs
    transposed = editing.maker_of(operands.get("unscaled_keys", operands["keys"]), "Transpose")
    if transposed and list(editing.attribute(transposed, "perm", ())) == _SWAP_OF_LAST_AXES:
        _find_source(transposed.inputs[0], "keys", match)
    _find_source(node.inputs[1], "values", match)
    for number, (_, others) in enumerate(match.steps):
        operands |= {f"step{number}.{position}": value for position, value in enumerate(others)}
    editing.set_inputs(node, [*node.inputs, *[None] * (LHS - len(node.inputs)), *operands.values()])
    editing.set_attributes(
        node,
        operands=json.dumps(list(operands)),
        steps=json.dumps([kind for kind, _ in match.steps]),
        nodes=json.dumps([each.name for each in reversed(match.nodes)]),
    )
    editing.set_operator(node, "AttendingMatMul", editing.DOMAIN)


def _find_source(value: ir.Value | None, role: str, match: _Match) -> None:
    """Sees through the repetition of grouped heads, and marks a Concat that appends to a cache."""
    merging = editing.maker_of(value, "Reshape")
    repeating = editing.maker_of(merging.inputs[0], "Expand") if merging else None
    opening = editing.maker_of(repeating.inputs[0], "Unsqueeze") if repeating else None
    axes = editing.array_of(editing.operand(opening, 1)) if opening else None
    if repeating and opening and axes is not None and axes.tolist() in ([2], [-3]):
        value = opening.inputs[0]
        match.operands |= {f"shared_{role}": value, f"repeated_{role}": repeating.outputs[0]}
    joining = editing.maker_of(value, "Concat")
    if not joining or len(joining.inputs) != 2 or editing.attribute(joining, "axis") not in (2, -2):
        return
    if editing.required(joining, 0).is_graph_input():
        editing.set_operator(joining, "AppendingConcat", editing.DOMAIN)
