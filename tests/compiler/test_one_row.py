"""A product whose number of rows is free has loops of its own for one row."""

import numpy as np
import pytest
from aot import loaded_ahead_of_time
from helpers import model_of, normal, run_model

from deploykit.profile.lookup import load_profile

# The columns fill no whole number of joined panels, and the long sum is cut into slices.
BODY = """
    product = MatMul(x, w)  y_float = Add(product, bias)
    codes, scale, zero = DynamicQuantizeLinear(x)  y_sums = MatMulInteger(codes, bytes, zero)
    y_bytes = QLinearMatMul(codes, s, c, bytes, s, signed_zero, t, c)
"""


@pytest.mark.parametrize("profile", ["host", "pi-3"])
def test_a_row_alone_gives_the_bits_that_it_gives_among_others(profile):
    # Every row has the same range, and so the same dynamic scale.
    x = normal(1, 9, 410).clip(-2, 2)
    stored = {"w": normal(410, 75), "bias": normal(75)}
    stored |= {"bytes": (normal(410, 75) * 40).clip(-128, 127).astype(np.int8)}
    # Filters of zeros, which the layer from bytes to bytes skips.
    stored["bytes"][:, 1::2] = 0
    stored |= {"s": np.float32(1), "t": np.float32(2048)}
    stored |= {"c": np.uint8(121), "signed_zero": np.int8(0)}
    model = model_of(BODY, {"x": x}, 21, [("x", 0, "batch"), ("x", 1, "length")], **stored)
    (many, expected), (one, _) = run_model(profile, model, {"x": x}, {"x": x[:, 4:5]}, threads=2)
    for name, wanted in expected.items():
        np.testing.assert_allclose(many[name], wanted, 0, 1e-4, err_msg=name)
        np.testing.assert_array_equal(one[name], many[name][:, 4:5], name, strict=True)


def test_without_vectors_each_count_of_rows_gives_the_same_bits():
    """Too few for a tile, a last tile that moves back, and several even blocks."""
    x, stored = normal(300, 410), {"w": normal(410, 23), "bias": normal(23)}
    body = "product = MatMul(x, w) y = Add(product, bias)"
    model = model_of(body, {"x": x}, symbolic=[("x", 0, "rows")], **stored)
    bounds = {"x": x.shape}
    with loaded_ahead_of_time(
        load_profile("powerpc"), model, {"x": x}, max_shapes=bounds
    ) as loaded:
        many = loaded.run({"x": x})["y"]
        np.testing.assert_allclose(many, x.astype(float) @ stored["w"] + stored["bias"], 0, 1e-4)
        for rows in (*range(20), 131):
            found = loaded.run({"x": x[7 : 7 + rows]})["y"]
            np.testing.assert_array_equal(found, many[7 : 7 + rows], strict=True)
