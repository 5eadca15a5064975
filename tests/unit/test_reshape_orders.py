"""A reshape in the order that memory has must give what ONNX's order gives."""

import itertools

import numpy as np
import pytest
from tvm import tirx

from deploykit.compiler.building.reshaping import orders_for_reshape

SHAPES = [(1, 6, 4), (2, 3, 4), (2, 3, 2, 2), (6, 1, 4), (24,), (4, 6), (2, 12, 1), (1, 2, 3, 1, 4)]


def test_every_order_of_every_pair_of_shapes():
    for source, shape in itertools.product(SHAPES, repeat=2):
        x = np.arange(24).reshape(source)
        for order in itertools.permutations(range(len(source))):
            read, written = orders_for_reshape(source, order, shape)
            memory = x.transpose(read).ravel()
            np.testing.assert_array_equal(memory, x.reshape(shape).transpose(written).ravel())


@pytest.mark.parametrize("batch", [1, 2, tirx.Var("n", "int64")])
def test_channels_stay_last(batch):
    image, last = (batch, 8, 5, 6), (0, 2, 3, 1)
    assert orders_for_reshape(image, last, (batch, 2, 4, 5, 6)) == (last, (0, 3, 4, 1, 2))
    assert orders_for_reshape(image, last, (batch, 8, 30)) == (last, (0, 2, 1))
    assert orders_for_reshape((batch, 8, 30), (0, 2, 1), (batch, 8, 1, 30)) == ((0, 2, 1), last)
