"""deploykit quantize."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import DIGITS, model_of, normal, parse_model, saved

import deploykit
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows import quantize as quantizing
from deploykit.workflows.evaluation.costs import Costs

DATA = DIGITS.with_suffix(".npz")
X = normal(400, 12)


@pytest.fixture
def without_costs(monkeypatch):
    """They take two compilations, and one test covers them."""
    monkeypatch.setattr(quantizing, "costs_of", lambda *_: Costs())


def stored(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def test_digits_keep_their_accuracy_in_standard_qdq(cli, tmp_path):
    flags = ["--dataset", DATA, "--labels", "labels", "--profile", "armeb", "--html", "r.html"]
    result = json.loads(cli("quantize", DIGITS, "-o", "q.onnx", *flags, "--json").out)
    before, after = result["before"], result["after"]
    assert (result["calibration_samples"], result["judged_samples"]) == (150, 150)
    assert after["accuracy"] == before["accuracy"] > 0.95
    assert after["file_bytes"] == (tmp_path / "q.onnx").stat().st_size < before["file_bytes"] * 0.6
    assert min(each[cost] for each in (before, after) for cost in ("ram_bytes", "instructions")) > 0
    assert f"{after['instructions']:,}" in (tmp_path / "r.html").read_text()

    model = onnx.load("q.onnx")
    onnx.checker.check_model(model, full_check=True)
    makers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            read = node.input[: 3 if node.op_type in ("Conv", "Gemm") else 1]
            assert {makers[name].op_type for name in read} == {"DequantizeLinear"}
    weights = stored("q.onnx")
    assert (weights["filters_q"].dtype, weights["filters_scale"].shape) == (np.int8, (16,))
    # With its usual optimisations, and the batch still free.
    (scores,) = onnxruntime.InferenceSession("q.onnx").run(None, {"image": np.load(DATA)["image"]})
    assert (scores.argmax(1) == np.load(DATA)["labels"]).mean() > 295 / 300 - 0.005


def suffering(tmp_path, kind):
    """Three dense layers and labels. Only the second suffers from int8, if `kind` says how."""
    w1, w2, w3 = normal(12, 16) / 3, normal(16, 16) / 4, normal(16, 5)
    b1, b2 = np.zeros(16, np.float32), np.zeros(16, np.float32)
    if kind == "activations":
        # One constant channel takes the whole range of the layer's input, and is not used.
        w1[:, 0], b1[0], w2[0] = 0, 600, 0
    if kind == "weights":
        # A channel that is always zero has weights that take the whole range.
        w1[:, 0], w2[0] = 0, 300
    body = """
        [first] a = Gemm(x, w1, b1) b = Relu(a) [second] c = Gemm(b, w2, b2) d = Relu(c)
        [third] y = MatMul(d, w3)
    """
    weights = {"w1": w1, "w2": w2, "w3": w3, "b1": b1, "b2": b2}
    model = model_of(body, {"x": X[:1]}, symbolic=[("x", 0, "n")], **weights)
    labels = Reference(model, ["y"]).run({"x": X})["y"].argmax(1)
    np.savez(tmp_path / "d.npz", x=X, labels=labels)
    return saved(model, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("kind", "widened"),
    [
        ("activations", [("second", "int16")]),
        ("weights", [("second", "int16 with its weights")]),
        ("none", []),
    ],
)
def test_only_the_layer_that_suffers_is_widened(tmp_path, without_costs, kind, widened):
    path, output = suffering(tmp_path, kind), tmp_path / "q.onnx"
    options = {"dataset": tmp_path / "d.npz", "labels": "labels", "output": output}
    assert (deploykit.quantize(path, max_drop=100, **options).drop > 20) == bool(widened)
    assert deploykit.quantize(path, **options).drop <= 2
    result = deploykit.quantize(path, max_drop=4, profile="mips", **options)
    assert [(layer.name, layer.precision) for layer in result.widened] == widened
    if kind == "weights":
        # With an FPU, float is the cheaper.
        (layer,) = deploykit.quantize(path, max_drop=4, profile="armeb", **options).widened
        assert (layer.name, layer.precision) == ("second", "float")
    answers = Reference(output, ["y"]).run({"x": X})["y"].argmax(1)
    assert result.passed
    assert (answers == np.load(tmp_path / "d.npz")["labels"]).mean() >= 0.95


def test_a_goal_out_of_reach_says_how_near_it_came(cli, tmp_path, without_costs):
    # The classes differ by less than a step of their weights.
    w, x = normal(12, 1) + normal(12, 5) / 1e6, X
    saved(model_of("y = MatMul(x, w)", {"x": X[:1]}, w=w), tmp_path / "m.onnx")
    np.savez("d.npz", x=x, labels=(x @ w).argmax(1))
    (tmp_path / "q.onnx").write_text("earlier")
    flags = ["quantize", "m.onnx", "--dataset", "d.npz", "-o", "q.onnx"]
    outcome = cli(*flags, "--labels", "labels", "--max-drop", "1")
    assert (outcome.status, "At best the accuracy drops by" in outcome.out) == (1, True)
    outcome = cli(*flags, "--min-snr", "120")
    assert (outcome.status, "At best the signal to noise is" in outcome.out) == (1, True)
    outcome = cli(*flags, "--labels", "labels")
    assert (outcome.status, "the default goal is 2. Nothing was written" in outcome.out) == (
        1,
        True,
    )
    assert (tmp_path / "q.onnx").read_text() == "earlier"


def test_state_is_calibrated_along_the_stream(tmp_path, without_costs):
    """The state is a running sum, which a single run never takes above 1."""
    inputs = {"x": X[:1], "h": X[:1]}
    model = model_of("y = MatMul(h, w) yh = Add(h, x)", inputs, w=normal(12, 4))
    result = deploykit.quantize(
        saved(model, tmp_path / "m.onnx"),
        dataset={"x": 1 - np.abs(X[:50]) / 100},
        state={"h": "yh"},
        output=tmp_path / "q.onnx",
    )
    assert 45 < stored(result.output)["h_scale"] * 255 < 49 * 1.25
    assert list(result.snr_db) == ["y"]
    assert result.snr_db["y"] > 20


def test_calibration_never_sees_a_judged_sample(tmp_path, without_costs):
    path = saved(model_of("y = MatMul(x, w)", {"x": X[:1]}, w=normal(12, 4)), tmp_path / "m.onnx")
    seen = []
    for number in range(4):
        x = X[:4].copy()
        x[number] *= 1000
        deploykit.quantize(path, dataset={"x": x}, output=tmp_path / "q.onnx", min_snr=-100)
        seen.append(stored(tmp_path / "q.onnx")["x_scale"] > 1)
    assert sum(seen) == 2


REWRITTEN = """(float[1, 4, 3] x) => (float[1, 4, 3] y) {
    n = BatchNormalization(x, scale, bias, mean, variance)
    d = Div(n, six)
    y = If(yes) <
        then_branch = taken () => (float[1, 4, 3] t) { m = MatMul(d, w) t = Tanh(m) },
        else_branch = other () => (float[1, 4, 3] e) { m = Exp(d) e = Neg(m) }>
}"""


def test_norms_divisions_and_settled_branches_leave_no_float_island(tmp_path, without_costs):
    statistics = {name: normal(4, seed=n) for n, name in enumerate(("scale", "bias", "mean"))}
    statistics["scale"] = np.float32([1, -2, 1.5, 2])
    constants = {"variance": np.float32([1, 2, 3, 4]), "six": np.float32(6), "yes": np.array(True)}
    model = parse_model(REWRITTEN, w=normal(3, 3), **statistics, **constants)
    samples = {"x": X.reshape(-1, 4, 3)}
    path = saved(model, tmp_path / "m.onnx")
    result = deploykit.quantize(path, dataset=samples, output=tmp_path / "q.onnx")
    assert result.left_in_float == {}
    ours, theirs = (Reference(p, ["y"]).run({"x": samples["x"][:1]}) for p in (result.output, path))
    np.testing.assert_allclose(ours["y"], theirs["y"], atol=0.03)


def test_a_variance_stays_in_float(tmp_path, without_costs):
    """In int8, that of the quiet samples would be zero, and be divided by."""
    body = "s = Mul(x, x) v = ReduceMean(s) r = Sqrt(v) n = Div(x, r) y = MatMul(n, w)"
    path = saved(model_of(body, {"x": X[:1]}, w=normal(12, 4)), tmp_path / "m.onnx")
    loudness = np.float32([[1], [100]] * 200)
    result = deploykit.quantize(path, dataset={"x": X * loudness}, output=tmp_path / "q.onnx")
    assert result.left_in_float == dict.fromkeys(("Mul", "ReduceMean", "Sqrt", "Div"), 1)
    assert result.snr_db["y"] > 30


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("m.onnx", ["-o", "m.onnx"], "would replace the float model"),
        ("m.onnx", ["-o", "q.tflite"], "must name an .onnx file"),
        ("m.onnx", ["--max-drop", "1"], "needs --labels"),
        ("m.onnx", ["--dataset", "one.npy"], "it holds one sample"),
        ("m.onnx", ["--dataset", "nan.npy"], "'x' has a NaN"),
        ("m.onnx", ["--dataset", "wide.npy"], "sample 0: input 'x' has dtype int64"),
        ("exp.onnx", [], "no float32 layer"),
        ("qdq.onnx", [], "quantized already"),
    ],
)
def test_wrong_input_is_named(cli, tmp_path, model, flags, message):
    bodies = {
        "m": "y = MatMul(x, w)",
        "exp": "y = Exp(x)",
        "qdq": "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
    }
    for name, body in bodies.items():
        proto = model_of(body, {"x": X[:1]}, w=normal(12, 4), s=np.float32(1))
        saved(proto, tmp_path / f"{name}.onnx")
    for name, array in {"d": X, "one": X[:1], "nan": X * np.nan, "wide": X.astype(int)}.items():
        np.save(name, array)
    given = {
        "--dataset": "d.npy",
        "-o": "q.onnx",
        **dict(zip(flags[::2], flags[1::2], strict=True)),
    }
    outcome = cli("quantize", model, *(word for pair in given.items() for word in pair))
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "q.onnx").exists()
