"""`evaluate`, `quantize` and `ci` by boxes, masks and a user's own function."""

import importlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DIGITS, model_of, normal, saved
from PIL import Image
from pipeline_files import image_input, write_pipeline

import deploykit
from deploykit.data.boxes import BoxAgreement, Boxes
from deploykit.frontend.pipeline.running import Part
from deploykit.frontend.preparation import prepare_model
from deploykit.workflows.evaluation.costs import Costs

CELL, CELLS = 8, 4
SIDE = CELL * CELLS
CORNERS = np.float32([(x, y, x + 1, y + 1) for y in range(CELLS) for x in range(CELLS)]) * CELL
GRAY = image_input("gray", SIDE, SIDE, std=255)
DETECTOR = """
    sums = Conv<strides = [4, 4]>(x, w, offset)
    hidden = Relu(sums)
    logits = Conv<strides = [2, 2]>(hidden, v, bias)
    rows = Reshape(logits, column)
    y_scores = Sigmoid(rows)
    moves = Conv<strides = [2, 2]>(hidden, u)
    turned = Transpose<perm = [0, 2, 3, 1]>(moves)
    edges = Reshape(turned, table)
    y_boxes = Add(edges, corners)
"""


@pytest.fixture(autouse=True)
def without_costs(monkeypatch):
    module = importlib.import_module("deploykit.workflows.quantize")
    monkeypatch.setattr(module, "costs_of", lambda *_: Costs())


def detector(path, least=0.5, offset=0):
    """It finds each cell that is brighter than `least`. An offset wastes the hidden steps."""
    model = model_of(
        DETECTOR,
        {"x": normal(1, 1, SIDE, SIDE)},
        w=np.full((1, 1, 4, 4), 1 / 16, np.float32),
        offset=np.float32([offset]),
        v=np.full((1, 1, 2, 2), 3, np.float32),
        bias=np.float32([-12 * (least + offset)]),
        u=np.tile(np.float32([[0.1, -0.1], [0, 0]]), (4, 1, 1, 1)),
        column=np.array([1, -1, 1]),
        table=np.array([1, -1, 4]),
        corners=CORNERS,
    )
    decode = {"decode": "corners", "values": ["y_boxes", "y_scores"], "min_score": 0.5}
    network = saved(model, path.with_suffix(".onnx")).name
    return write_pipeline(path, network, {"x": GRAY}, {"cells": {**decode, "units": "pixels"}})


def frames(count, seed=0):
    levels = np.random.default_rng(seed).integers(256, size=(count, CELLS, CELLS), dtype=np.uint8)
    return levels.repeat(CELL, 1).repeat(CELL, 2)


def photos(folder, pictures):
    """Each is twice as large as the frame."""
    folder.mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture.repeat(2, 0).repeat(2, 1)).save(folder / f"{number}.png")
    return folder


def kept(ours, theirs):
    """On frames that `quantize` has not seen."""
    pipelines = [prepare_model(Path(path), {}).pipeline for path in (ours, theirs)]
    parts, counts = [Part(each.around(each.network)) for each in pipelines], BoxAgreement(0.5)
    for frame in frames(100, seed=1):
        counts.add(*(Boxes.of(part.run({"x": frame})) for part in parts))
    return counts.kept / counts.theirs


def test_quantize_widens_until_the_boxes_are_kept(cli, tmp_path):
    path = detector(tmp_path / "float.yaml", least=0.33, offset=60)
    flags = [path, "--dataset", photos(tmp_path / "d", frames(40)), "--json"]
    result = json.loads(cli("quantize", *flags, "-o", "out/q.yaml", "--html", "r.html").out)
    assert result["unwidened"]["measures"]["boxes_kept"] < 0.97
    assert result["widened"] and result["after"]["measures"]["boxes_kept"] >= 0.97
    assert kept("out/q.yaml", path) == kept("out/q.onnx", path) >= 0.97
    onnx.checker.check_model("out/q.onnx", full_check=True)
    assert (tmp_path / "r.html").read_text().count("data:image/jpeg") == 6
    result = json.loads(cli("quantize", *flags, "-o", "q.onnx", "--min-metric", "0.6").out)
    assert not result["widened"] and kept("q.onnx", path) < 0.97
    outcome = cli("quantize", *flags, "-o", "float.yml")
    assert (outcome.status, "would replace" in outcome.out + outcome.err) == (2, True)


def test_samples_without_a_box_prove_nothing(tmp_path):
    path = detector(tmp_path / "float.yaml")
    with pytest.raises(deploykit.InputError, match="finds no box"):
        deploykit.quantize(path, dataset={"x": frames(8) // 4}, output=tmp_path / "q.onnx")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A bundle that misses the dim ones of the cells that the labels and `float.yaml` have."""
    folder = tmp_path_factory.mktemp("strict")
    deploykit.build(detector(folder / "strict.yaml", 0.75), profile="host", output=folder / "b")
    detector(folder / "float.yaml")
    levels = np.random.default_rng(0).choice(np.uint8([60, 160, 230]), (5, CELLS, CELLS))
    photos(folder / "d", levels.repeat(CELL, 1).repeat(CELL, 2))
    (folder / "labels").mkdir()
    for number, each in enumerate(levels.reshape(5, -1)):
        centres = (CORNERS[each > 128, :2] + CELL / 2) / SIDE
        lines = [f"0 {x} {y} {1 / CELLS} {1 / CELLS}\n" for x, y in centres]
        (folder / f"labels/{number}.txt").write_text("".join(lines))
    return folder, (levels == 230).sum() / (levels > 128).sum()


def test_evaluate_gives_map_and_the_boxes_kept(strict, cli, tmp_path):
    folder, share = strict
    flags = [folder / "b", "--dataset", folder / "d", "--against", folder / "float.yaml"]
    outcome = cli("evaluate", *flags, "--labels", folder / "labels", "--json", "--html", "r.html")
    result = json.loads(outcome.out)
    assert result["measures"]["boxes_kept"] == share
    assert result["measures"]["box_overlap"] == pytest.approx(1)
    assert result["metric"] == result["measures"]["map"] == pytest.approx(share, abs=0.01)
    assert result["against_measures"] == {"map": 1, "map50": 1}
    lost = [sum(not box["is_paired"] for box in each["theirs"]) for each in result["differences"]]
    assert lost == sorted(lost, reverse=True)
    assert (tmp_path / "r.html").read_text().count('class="alone"') == sum(lost)
    outcome = cli("evaluate", *flags, "--min-metric", "0.97")
    assert (outcome.status, f"FAILED. It has {share:.2%} for boxes kept" in outcome.out) == (
        1,
        True,
    )
    outcome = cli("evaluate", *flags[:-1], folder / "float.onnx")
    assert (outcome.status, "gives tensors, and this model boxes" in outcome.err) == (2, True)


def test_ci_gates_on_the_boxes_kept(strict, cli):
    folder, share = strict
    model = {"path": "strict.yaml", "dataset": "d", "against": "float.yaml", "min_metric": 0.9}
    (folder / "ci.yaml").write_text(json.dumps({"profiles": ["host"], "models": [model]}))
    earlier = {"model": "strict", "profile": "host", "instructions": None}
    cells = [{**earlier, "metric": 0.99, "metric_key": "boxes_kept"}]
    Path("old.json").write_text(json.dumps({"format_version": 1, "cells": cells}))
    outcome = cli("ci", folder / "ci.yaml", "--baseline", "old.json", "--json")
    (cell,) = json.loads(outcome.out)["cells"]
    assert (outcome.status, cell["metric"]) == (1, share)
    assert "--min-metric is 90.00%" in cell["summary"]
    assert "the baseline's 99.00%" in cell["summary"]


def test_masks_overlap(tmp_path):
    paths = []
    for name, least in (("ours", 0.75), ("theirs", 0.5)):
        weights = {"w": np.float32([[[[0]]], [[[1]]]]), "b": np.float32([least, 0])}
        saved(
            model_of("y = Conv(x, w, b)", {"x": normal(1, 1, SIDE, SIDE)}, **weights),
            tmp_path / f"{name}.onnx",
        )
        steps = {"x": GRAY}, {"y": {"decode": "mask"}}
        paths.append(write_pipeline(tmp_path / f"{name}.yaml", f"{name}.onnx", *steps))
    data = {"x": frames(6), "truth": frames(6) > 191}
    result = deploykit.evaluate(
        paths[0], profile="host", dataset=data, labels="truth", against=paths[1]
    )
    bright, light = (data["x"] > 191).mean(), (data["x"] > 127).mean()
    overlap = pytest.approx((bright / light + (1 - light) / (1 - bright)) / 2)
    assert result.measures == {"mean_iou": 1, "mask_overlap": overlap}
    assert result.against_measures == {"mean_iou": overlap}
    result = deploykit.quantize(paths[1], dataset={"x": frames(20)}, output=tmp_path / "q.onnx")
    assert 0.97 < result.after.measures["mask_overlap"] <= 1


def test_a_classifier_is_scored_by_subfolders(tmp_path):
    data, names = np.load(DIGITS.with_suffix(".npz")), list("jihgfedcba")
    pixels = np.uint8(np.rint(data["image"][:60, 0] / data["image"].max() * 240))
    for number, (picture, label) in enumerate(zip(pixels, data["labels"], strict=False)):
        (tmp_path / "d" / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(tmp_path / f"d/{names[label]}/{number}.png")
    before = image_input("gray", 8, 8, std=240 / float(data["image"].max()))
    after = {"decode": "classes", "names": names}
    path = write_pipeline(tmp_path / "p.yaml", DIGITS, {"image": before}, {"probabilities": after})
    made = deploykit.quantize(path, dataset=tmp_path / "d", output=tmp_path / "q.onnx")
    assert made.after.accuracy > 0.9
    result = deploykit.evaluate(made.output, profile="host", dataset=tmp_path / "d", against=path)
    assert (result.accuracy > 0.9, result.top5_accuracy, result.agreement) == (True, 1, 1)


METRICS = """
import math
import numpy as np

def psnr(outputs, expected):
    print("this is no JSON")
    errors = [np.abs(ours["y"] - theirs["y"]).max() for ours, theirs in zip(outputs, expected)]
    return -20 * math.log10(max(errors))

def confidence(outputs, labels):
    return np.mean([ours["probabilities"][0, label] for ours, label in zip(outputs, labels)])

def words(outputs, labels):
    return "good"
"""


def test_a_users_function_is_the_goal(cli, tmp_path):
    Path("mine.py").write_text(METRICS)
    x = normal(60, 6)
    weights = {"w": normal(6, 8), "v": normal(8, 3)}
    saved(
        model_of("h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)", {"x": x[:1]}, **weights),
        Path("m.onnx"),
    )
    np.savetxt("d.csv", x, delimiter=",", header="a,b,c,d,e,f")
    flags = ["m.onnx", "--dataset", "d.csv", "-o", "q.onnx", "--metric", "mine.py:psnr", "--json"]
    result = json.loads(cli("quantize", *flags, "--min-metric", "40").out)
    assert result["unwidened"]["measures"]["metric"] < 40 <= result["after"]["measures"]["metric"]
    outcome = cli("quantize", *flags, "--min-metric", "300")
    assert (outcome.status, "for psnr" in json.loads(outcome.out)["shortfall"]) == (1, True)


def test_a_users_function_is_given_the_labels(host_bundle, cli):
    Path("mine.py").write_text(METRICS)
    data = {name: array[:20] for name, array in np.load(DIGITS.with_suffix(".npz")).items()}
    np.savez("d.npz", **data)
    scores = deploykit.run(host_bundle, dataset=data).outputs["probabilities"]
    flags = [host_bundle, "--dataset", "d.npz", "--labels", "labels", "--metric"]
    outcome = cli("evaluate", *flags, "mine.py:confidence", "--min-metric", "1", "--json")
    assert outcome.status == 1
    assert json.loads(outcome.out)["metric"] == pytest.approx(
        scores[range(20), 0, data["labels"]].mean()
    )
    for metric, message in [
        ("mine.py", "FILE.py:FUNCTION"),
        ("mine.py:psrn", "Did you mean 'psnr'"),
        ("mine.py:psnr", "psnr failed at mine.py:7"),
        ("mine.py:words", "must return one number"),
    ]:
        outcome = cli("evaluate", *flags, metric)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
