import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from deploykit.data.noise import ChannelNoise
from deploykit.workflows.judging.comparison import (
    Tolerance,
    compare,
    compare_within_noise,
    severity,
)

NAN, INF = np.nan, np.inf


def by_default(actual, expected, dtype="float32"):
    actual, expected = np.array(actual, dtype), np.array(expected, dtype)
    return compare(("a", "b"), actual, expected, *Tolerance().resolve(expected, None))


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        ([1.00001, 0], [1, 1e-7], True),
        ([1.001], [1], False),
        ([0, 0], [1e-9, 2e-9], False),
        ([1e6, 2e6 + 10], [1e6, 2e6], True),
        ([-1e9, 0.6], [-1e9, 0.5], False),
        ([NAN, 1], [1, 1], False),
        ([1, 1], [NAN, 1], False),
        ([NAN, 1, INF], [NAN, 1, INF], True),
        ([-INF], [INF], False),
        ([3e38], [INF], False),
    ],
)
def test_default_rule(actual, expected, passed):
    assert by_default(actual, expected).passed == passed


def test_tolerance_follows_the_dtype():
    assert by_default([1.002], [1], "float16").passed
    assert not by_default([1 + 1e-7], [1], "float64").passed
    assert not by_default([2**62 + 1], [2**62], "int64").passed
    assert by_default([-128], [127], "int8").max_abs_error == 255


@given(*[arrays("float32", 8, elements=st.floats(-1e6, 1e6, width=32))] * 2)
def test_the_needed_tolerance_is_the_least_that_passes(actual, expected):
    needed = compare(("a", "b"), actual, expected, 1e-4, 0).atol_needed
    assert compare(("a", "b"), actual, expected, 1e-4, needed).passed
    assert not needed or not compare(("a", "b"), actual, expected, 1e-4, needed * 0.99).passed


@pytest.mark.parametrize("drift", [(), (0.4,)], ids=["not recorded", "recorded"])
def test_noise_does_not_excuse_a_channel_that_is_off_in_every_row(drift):
    expected = np.full((64, 96), 100, np.uint8)
    actual = expected + np.random.default_rng(0).integers(-1, 2, expected.shape).astype(np.uint8)
    noise = ChannelNoise(rms=0.8, largest=3, drift=drift)
    assert compare_within_noise(("a", "b"), actual, expected, (0, 0), noise).passed
    actual[:, 7] += 4
    assert "channel 7" in compare_within_noise(("a", "b"), actual, expected, (0, 0), noise).problem


def test_a_kernel_s_rare_flips_are_not_all_in_one_channel():
    expected = np.arange(8 * 2000).reshape(8, 2000).astype(np.uint8) // 2
    scattered, aligned = expected.copy(), expected.copy()
    scattered[range(8), range(8)] += 4
    aligned[:, 7] += 4
    assert severity(scattered, expected, "float32", True) == 0
    assert severity(aligned, expected, "float32", True) > 1


def test_an_allowance_is_for_its_own_element():
    expected, allowance = np.array([1, 1], "f"), np.array([0.5, 0], "f")
    for actual, passed in (
        ([1.4, 1], True),
        ([1, 1.4], False),
        ([1.6, 1], False),
        ([NAN, 1], False),
    ):
        found = compare(("a", "b"), np.array(actual, "f"), expected, 1e-4, 1e-5, allowance)
        assert found.passed == passed
