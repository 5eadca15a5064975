"""Recipes for matmuls, recurrent layers, attention and transforms."""

import numpy as np

from differential.fused import microsoft_attention, microsoft_rotary_embedding
from differential.oracle import Kind, Rejected
from differential.recipes import is_finite, recipe

_EQUATIONS = """
    ij,jk->ik ij,kj bij,bjk->bik bhid,bhjd->bhij ii->i ii ij->ji ij-> i,j->ij i,i ...ij,...jk
    b...i,i->b... ij,jk,kl->il iij->j abc,cd->dab ij,ij->i aB,Bc ...ii->...i ij,k->i
"""
_ACTIVATIONS = "Relu Tanh Sigmoid Affine LeakyRelu ScaledTanh HardSigmoid Elu Softsign Softplus"


@recipe(Kind.SUMS, "MatMul")
def matmul(g, op):
    x = g.data(op, range(1, 5))
    batch = [g.pick(size, 1) for size in x.shape[:-2]][g.integer(0, 2) :]
    shape = g.pick(x.shape[-1:], *[(*batch, x.shape[-1], g.size())] * 4)
    g.add(op, x, g.beside(shape, x.dtype))


@recipe(Kind.SUMS, "Gemm")
def gemm(g, op):
    x, flips = g.data(op, [2]), {"transA": g.flag(), "transB": g.flag()}
    rows, depth = x.shape[::-1] if flips["transA"] else x.shape
    columns = g.size()
    right = g.beside((columns, depth) if flips["transB"] else (depth, columns), x.dtype)
    bias = g.broadcast_to((rows, columns), x.dtype) if g.opset < 11 or g.chance(0.7) else None
    g.add(op, x, right, bias, alpha=g.pick(None, 0.001, -2.0), beta=g.pick(None, 0.0, 0.5), **flips)


@recipe(Kind.SUMS, "Einsum")
def einsum(g, op):
    equation, dtype = g.pick(*_EQUATIONS.split()), g.pick("float32", "float16", "float64", "int32")
    sizes = {label: g.integer(1, 5) for label in sorted(set(equation))}
    terms = equation.partition("->")[0].replace("...", ".-").split(",")
    inputs = [g.beside([sizes.get(label, 2) for label in term], dtype) for term in terms]
    if not is_finite(*inputs):
        raise Rejected("with an infinity, the result depends on the order of the sums")
    g.add(op, *inputs, equation=equation)


@recipe(Kind.SUMS, "GRU LSTM RNN")
def recurrent(g, op):
    dtype = g.pick("float32", "float32", "float16")
    steps, batch, width, size = (*g.integers(3, 1, 4), g.pick(1, 3, 8, 19))
    direction = g.pick("forward", "reverse", "bidirectional")
    ways = 2 if direction == "bidirectional" else 1
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]

    def plain(*shape):
        return g.plain(shape, dtype, 1 / 3)

    def maybe(*shape):
        return plain(*shape) if g.chance() else None

    inputs = [plain(steps, batch, width), plain(ways, gates * size, width)]
    inputs += [plain(ways, gates * size, size), maybe(ways, 2 * gates * size)]
    inputs.append(g.given(np.int32(g.integers(batch, 1, steps))) if g.chance(0.3) else None)
    inputs.append(maybe(ways, batch, size))
    if op == "LSTM":
        inputs += [maybe(ways, batch, size), maybe(ways, 3 * size)]
    options = {"direction": direction, "hidden_size": size, "clip": g.pick(None, None, 0.7)}
    options |= {"linear_before_reset": g.flag(), "input_forget": g.pick(0, 0, 1)}
    if g.chance():
        options["activations"] = [g.pick(*_ACTIVATIONS.split()) for _ in range(ways * functions)]
        # For an RNN, ONNX Runtime takes one of each for each direction, whatever the function.
        for name in ("activation_alpha", "activation_beta"):
            options[name] = [0.3] * ways if op == "RNN" else [0.3, 0.6, 0.2, 0.9, 0.4, 0.7]
    # Near 0, ONNX Runtime's tanh is off by a last place of 1 here, as 2 sigmoid(2x) - 1 is.
    # Only with the default functions is there a float64 answer to hold us to.
    slack = 2.0**-23 * any("Tanh" in name for name in options.get("activations", ()))
    g.add(op, *inputs, outputs=3 if op == "LSTM" else 2, slack=slack, **options)


@recipe(Kind.SUMS, "Attention")
def attention(g, op):
    batch, heads, length, width = g.integers(4, 1, 4)

    def plain(*shape):
        return g.plain(shape)

    if g.opset >= 23:
        inputs = [plain(batch, heads, length, 2 * width) for _ in range(3)]
        mask = plain(length, length) if g.chance() else None
        g.add(op, *inputs, mask, is_causal=g.flag(), softcap=g.pick(None, 2.0))
        return
    microsoft_attention(g, op)


@recipe(Kind.SUMS, "RotaryEmbedding")
def rotary_embedding(g, op):
    if g.opset < 23:
        microsoft_rotary_embedding(g, op)
        return
    batch, heads, length, half = g.integers(4, 1, 4)
    x = g.fresh((batch, heads, length, 2 * half), g.pick("float32", "float16"))
    tables = (g.given(g.random.uniform(-1, 1, (9, half)).astype(x.dtype)) for _ in range(2))
    g.add(op, x, *tables, g.given(g.random.integers(0, 9, (batch, length))), interleaved=g.flag())


@recipe(Kind.SUMS, "DFT STFT")
def fourier(g, op):
    length, parts = g.pick(4, 7, 16, 20), g.integer(1, 2)
    x = g.plain((g.integer(1, 2), length, parts))
    onesided = g.flag() if parts == 1 else 0
    if op == "DFT":
        size = g.pick(None, g.setting(g.pick(4, 8, 32), share_stored=1))
        g.add(op, x, size, onesided=onesided, inverse=0 if onesided else g.flag())
    elif parts == 1:
        window = g.given(g.random.random(4).astype(np.float32)) if g.chance() else None
        step, frame = (g.setting(n, share_stored=1) for n in (g.integer(1, 3), 4))
        g.add(op, x, step, window, frame, onesided=onesided)


@recipe(Kind.SUMS, "BlackmanWindow HammingWindow HannWindow")
def window(g, op):
    g.add(op, g.setting(g.integer(3, 20), share_stored=0.6), periodic=g.flag())
