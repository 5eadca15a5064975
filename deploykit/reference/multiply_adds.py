"""Counts the multiply-adds of each convolution, matrix product, recurrence and attention."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from deploykit.data.tensors import Array, Tensors
from deploykit.frontend import graphs
from deploykit.frontend.inferred_shapes import inferred_specs
from deploykit.frontend.preparation import Graph
from deploykit.frontend.traits import operators_where, traits_of
from deploykit.reference.interpreter import Interpreter, Operands, Step

Shape = tuple[int, ...]
_Count = Callable[[Sequence[Shape], Shape, Mapping[str, Any]], int]
"""Takes the shapes of the operands and of the first result, and the attributes."""


def _convolution(op_type: str) -> _Count:
    weight = traits_of(op_type).weights
    assert weight is not None
    return lambda operands, result, _: math.prod(result) * math.prod(operands[weight][1:])


def _transposed(operands: Sequence[Shape], result: Shape, _: Mapping[str, Any]) -> int:
    return math.prod(operands[0]) * math.prod(operands[1][1:])


def _product(operands: Sequence[Shape], result: Shape, attributes: Mapping[str, Any]) -> int:
    return math.prod(result) * operands[0][-2 if attributes.get("transA") else -1]


def _recurrence(operands: Sequence[Shape], result: Shape, _: Mapping[str, Any]) -> int:
    return math.prod(operands[0][:2]) * (math.prod(operands[1]) + math.prod(operands[2]))


def _attention(operands: Sequence[Shape], result: Shape, _: Mapping[str, Any]) -> int:
    past = operands[4][-2] if len(operands) > 4 and operands[4] else 0
    return (math.prod(operands[0]) + math.prod(result)) * (operands[1][-2] + past)


def _einsum(operands: Sequence[Shape], result: Shape, attributes: Mapping[str, Any]) -> int:
    terms, arrow, kept = attributes["equation"].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), operands, strict=True):
        leading, _, trailing = term.partition("...")
        sizes |= dict(zip(leading, shape, strict=False))
        sizes |= dict(zip(reversed(trailing), reversed(shape), strict=False))
    summed = [label for label in sizes if (label not in kept if arrow else terms.count(label) > 1)]
    return math.prod(result) * math.prod(sizes[label] for label in summed) * (len(operands) - 1)


_CONVOLUTIONS = ("Conv", "ConvInteger", "DeformConv", "FusedConv", "QLinearConv")
_PRODUCTS = (
    *("DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulInteger"),
    *("MatMulIntegerToFloat", "MatMulNBits", "QGemm", "QLinearMatMul"),
)
_COUNTS: dict[str, _Count] = {
    **{name: _convolution(name) for name in _CONVOLUTIONS},
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(operators_where(lambda traits: traits.family == "recurrence"), _recurrence),
    "Attention": _attention,
    "ConvTranspose": _transposed,
    "Einsum": _einsum,
}


def is_counted(node: onnx.NodeProto) -> bool:
    # ONNX Runtime has an Attention of its own, with other operands.
    return node.op_type in _COUNTS and not (node.op_type == "Attention" and node.domain)


def by_inference(graph: Graph, sizes: Mapping[str, int]) -> Counter[str] | None:
    """By node. None if a count depends on a branch, a loop or a shape that is not found."""
    specs, counts = inferred_specs(graph, sizes), Counter[str]()
    for node in graph.proto.graph.node:
        if any(is_counted(inner) for inner in graphs.nested_nodes([node]) if inner is not node):
            return None
        if not is_counted(node):
            continue
        shapes = []
        for name in (*node.input, node.output[0]):
            shape = specs[name].shape if name in specs else ("?",) if name else ()
            if not all(isinstance(size, int) and size > 0 for size in shape):
                return None
            shapes.append(tuple(map(int, shape)))
        counts[node.name] += _COUNTS[node.op_type](shapes[:-1], shapes[-1], graphs.attributes(node))
    return counts


def by_running(graph: Graph, inputs: Tensors) -> Counter[str]:
    """By node, in one run. `inputs` has the weights too. Raises ReferenceFailure if it fails."""
    counts = Counter[str]()

    def observe(step: Step, operands: Operands, results: list[Array]) -> None:
        if is_counted(step.node):
            shapes = [() if array is None else array.shape for array in operands]
            count = _COUNTS[step.op_type](shapes, results[0].shape, step.attributes)
            counts[step.node.name] += count

    Interpreter(graph.proto).run(inputs, observe=observe)
    return counts
