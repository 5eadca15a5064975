"""MatMulNBits, whose `accuracy_level` of 4 rounds each block of its input to int8."""

import os

import numpy as np
import onnx
import pytest
from aot import outputs_ahead_of_time
from helpers import model_of, normal, run_model, saved

import deploykit
from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.microkernels.table import MICROKERNELS
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference, import_onnx_runtime

PROFILES = os.environ.get("DEPLOYKIT_TEST_PROFILES", "aarch64-dotprod aarch64_be s390x mips")
DEPTH = 136
# Bits, block, columns, the kind of zero points, and any other accuracy level.
FORMS = [(4, 32, 37, None), (4, 64, 5, "packed"), (8, 32, 18, "packed"), (2, 16, 16, None)]
FORMS += [(4, 32, 19, "packed", 0)]


class Layer:
    def __init__(self, bits, block, columns, zeros, level=4):
        self.bits, self.block, self.level = bits, block, level
        random, blocks = np.random.default_rng(columns), -(-DEPTH // block)
        self.codes = random.integers(0, 2**bits, (columns, blocks, block))
        # With a row of equal inputs, these give the largest sums that there are.
        self.codes[0], self.codes[1] = 0, 2**bits - 1
        self.zeros = np.full((columns, blocks), 2 ** (bits - 1))
        self.weights = {"codes": self._packed(self.codes), "scales": normal(columns, blocks)}
        if zeros:
            self.zeros = random.integers(0, 2**bits, (columns, blocks))
            stored = np.float32(self.zeros) if zeros == "float" else self._packed(self.zeros)
            self.weights["zeros"] = stored

    def _packed(self, values):
        per_byte = 8 // self.bits
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % per_byte)])
        fields = padded.reshape(*values.shape[:-1], -1, per_byte) << np.arange(0, 8, self.bits)
        return fields.sum(-1).astype(np.uint8)

    def expected(self, x):
        blocks = np.pad(x, [(0, 0), (0, -DEPTH % self.block)]).reshape(len(x), -1, self.block)
        if self.level == 4:
            largest = np.maximum(abs(blocks).max(2, keepdims=True), np.float32(1e-30))
            blocks = np.rint(blocks * (np.float32(127) / largest)) * np.float64(largest) / 127
        weights = (self.codes - self.zeros[..., None]) * self.weights["scales"][..., None]
        return np.einsum("rbk,cbk->rc", np.float64(blocks), weights)


def model_with(layers, x, symbolic=(), opset=18):
    lines, weights = [], {}
    for n, layer in enumerate(layers):
        own = {f"{name}{n}": array for name, array in layer.weights.items()}
        sizes = f"K={DEPTH}, N={len(layer.codes)}, bits={layer.bits}, block_size={layer.block}"
        options = f"<{sizes}, accuracy_level={layer.level}>"
        lines.append(f"y{n} = vendor.MatMulNBits{options}(x, {', '.join(own)})")
        weights |= own
    model = model_of("\n".join(lines), {"x": x}, opset, symbolic, **weights)
    for each in (model.opset_import[1], *model.graph.node):
        each.domain = "com.microsoft"
    return model


def rows_of(count):
    x = normal(count, DEPTH)
    x[:, 32:64] *= 100
    x[0::3], x[1::5, :64] = (-1) ** count, 0
    x[-1, 100:] = normal(DEPTH - 100)
    return x


def assert_right(layers, x, outputs):
    for n, layer in enumerate(layers):
        expected = layer.expected(x)
        limits = 1e-5 * abs(expected).max(1, keepdims=True)
        assert (abs(outputs[f"y{n}"] - expected) <= limits).all(), (n, len(x))


@pytest.mark.parametrize("name", PROFILES.split())
def test_tiles_and_single_rows_are_right_on_each_kind_of_cpu(name):
    layers, x = [Layer(*form) for form in FORMS], rows_of(5)
    outputs = outputs_ahead_of_time(load_profile(name), model_with(layers, x), {"x": x})
    assert_right(layers, x, outputs)


def test_a_free_number_of_rows_takes_every_path():
    layers = [
        Layer(*form)
        for form in [*FORMS, (4, 32, 9, "float"), (2, 16, 3, None, 0), (8, 16, 20, None, 1)]
    ]
    inputs = [{"x": rows_of(count)} for count in (1, 2, 3, 7, 145, 290)]
    model = model_with(layers, inputs[0]["x"], [("x", 0, "rows")])
    for given, (actual, reference) in zip(inputs, run_model("host", model, *inputs), strict=True):
        assert_right(layers, given["x"], actual)
        assert_right(layers, given["x"], reference)


@pytest.mark.parametrize("name", ["8c4_avx2", "8c4_avxvnni"])
def test_the_portable_twin_reads_the_same_packing(name, monkeypatch):
    backend, rows = "deploykit.compiler.backends.cpu", [r for r in MICROKERNELS if r.name == name]
    monkeypatch.setattr(f"{backend}.microkernels_for", lambda *_: rows)
    monkeypatch.setattr(
        f"{backend}.CpuBackend.schedule",
        lambda self, function: Scheduled(self.schedule_for_twin(function)),
    )
    layers, x = [Layer(*form) for form in FORMS[1:3]], rows_of(4)
    model = model_with(layers, x)
    assert_right(layers, x, outputs_ahead_of_time(load_profile("host"), model, {"x": x}, False))


def test_without_the_integer_kernels_the_input_is_rounded_alike():
    layers, x = [Layer(*FORMS[1])], rows_of(4)
    options = {"emulated": False, "disabled_passes": ["PackIntegers"]}
    outputs = outputs_ahead_of_time(
        load_profile("host"), model_with(layers, x), {"x": x}, **options
    )
    assert_right(layers, x, outputs)


def test_a_nan_or_an_infinity_spoils_its_row_and_no_other():
    layers, x = [Layer(*FORMS[0])], rows_of(4)
    x[1, 70], x[3, 5] = np.nan, -np.inf
    (found,) = run_model("host", model_with(layers, x), {"x": x})
    for outputs in found:
        assert np.isnan(outputs["y0"][1::2]).all()
        assert_right(layers, x[::2], {"y0": outputs["y0"][::2]})


@pytest.mark.parametrize("opset", [7, 14, 21])
def test_the_reference_rounds_as_onnx_runtime_does(opset):
    x = rows_of(4)
    model = model_with([Layer(*FORMS[0])], x, opset=opset)
    (own,) = import_onnx_runtime().InferenceSession(model.SerializeToString()).run(None, {"x": x})
    actual = Reference(model, ["y0"]).run({"x": x})["y0"]
    assert abs(actual - own).max() < 1e-5 * abs(own).max()


def test_the_weights_stay_packed_and_a_chain_of_products_verifies(tmp_path):
    """The second rounds what the first computed, so a last bit may decide a whole step."""
    layers, x = [Layer(4, 32, DEPTH, None), Layer(4, 32, 96, None)], rows_of(64)
    model = model_with(layers, x)
    model.graph.node[1].input[0] = "y0"
    built = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="armeb", output=tmp_path / "b"
    )
    stored = sum(onnx.numpy_helper.to_array(each).nbytes for each in model.graph.initializer)
    assert (built.bundle / "model.params").stat().st_size < 1.1 * stored
    assert "low-bit" in {kernel.schedule for kernel in built.kernels}
    assert deploykit.verify(built.bundle).passed
