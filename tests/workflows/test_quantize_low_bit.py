"""quantize --bits 4: what it writes, and how it keeps a goal."""

import itertools

import numpy as np
import onnx
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.quantization.block_weights import Moments, rounded
from deploykit.quantization.low_bit import LowBitLayers, in_blocks, switches_for, with_switches
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows import quantize as verb
from deploykit.workflows.evaluation.costs import Costs

BODY = """
    [table] e = Gather(words, x) [first] a = MatMul(e, w1) r = Tanh(a) f = Flatten<axis=2>(r)
    [second] b = Gemm<transB=1, alpha=0.5, beta=2.0>(f, w2, bias) [small] y = MatMul(b, w3)
"""
WEIGHTS = {
    "words": normal(50, 64),
    "w1": normal(64, 40, seed=1) / 8,
    "w2": normal(12, 40, seed=2),
    "bias": normal(12) / 4,
    "w3": normal(12, 6, seed=3),
}
X = np.random.default_rng(0).integers(0, 50, (40, 1, 9))


@pytest.fixture(autouse=True)
def _no_costs(monkeypatch):
    """They take two compilations, and the tests of int8 have them."""
    monkeypatch.setattr(verb, "costs_of", lambda *_: Costs())


def quantized(folder, model=None, samples=X, **options):
    model = model or model_of(BODY, {"x": X[0]}, **WEIGHTS)
    np.savez(folder / "data.npz", x=samples)
    path, options = saved(model, folder / "m.onnx"), {"bits": 4} | options
    return deploykit.quantize(
        path, dataset=folder / "data.npz", output=folder / "q.onnx", **options
    )


def bits_of(path):
    nodes = onnx.load(path).graph.node
    return {n.name: graphs.attributes(n)["bits"] for n in nodes if n.domain == "com.microsoft"}


def snr_db(folder):
    outputs = (
        np.stack([reference.run({"x": x})["y"] for x in X])
        for reference in (Reference(folder / name, ["y"]) for name in ("m.onnx", "q.onnx"))
    )
    expected, actual = outputs
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def test_the_command_writes_matrices_and_embeddings_in_four_bits(cli, tmp_path):
    np.savez(tmp_path / "data.npz", x=X)
    path = saved(model_of(BODY, {"x": X[0]}, **WEIGHTS), tmp_path / "m.onnx")
    flags = ["--bits", "4", "--dataset", tmp_path / "data.npz", "--min-snr", "12"]
    run = cli("quantize", path, *flags, "-o", tmp_path / "q.onnx")
    assert run.status == 0
    assert "int4" in run.out
    assert bits_of(tmp_path / "q.onnx") == {"table": 4, "first": 4, "second": 4}
    assert (tmp_path / "q.onnx").stat().st_size < 0.3 * path.stat().st_size
    assert snr_db(tmp_path) > 15
    assert deploykit.verify(tmp_path / "q.onnx", profile="host", inputs={"x": X[0]}).passed


def test_layers_are_widened_to_eight_bits_until_the_goal_is_met(tmp_path):
    result = quantized(tmp_path, min_snr=30)
    assert {layer.precision for layer in result.widened} == {"int8"}
    assert result.narrowest == "int4"
    assert 8 in bits_of(result.output).values()
    assert snr_db(tmp_path) > 30


def test_the_switches_give_what_each_model_does():
    layers = LowBitLayers(model_of(BODY, {"x": X[0]}, **WEIGHTS), {}, (), lambda _: ())
    switched = Reference(with_switches(layers), ["y"])
    answers = set()
    for choices in itertools.product(*map(layers.choices, layers.layers)):
        precisions = dict(zip(layers.layers, choices, strict=True))
        expected = Reference(in_blocks(layers, precisions), ["y"]).run({"x": X[0]})["y"]
        actual = switched.run({"x": X[0]} | switches_for(layers, precisions))["y"]
        np.testing.assert_array_equal(actual, expected, strict=True)
        answers.add(actual.tobytes())
    assert len(answers) == 3**3


def test_nothing_is_written_if_the_goal_is_missed(tmp_path):
    assert not quantized(tmp_path, min_snr=90).passed
    assert not (tmp_path / "q.onnx").exists()


def test_the_samples_cut_the_error_of_a_product():
    mixing, weights = normal(8, 72, seed=1), normal(72, 20, seed=2)
    seen, unseen = (normal(900, 8, seed=n) @ mixing + normal(900, 72, seed=n) / 4 for n in (3, 4))
    moments = Moments(72)
    moments.add(seen)

    def error(found):
        codes = np.stack([found.codes & 15, found.codes >> 4], -1).reshape(20, -1, 32)
        restored = ((codes - 8.0) * found.scales[..., None]).reshape(20, -1)[:, :72]
        return np.square(unseen @ (restored.T - weights)).sum()

    assert error(rounded(weights, 4, moments)) < 0.5 * error(rounded(weights, 4, None))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"bits": 3}, "must be 4 or 8"), ({"float16": True}, "not both")],
)
def test_other_widths_are_refused(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        quantized(tmp_path, **options)


def test_a_model_without_matrices_is_refused(tmp_path):
    samples = normal(8, 1, 2, 5, 5)
    model = model_of("y = Conv(x, w)", {"x": samples[0]}, w=normal(2, 2, 3, 3))
    with pytest.raises(InputError, match="no float32 layer") as refusal:
        quantized(tmp_path, model, samples)
    assert "leave out --bits" in refusal.value.hint
