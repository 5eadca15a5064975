"""AVX2's PMADDUBSW never saturates, whatever the weights."""

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from integer_layers import Layers

from deploykit.compiler.backends.cpu import CpuBackend
from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.kernels.quantized.tiles.choice import ProductParameters
from deploykit.compiler.microkernels.table import microkernels_for
from deploykit.frontend.paired_weights import UNPAIRED, pack_unsaturated
from deploykit.profile.lookup import load_profile


def lengths_of_lists(weights, room=4):
    return pack_unsaturated(np.int8(weights), 8, 1, room)[1][:, 0].tolist()


def test_only_what_no_pairing_avoids_is_listed():
    at_the_limit = np.full((16, 8), 64)
    assert lengths_of_lists(at_the_limit) == lengths_of_lists(-at_the_limit) == [0]
    at_the_limit[5, 3] = 65
    assert lengths_of_lists(at_the_limit) == lengths_of_lists(-at_the_limit) == [1]
    assert lengths_of_lists(np.repeat([[127] * 8, [-128] * 8], 8, axis=0)) == [0]
    assert lengths_of_lists(np.full((16, 8), 127)) == [UNPAIRED]


def layers_around_the_limit():
    """Their first and last rows of inputs are all 0 and all 255."""
    layers = Layers(2)
    for rows, depth, weight_zero in [(13, 203, 0), (3, 64, 9)]:
        n = len(layers.inputs)
        shapes = [(rows, depth), (depth, 100)]
        layers.add_onnx("MatMul", shapes, ("uint8", "int8"), weight_zero=weight_zero)
        weights = layers.stored[f"w{n}"]
        weights[:] = layers.random.normal(0, 42, weights.shape).clip(-128, 127)
        # Whole panels at the limit, with a few pairs past it, and with every pair past it.
        weights[:, :48] = np.tile([64, -64], 24)
        weights[[1, 40, -1], [24, 25, 26]] = 65, -128, 127
        weights[:, 98:] = 127, -128
        # So that the largest sums do not saturate the results.
        for scales in (f"s{n}", f"ratio{n}"):
            layers.stored[scales][:48] /= 8
    return layers


@pytest.mark.parametrize("is_twin", [False, True])
def test_sums_at_the_limit_and_past_it_are_exact(is_twin, monkeypatch):
    profile, layers = load_profile("x86-64-v3"), layers_around_the_limit()
    assert microkernels_for(profile)[0].tile == "saturating"
    if is_twin:
        monkeypatch.setattr(
            CpuBackend, "schedule", lambda self, f: Scheduled(self.schedule_for_twin(f))
        )
    actual = outputs_ahead_of_time(profile, layers.model, layers.inputs)
    for name, expected in layers.expected().items():
        assert len(np.unique(expected[-1, :48])) > 8
        np.testing.assert_array_equal(actual[name], expected, name, strict=True)


def test_a_tuned_tile_that_outgrows_the_registers_is_lowered(monkeypatch):
    """Its weights would share registers with its inputs."""
    monkeypatch.setattr(ProductParameters, "read", lambda _: ProductParameters(2, 7))
    layers = Layers(0)
    layers.add_sums("MatMul", [(21, 40), (40, 32)], "uint8")
    actual = outputs_ahead_of_time(load_profile("x86-64-v3"), layers.model, layers.inputs)
    np.testing.assert_array_equal(actual["y0"], layers.expected()["y0"], strict=True)
