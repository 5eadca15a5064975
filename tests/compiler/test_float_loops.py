"""The float loops that are written in assembly, on each family of cores, over seeded geometry."""

import itertools

import numpy as np
import pytest
from float_layers import SEEDS, assert_verifies, layers_of
from helpers import model_of, normal

from deploykit.compiler.kernels.gemm.instructions import instructions_for
from deploykit.compiler.kernels.gemm.pipelined import PipelinedLoop
from deploykit.compiler.pipeline import lower
from deploykit.compiler.target import Cpu
from deploykit.frontend.preparation import split_model
from deploykit.profile.lookup import load_profile

CORES = ["pi-3", "rk3566", "aarch64_be", "armeb"]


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
