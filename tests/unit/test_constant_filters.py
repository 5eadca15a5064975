"""Filters whose results no input can change are settled, and no others."""

from fractions import Fraction

import numpy as np

from deploykit.frontend.constant_filters import settle_filters
from deploykit.frontend.quantized_weights import fixed_point, pack_columns


def results(filters, bias, multiplier, shift, offset, inputs):
    totals = inputs @ filters.astype(int) + bias
    columns = zip(totals.T, multiplier.tolist(), shift.tolist(), offset.tolist(), strict=True)
    exact = [[round(Fraction(int(x) * m + o, 2**s)) for x in sums] for sums, m, s, o in columns]
    return np.clip(exact, -100, 155)


def test_the_results_stay_the_same_and_the_panel_needs_no_64_bits():
    filters = np.full((50, 6), 127, np.int8)
    scales = np.float32([1e-9, 1e-9, 1e-9, 1e-9, 1e-9, 1e-3])
    # The fifth is so near a tie that the inputs decide.
    bias = np.float32([3.3, -7.8, 900, -900, 2.5, 0.3])
    given = [filters, *fixed_point(scales, bias, 1, 1, 31)]
    settled = settle_filters(filters, np.zeros(6, np.int8), *given[1:], low=-100, high=155)
    assert (settled[0] == 0).all(axis=0).tolist() == [True] * 4 + [False] * 2
    extremes = np.repeat([[-255], [0], [255]], 50, axis=1)
    np.testing.assert_array_equal(results(*settled, extremes), results(*given, extremes))
    (columns,) = pack_columns(*settled[1:], width=2, groups=1, rounding="even", has_offset=1)
    assert columns[:, -1].tolist() == [0, 0, 1]
