"""The float loops that are written in assembly, on each family of cores, over seeded geometry."""

import itertools
import os

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler.kernels.gemm.instructions import instructions_for
from deploykit.compiler.kernels.gemm.pipelined import PipelinedLoop
from deploykit.compiler.pipeline import lower
from deploykit.compiler.target import Cpu
from deploykit.frontend.preparation import split_model
from deploykit.profile.lookup import load_profile

SEEDS = range(int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6")) // 6)
CORES = ["pi-3", "rk3566", "aarch64_be", "armeb"]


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


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("profile", CORES)
def test_each_family_agrees_with_its_twin_and_the_reference(tmp_path, profile, seed):
    assert_verifies(tmp_path, profile, *layers_of([seed, CORES.index(profile)]))


def test_winograd_s_large_tiles_point_by_point(tmp_path):
    """The cache is so small that a block of tiles overflows it."""
    board = tmp_path / "board.yaml"
    board.write_text("{version: 1, extends: aarch64, caches: {l2_kb: 32}}")
    inputs = {"x": normal(1, 21, 15, 14), "r": normal(1, 19, 15, 14)}
    body = "c = Conv<pads=[1, 1, 1, 1]>(x, w) s = Add(c, r) y = Relu(s)"
    model = model_of(body, inputs, w=normal(19, 21, 3, 3))
    assert packed_shapes(model, board)[0][0] == 36
    assert_verifies(tmp_path, board, model, inputs)


def packed_shapes(model, profile):
    transform = lower(split_model(model, {})[0], load_profile(profile)).description.transform
    return [[d.dim_value for d in x.type.tensor_type.shape.dim] for x in transform.graph.output]


@pytest.mark.parametrize(
    ("side", "channels", "growth"), [(28, 32, 4), (7, 512, 16 / 9), (28, 8, 1), (4, 64, 1)]
)
def test_weights_grow_only_where_that_pays(side, channels, growth):
    inputs, weights = {"x": normal(1, channels, side, side)}, normal(channels, channels, 3, 3)
    model = model_of(
        "y = Conv<pads=[1, 1, 1, 1]>(x, w)", inputs, symbolic=[("x", 0, "n")], w=weights
    )
    (shape,) = packed_shapes(model, "pi-3")
    assert np.prod(shape) / weights.size == pytest.approx(growth, 0.05)


@pytest.mark.parametrize("profile", CORES)
def test_every_tile_rolls_into_a_short_loop(profile):
    instructions = instructions_for(Cpu.of(load_profile(profile)), "float32")
    for mr, vectors in itertools.product(range(1, 11), range(1, 5)):
        if instructions.fits(mr, vectors):
            lines = PipelinedLoop(instructions, mr, vectors, 16, run=41).lines()
            assert sum("mla" in line for line in lines) <= 17 * mr * vectors
