"""Averages of windows so large that one running total in float32 would drift."""

import numpy as np
from helpers import model_of, normal, run_model


def test_they_round_little_and_keep_their_geometry():
    inputs = {"x": normal(1, 3, 41, 30), "flat": np.full((1, 2, 128, 128), 0.1, np.float32)}
    window = "kernel_shape = [20, 15], strides = [7, 4]"
    body = f"""
        y_whole = AveragePool<kernel_shape = [128, 128]>(flat)
        y_same = AveragePool<{window}, auto_pad = "SAME_UPPER">(x)
        y_padded = AveragePool<{window}, pads = [3, 0, 1, 5], count_include_pad = 1>(x)
        y_ceiling = AveragePool<{window}, pads = [1, 2, 0, 0], ceil_mode = 1>(x)
    """
    ((outputs, expected),) = run_model("host", model_of(body, inputs), inputs)
    np.testing.assert_allclose(outputs.pop("y_whole"), 0.1, rtol=5e-6)
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-6)


def test_a_mean_with_channels_last_is_summed_a_row_at_a_time():
    """In one running total, these 4,096 terms are off by 4e-5."""
    inputs = {"x": np.full((1, 64, 64, 16), 0.1, np.float32)}
    body = """
        image = Transpose<perm = [0, 3, 1, 2]>(x)
        y_pool = AveragePool<kernel_shape = [64, 64]>(image)  y_global = GlobalAveragePool(image)
    """
    ((outputs, _),) = run_model("host", model_of(body, inputs), inputs)
    for array in outputs.values():
        np.testing.assert_allclose(array, 0.1, rtol=5e-6)
