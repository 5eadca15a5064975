"""Each kernel family on the architectures for which no other test builds a runtime."""

import numpy as np
import pytest
from aot import run_ahead_of_time
from helpers import DIGITS, assert_computes, model_of, normal, outputs_of

import deploykit
from deploykit.profile.lookup import load_profile

BODY = """
    winograd = Conv<pads=[1, 1, 1, 1]>(x, w) relu = Relu(winograd)
    depthwise = Conv<group=32, strides=[2, 2]>(relu, d)
    pool = MaxPool<kernel_shape=[2, 2]>(depthwise)
    q = QuantizeLinear(pool, scale) bytes = DequantizeLinear(q, scale)
    f = DequantizeLinear(i, scale)
    integer = Conv(bytes, f) rows = Reshape(integer, shape)
    steps = RNN<hidden_size=5>(rows, u, r) half = Cast<to=10>(steps) back = Cast<to=1>(half)
    y = Softmax(back)
"""


@pytest.mark.parametrize("name", ["aarch64_be", "powerpc64", "riscv64"])
def test_every_family(name):
    # Whole numbers, so that no rounding of a sum decides a quantized value.
    x = normal(1, 32, 12, 12).round()
    weights = {"w": normal(32, 32, 3, 3).round(), "d": normal(32, 1, 3, 3).round()}
    weights |= {"i": (normal(7, 32, 1, 1) * 3).astype(np.int8), "scale": np.float32(1)}
    weights |= {"u": normal(1, 5, 16) / 4000, "r": normal(1, 5, 5) / 3, "shape": [7, 1, 16]}
    actual, expected = run_ahead_of_time(load_profile(name), model_of(BODY, {"x": x}, **weights), x)
    assert expected.std() > 0.05
    # One step of float16.
    np.testing.assert_allclose(actual, expected, 1e-3)


def test_stores_that_llvm_merges_wrongly_on_arm():
    body = "a = Transpose<perm=[1,2,3,0]>(x) b = Transpose<perm=[1,2,0,3]>(z) y = MatMul(a, b)"
    assert_computes("armeb", body, {"x": normal(3, 2, 2, 6), "z": normal(3, 2, 2, 9)})


def test_a_cpu_that_is_only_named_gets_its_vector_unit(tmp_path):
    """As `probe` writes it, with no list of features."""
    (tmp_path / "a7.yaml").write_text("{triple: armeb-linux-musleabi, cpu: cortex-a7}")
    (tmp_path / "neon.yaml").write_text("{extends: armeb, cpu: cortex-a7, features: [+neon]}")
    named, shipped = (
        deploykit.verify(DIGITS, profile=tmp_path / name, instructions=True)
        for name in ("a7.yaml", "neon.yaml")
    )
    assert named.passed
    assert named.instructions < 1.1 * shipped.instructions


def test_a_float16_that_is_stored_far_from_its_base_spares_its_neighbour():
    x = normal(4096)
    y = outputs_of("s390x-z14", "y = Cast<to=10>(x)", {"x": x})["y"]
    np.testing.assert_array_equal(y, x.astype(np.float16), strict=True)
