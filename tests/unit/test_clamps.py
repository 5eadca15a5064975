"""A lower bound that a ReLU makes needless is dropped, and nothing else."""

import numpy as np
from helpers import assert_matches, model_of

from deploykit.compiler.graph.passes import run_passes


def test_only_a_negative_bound_that_nothing_else_sees_is_dropped():
    body = """
        a = Clip(x, low, high)  ya = Relu(a)
        b = Clip(x, one, high)  yb = Relu(b)
        yc = Clip(x, low, high)  yd = Relu(yc)
    """
    x = np.float32([-np.inf, -3, -0.5, 0.5, 7, np.inf, np.nan])
    high = np.finfo(np.float32).max
    model = model_of(body, {"x": x}, low=-high, one=np.float32(1), high=high)
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
    clips = [node for node in run_passes(model).graph.node if node.op_type == "Clip"]
    assert [node.input[1] for node in clips] == ["", "one", "low"]
    assert_matches("armeb", model, {"x": x})
