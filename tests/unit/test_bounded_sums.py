"""The weights that let a kernel keep narrow sums, and the lists of what they had in excess."""

import numpy as np
import pytest

from deploykit.frontend.bounded_sums import (
    LANE_SHIFT,
    STEP_SHIFT,
    UNBOUNDED,
    bound_sums,
    split_excess,
)


@pytest.mark.parametrize(
    ("weights", "excess"),
    [
        ([127, -128, 0, 0], [0, 0, 0, 0]),
        ([127, -128, 0, 1], [0, -1, 0, 0]),
        ([-128] * 4, [0, -1, -128, -128]),
        ([127] * 4, [0, 0, 126, 127]),
    ],
)
def test_only_a_set_past_the_limit_gives_way(weights, excess):
    _, found = split_excess(np.int8(weights)[:, None], count=4, spacing=1, limit=255)
    assert found.ravel().tolist() == excess


def test_a_panel_and_its_list_add_up_to_the_weights():
    weights = np.random.default_rng(0).normal(0, 45, (70, 10)).clip(-128, 127).astype(np.int8)
    weights[:, 0] = -128
    bounded, lists = bound_sums(weights, width=4, groups=1, count=4, spacing=8, limit=255, room=20)
    assert lists[0].tolist() == [UNBOUNDED] + [0] * 20
    np.testing.assert_array_equal(bounded[:, :4], weights[:, :4])
    # The last panel overlaps the one before.
    for panel, first in [(1, 4), (2, 6)]:
        own = bounded[:, 4 * panel : 4 * panel + 4].astype(int)
        assert np.abs(own[:64]).reshape(2, 4, 8, 4).sum(axis=1).max() == 255
        entries = lists[panel, 1 : 1 + lists[panel, 0]]
        own[entries >> STEP_SHIFT, entries >> LANE_SHIFT & 63] += entries.astype(np.int8)
        np.testing.assert_array_equal(own, weights[:, first : first + 4])
