"""Elementwise loops merge contiguous axes. Broadcasts and axes of 1 must not mislead them."""

import itertools

import numpy as np
from helpers import assert_matches, model_of


def test_every_broadcast_of_every_shape_with_axes_of_one():
    random, inputs, nodes = np.random.default_rng(0), {}, []
    shapes = list(itertools.product((1, 2), (1, 5), (1, 3)))
    for number, shape in enumerate(shapes):
        inputs[f"x{number}"] = random.integers(-99, 99, shape, np.int32)
    for a, b in itertools.combinations_with_replacement(range(len(shapes)), 2):
        nodes.append(f"d{a}_{b} = Sub(x{a}, x{b})  y{a}_{b} = Mul(d{a}_{b}, x{b})")
    # Kernels that index an axis of length 1 by 0, and not by its variable.
    nodes.append("s = ReduceSum(x7, last)  t = Mul(s, s)  ya = Gather(table, t)")
    nodes.append("u = Unsqueeze(x7, last)  yb = Neg(u)")
    inputs["x7"] //= 20
    table = random.integers(-99, 99, 300, np.int32)
    assert_matches(
        "host", model_of(" ".join(nodes), inputs, last=np.array([-1]), table=table), inputs
    )
