"""Datasets and state, in run, verify and load."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import DIGITS, model_of, normal, saved
from tflite_files import by_litert
from tflite_recipes import built

import deploykit
from deploykit.device.link import Link
from deploykit.package.bundle import folder

# The last state is the input itself, one step late.
RECURRENT = "a = MatMul(h, w) b = Add(a, x) yh = Tanh(b) y = Add(yh, last) ylast = Identity(x)"
STATE = {"h": "yh", "last": "ylast"}
W = normal(4, 4) / 3
X = normal(40, 4)


def expected_stream(samples):
    h, last, outputs = np.zeros((1, 4)), 0, []
    for x in samples:
        h = np.tanh(h @ W + x)
        outputs.append(h + last)
        last = x
    return np.array(outputs)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    inputs = dict.fromkeys(("x", "h", "last"), X[:1])
    model = model_of(RECURRENT, inputs, symbolic=[(name, 0, "batch") for name in inputs], w=W)
    return saved(model, tmp_path_factory.mktemp("recurrent") / "recurrent.onnx")


@pytest.fixture(scope="module")
def bundle(recurrent):
    output = recurrent.with_name("bundle")
    return deploykit.build(recurrent, profile="armeb", output=output, state=STATE).bundle


def test_run_carries_state_through_a_dataset(bundle, cli):
    np.savez("d.npz", x=X, labels=np.arange(40))
    outcome = cli("run", bundle, "--dataset", "d.npz", "--outputs", "out.npz")
    assert outcome.status == 0
    assert "Ran 40 samples" in outcome.out
    assert "ignored: 'labels'" in outcome.out
    np.testing.assert_allclose(np.load("out.npz")["y"], expected_stream(X), atol=1e-5)
    alone = deploykit.run(bundle, {"x": X[5:6]}).outputs["y"]
    np.testing.assert_allclose(alone, expected_stream(X[5:6])[0], atol=1e-5)


def test_a_loaded_model_carries_resets_and_survives_a_bad_call(bundle):
    with deploykit.load(bundle) as model:
        for _ in range(2):
            found = [model.run({"x": x[None]})["y"] for x in X[:5]]
            with pytest.raises(deploykit.InputError, match="dtype float64"):
                model.run({"x": np.zeros((1, 4))})
            with pytest.raises(deploykit.DeviceError):
                model.run({"x": X[:3]})
            found.append(model.run({"x": X[5:6]})["y"])
            np.testing.assert_allclose(found, expected_stream(X[:6]), atol=1e-5)
            model.reset()
        # The state takes the first sample's batch, and one that is given replaces it.
        np.testing.assert_allclose(model.run({"x": X[:3]})["y"], np.tanh(X[:3]), atol=1e-5)
        given = model.run({"x": X[:3], "h": np.zeros((3, 4), np.float32)})["y"]
        np.testing.assert_allclose(given, np.tanh(X[:3]) + X[:3], atol=1e-5)
    with pytest.raises(deploykit.InputError, match="no longer loaded"):
        model.run({"x": X[:1]})


def test_verify_sums_up_a_stream(recurrent, cli, tmp_path):
    np.save("d.npy", X)
    flags = ["--state", "h=yh", "--state", "last=ylast", "--dataset", "d.npy", "--html", "r.html"]
    outcome = cli("verify", recurrent, "--profile", "host", *flags)
    assert outcome.status == 0
    assert "Of 40 steps with state carried, the worst is sample" in outcome.out
    assert "Max abs error by step" in outcome.out
    assert len(outcome.out.splitlines()) < 35
    assert (tmp_path / "r.html").read_text().count("<polyline") == 3


def test_a_bundles_stream_finds_state_that_is_carried_wrongly(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    manifest = folder.open_bundle(copy).manifest
    # Pairs that are crossed give right single runs, and a wrong stream.
    first, second = manifest.state
    crossed = (
        replace(first, output_index=second.output_index),
        replace(second, output_index=first.output_index),
    )
    folder.seal(copy, manifest.model_copy(update={"state": crossed}))
    result = deploykit.verify(copy)
    assert not result.passed
    assert (result.stream.first_failure, result.stream.failed) == ("step 1", 7)


def test_drift_fails_though_each_step_is_right(tmp_path):
    """The logistic map doubles any rounding error about every step."""
    body = (
        "s = Sigmoid(x) m = Mul(s, tiny) a = Add(h, m) b = Sub(one, a) c = Mul(a, b) y = Mul(c, r)"
    )
    constants = {"tiny": np.float32(0.02), "one": np.float32(1), "r": np.float32(3.9)}
    path = saved(model_of(body, {"x": X[0], "h": X[0]}, **constants), tmp_path / "chaos.onnx")
    samples = {"x": normal(90, 4)}
    result = deploykit.verify(path, profile="host", state={"h": "y"}, dataset=samples)
    errors = result.stream.errors["y"]
    assert max(errors[:5]) < 1e-5 < 0.1 < max(errors[-20:])
    assert not result.passed
    assert "the error built up in the state" in result.summary


def test_a_cache_grows_on_the_device(tmp_path):
    body = "ypresent = Concat<axis = 1>(past, x) y = ReduceSum<keepdims = 0>(ypresent, axes)"
    inputs = {"x": normal(1, 1, 4), "past": normal(1, 2, 4)}
    model = model_of(body, inputs, symbolic=[("past", 1, "length")], axes=np.array([1]))
    path, samples = saved(model, tmp_path / "cache.onnx"), {"x": X[:, None]}
    options = {"profile": "host", "state": {"past": "ypresent"}}
    kept = deploykit.build(path, output=tmp_path / "bundle", **options).bundle
    outputs = deploykit.run(kept, dataset=samples).outputs
    assert list(outputs) == ["y"]
    np.testing.assert_allclose(outputs["y"][:, 0], X.cumsum(0), atol=1e-5)
    assert deploykit.verify(kept).stream.samples == 8


def test_a_step_takes_two_round_trips_though_its_shapes_change(tmp_path, monkeypatch):
    body = "ytotal = Add(total, one) y = Mul(x, ytotal)"
    inputs = {"x": normal(3), "total": normal(1)}
    model = model_of(body, inputs, symbolic=[("x", 0, "length")], one=np.ones(1, np.float32))
    options = {"profile": "armeb", "state": {"total": "ytotal"}, "output": tmp_path / "bundle"}
    kept = deploykit.build(saved(model, tmp_path / "count.onnx"), **options).bundle
    sends, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda *arguments: (sends.append(1), send(*arguments)))
    trips = []
    with deploykit.load(kept) as model:
        # The longer ones outgrow the room for small inputs, and then what one request holds.
        for number, length in enumerate((1, 2, 0, 700, 5000, 100_000, 3, 6000), 1):
            sends.clear()
            np.testing.assert_array_equal(
                model.run({"x": normal(length)})["y"], number * normal(length), strict=True
            )
            trips.append(len(sends))
    assert [trips[step] for step in (1, 2, 3, 6, 7)] == [2] * 5


def test_tflite_variables_are_state_by_themselves(tmp_path):
    path = built("variables").save(tmp_path / "model.tflite")
    feeds = [built("variables", seed=seed).feeds for seed in range(5)]
    samples = {name: np.stack([each[name] for each in feeds]) for name in feeds[0]}
    kept = deploykit.build(path, profile="host", output=tmp_path / "bundle")
    assert [tensor.name for tensor in kept.inputs] == list(samples)
    outputs, expected = deploykit.run(kept.bundle, dataset=samples).outputs, by_litert(path, *feeds)
    assert outputs.keys() == expected[0].keys()
    for name, stacked in outputs.items():
        np.testing.assert_allclose(stacked, [each[name] for each in expected], atol=1e-5)
    result = deploykit.verify(path, profile="host", dataset=samples)
    assert result.passed
    assert (result.stream.samples, result.stream.has_state) == (5, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--state", "h"], "INPUT=OUTPUT"),
        (["--state", "yh=h"], "no input 'yh'"),
        (["--state", "h=yhh"], "Did you mean 'yh'"),
        (["--dataset", "d.npz", "--inputs", "d.npz"], "not both"),
        (["--dataset", "d.npz"], "no samples for input 'h'"),
    ],
)
def test_wrong_flags_are_named(recurrent, cli, flags, message):
    np.savez("d.npz", x=X)
    outcome = cli("verify", recurrent, "--profile", "host", *flags)
    assert outcome.status == 2
    assert message in outcome.err


def test_the_worst_sample_is_named(cli):
    images = np.abs(normal(30, 1, 8, 8))
    np.save("d.npy", images)
    flags = ["--profile", "host", "--dataset", "d.npy", "--json"]
    result = json.loads(cli("verify", DIGITS, *flags, "--rtol", "0", "--atol", "1e-12").out)
    stream = result["stream"]
    errors = stream["errors"]["probabilities"]
    assert not result["passed"]
    assert (len(errors), stream["worst"]) == (30, f"sample {np.argmax(errors)}")
