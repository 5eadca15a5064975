"""ONNX Runtime's attention operators: as one kernel, or else as matmuls and a softmax."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import Context, Converter, NeedsFixedShape, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, from_dims
from deploykit.compiler.kernels.attention.cache import appended
from deploykit.compiler.kernels.attention.definition import Scores, attend, lanes_for
from deploykit.compiler.kernels.attention.softmax import Step
from deploykit.compiler.operators.quantization import scaled_integer_matmul
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported

_Made = TypeVar("_Made")


def _shared(context: Context, make: Callable[..., _Made], *arguments: Any) -> _Made:
    """Made once for all layers. Unlike `Context.once`, it takes dimensions and gives anything."""
    keys = (each if isinstance(each, Value | None) else dims.key(each) for each in arguments)
    key, shared = (make, *keys), context.emit.scope.shared
    if key not in shared:
        shared[key] = make(context, *arguments)
    made: _Made = shared[key]
    return made


def _refuse(node: Node, inputs: dict[int, str], *attributes: str) -> None:
    given = [name for index, name in inputs.items() if node.optional(index)]
    given += [name for name in attributes if node.attributes.get(name) not in (None, 0, "NONE")]
    if given:
        raise Unsupported(f"its '{given[0]}' is not supported")


def _split_heads(data: Tensor, heads: int) -> Tensor:
    """From [batch, token, width] to [batch, head, token, width of a head]."""
    if len(data.shape) != 3:
        raise Unsupported(f"it takes [batch, token, width], and is given {len(data.shape)} axes")
    batch, length, width = data.shape
    if not dims.is_static(width):
        raise NeedsFixedShape("the width of its heads is symbolic")
    if heads < 1 or width % heads:
        raise Unsupported(f"it cannot divide a width of {width} among {heads} heads")
    return data.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3)


def _joined_heads(data: Tensor) -> Value:
    batch, heads, length, width = data.shape
    return data.transpose(0, 2, 1, 3).reshape(batch, length, heads * width).value


def _parts(data: Tensor, widths: list[int]) -> list[Tensor]:
    starts = [sum(widths[:index]) for index in range(len(widths))]
    return [data.cut(-1, start, start + width) for start, width in zip(starts, widths, strict=True)]


def _scaled(node: Node, queries: Tensor) -> Scores:
    return Scores([Step("Mul", node.attributes.get("scale") or queries.shape[-1] ** -0.5)])


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scores: Scores) -> Value:
    context, parts = queries.context, (queries.value, keys.value, values.value)
    if lanes_for(context, *parts):
        return _joined_heads(queries.like(attend(context, *parts, scores)))
    # The heads that share keys become more rows of one matmul.
    (batch, heads, length, width), (_, groups, count, _) = queries.shape, keys.shape
    rows = queries.reshape(batch, groups, heads // groups * length, width)
    products = (rows @ keys.transpose(0, 1, 3, 2)).reshape(batch, heads, length, count)
    weights = _weights(products, scores).reshape(*rows.shape[:3], count)
    return _joined_heads((weights @ values).reshape(batch, heads, length, values.shape[3]))


def _weights(products: Tensor, scores: Scores) -> Tensor:
    batch, heads, length, count = products.shape
    tensors = {name: products.like(value) for name, value in scores.tensors.items()}
    for step in scores.steps:
        operands = [] if step.kind == "Tanh" else [tensors.get(step.operand, step.number)]
        products = products.apply(step.kind, *operands)
    slots = Tensor.range(products.context, count)
    if "ends" in tensors:
        products = products.replaced(slots >= tensors["ends"], -math.inf)
    if "begins" in tensors:
        products = products.replaced(slots < tensors["begins"], -math.inf)
    if "sinks" in tensors:
        column = tensors["sinks"].apply("Expand", from_dims([batch, heads, length, 1]))
        weights = products.apply("Concat", column, axis=3).apply("Softmax", axis=-1)
        return weights.cut(3, 0, count)
    weights = products.apply("Softmax", axis=-1)
    return weights.replaced(tensors["zeroed"], 0) if "zeroed" in tensors else weights


def _after(past: Value, new: Tensor) -> Tensor:
    if lanes_for(new.context, new.value) and len(past.shape) == 4:
        return new.like(appended(new.context, past, new.value))
    return new.like(past).apply("Concat", new, axis=2)


def _attended(
    node: Node, parts: list[Tensor], mask: Value | None, bias: Value | None, past: dims.Dim
) -> Value:
    """`parts` are the queries, keys and values, of which keys and values start with the past."""
    queries, keys, values = parts
    context, (batch, heads, length, _), total = queries.context, queries.shape, keys.shape[2]
    keys, values = (
        part.like(context.emit.assume_shape(part.value, (batch, heads, *part.shape[2:])))
        for part in (keys, values)
    )
    scores = _scaled(node, queries)
    if bias:
        scores.add_step(Step("Add"), bias)
    if mask:
        hidden = _hidden_keys(Tensor(context, mask), batch, total).astype(queries.dtype)
        filler = node.attributes.get("mask_filter_value", -10000.0)
        scores.add_step(Step("Add"), (hidden * filler).value)
    if node.attributes.get("unidirectional"):
        scores.tensors["ends"] = (Tensor.range(context, length).along(0, 2) + (past + 1)).value
    return _attend(queries, keys, values, scores)


def _hidden_keys(mask: Tensor, batch: dims.Dim, length: dims.Dim) -> Tensor:
    """As [batch, head, query, key], from each sequence's length or from a mask of ones."""
    if len(mask.shape) == 1:
        return ~(Tensor.range(mask.context, length) < mask.astype("int64").reshape(batch, 1, 1, 1))
    if len(mask.shape) > 3:
        raise Unsupported("a mask of more than 3 axes is not supported")
    queries = mask.shape[1] if len(mask.shape) == 3 else 1
    return (mask < 1).reshape(mask.shape[0], 1, queries, mask.shape[-1])


def _self_attention(
    node: Node, projected: Tensor, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    """The past and the present hold the keys and then the values."""
    if not dims.is_static(width := projected.shape[-1]):
        raise NeedsFixedShape("the sizes of its weights are symbolic")
    widths = node.attributes.get("qkv_hidden_sizes", [width // 3] * 3)
    parts = [_split_heads(p, node.attributes["num_heads"]) for p in _parts(projected, widths)]
    if past:
        for index in (1, 2):
            parts[index] = _after(projected.like(past).take(index - 1).value, parts[index])
    result = _attended(node, parts, mask, bias, past.shape[3] if past else 0)
    if not any(node.proto.output[1:]):
        return [result]
    keys, values = (part.reshape(1, *part.shape) for part in parts[1:])
    return [result, keys.apply("Concat", values, axis=0).value]


def _attention(context: Context, node: Node) -> list[Value]:
    _refuse(node, {}, "do_rotary", "past_present_share_buffer")
    projected = Tensor(context, node[0]) @ node[1]
    if bias := node.optional(2):
        projected += bias
    return _self_attention(node, projected, *map(node.optional, (3, 4, 5)))


def _quantized_attention(context: Context, node: Node) -> list[Value]:
    _refuse(node, {}, "do_rotary", "past_present_share_buffer")
    left, right = (node[0], node[3], node.optional(6)), (node[1], node[4], node.optional(7))
    projected = Tensor(context, scaled_integer_matmul(context, left, right, node[2]))
    return _self_attention(node, projected, node.optional(5), node.optional(8), None)


def _multi_head_attention(context: Context, node: Node) -> list[Value]:
    _refuse(node, {8: "past_sequence_length", 9: "cache_indirection"})
    if not node.optional(2):
        raise Unsupported("packed queries, keys and values are not supported")
    parts = [Tensor(context, node[index]) for index in range(3)]
    # Keys and values of 4 axes have their heads apart already, and their bias.
    is_split = len(parts[1].shape) == 4
    if bias := node.optional(3):
        widths = [parts[0].shape[2]] if is_split else [part.shape[2] for part in parts]
        for index, shift in enumerate(_parts(Tensor(context, bias), widths)):
            parts[index] += shift
    for index in (0,) if is_split else (0, 1, 2):
        parts[index] = _split_heads(parts[index], node.attributes["num_heads"])
    past = 0
    if node.optional(6):
        past = node[6].shape[2]
        for index in (1, 2):
            parts[index] = _after(node[index + 5], parts[index])
    result = _attended(node, parts, node.optional(4), node.optional(5), past)
    return [result, parts[1].value, parts[2].value]


def _rotated(data: Tensor, positions: Tensor, tables: list[Value], interleaved: int) -> Tensor:
    """`data` is [batch, head, token, width], and the tables hold cosines and sines."""
    batch, _, length, _ = data.shape
    if not dims.is_static(half := tables[0].shape[1]):
        raise NeedsFixedShape("the width of its tables is symbolic")
    rows = (_shared(data.context, _rows_at, t, positions.value, batch, length) for t in tables)
    cosines, sines = map(data.like, rows)
    turning = data.cut(3, 0, 2 * half)
    if interleaved:
        pairs = turning.reshape(*data.shape[:3], half, 2)
        first, second = pairs.take(0, 4), pairs.take(1, 4)
    else:
        first, second = _parts(turning, [half, half])
    first, second = first * cosines - second * sines, second * cosines + first * sines
    if interleaved:
        first, second = (part.reshape(*part.shape, 1) for part in (first, second))
    result = first.apply("Concat", second, axis=-1).reshape(*turning.shape)
    if dims.is_value(data.shape[3], 2 * half):
        return result
    return result.apply("Concat", data.cut(3, 2 * half, data.shape[3]), axis=3)


def _rows_at(
    context: Context, table: Value, positions: Value, batch: dims.Dim, length: dims.Dim
) -> Value:
    places = Tensor(context, positions).apply("Expand", from_dims([batch, length]))
    return Tensor(context, table).take(places).reshape(batch, 1, length, table.shape[1]).value


def _rotary_embedding(context: Context, node: Node) -> Value:
    _refuse(node, {}, "is_packed_batching")
    data, positions = Tensor(context, node[0]), Tensor(context, node[1])
    tables = [node[2], node[3]]
    if turning := node.attributes.get("rotary_embedding_dim"):
        tables = [Tensor(context, table).cut(1, 0, turning // 2).value for table in tables]
    if len(data.shape) == 3:
        if not dims.is_static(data.shape[2], tables[0].shape[1]):
            raise NeedsFixedShape("the width of its heads is symbolic")
        heads = node.attributes.get("num_heads") or data.shape[2] // (2 * tables[0].shape[1])
        data = _split_heads(data, heads)
    if len(positions.shape) < 2:
        # It is only the position of the first token.
        positions = Tensor.range(context, data.shape[2]) + positions.reshape()
    result = _rotated(data, positions, tables, node.attributes.get("interleaved", 0))
    return _joined_heads(result) if len(node[0].shape) == 3 else result.value


def _group_query_attention(context: Context, node: Node) -> list[Value]:
    """Each sequence has a past of its own length, at the start of the cache."""
    options = node.attributes
    others = {12: "k_scale", 13: "v_scale", 14: "q_norm_weight", 16: "query_seqlens"}
    _refuse(node, others, "k_quant_type", "v_quant_type", "qk_output", "sliding_window_cache")
    if not options.get("causal", 1):
        raise Unsupported("it is supported only where it is causal")
    queries, keys, values = _grouped_heads(context, node)
    batch, heads, length, _ = queries.shape
    stored = node[3].shape[2] if node.optional(3) else 0
    places = _shared(context, _places, node[5], node[6], node.optional(9), batch, length)
    if options.get("do_rotary"):
        tables, interleaved = [node[7], node[8]], options.get("rotary_interleaved", 0)
        queries, keys = (_rotated(x, places.turns, tables, interleaved) for x in (queries, keys))
    capacity = _shared(context, _capacity, places.total.value, stored)
    keys = _cache(keys, node.optional(3), places.pasts, capacity)
    values = _cache(values, node.optional(4), places.pasts, capacity)

    scores = _scaled(node, queries)
    if cap := options.get("softcap"):
        scores.steps += [Step("Div", cap), Step("Tanh"), Step("Mul", cap)]
    if node.optional(10):
        missing = dims.plain(capacity - node[10].shape[3])
        bias = queries.like(node[10]).apply("Pad", from_dims([0] * 7 + [missing]))
        scores.add_step(Step("Add"), bias.value)
    # No token attends to padding, and one that so sees nothing gives zeros.
    window = options.get("local_window_size", -1)
    scores.tensors |= _shared(
        context, _bounds, places.positions.value, places.lengths.value, window
    )
    scores.is_padded = True
    if node.optional(11) or options.get("smooth_softmax") == 1:
        sinks = (
            queries.like(node[11]).reshape(heads, 1, 1) if node.optional(11) else queries.like(0)
        )
        scores.tensors["sinks"] = sinks.value
    return [_attend(queries, keys, values, scores), keys.value, values.value]


class _Places(NamedTuple):
    """Of the new tokens. All but the total have a row for each sequence."""

    total: Tensor
    lengths: Tensor
    pasts: Tensor
    positions: Tensor
    turns: Tensor
    """The positions by which they are rotated."""


def _places(
    context: Context,
    lasts: Value,
    count: Value,
    given: Value | None,
    batch: dims.Dim,
    length: dims.Dim,
) -> _Places:
    steps, total = Tensor.range(context, length), Tensor(context, count).astype("int64").reshape(1)
    lengths = Tensor(context, lasts).astype("int64").reshape(batch, 1) + 1
    # A first prompt has no past, however it is padded.
    pasts = (lengths - length).apply("Max", 0).replaced(total.equals(length), 0)
    turns = positions = pasts + steps
    if given:
        ids = Tensor(context, given)
        turns = ids.replaced(total.equals(length), ids.cut(0, 0, 1).cut(1, 0, 1) + steps)
    return _Places(total, lengths, pasts, positions, turns)


def _capacity(context: Context, total: Value, stored: dims.Dim) -> dims.Dim:
    larger = Tensor(context, total).apply("Max", stored)
    return sizes_from(context, "GroupQueryAttention", larger.value)[0]


def _bounds(context: Context, positions: Value, lengths: Value, window: int) -> dict[str, Value]:
    following = Tensor(context, positions) + 1
    bounds = {"ends": following.apply("Min", lengths)}
    if window >= 0:
        bounds["begins"] = (following - window).apply("Max", 0)
    bounds["zeroed"] = ~(bounds["ends"] > bounds.get("begins", 0))
    batch, length = positions.shape
    return {name: each.reshape(batch, 1, length, 1).value for name, each in bounds.items()}


def _grouped_heads(context: Context, node: Node) -> list[Tensor]:
    heads, groups = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    if groups < 1 or heads % groups:
        raise Unsupported(f"it cannot put {heads} heads into {groups} groups")
    counts = [heads, groups, groups]
    if node.optional(1):
        return [_split_heads(Tensor(context, node[i]), count) for i, count in enumerate(counts)]
    packed = _split_heads(Tensor(context, node[0]), sum(counts))
    starts = [0, heads, heads + groups]
    return [packed.cut(1, start, start + n) for start, n in zip(starts, counts, strict=True)]


def _cache(new: Tensor, past: Value | None, pasts: Tensor, capacity: dims.Dim) -> Tensor:
    """Each sequence's past, then the new tokens, then zeros."""
    batch, groups, length, width = new.shape
    if lanes_for(new.context, new.value):
        return new.like(appended(new.context, past, new.value, pasts.value, capacity))
    zeros = new.like(0).apply("Expand", from_dims([batch, groups, 1, width]))
    pool = new.apply("Concat", zeros, *([past] if past else []), axis=2)
    slots = Tensor.range(new.context, capacity)
    # A past that is longer than the one given is out of range in the pool, and so an error.
    sources = (slots - pasts).apply("Min", length).replaced(slots < pasts, slots + (length + 1))
    shape = from_dims([batch, groups, capacity, 1])
    tuples = sources.reshape(batch, 1, capacity, 1).apply("Expand", shape)
    return pool.apply("GatherND", tuples, batch_dims=2)


FLOAT32_CONVERTERS: dict[str, Converter] = {
    "Attention": _attention,
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantized_attention,
    "RotaryEmbedding": _rotary_embedding,
}
