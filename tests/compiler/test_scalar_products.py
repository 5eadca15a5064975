"""Every method that packs products into a scalar multiply, at the limits of its fields."""

import os

import numpy as np
import pytest
from aot import loaded_ahead_of_time, outputs_ahead_of_time
from integer_layers import Layers

from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.kernels.quantized import definition
from deploykit.compiler.kernels.quantized.scalar.choice import (
    CHOICES,
    choices_for,
    choose_method,
    choose_window,
)
from deploykit.compiler.microkernels.table import microkernels_for
from deploykit.compiler.target import Cpu
from deploykit.profile.lookup import load_profile

# For each profile, the longest sums of int8 and of uint8 that a field holds, and those of few rows.
LIMITS = {
    "mips": (257, 129, 40),
    "mipsel-dsp": (66, 131, 68),
    "mips-msa": (22, 11, 16),
    "armeb-v5": (31, 47, 64),
    "powerpc": (2056, 1032, 9),
    "riscv64": (64, 32, 256),
    "s390x": (64, 32, 256),
}
OTHERS = {"mipsel": "mips", "mips-dsp": "mipsel-dsp", "armel": "armeb-v5"}
OTHERS |= {"mipsel-msa": "mips-msa", "mips64": "s390x", "powerpc64": "s390x"}
EXAMPLES = int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6")) // 6 or 1


class RevealingLayers(Layers):
    def add_revealing(self, rows, depth, dtype):
        """A matmul whose results show the last bits of its largest sums, which the bias cancels.

        Rows are all the least value, all the largest, or random. So are runs of six columns.
        """
        n = self._operands("MatMul", [(3, depth), (depth, 55)], dtype, "int8", 0)
        kinds, weights = self.inputs[f"x{n}"], self.stored[f"w{n}"]
        x = kinds[np.arange(rows) % 3]
        for row in x[3:]:
            row[self.size(0, depth)] ^= 1
        column = np.arange(weights.shape[1])
        weights[:, column // 18 == 0], weights[:, column // 18 == 1] = -128, 127
        sums = (kinds.astype(np.int64) - self.stored[f"xz{n}"]) @ weights
        bias = self.random.integers(-99, 99, len(column)) - sums[column // 6 % 3, column]
        self.inputs[f"x{n}"] = x
        self.stored |= {f"b{n}": np.int32(bias), "unit": np.int32([2**30]), "bits": np.int32([30])}
        how = 'rounding="away", zero_point=0, low=-128, high=127, to=3'
        text = f"""
            sum{n} = MatMulInteger(x{n}, w{n}, xz{n}, wz{n})  all{n} = Add(sum{n}, b{n})
            y{n} = deploykit.Requantize<{how}>(all{n}, unit, bits)
        """
        self._body.append(text)
        self._definition.append(text)


def layers_for(name, seed):
    signed, unsigned, few = LIMITS[OTHERS.get(name, name)]
    layers = RevealingLayers([len(name), seed])
    size = layers.size
    # Twice the limit is two full slices. One more would overflow if it were not cut in three.
    for rows, depth, dtype in [
        (size(6, 12), 2 * signed, "int8"),
        (size(6, 12), signed + 1, "int8"),
        (size(6, 12), unsigned + 1 - seed % 2, "uint8"),
        (3, 2 * few + size(0, 9), "int8"),
    ]:
        layers.add_revealing(rows, depth, dtype)
    channels = size(1, 4)
    shapes = [(3, 2 * channels, 9, 7), (2 * size(1, 8), channels, 3, 3)]
    window = "<pads=[1, 1, 1, 1], strides=[2, 1], group=2>"
    layers.add_onnx("Conv", shapes, ("uint8", "uint8"), window, weight_zero=131, has_ties=True)
    # Most filters are zero, and are skipped.
    layers.add_tflite("MatMul", [(size(1, 9), 64), (64, 131)], low=-5)
    layers.stored[f"w{len(layers.inputs) - 1}"][:, layers.random.permutation(131)[40:]] = 0
    add_depthwise(layers)
    return layers


def add_depthwise(layers):
    """The largest products there are, of 255 by 255, fill a window in the last image."""
    size = layers.size
    side, channels = int(layers.random.choice([2, 3, 3, 4])), size(3, 8)
    window = f"<pads=[{size(0, 4)}, {size(0, 3)}, 1, 2], strides=[{size(1, 3)}, {size(1, 3)}]"
    shapes = [(3, channels, size(6, 12), size(24, 30)), (channels, 1, side, side)]
    layers.add_onnx("Conv", shapes, ("uint8", "uint8"), f"{window}, group={channels}>", 255)
    n = len(layers.inputs) - 1
    layers.stored[f"xz{n}"] = np.uint8(0)
    layers.stored[f"s{n}"] /= 16
    layers.stored[f"ratio{n}"] /= 16
    channels = size(8, 24)
    shapes = [(3, channels, 5, size(3, 12)), (channels, 1, 3, 3)]
    layers.add_tflite("Conv", shapes, f"<pads=[1, 1, 1, 1], group={channels}>")


def assert_exact(layers, profile, emulated=True):
    actual = outputs_ahead_of_time(profile, layers.model, layers.inputs, emulated)
    for name, expected in layers.expected().items():
        assert len(np.unique(expected)) > 8
        np.testing.assert_array_equal(actual[name], expected, name, strict=True)


def test_every_method_has_a_profile_here():
    found = set()
    for profile in map(load_profile, LIMITS):
        choices = choices_for(Cpu.of(profile), microkernels_for(profile)[0])
        found |= {choice.name for choice in choices[:2]}
    assert found == {choice.name for choice in CHOICES}


@pytest.mark.parametrize("example", range(EXAMPLES))
@pytest.mark.parametrize("name", [*LIMITS, *(OTHERS if EXAMPLES > 1 else ())])
def test_sums_are_exact_at_the_limits(name, example):
    assert_exact(layers_for(name, example), load_profile(name))


@pytest.mark.parametrize("name", [*LIMITS, *(OTHERS if EXAMPLES > 1 else ())])
def test_free_rows_are_exact_on_both_sides_of_the_switch(name):
    """Few rows read the stored weights, and many a copy in another method's packing."""
    layers = RevealingLayers([len(name), 9])
    size, most = layers.size, 37
    layers.add_revealing(most, size(70, 140), "int8")
    layers.add_onnx("MatMul", [(most, 3), (3, 5)], ("uint8", "uint8"), weight_zero=size(0, 2))
    channels = size(3, 12)
    shapes = [(most, 2 * channels, 2, 2), (2 * size(7, 20), channels, 2, 2)]
    layers.add_onnx("Conv", shapes, ("int8", "int8"), "<group=2>", weight_zero=-3)
    layers.add_tflite("MatMul", [(most, 64), (64, 131)], low=-5)
    layers.stored[f"w{len(layers.inputs) - 1}"][:, layers.random.permutation(131)[40:]] = 0
    layers.add_sums("MatMul", [(most, 41), (41, 70)], "uint8")
    model, expected = layers.model, layers.expected()
    for each in model.graph.input:
        each.type.tensor_type.shape.dim[0].dim_param = "rows"
    bounds = {port: array.shape for port, array in layers.inputs.items()}
    with loaded_ahead_of_time(
        load_profile(name), model, layers.inputs, max_shapes=bounds
    ) as loaded:
        for rows in (most, *range(1, 14)):
            actual = loaded.run({port: array[:rows] for port, array in layers.inputs.items()})
            for port, wanted in expected.items():
                np.testing.assert_array_equal(actual[port], wanted[:rows], f"{port}, {rows} rows")


def test_the_portable_twin_is_exact(monkeypatch):
    profile = load_profile("mips-msa")
    target = Cpu.of(profile), microkernels_for(profile)[0]
    for choose in (choose_method, choose_window):
        monkeypatch.setattr(
            definition, choose.__name__, lambda _, __, *rest, own=choose: own(*target, *rest)
        )
    monkeypatch.setattr(
        "deploykit.compiler.backends.cpu.CpuBackend.schedule",
        lambda self, function: Scheduled(self.schedule_for_twin(function)),
    )
    assert_exact(layers_for("mips", 0), load_profile("host"), emulated=False)
