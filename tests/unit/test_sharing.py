"""A quantized product's tasks divide evenly among four threads."""

import pytest

from deploykit.compiler.kernels.quantized.sharing import Costs, Split, choose_split

COSTS = Costs(staging=300, panel=40, tile=2500)


@pytest.mark.parametrize(
    ("tiles", "panels", "fewest"), [(9, 16, 1), (36, 8, 3), (576, 2, 37), (13, 32, 2), (1, 64, 1)]
)
def test_no_thread_gets_much_more_than_a_quarter(tiles, panels, fewest):
    split = choose_split(1, tiles, panels, range(fewest, tiles + 1), COSTS)

    def lengths(total, parts):
        return [len(range(part, total, parts)) for part in range(parts)]

    tasks = [r * c for r in lengths(tiles, split.blocks) for c in lengths(panels, split.shares)]
    assert sum(tasks) == tiles * panels and split.blocks >= fewest
    for count in lengths(len(tasks), 4):
        assert sum(tasks[:count]) <= 1.08 * tiles * panels / 4
        del tasks[:count]


def test_one_core_does_not_pay_for_staging_rows_again():
    costly = Costs(staging=5000, panel=40, tile=2500)
    assert choose_split(1, 6, 4, range(2, 3), costly) == Split(2, 1)
