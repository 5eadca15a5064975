"""Normalisations, written out in simpler operators that fold and fuse."""

from collections.abc import Sequence

from deploykit.compiler.operators.context import Context, Converter, Node, per_channel
from deploykit.compiler.operators.elementwise import cast
from deploykit.compiler.operators.panels import accumulator_type
from deploykit.compiler.operators.reduction import reduced
from deploykit.compiler.values import Value, scalar


def _batch_normalization(context: Context, node: Node) -> Value:
    """One scale and one shift, computed at build time and applied as the producer stores."""
    if node.attributes.get("training_mode") or any(node.proto.output[1:]):
        raise ValueError("it is in training mode; export the model after calling eval()")
    data, apply = node[0], context.apply
    gamma, beta, mean, variance = (
        cast(context, node[i], accumulator_type(data.dtype)) for i in range(1, 5)
    )
    scale = apply("Div", gamma, _deviation(context, node, variance))
    shift = apply("Sub", beta, apply("Mul", mean, scale))
    if len(scale.shape) == 1:
        scale, shift = (per_channel(context, value, len(data.shape)) for value in (scale, shift))
    return _scaled(context, cast(context, data, scale.dtype), scale, shift, data.dtype)


def _layer_normalization(context: Context, node: Node) -> list[Value]:
    rank = len(node[0].shape)
    standard, mean, inverse = _standardised(context, node, range(node.axis(-1, rank), rank))
    return [_scaled(context, standard, node[1], node.optional(2), node[0].dtype), mean, inverse]


def _instance_normalization(context: Context, node: Node) -> Value:
    rank = len(node[0].shape)
    scale, shift = (per_channel(context, node[i], rank) for i in (1, 2))
    standard = _standardised(context, node, range(2, rank))[0]
    return _scaled(context, standard, scale, shift, node[0].dtype)


def _lp_normalization(context: Context, node: Node) -> Value:
    """Divided by the largest magnitude first, so that the squares neither overflow nor vanish."""
    data, apply = cast(context, node[0], accumulator_type(node[0].dtype)), context.apply
    axes, order = [node.axis(-1, len(data.shape))], node.attributes.get("p", 2)
    if order not in (1, 2):
        raise ValueError("its 'p' must be 1 or 2")
    zero, one = (scalar(number, data.dtype) for number in (0, 1))
    top = reduced(context, "Max", apply("Abs", data), axes)
    useless = apply("Or", apply("Equal", top, zero), apply("IsInf", top))
    scaled = apply("Div", data, apply("Where", useless, one, top))
    total = reduced(
        context, "Sum", apply("Mul", scaled, scaled) if order == 2 else apply("Abs", scaled), axes
    )
    norm = apply("Sqrt", total) if order == 2 else total
    safe = apply("Where", apply("Equal", norm, zero), one, norm)
    return cast(context, apply("Div", scaled, safe), node[0].dtype)


def _standardised(context: Context, node: Node, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """In two passes. TVM's one pass, E[x²] - E[x]², loses all precision when the mean is large."""
    data, apply = cast(context, node[0], accumulator_type(node[0].dtype)), context.apply
    mean = reduced(context, "Mean", data, axes)
    centred = apply("Sub", data, mean)
    variance = reduced(context, "Mean", apply("Mul", centred, centred), axes)
    inverse = apply("Reciprocal", _deviation(context, node, variance))
    return apply("Mul", centred, inverse), mean, inverse


def _deviation(context: Context, node: Node, variance: Value) -> Value:
    epsilon = scalar(node.attributes.get("epsilon", 1e-5), variance.dtype)
    return context.apply("Sqrt", context.apply("Add", variance, epsilon))


def _scaled(context: Context, data: Value, scale: Value, shift: Value | None, dtype: str) -> Value:
    result = context.apply("Mul", data, cast(context, scale, data.dtype))
    if shift is not None:
        result = context.apply("Add", result, cast(context, shift, data.dtype))
    return cast(context, result, dtype)


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "LpNormalization": _lp_normalization,
}
