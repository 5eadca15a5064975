"""If, and Dropout's switch."""

import numpy as np

from deploykit.compiler import dims
from deploykit.compiler.operators.context import Context, Converter, Node, reshaped
from deploykit.compiler.values import Constant, Value, from_dims


def _if(context: Context, node: Node) -> list[Value]:
    branches = node.attributes["then_branch"], node.attributes["else_branch"]
    if isinstance(condition := node[0], Constant):
        return context.convert_graph(branches[0 if condition.array.item() else 1])
    pairs = list(zip(*map(context.convert_graph, branches), strict=True))
    for first, second in pairs:
        if len(first.shape) != len(second.shape) or not all(
            map(dims.same, first.shape, second.shape)
        ):
            raise ValueError("its branches give different shapes, and it chooses at run time")
    # Both branches run, and the condition picks the result.
    return [context.apply("Where", reshaped(context, condition, []), *pair) for pair in pairs]


def _dropout(context: Context, node: Node) -> list[Value]:
    training = node.optional(2)
    if training is not None and not (isinstance(training, Constant) and not training.array.item()):
        raise ValueError("it may be in training mode; export the model after calling eval()")
    if not any(node.proto.output[1:]):
        return [node[0]]
    keep = Constant(np.ones((), bool if context.opset >= 10 else node[0].dtype))
    return [node[0], context.apply("Expand", keep, from_dims(node[0].shape))]


CONVERTERS: dict[str, Converter] = {"Dropout": _dropout, "If": _if}
