"""Float layers of seeded geometry, for the loops that are written in assembly."""

import os

import numpy as np
from helpers import model_of, normal, saved

import deploykit

SEEDS = range(int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6")) // 6)


def layers_of(seed, dtype=np.float32):
    """Side by side in one model: a grouped convolution, a depthwise one and a long matmul."""
    random = np.random.default_rng(seed)

    def draw(low, high, count=None):
        return random.integers(low, high + 1, count).tolist()

    def window(kernel):
        dilations, pads = draw(1, 2, 2), [draw(0, size // 2) for size in kernel * 2]
        return f"strides={draw(1, 2, 2)}, dilations={dilations}, pads={pads}"

    groups, depth, filters, channels = draw(1, 2), draw(1, 9), draw(1, 21), draw(8, 21)
    dense, depthwise, length = draw(1, 3, 2), draw(2, 4, 2), draw(400, 600)
    inputs = {
        "a": normal(draw(1, 2), groups * depth, *draw(5, 12, 2), dtype=dtype),
        "b": normal(draw(1, 2), channels, *draw(7, 13, 2), dtype=dtype),
        "c": normal(draw(1, 23), length, dtype=dtype),
    }
    body = f"""
        ya = Conv<{window(dense)}, group={groups}>(a, wa, bias)
        d = Conv<{window(depthwise)}, group={channels}>(b, wb) yb = Relu(d)
        yc = MatMul(c, wc)
    """
    weights = {
        "wa": normal(groups * filters, depth, *dense, dtype=dtype),
        "bias": normal(groups * filters, dtype=dtype),
        "wb": normal(channels, 1, *depthwise, dtype=dtype),
        "wc": normal(length, draw(1, 29), dtype=dtype),
    }
    symbolic = [("a", 0, "n"), ("c", 0, "m")] * draw(0, 1)
    return model_of(body, inputs, symbolic=symbolic, **weights), inputs


def assert_verifies(folder, profile, model, inputs):
    bounds = {name: array.shape for name, array in inputs.items()}
    path = saved(model, folder / "m.onnx")
    result = deploykit.verify(path, profile=profile, inputs=inputs, aot=True, max_shapes=bounds)
    assert result.passed, result.summary
    return result
