"""The pass that takes a translation's shortcuts, which `frontend/translated.py` defines."""

import json
from collections.abc import Sequence

import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.frontend.translated import SHORTCUT

_FOR_ANY_CPU = ("Interpolate", "SoftmaxOfBytes", "WeightedSum")


def take_shortcuts(model: ir.Model, operators: Sequence[str] = _FOR_ANY_CPU) -> None:
    for node in list(model.graph.all_nodes()):
        if SHORTCUT not in node.metadata_props:
            continue
        shortcut = json.loads(node.metadata_props[SHORTCUT])
        operands = [_operand(node, path) for path in shortcut["operands"]]
        if shortcut["operator"] in operators and None not in operands:
            attributes = shortcut["attributes"]
            editing.rewrite(node, shortcut["operator"], operands, attributes, editing.DOMAIN)
    editing.remove_dead_nodes(model)


def _operand(last: ir.Node, path: Sequence[int]) -> ir.Value | None:
    """None if a node on the way is no longer the one that the translation made."""
    node: ir.Node | None = last
    value = None
    for index in path:
        if node is None or node.name != last.name or editing.is_rewritten(node):
            return None
        value = editing.operand(node, index)
        node = None if value is None else value.producer()
    return value
