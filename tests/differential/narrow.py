"""Recipes for types of 8 bits or fewer, which only weights and values inside a graph can have."""

import ml_dtypes
import numpy as np
import onnx

from deploykit.frontend.graphs import element_type
from differential.graph import MICROSOFT
from differential.oracle import Kind, Rejected
from differential.recipes import has_nan, is_finite, recipe

INTEGERS = ["int4", "uint4"]
FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


class Nodes:
    """Several nodes as one step, since the values between them are no plain tensors."""

    def __init__(self, g):
        if g.opset < 21:
            raise Rejected
        self._g, self._result, self._nodes, self._inputs = g, g.result(), [], []

    def add(self, op_type, *inputs, **attributes):
        self._inputs += [given for given in inputs if not isinstance(given, str)]
        names = [given if isinstance(given, str) else given.name for given in inputs]
        made = f"{self._result.name}_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(op_type, names, [made], **attributes))
        return made

    def stored(self, shape, dtype, zeros=False):
        if dtype in INTEGERS:
            limits = ml_dtypes.iinfo(dtype)
            values = self._g.random.integers(limits.min, limits.max + 1, shape)
        else:
            values = self._g.random.standard_normal(shape) * 10 * (not zeros)
        array = np.asarray(values + 0).astype(dtype)
        return self.add("Constant", value=onnx.numpy_helper.from_array(array))

    def finish(self):
        self._nodes[-1].output[0] = self._result.name
        self._g.add_step(self._nodes, self._inputs, [self._result])


@recipe(Kind.SUMS, "NarrowWeights")
def narrow_weights(g, _):
    nodes, dtype = Nodes(g), g.pick(*INTEGERS * 3, *FLOATS)
    shape, axis, block = [g.pick(3, 16, 33), g.size()], g.flag(), None
    scales = g.pick((), (shape[axis],))
    if dtype in INTEGERS and g.chance():
        block, scales = g.pick(3, 16), list(shape)
        scales[axis] = -(-shape[axis] // block)
    inputs = [nodes.stored(shape, dtype), g.plain(scales)]
    if g.chance():
        inputs.append(nodes.stored(scales, dtype, zeros=True))
    weights = nodes.add("DequantizeLinear", *inputs, axis=axis, block_size=block)
    if g.chance(0.7):
        nodes.add("MatMul", g.plain((*g.integers(g.integer(0, 2), 1, 5), shape[0])), weights)
    nodes.finish()


@recipe(Kind.ROUNDS, "NarrowTable")
def narrow_table(g, _):
    nodes, dtype, rows, width = Nodes(g), g.pick(*INTEGERS), g.size(), g.pick(16, 35, 48)
    blocks = rows, -(-width // 16)
    inputs = [nodes.stored((rows, width), dtype), g.given(g.random.integers(0, rows, 4))]
    inputs += [g.plain(blocks), *[nodes.stored(blocks, dtype)][: g.flag()]]
    nodes.add("GatherBlockQuantized", *inputs, block_size=16, domain=MICROSOFT)
    nodes.finish()


@recipe(Kind.JUMPS, "NarrowRoundTrip")
def round_trip(g, _):
    nodes, dtype = Nodes(g), g.pick(*INTEGERS, *FLOATS)
    x = g.data("Cast", range(1, 4), ["float32"])
    if dtype in FLOATS and g.chance():
        if np.isinf(x.array).any() and g.opset < 24:
            raise Rejected("what infinity becomes changed in operator set 24")
        narrow = nodes.add("Cast", x, to=element_type(dtype), saturate=g.flag())
        nodes.add("Cast", narrow, to=element_type("float32"))
    else:
        if has_nan(x) or not is_finite(x) or np.abs(x.array).max(initial=0) > 2**24:
            raise Rejected("ONNX Runtime converts to an integer before it clamps")
        scale, zero = g.setting(g.pick(0.5, 0.03), "float32"), nodes.stored((), dtype, zeros=True)
        nodes.add("DequantizeLinear", nodes.add("QuantizeLinear", x, scale, zero), scale, zero)
    nodes.finish()
