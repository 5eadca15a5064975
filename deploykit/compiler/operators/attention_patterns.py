"""Converts what graph/attention.py found: to one kernel if it can, and else as it was written."""

import json
from collections.abc import Mapping

from deploykit.compiler.building.broadcasting import fitted
from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, scalar
from deploykit.compiler.graph.dequantized_products import LHS
from deploykit.compiler.kernels.attention.cache import appended
from deploykit.compiler.kernels.attention.definition import Scores, attend, lanes_for
from deploykit.compiler.kernels.attention.softmax import Step
from deploykit.compiler.tir import dims

# A key that a mask puts below the first gets no weight, beside one that it leaves above the second.
# That holds for products of tame numbers, if they are scaled by no more than the third.
_HIDING, _SHOWING, _LARGEST_SCALE = -1e37, -1e30, 100

_Operands = Mapping[str, Value]


def _appending_concat(context: Context, node: Node) -> Value:
    past, new = node.operands
    if lanes_for(context, new) and (len(past.shape), past.dtype) == (4, new.dtype):
        return appended(context, past, new)
    return context.apply("Concat", past, new, axis=node.attributes["axis"])


def _attending_matmul(context: Context, node: Node) -> Value:
    names = json.loads(node.attributes["operands"])
    operands = {name: node[index] for index, name in enumerate(names, LHS)}
    if (fused := _fused(context, node, operands | {"values": node[1]})) is None:
        return context.apply("MatMul", node[0], node[1])
    context.emit.credit(json.loads(node.attributes["nodes"]))
    return fused


def _fused(context: Context, node: Node, operands: _Operands) -> Value | None:
    shape, parts = node[0].shape, [operands[role] for role in ("queries", "keys", "values")]
    rank = len(shape)
    if rank not in (3, 4) or any(len(part.shape) != rank for part in parts):
        return None
    if node.attributes["softmax_axis"] not in (-1, rank - 1) or not context.backend.fuses_attention:
        return None
    if (scores := _scores(node, operands)) is None:
        return None

    def with_heads(value: Value) -> Value:
        if rank == 4 or len(value.shape) < 3:
            return value
        return Tensor(context, value).reshape(value.shape[0], 1, *value.shape[1:]).value

    queries, keys, values = parts
    if scale := _number(operands.get("scale_of_keys")):
        scores.steps.insert(0, Step("Mul", scale))
        keys = operands["unscaled_keys"]
    keys = Tensor(context, keys).transpose(*range(rank - 2), rank - 1, rank - 2).value
    shared = [_shared(operands, "keys", keys), _shared(operands, "values", values)]
    if shared[0] and shared[1] and dims.same(shared[0].shape[1], shared[1].shape[1]):
        keys, values = shared[0], shared[1]
    queries, keys, values = map(with_heads, (queries, keys, values))
    batch, heads, length, count = shape if rank == 4 else (shape[0], 1, *shape[1:])
    if not lanes_for(context, queries, keys, values) or keys.shape[1] != values.shape[1]:
        return None
    # What has a fixed 1 where the scores do not would have to be repeated.
    sizes = [(part.shape[0], batch) for part in (queries, keys, values)]
    sizes += [(queries.shape[2], length), (keys.shape[2], count)]
    if any(dims.is_value(own, 1) != dims.is_value(whole, 1) for own, whole in sizes):
        return None
    if not dims.is_value(heads, queries.shape[1]) or heads % keys.shape[1]:
        return None
    queries = fitted(context, queries, (batch, heads, length, queries.shape[3]))
    keys, values = (fitted(context, part, (batch, *part.shape[1:])) for part in (keys, values))
    scores.tensors = {name: with_heads(tensor) for name, tensor in scores.tensors.items()}
    if not dims.is_value(length, 1):
        _note_reach(context, scores, keys.shape[2])
    result = Tensor(context, attend(context, queries, keys, values, scores))
    return result.value if rank == 4 else result.reshape(batch, length, values.shape[3]).value


def _number(value: Value | None) -> float | None:
    is_number = isinstance(value, Constant) and value.array.size == 1 and len(value.shape) <= 3
    return float(value.array.item()) if isinstance(value, Constant) and is_number else None


def _scores(node: Node, operands: _Operands) -> Scores | None:
    scores = Scores()
    for number, kind in enumerate(json.loads(node.attributes["steps"])):
        operand, fill = (operands.get(f"step{number}.{position}") for position in (0, 1))
        if kind in ("Hide", "Keep"):
            if (filler := _number(fill)) is None:
                return None
            scores.add_step(Step(kind, filler), operand)
        elif (constant := _number(operand)) is None:
            scores.add_step(Step(kind), operand)
        elif kind == "Div" and 1e-30 < abs(constant) < 1e30:
            scores.add_step(Step("Mul", 1 / constant))
        else:
            scores.add_step(Step(kind, constant))
    if "zero" in operands and _number(operands["zero"]) != 0:
        return None
    if zeroed := operands.get("zeroed"):
        if zeroed.shape and not dims.is_value(zeroed.shape[-1], 1):
            return None
        scores.tensors["zeroed"] = zeroed
    scores.zeroes_nan = "zero" in operands and not zeroed
    return scores


def _shared(operands: _Operands, role: str, whole: Value) -> Value | None:
    """The heads of which `whole` repeats each, if that is all that is done to them."""
    shared, repeated = operands.get(f"shared_{role}"), operands.get(f"repeated_{role}")
    if not shared or not repeated or (len(shared.shape), len(repeated.shape)) != (4, 5):
        return None
    batch, groups, times, tokens, width = repeated.shape
    expected = batch, groups, tokens, width, batch, groups * times, tokens, width
    found = (*shared.shape, *whole.shape)
    return shared if len(found) == len(expected) and all(map(dims.same, found, expected)) else None


def _note_reach(context: Context, scores: Scores, count: dims.Dim) -> None:
    """Where the last step is a mask, the kernel may skip the keys after the last that it shows."""
    if not scores.steps or not scores.steps[-1].operand:
        return
    *scalings, last = scores.steps
    mask, scale = scores.tensors[last.operand], 1.0
    for step in scalings:
        if step.kind != "Mul" or step.operand:
            return
        scale *= abs(step.number)
    # One that differs between heads is a bias.
    is_bias = len(mask.shape) > 2 and not dims.is_value(mask.shape[-3], 1)
    if is_bias or not mask.shape or not dims.same(mask.shape[-1], count):
        return
    if last.kind in ("Add", "Hide", "Keep") and scale <= _LARGEST_SCALE:
        scores.tensors["reach"] = context.once(_reach, mask, last.kind, last.number)


def _reach(context: Context, value: Value, kind: str, fill: float) -> Value:
    mask, count = Tensor(context, value), value.shape[-1]
    if kind != "Add":
        hidden = mask if kind == "Hide" else ~mask
        mask = mask.like(scalar(0, "float32")).replaced(hidden, fill)
    ends = (Tensor.range(context, count) + 1).astype("int32").replaced(mask < _HIDING, 0)
    shows_any = mask.reduce("Max", [-1]) > _SHOWING
    return ends.reduce("Max", [-1]).replaced(~shows_any, dims.LARGEST_DIM).value


OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {
    "AppendingConcat": _appending_concat,
    "AttendingMatMul": _attending_matmul,
}
