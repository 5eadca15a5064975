"""Recipes for what ONNX Runtime's optimiser and quantizer write."""

import numpy as np

from differential.graph import MICROSOFT
from differential.images import groups_of, window
from differential.oracle import Kind, Rejected
from differential.quantized import BYTES, product_operands, scale_and_zero
from differential.recipes import is_finite, recipe

# ONNX Runtime's sigmoid and tanh are only so exact, and with them whatever has a softmax.
SLACK = 2e-6


def finite_data(g, op, ranks):
    x = g.data(op, ranks, ["float32"])
    if not is_finite(x) or not x.array.size:
        raise Rejected
    return x


def maybe(g, *shape):
    return g.plain(shape) if g.chance() else None


@recipe(Kind.SUMS, "FusedConv")
def fused_convolution(g, op):
    x = g.plain(g.shape(g.pick(3, 4, 4)))
    options, groups = window(g, x), groups_of(g, x.shape[1])
    options.pop("ceil_mode", None)
    filters = g.plain((groups * g.pick(1, 5), x.shape[1] // groups, *options["kernel_shape"]))
    bias, residual = maybe(g, filters.shape[0]), None
    if g.chance(0.3):
        residual = g.plain(g.add("Conv", x, filters, group=groups, **options).shape)
    parameters = {"LeakyRelu": [0.2], "Clip": [-0.5, 6.0], "HardSigmoid": [0.3, 0.4]}
    name = g.pick("Relu", "Tanh", "Sigmoid", *parameters)
    options |= {"activation": name, "activation_params": parameters.get(name), "group": groups}
    g.add(op, x, filters, bias, residual, domain=MICROSOFT, slack=10 * SLACK, **options)


@recipe(Kind.SUMS, "FusedGemm")
def fused_gemm(g, op):
    rows, depth, columns = g.integers(3, 1, 9)
    flips = {"transA": g.flag(), "transB": g.flag()}
    left = g.plain((depth, rows) if flips["transA"] else (rows, depth))
    right = g.plain((columns, depth) if flips["transB"] else (depth, columns))
    parameters = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Elu": ["alpha"]}
    name = g.pick("Relu", "Tanh", "Sigmoid", "Softsign", *parameters)
    options = {f"activation_{key}": g.pick(0.3, 0.6) for key in parameters.get(name, ())}
    options |= flips | {"activation": name, "alpha": g.pick(None, 0.5), "beta": g.pick(None, 2.0)}
    g.add(op, left, right, maybe(g, columns), domain=MICROSOFT, slack=SLACK, **options)


@recipe(Kind.SUMS, "FusedMatMul TransposeMatMul")
def fused_matmul(g, op):
    batch, (rows, depth, columns) = g.integers(g.integer(0, 2), 1, 3), g.integers(3, 1, 9)
    options, operands = {"alpha": g.pick(None, 0.25)}, []
    for letter, matrix in (("A", [rows, depth]), ("B", [depth, columns])):
        options[f"trans{letter}"] = g.flag()
        first, last = matrix[::-1] if options[f"trans{letter}"] else matrix
        shape = (*batch, first, last)
        if batch and op == "FusedMatMul" and g.chance():
            options[f"transBatch{letter}"], shape = 1, (first, *batch, last)
        operands.append(g.plain(shape))
    g.add(op, *operands, domain=MICROSOFT, **options)


@recipe(Kind.ROUNDS, "QuickGelu")
def quick_gelu(g, op):
    x = g.plain(g.shape(g.integer(1, 3)))
    g.add(op, x, alpha=g.pick(None, 1.0), domain=MICROSOFT, slack=SLACK)


@recipe(Kind.SUMS, "SimplifiedLayerNormalization SkipSimplifiedLayerNormalization")
def rms_normalization(g, op):
    x = finite_data(g, op, [3])
    scale, epsilon = g.plain(x.shape[-1:]), g.pick(1e-5, 0.1)
    if op == "SimplifiedLayerNormalization":
        g.add(op, x, scale, epsilon=epsilon)
    else:
        inputs = x, g.plain(x.shape), scale, maybe(g, x.shape[-1])
        g.add(op, *inputs, epsilon=epsilon, domain=MICROSOFT)


def byte_weights(g, depth, columns):
    weight = g.fresh((depth, columns), g.pick(*BYTES))
    return weight, *scale_and_zero(g, weight.dtype, g.pick((), (columns,)), 0.05)


@recipe(Kind.SUMS, "DynamicQuantizeMatMul MatMulIntegerToFloat")
def matmul_to_float(g, op):
    shape, columns = g.shape(g.integer(2, 3)), g.size()
    weight, scale, zero = byte_weights(g, shape[-1], columns)
    if op == "DynamicQuantizeMatMul":
        # Shaken, it would round otherwise, and the allowance would be whole steps.
        g.settings.add(x := g.plain(shape))
        inputs = x, weight, scale, g.pick(zero, None)
    else:
        x = g.fresh(shape, "uint8")
        x_scale, x_zero = scale_and_zero(g, "uint8")
        inputs = x, weight, x_scale, scale, x_zero, g.pick(zero, None)
    g.add(op, *inputs, maybe(g, columns), domain=MICROSOFT, slack=1e-7)


@recipe(Kind.SUMS, "DynamicQuantizeLSTM")
def quantized_lstm(g, op):
    """Few steps and cells, so that no state is likely to lie halfway between two bytes."""
    steps, batch, width, size = g.integer(1, 4), g.integer(1, 3), g.integer(1, 5), g.pick(2, 5, 9)
    direction, dtype = g.pick("forward", "reverse", "bidirectional"), g.pick(*BYTES)
    ways, by_column = 1 + (direction == "bidirectional"), g.chance()
    limits, parameters = np.iinfo(dtype), []
    weights = [
        g.given(g.random.integers(limits.min, limits.max, (ways, n, 4 * size)).astype(dtype))
        for n in (width, size)
    ]
    for _ in weights:
        shape = (ways, 4 * size) if by_column else (ways,)
        parameters.append(g.setting(g.random.uniform(0.002, 0.01, shape), "float32"))
        parameters.append(g.setting(np.full(shape, 120 * (dtype == "uint8")), dtype))
    lengths = g.given(np.int32(g.integers(batch, 1, steps))) if g.chance(0.3) else None
    inputs = [g.plain((steps, batch, width)), *weights, maybe(g, ways, 8 * size), lengths]
    inputs += [maybe(g, ways, batch, size), maybe(g, ways, batch, size), maybe(g, ways, 3 * size)]
    options = {"direction": direction, "hidden_size": size, "input_forget": g.pick(0, 0, 1)}
    g.add(op, *inputs, *parameters, outputs=3, domain=MICROSOFT, slack=SLACK, **options)


def random_bytes(g, *shape):
    return g.given(g.random.integers(0, 256, shape, np.uint8), 1)


@recipe(Kind.SUMS, "MatMulNBits")
def matmul_n_bits(g, op):
    bits, block = g.pick(4, 4, 8, 2), g.pick(16, 32, 128)
    depth, columns = g.pick(block, 3 * block, 40, 100), g.size()
    blocks = -(-depth // block)
    inputs = [g.plain((*g.shape(g.integer(1, 2)), depth)[-3:])]
    inputs += [random_bytes(g, columns, blocks, block * bits // 8), g.plain((columns, blocks))]
    zeros = [None, random_bytes(g, columns, -(-blocks * bits // 8))]
    if bits == 4:
        zeros.append(g.plain((columns, blocks), scale=8))
    inputs += [g.pick(*zeros), None, maybe(g, columns)]
    options = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    if level := g.pick(None, 4):
        # Shaken, it would round otherwise, and the allowance would be whole steps.
        g.settings.add(inputs[0])
    g.add(op, *inputs, accuracy_level=level, domain=MICROSOFT, **options)


@recipe(Kind.ROUNDS, "GatherBlockQuantized")
def gather_block_quantized(g, op):
    bits, rows, blocks = g.pick(4, 8), g.size(), g.integer(1, 3)
    inputs = [random_bytes(g, rows, blocks * 2 * bits)]
    inputs += [g.given(g.random.integers(-rows, rows, g.shape(2)[:1])), g.plain((rows, blocks))]
    inputs.append(g.pick(None, random_bytes(g, rows, -(-blocks * bits // 8))))
    g.add(op, *inputs, bits=bits, block_size=16, domain=MICROSOFT)


@recipe(Kind.STEPS, "QLinearSoftmax")
def linear_softmax(g, op):
    x = g.data(op, range(1, 4), BYTES)
    scale = g.setting(g.pick(1 / 256, 1 / 255), "float32")
    result = scale, g.setting(np.iinfo(x.dtype).min, x.dtype)
    options = {"opset": g.pick(11, 13), "axis": g.pick(None, g.axis(x.rank))}
    # ONNX Runtime wraps a signed result of 128 around, and its table overflows for one element.
    if (x.dtype == "int8" and scale.array < 1 / 255.5) or min(x.shape) < 2:
        raise Rejected
    g.add(op, x, *scale_and_zero(g, x.dtype), *result, domain=MICROSOFT, **options)


@recipe(Kind.STEPS, "QLinearWhere")
def linear_where(g, op):
    x = g.data(op, range(1, 4), BYTES)
    inputs = [g.fresh(x.shape, "bool"), x, *scale_and_zero(g, x.dtype)]
    inputs += [g.broadcast_to(x.shape, x.dtype), *scale_and_zero(g, x.dtype)]
    g.add(op, *inputs, *scale_and_zero(g, x.dtype), domain=MICROSOFT)


@recipe(Kind.STEPS, "NhwcMaxPool NhwcQLinearConv NhwcQLinearGlobalAveragePool")
def channels_last(g, name):
    first, weight, options, _ = product_operands(g, "Conv")
    options.pop("ceil_mode", None)
    x = g.given(np.moveaxis(first.array, 1, -1).copy())
    if name == "NhwcMaxPool":
        g.kind = Kind.MOVES
        g.add(name, x, kernel_shape=options["kernel_shape"], domain=MICROSOFT)
        return
    inputs = [x, *scale_and_zero(g, x.dtype)]
    if name == "NhwcQLinearConv":
        g.stored.add(weight)
        inputs += [weight, g.setting(0.01, "float32"), g.setting(0, weight.dtype)]
    else:
        options = {}
    inputs += scale_and_zero(g, x.dtype)
    g.add(name.removeprefix("Nhwc"), *inputs, channels_last=1, domain=MICROSOFT, **options)


def key_mask(g, batch, total):
    lengths = g.random.integers(1, total + 1, batch, np.int32)
    mask = g.pick(None, lengths, (np.arange(total) < lengths[:, None]).astype(np.int32))
    return None if mask is None else g.given(mask)


@recipe(Kind.SUMS, "QAttention")
def microsoft_attention(g, op):
    batch, heads, length, width, past = *g.integers(4, 1, 4), g.pick(0, 0, 3)
    stored = g.plain((2, batch, heads, past, width)) if past else None
    bias, mask = g.plain((3 * heads * width,)), key_mask(g, batch, past + length)
    if op == "QAttention":
        weight, scale, zero = byte_weights(g, 5, 3 * heads * width)
        x_scale, x_zero = scale_and_zero(g, "uint8", size=0.02)
        x = g.fresh((batch, length, 5), "uint8")
        inputs = [x, weight, bias, x_scale, scale, mask, x_zero, zero, stored]
    else:
        inputs = [g.plain((batch, length, 5)), g.plain((5, 3 * heads * width)), bias, mask, stored]
        inputs.append(None if past else maybe(g, batch, heads, length, length))
    options = {"num_heads": heads, "scale": g.pick(None, 0.3), "unidirectional": g.flag()}
    g.add(op, *inputs, outputs=1 + bool(past), domain=MICROSOFT, slack=SLACK, **options)


@recipe(Kind.SUMS, "MultiHeadAttention")
def multi_head_attention(g, op):
    batch, heads, length, width, past = *g.integers(4, 1, 4), g.pick(0, 0, 3)
    is_causal = g.flag()
    keys = length if is_causal or past else g.integer(1, 5)
    inputs = [g.plain((batch, n, heads * width)) for n in (length, keys, keys)]
    inputs += [maybe(g, 3 * heads * width), key_mask(g, batch, past + keys)]
    inputs.append(maybe(g, batch, heads, length, past + keys))
    if past:
        inputs += [g.plain((batch, heads, past, width)) for _ in range(2)]
    elif not is_causal and g.chance(0.3):
        inputs[1:4] = [*(g.plain((batch, heads, keys, width)) for _ in range(2)), None]
    options = {"num_heads": heads, "scale": g.pick(None, 0.3), "unidirectional": is_causal}
    g.add(op, *inputs, outputs=3 if past else 1, domain=MICROSOFT, slack=SLACK, **options)


def rotary_tables(g, half):
    angles = g.random.uniform(0, 7, (12, half))
    return [g.given(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]


def microsoft_rotary_embedding(g, op):
    batch, heads, length, half = g.integers(4, 1, 4)
    options, width = {"interleaved": g.flag()}, 2 * half
    if g.chance(0.3):
        options |= {"rotary_embedding_dim": width, "num_heads": heads}
        width += 2
    x = g.plain(g.pick((batch, heads, length, width), (batch, length, heads * width)))
    positions = g.given(g.random.integers(0, 8, g.pick((batch, length), (1,))))
    g.add(op, x, positions, *rotary_tables(g, half), domain=MICROSOFT, **options)


@recipe(Kind.SUMS, "GroupQueryAttention")
def group_query_attention(g, op):
    groups, width, past, length = g.integer(1, 2), 16, g.pick(0, 2, 5), g.pick(1, 1, 3)
    heads, batch = groups * g.integer(1, 3), 1 if past and length > 1 else g.integer(1, 3)
    inputs = [g.plain((batch, length, n * width)) for n in (heads, groups, groups)]
    if g.chance(0.3):
        inputs = [g.plain((batch, length, (heads + 2 * groups) * width)), None, None]
    # A cache may have room to spare, and its sequences may differ in length.
    stored = past + g.pick(0, 0, 4)
    inputs += [g.plain((batch, groups, stored, width)) if stored else None for _ in range(2)]
    lengths = [past + length, *(g.integer(0, past) + length for _ in range(batch - 1))]
    reach = g.pick(None, None, 2)
    if not past and not reach:
        # A first prompt may end in padding. ONNX Runtime's kernels differ on its windows.
        lengths = g.integers(batch, 1, length)
    inputs += [
        g.setting(np.array(lengths) - 1, "int32", 0.3),
        g.setting(past + length, "int32", 0.3),
    ]
    options = {"num_heads": heads, "kv_num_heads": groups, "do_rotary": g.flag()}
    inputs += rotary_tables(g, 8) if options["do_rotary"] else [None, None]
    positions = g.random.integers(0, 5, (batch, 1)) + np.arange(length)
    inputs.append(g.given(positions) if g.chance(0.3) else None)
    inputs += [g.pick(None, maybe(g, batch, heads, length, past + length)), maybe(g, heads)]
    options |= {"rotary_interleaved": g.flag(), "local_window_size": reach}
    options |= {"softcap": g.pick(None, None, 2.0), "smooth_softmax": g.pick(None, None, 1)}
    g.add(op, *inputs, outputs=3, scale=g.pick(None, 0.3), domain=MICROSOFT, slack=SLACK, **options)
