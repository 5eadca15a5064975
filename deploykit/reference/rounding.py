"""Measures how far rounding alone can move a quantized model's outputs.

A value almost halfway between two steps goes either way, by its last bit, and later layers
spread that. So the reference runs twice more, with such values nudged up and then down.
Sums in float16 round as coarsely. Those that are marked get errors of the same size in such runs.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from deploykit.data.noise import ChannelNoise, channel_means
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend import graphs
from deploykit.frontend.half_sums import SumErrors, errors_of
from deploykit.frontend.low_bit import rounds_by_block
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.traits import traits_of
from deploykit.frontend.translated import ROUNDS, is_marked
from deploykit.reference.inner_values import run_watching
from deploykit.reference.interpreter import Interpreter
from deploykit.reference.onnx_runtimes import Reference

_NUDGES = {"float32": 2.0**-15, "float16": 2.0**-9, "bfloat16": 2.0**-6}
# The errors of sums are drawn at random, and two draws would say little of a small output.
_DRAWS = range(1, 9)


def rounding_noise(
    model: onnx.ModelProto, cases: Sequence[tuple[Tensors, Tensors]]
) -> list[dict[str, ChannelNoise]]:
    """For each pair of inputs and reference outputs. Empty if the reference cannot tell."""
    names = [value.name for value in model.graph.output]
    has_half_sums = any(map(errors_of, graphs.all_nodes(model)))
    signs = _DRAWS if has_half_sums else (1, -1)
    try:
        references = [Reference(nudged(model, sign), names) for sign in signs]
        runs = [[reference.run(inputs) for reference in references] for inputs, _ in cases]
    except ReferenceFailure:
        return [{} for _ in cases]
    return [
        {name: noise_of(outputs[name], [run[name] for run in pair]) for name in names}
        for (_, outputs), pair in zip(cases, runs, strict=True)
    ]


def local_noise(
    model: onnx.ModelProto, cases: Sequence[tuple[Tensors, Tensors]], is_translation: bool = False
) -> list[dict[str, ChannelNoise]]:
    """For each pair of inputs and inner values: each value's noise if those before it are right.

    A translation's values are another runtime's. How far it is from those is no noise.
    """
    interpreters = [Interpreter(nudged(model, sign)) for sign in (1, -1)]
    own = Interpreter(model) if is_translation else None
    noises = []
    for inputs, values in cases:
        runs = [run_watching(each, inputs, values, True, forced=values)[1] for each in interpreters]
        plain = run_watching(own, inputs, values, True, forced=values)[1] if own else values
        noises.append({name: noise_of(plain[name], [run[name] for run in runs]) for name in values})
    return noises


def noise_of(plain: Array, others: Sequence[Array]) -> ChannelNoise:
    with np.errstate(all="ignore"):
        moves = [a.astype(float) - plain.astype(float) for a in others if a.shape == plain.shape]
    moves = [np.where(np.isfinite(move), move, 0) for move in moves]
    squares = sum(float(np.square(move).sum()) for move in moves)
    # As of two runs, however many there were.
    squares *= 2 / max(2, len(others))
    largest = max((float(np.abs(move).max(initial=0)) for move in moves), default=0.0)
    means_by_axis = zip(*map(channel_means, moves), strict=True)
    drift = tuple(float(np.abs(means).max()) for means in means_by_axis)
    return ChannelNoise((squares / max(1, plain.size)) ** 0.5, largest, drift)


def nudged(model: onnx.ModelProto, sign: int) -> onnx.ModelProto:
    """A copy in which every rounding leans up, or for a sign of -1 down.

    For sums in float16, each `sign` is another draw of their errors.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    dtypes = {t.name: graphs.dtype_name(t.data_type) for t in result.graph.initializer}
    names = (f"deploykit.nudge{number}" for number in itertools.count())
    # Inner graphs first, because storing a node copies the graphs in it.
    for number, graph in reversed(list(enumerate(graphs.all_graphs(result.graph)))):
        _nudge(graph, sign, dtypes, names, is_top=number == 0)
    return result


def _nudge(
    graph: onnx.GraphProto, sign: int, dtypes: Mapping[str, str], names: Iterator[str], is_top: bool
) -> None:
    nodes = list[onnx.NodeProto]()

    def emit(op_type: str, *inputs: str | Array, like: onnx.NodeProto | None = None) -> str:
        operands = [i if isinstance(i, str) else emit_constant(i) for i in inputs]
        nodes.append(onnx.helper.make_node(op_type, operands, [next(names)]))
        if like:
            nodes[-1].domain = like.domain
            nodes[-1].attribute.extend(like.attribute)
        return nodes[-1].output[0]

    def emit_constant(value: Array) -> str:
        name = emit("Constant")
        nodes[-1].attribute.append(
            onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(value))
        )
        return name

    for node in graph.node:
        if errors := errors_of(node):
            _with_sum_errors(emit, node, errors, sign)
            nodes[-1].output[0] = node.output[0]
            continue
        index = _scale_to_nudge(node)
        if is_marked(node, ROUNDS):
            nudge = emit("CastLike", np.array(1 + sign * _NUDGES["float32"]), node.input[0])
            node.input[0] = emit("Mul", node.input[0], nudge)
        elif is_top and rounds_by_block(node):
            dtype = dtypes.get(node.input[2], "float32")
            node.input[0] = _wobbled(emit, node.input[0], sign, dtype)
        elif is_top and traits_of(node.op_type).rounds == "by the data's scale":
            node.input[0] = _wobbled(emit, node.input[0], sign, "float32")
        elif is_top and index is not None and index < len(node.input) and node.input[index]:
            dtype = dtypes.get(node.input[index], "float32")
            factor = np.array(1 + sign * _NUDGES.get(dtype, 0)).astype(dtype)
            node.input[index] = emit("Mul", node.input[index], factor)
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)


def _wobbled(emit: Callable[..., str], value: str, sign: int, dtype: str) -> str:
    """Where the scale follows the data, each value needs a nudge of its own."""

    def cast(name: str, to: str) -> str:
        like = onnx.helper.make_node("Cast", [], [], to=graphs.element_type(to))
        return emit("Cast", name, like=like)

    single = cast(value, "float32")
    wobble = emit("Sin", emit("Mul", single, np.array(1000, np.float32)))
    share = emit("Mul", wobble, np.array(sign * _NUDGES[dtype], np.float32))
    return cast(emit("Add", single, emit("Mul", single, share)), dtype)


def _with_sum_errors(
    emit: Callable[..., str], product: onnx.NodeProto, errors: SumErrors, draw: int
) -> None:
    """Emits the product in float32 with those errors. The last node rounds it."""

    def single(number: float) -> Array:
        return np.array(number, np.float32)

    def error_of(value: str, size: float) -> str:
        # A hash of the value, since equal sums round alike, as all over a flat part of an image.
        logarithm = emit("Log", emit("Add", emit("Abs", value), single(1e-20)))
        wobble = emit("Sin", emit("Mul", logarithm, single(5000 + 777 * draw)))
        return emit("Mul", value, emit("Mul", wobble, single(math.sqrt(2) * size)))

    def cast(value: str, to: int) -> str:
        return emit("Cast", value, like=onnx.helper.make_node("Cast", [], [], to=to))

    data, weights, *rest = (name and cast(name, onnx.TensorProto.FLOAT) for name in product.input)
    moved = emit("Add", data, error_of(data, errors.of_terms))
    total = emit(product.op_type, moved, weights, *rest, like=product)
    # A bias may cancel the sum, but not its errors.
    sums = emit(product.op_type, moved, weights, like=product) if rest else total
    cast(emit("Add", total, error_of(sums, errors.of_total)), onnx.TensorProto.FLOAT16)


def _scale_to_nudge(node: onnx.NodeProto) -> int | None:
    traits = traits_of(node.op_type)
    # ONNX Runtime floors the reciprocal of its result's scale, so its input's is nudged instead.
    if node.op_type == "QLinearSoftmax":
        return traits.quantized[0].scale
    return traits.result_scale
