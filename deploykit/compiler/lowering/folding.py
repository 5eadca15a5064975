"""Computes nodes before the model runs: at compile time, or in the weight transform."""

import math
from collections.abc import Sequence

from deploykit.compiler.building.context import Node
from deploykit.compiler.building.inference import infer_results
from deploykit.compiler.building.values import Constant, Symbolic, Value, Weight
from deploykit.compiler.building.weights import TransformRecorder
from deploykit.compiler.graph.editing import LATEST_OPSET
from deploykit.compiler.lowering.symbolic import evaluate_symbolic
from deploykit.errors import Unsupported
from deploykit.frontend.constants import can_fold, evaluate

# These are better computed on the device than stored.
_LARGEST_FOLDED_GROWTH = 2**24
_LARGEST_FOLDED_EXPANSION = 2**16


def fold(node: Node, transform: TransformRecorder) -> Sequence[Value] | None:
    """The node's results, or None if it is for its converter to decide."""
    kinds = {type(value) for value in node.inputs if value is not None}
    if not can_fold(node.proto) or not kinds <= {Constant, Symbolic, Weight}:
        return None
    if Symbolic in kinds:
        return evaluate_symbolic(node.proto, node.inputs)
    try:
        results = infer_results(node, LATEST_OPSET)
    except Unsupported:
        return None
    limit = math.inf if Weight in kinds else _LARGEST_FOLDED_GROWTH
    if node.op_type == "Expand":
        limit = _LARGEST_FOLDED_EXPANSION
    limit = max([limit, *(math.prod(value.shape) for value in node.inputs if value)])
    if any(spec and math.prod(map(int, spec.shape)) > limit for spec in results):
        return None
    if Weight in kinds:
        return transform.derive(node.proto, node.inputs, results)
    arrays = [value.array if isinstance(value, Constant) else None for value in node.inputs]
    try:
        return [Constant(array) for array in evaluate(node.proto, arrays, LATEST_OPSET)]
    except Exception:  # The converter either says what is wrong with the node, or compiles it.
        return None
