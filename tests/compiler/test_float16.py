"""float16 on ARMv8.2: it is computed as it is, and verify allows for that rounding and no more."""

import numpy as np
import pytest
from float_layers import SEEDS, assert_verifies, layers_of
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler.kernels.gemm.pipelined import PipelinedLoop, _lines_of
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.pipeline import lower
from deploykit.frontend.half_sums import errors_of_sum
from deploykit.frontend.preparation import split_model
from deploykit.profile.lookup import load_profile

BOARD = "pi-5"


def halves(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float16)


def chain(layers, width=160):
    """So deep that its rounding passes the plain tolerance."""
    inputs = {"x": halves(24, width)}
    names = ["x", *(f"v{i}" for i in range(layers - 1)), "y"]
    body = " ".join(f"{names[i + 1]} = MatMul({names[i]}, w)" for i in range(layers))
    rotation = np.linalg.qr(normal(width, width))[0].astype(np.float16)
    return model_of(body, inputs, w=rotation), inputs


@pytest.mark.parametrize("seed", SEEDS)
def test_the_loops_agree_with_their_twin_and_the_reference(tmp_path, seed):
    assert_verifies(tmp_path, "rk3566", *layers_of([seed, 16], np.float16))


@pytest.mark.parametrize(
    ("profile", "disabled", "is_kept"),
    [(BOARD, (), True), (BOARD, ("Float16",), False), ("pi-4", (), False)],
)
def test_only_a_core_with_the_instructions_sums_in_float16(profile, disabled, is_kept):
    graph, _ = split_model(chain(1)[0], {})
    program = lower(graph, load_profile(profile), Optimisations(frozenset(disabled)))
    assert ("float32" not in program.module.script()) == is_kept


@pytest.mark.parametrize("terms", [9, 128, 1024])
@pytest.mark.parametrize("mean", [0, 1])
def test_the_measure_is_just_above_the_errors_of_real_sums(terms, mean):
    products = normal(terms, 2000).astype(np.float64) + mean
    total = np.zeros(2000, np.float16)
    for part in np.array_split(products, -(-terms // 128)):
        running = np.zeros(2000, np.float16)
        for product in part:
            running = (running + product).astype(np.float16)
        total += running
    exact, errors = products.sum(0), errors_of_sum(terms)
    variance = errors.of_terms**2 * np.square(products).sum(0) + np.square(errors.of_total * exact)
    assert 0.4 < np.sqrt(np.square(total - exact).mean() / variance.mean()) < 1


def test_verify_allows_for_the_sums(tmp_path):
    result = assert_verifies(tmp_path, BOARD, *chain(8))
    assert any("computes in float16" in note and "each kernel" in note for note in result.notes)


def test_winograd_s_sums_are_within_the_allowance(tmp_path):
    inputs = {"x": halves(1, 200, 8, 8)}
    body = "c = Conv<pads=[1, 1, 1, 1]>(x, w, b) y = Relu(c)"
    model = model_of(body, inputs, w=halves(16, 200, 3, 3) / 40, b=halves(16))
    assert_verifies(tmp_path, BOARD, model, inputs)


def test_verify_still_fails_a_kernel_that_loses_one_product(tmp_path, monkeypatch):
    """One of the 160 terms, in one register of the tile."""

    def lines(loop, right=PipelinedLoop.lines):
        found = right(loop)
        del found[max(i for i, line in enumerate(found) if line.startswith("fmla"))]
        return found

    monkeypatch.setattr(PipelinedLoop, "lines", lines)
    _lines_of.cache_clear()
    model, inputs = chain(3)
    result = deploykit.verify(
        saved(model, tmp_path / "m.onnx"), profile=BOARD, inputs=inputs, aot=True
    )
    assert not result.passed
    assert result.diagnosis.cause == "wrong kernel"
