"""NEON's loops in assembly, as each kind of core spells and orders them, against exact results."""

import os

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from helpers import saved
from integer_layers import Layers

import deploykit
from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.kernels.quantized.tiles.choice import ProductParameters
from deploykit.compiler.kernels.quantized.tiles.scheduled import PairsTile
from deploykit.compiler.microkernels.table import microkernels_for
from deploykit.compiler.target import Cpu
from deploykit.profile.lookup import load_profile

EXAMPLES = int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6")) // 6 or 1
BOARDS = {
    "A53": "{extends: pi-3}",
    "A55": "{extends: rk3566}",
    "A72, big-endian": "{extends: aarch64_be, cpu: cortex-a72}",
    "A55, big-endian": "{extends: aarch64_be, cpu: cortex-a55, emulator: {cpu: max}}",
    "A7": "{extends: imx6ull}",
    "A9, big-endian": "{extends: armeb}",
}


def board(name, folder):
    (folder / "board.yaml").write_text(BOARDS[name])
    return load_profile(folder / "board.yaml")


def with_large_scales(layers):
    """Some columns of the last layer get the shifts around the least that the assembly takes."""
    n = len(layers.inputs) - 1
    weights = layers.stored[f"w{n}"]
    filters = weights if weights.ndim > 2 else weights.T
    for column, shift in [(1, 31), (len(filters) // 2, 32), (-2, 33)]:
        filters[column] = 0
        filters[column].flat[0] = -1
        layers.stored[f"e{n}"][column], layers.stored[f"b{n}"][column] = shift, 1


def matrices(rows, depth, columns):
    return [(rows, depth), (depth, columns)]


def products(seed):
    layers = Layers(seed)
    size = layers.size
    # Each tail of a sum, each width of a store, and tiles that move back along both axes.
    layers.add_tflite("MatMul", matrices(size(70, 99), 28, 7), low=-5)
    with_large_scales(layers)
    layers.add_tflite("MatMul", matrices(size(9, 40), 56, size(65, 99)))
    with_large_scales(layers)
    layers.add_tflite("MatMul", matrices(1, size(1, 300), size(9, 70)), rounding="away", low=-9)
    with_large_scales(layers)
    layers.add_onnx("MatMul", matrices(size(9, 30), size(1, 16), size(1, 4)), ("uint8", "int8"))
    # Weights too large for the cache, with a zero point for each column.
    layers.add_onnx("MatMul", matrices(size(9, 30), size(600, 700), 37), ("int8", "uint8"))
    layers.stored["wz4"] = layers.random.integers(100, 150, 37, np.uint8)
    channels = size(1, 9)
    shapes = [(3, 2 * channels, 5, 9), (2 * size(3, 20), channels, 3, 2)]
    window = "<pads=[2, 1, 0, 1], strides=[1, 2], group=2>"
    layers.add_onnx("Conv", shapes, ("uint8", "uint8"), window, weight_zero=119)
    return layers


def add_depthwise(layers):
    size = layers.size

    def shapes(channels, height, width, *window):
        return [(3, channels, height, width), (channels, 1, *window)]

    # Strips at each edge and between them, with one panel that moves back.
    channels = size(9, 16)
    window = f"<pads=[1, 1, 1, 1], group={channels}>"
    layers.add_tflite("Conv", shapes(channels, 2, size(50, 70), 3, 3), window, low=-5)
    with_large_scales(layers)
    # Some lines see only padding. The channels are enough to be prefetched, and shared by threads.
    channels = size(89, 97)
    window = f"<pads=[4, 0, 0, 3], strides=[3, 2], dilations=[1, 4], group={channels}>"
    sizes = shapes(channels, 5, size(36, 42), size(1, 4), size(2, 6))
    layers.add_onnx("Conv", sizes, ("uint8", "uint8"), window, weight_zero=size(0, 256))
    return layers


def assert_exact(layers, profile, emulated=True):
    actual = outputs_ahead_of_time(profile, layers.model, layers.inputs, emulated)
    for name, expected in layers.expected().items():
        assert len(np.unique(expected)) > 3
        np.testing.assert_array_equal(actual[name], expected, name, strict=True)


@pytest.mark.parametrize("example", range(EXAMPLES))
@pytest.mark.parametrize("name", BOARDS)
def test_the_assembly_is_exact(name, example, tmp_path):
    layers = add_depthwise(products([list(BOARDS).index(name), example]))
    assert_exact(layers, board(name, tmp_path))


@pytest.mark.parametrize("name", ["A53", "A7"])
def test_a_tuned_tile_that_outgrows_the_registers_is_lowered(name, monkeypatch, tmp_path):
    monkeypatch.setattr(ProductParameters, "read", lambda _: ProductParameters(6, 14, 14))
    layers = Layers(0)
    layers.add_tflite("MatMul", matrices(33, 40, 50))
    assert_exact(layers, board(name, tmp_path))


def bounded_layers(seed):
    """Weights as training leaves them, and among those the sets of four that test the bound."""
    layers = Layers(seed)
    size = layers.size
    for rows, depth, columns in [(size(8, 30), 44, 96), (16, size(64, 1500), size(17, 64))]:
        layers.add_tflite("MatMul", matrices(rows, depth, columns))
        n = len(layers.inputs) - 1
        weights = layers.random.normal(0, 35, (depth, columns)).clip(-128, 127).astype(np.int8)
        # At the limit, one past it, and as far past it as can be. The first rows are all -128.
        weights[0:16:4, :5] = np.transpose(
            [[64, 64, 64, 63], [-64] * 4, [-128, -127, 0, 0], [-128] * 4, [127] * 4]
        )
        layers.inputs[f"x{n}"][1:3] = np.where(
            np.arange(depth) % 16 < 8, [[-128], [127]], [[127], [-128]]
        )
        # No list has room for this, in a column that two panels may share.
        weights[:, -12] = -128
        # Nor does this panel need one.
        weights[:, 32:48] //= 3
        layers.stored[f"w{n}"] = weights
    return layers


@pytest.mark.parametrize("example", range(EXAMPLES))
@pytest.mark.parametrize("name", ["pi-3", "aarch64_be"])
def test_sums_in_16_bits_are_exact(name, example, monkeypatch):
    # So that no layer can take the other tile.
    monkeypatch.setattr(PairsTile, "instructions", lambda *_: np.inf)
    assert_exact(bounded_layers([len(name), example]), load_profile(name))


def test_new_weights_are_exact_whether_or_not_they_are_bounded(tmp_path):
    layers, bundles = bounded_layers(0), [tmp_path / "first", tmp_path / "second"]
    model = saved(layers.model, tmp_path / "a.onnx")
    built = deploykit.build(model, profile="aarch64", output=bundles[0])
    assert any("--disable-pass NarrowSums" in note for note in built.notes)
    layers.stored["w0"] = np.full_like(layers.stored["w0"], -128)
    layers.stored["w1"] //= 2
    deploykit.build(bundles[0], params=saved(layers.model, tmp_path / "b.onnx"), output=bundles[1])
    actual = deploykit.run(bundles[1], inputs=layers.inputs, aot=True).outputs
    for name, expected in layers.expected().items():
        np.testing.assert_array_equal(actual[name], expected, name, strict=True)


def stacked_layers(seed):
    layers = Layers(seed)
    size = layers.size
    # Lines shorter than a tile, and lines of several tiles.
    channels = 4 * size(4, 9)
    shapes = [(3, channels, size(3, 9), 3), (size(5, 90), channels, 3, 3)]
    layers.add_tflite("Conv", shapes, "<pads=[1, 1, 1, 1]>")
    shapes = [(3, 32, 5, size(30, 60)), (2 * size(4, 20), 16, 2, 5)]
    window = "<pads=[0, 3, 2, 1], strides=[1, 2], dilations=[2, 1], group=2>"
    layers.add_onnx("Conv", shapes, ("uint8", "uint8"), window, weight_zero=140)
    return layers


@pytest.mark.parametrize("example", range(EXAMPLES))
@pytest.mark.parametrize("name", ["rk3566", "imx6ull"])
def test_windows_that_overlap_are_exact_in_a_free_batch(name, example):
    layers = stacked_layers(example)
    model = layers.model
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = f"batch_of_{value.name}"
    bounds = {name: (4, *x.shape[1:]) for name, x in layers.inputs.items()}
    actual = outputs_ahead_of_time(load_profile(name), model, layers.inputs, max_shapes=bounds)
    for output, expected in layers.expected().items():
        np.testing.assert_array_equal(actual[output], expected, output, strict=True)


@pytest.mark.parametrize("name", ["A53", "A55"])
def test_the_twin_is_exact(name, monkeypatch, tmp_path):
    rows, backend = microkernels_for(board(name, tmp_path)), "deploykit.compiler.backends.cpu"
    cpu = Cpu.of(board(name, tmp_path))
    monkeypatch.setattr(f"{backend}.microkernels_for", lambda *_: rows)
    monkeypatch.setattr(Cpu, "of", lambda _: cpu)
    monkeypatch.setattr(
        f"{backend}.CpuBackend.schedule",
        lambda self, function: Scheduled(self.schedule_for_twin(function)),
    )
    own = bounded_layers(0) if name == "A53" else stacked_layers(0)
    assert_exact(own, load_profile("host"), emulated=False)
    assert_exact(add_depthwise(products(0)), load_profile("host"), emulated=False)
