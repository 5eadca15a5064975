"""deploykit evaluate, and how answers are scored."""

import json
import math

import numpy as np
import onnx
import pytest
from helpers import DIGITS, model_of, normal, saved
from tflite_files import Subgraph

import deploykit
from deploykit.data.distance import Distance
from deploykit.data.scoring import Agreement, Tally
from deploykit.reference.onnx_runtimes import Reference

DATA = DIGITS.with_suffix(".npz")


def test_accuracy_and_confusion_are_those_of_the_reference(digits_bundle, cli, tmp_path):
    images, labels = np.load(DATA)["image"][:60], np.load(DATA)["labels"][:60].copy()
    labels[::4] = (labels[::4] + 1) % 10
    np.savez("d.npz", image=images, labels=labels, extra=labels)
    scores = Reference(DIGITS, ["probabilities"]).run({"image": images})["probabilities"]
    confusion = np.zeros((10, 10), int)
    np.add.at(confusion, (labels, scores.argmax(1)), 1)
    flags = ["--dataset", "d.npz", "--labels", "labels", "--html", "r.html", "--json"]
    outcome = cli("evaluate", digits_bundle, *flags, "--min-accuracy", "0.9")
    result = json.loads(outcome.out)
    assert (outcome.status, result["passed"], result["samples"]) == (1, False, 60)
    assert result["accuracy"] == confusion.trace() / 60
    assert result["top5_accuracy"] == (np.argsort(-scores)[:, :5] == labels[:, None]).sum() / 60
    assert result["confusion"] == confusion.tolist()
    assert result["notes"] == ["These arrays of the dataset were ignored: 'extra'."]
    assert (tmp_path / "r.html").read_text().count('<td class="passed">') == 10


def test_against_pairs_other_names_and_gives_the_error(host_bundle, cli, tmp_path):
    """The other model never answers 3, and its scores are otherwise the same."""
    other = onnx.compose.add_prefix(onnx.load(DIGITS), "other/")
    mask = (np.arange(10) != 3).astype(np.float32)
    other.graph.initializer.append(onnx.numpy_helper.from_array(mask, "mask"))
    other.graph.node.append(onnx.helper.make_node("Mul", ["other/probabilities", "mask"], ["y"]))
    other.graph.output[0].name = "y"
    saved(other, tmp_path / "other.onnx")
    scores = Reference(DIGITS, ["probabilities"]).run({"image": np.load(DATA)["image"]})
    threes = scores["probabilities"][:, 3]
    np.save("labels.npy", np.load(DATA)["labels"])
    result = deploykit.evaluate(
        host_bundle, dataset=DATA, labels="labels.npy", against="other.onnx"
    )
    assert result.agreement == (scores["probabilities"].argmax(1) != 3).mean()
    assert result.against_accuracy < result.accuracy == 295 / 300
    assert result.errors[0].max_abs_error == pytest.approx(threes.max(), 1e-5)
    assert result.errors[0].rms_error == pytest.approx(np.sqrt((threes**2).mean() / 10), 1e-4)
    text = cli("evaluate", host_bundle, "--dataset", DATA, "--against", "other.onnx").out
    assert f"agreement with other.onnx  {result.agreement:.2%}" in text
    assert "accuracy" not in text


def test_each_model_carries_its_own_state(tmp_path):
    inputs = {"x": normal(1, 3), "h": normal(1, 3)}
    paths = [
        saved(model_of("a = Mul(h, k) y = Add(a, x)", inputs, k=np.float32(k)), tmp_path / name)
        for name, k in (("sum.onnx", 1), ("last.onnx", 0))
    ]
    samples = {"x": np.ones((20, 3), np.float32)}
    result = deploykit.evaluate(
        paths[0], profile="host", dataset=samples, against=paths[1], state={"h": "y"}
    )
    assert (result.errors[0].max_abs_error, result.errors[0].worst) == (19, "sample 19")


def test_an_integer_tflite_model_is_compared_in_real_numbers(tmp_path):
    graph = Subgraph()
    graph.add("RELU", [graph.input("int8", [1, 6], 0.5, 10, name="x")], ("int8", 0.25, -128))
    path = graph.save(tmp_path / "int8.tflite")
    other = saved(model_of("y = Relu(real)", {"real": normal(1, 6)}), tmp_path / "float.onnx")
    samples = {"x": np.arange(-30, 30, dtype=np.int8).reshape(10, 6)}
    result = deploykit.evaluate(path, profile="host", dataset=samples, against=other)
    assert (result.errors[0].max_abs_error, result.agreement) == (0, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --labels, --against or both"),
        (["--labels", "label"], "The dataset holds 'image', 'labels'"),
        (["--labels", "short.npy"], "it has 3 labels for 4 samples"),
        (["--labels", "large.npy"], "a label is 10, but output 'probabilities' has 10 classes"),
        (["--labels", "two-hot.npy"], "one-hot"),
        (["--labels", "labels", "--min-accuracy", "97"], "from 0 to 1"),
        (["--labels", "labels", "--scores", "probability"], "Did you mean 'probabilities'"),
        (["--against", "absent.onnx"], "cannot read the model of --against"),
        (["--against", "narrow.onnx"], "--against narrow.onnx, sample 0: input 'x' has shape"),
    ],
)
def test_wrong_input_is_named(host_bundle, cli, tmp_path, flags, message):
    np.savez("d.npz", image=np.load(DATA)["image"][:4], labels=np.arange(4))
    np.save("short.npy", np.arange(3))
    np.save("large.npy", np.arange(7, 11))
    np.save("two-hot.npy", np.eye(10)[:4] + np.eye(10)[6:])
    saved(model_of("y = Relu(x)", {"x": normal(1, 5)}), tmp_path / "narrow.onnx")
    outcome = cli("evaluate", host_bundle, "--dataset", "d.npz", *flags)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize(
    ("scores", "labels", "columns", "accuracy"),
    [
        (np.float32([[0.2], [0.7], [0.9]]), [0, 1, 0], (), 2 / 3),
        (np.uint8([[200]]), [1], (), 1),
        (np.int64([4, 7]), [4, 5], (), 1 / 2),
        (np.float32([[[0, 1, 0], [1, 0, 0]]]), [1, 0], (), 1),
        (np.float32([[0.9, 0.1]]), [3], (3, 7), 1),
        (np.float32([[np.nan, 0.1, 0]]), [0], (), 0),
    ],
)
def test_kinds_of_scores(scores, labels, columns, accuracy):
    tally = Tally("y", max(labels), columns)
    tally.add(scores, np.array(labels))
    assert tally.accuracy == accuracy


def test_what_is_no_class_or_no_number_gives_no_figure():
    agreement = Agreement("y")
    agreement.add(normal(1, 3, 4, 4), normal(1, 3, 4, 4), None)
    assert agreement.share is None
    for other in (np.full((2, 3), np.nan), np.zeros((3, 2))):
        distance = Distance()
        distance.add(np.zeros((2, 3)), other, "first")
        distance.add(np.zeros((2, 3)), np.ones((2, 3)), "second")
        assert (distance.largest, distance.worst) == (math.inf, "first")
