"""`verify` passes any list of detections that rounding could give, and no other."""

import numpy as np
import pytest
from helpers import model_of, saved
from pipeline_files import image_input, loaded, random_frame, tiny_detector, write_pipeline

import deploykit
from deploykit.compiler.operators import suppression
from deploykit.data.params import read_params
from deploykit.data.steps import Decoded, Frame
from deploykit.device.watching import paused_calls
from deploykit.frontend.preparation import prepare_model
from deploykit.package.bundle.folder import open_bundle
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows.judging.choices import ChoiceJudge
from deploykit.workflows.judging.rankings import (
    Anchors,
    Impossible,
    explain_classes,
    explain_detections,
)
from deploykit.workflows.judging.verdict import failed_pairs
from deploykit.workflows.shared.cases import Case

# A box, a score and a class.
ANCHORS = np.array(
    [
        [0, 0, 30, 10, 0.9, 0],
        [10, 0, 40, 10, 0.8, 0],  # It overlaps the first by just max_iou.
        [1, 0, 31, 10, 0.7, 0],  # The first suppresses it.
        [50, 50, 70, 70, 0.600001, 0],
        [51, 50, 71, 70, 0.6, 0],  # Either of these two suppresses the other.
        [80, 80, 110, 90, 0.500001, 0],  # It is at min_score, and leaves the frame.
        [0, 0, 30, 10, 0.55, 1],
        [0, 50, 10, 60, 0.4, 0],
    ]
)
SETTINGS = image_input("nv12", 50, 40, std=255)


def explain(rows, max_count=10, blends=False, change=0):
    scores = np.eye(2)[ANCHORS[:, 5].astype(int)] * ANCHORS[:, 4:5]
    anchors = Anchors(ANCHORS[:, :4], scores, np.full(8, 0.01), np.full(8, 1e-4))
    table = ANCHORS[rows].clip(0, 100) + change
    table[:, 4] = np.minimum.accumulate(table[:, 4])
    given = {"boxes": table[:, :4], "scores": table[:, 4], "classes": table[:, 5].astype(int)}
    decoded = Decoded("boxes", 2, max_count, 0.5, 0.5, blends)
    return explain_detections(given, anchors, decoded, Frame("rgb", 100, 100))


@pytest.mark.parametrize("rows", [[0, 1, 3, 6, 5], [0, 3, 6, 5], [0, 1, 4, 6, 5], [0, 4, 6]])
def test_each_side_of_a_tie_is_right(rows):
    np.testing.assert_array_equal(explain(rows)["boxes"].values, ANCHORS[rows, :4].clip(0, 100))
    explain(rows[:2], max_count=2)


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [0, 3],
        [0, 6],
        [1, 3, 6],
        [0, 2, 3, 6],
        [0, 3, 4, 6],
        [0, 3, 6, 7],
        [3, 0, 6],
        [0, 0, 3, 6],
    ],
)
def test_any_other_list_is_wrong(rows):
    with pytest.raises(Impossible):
        explain(rows)


@pytest.mark.parametrize("change", [*np.diag([0.05, 0.05, 0.05, 0.05, 0.001, 1]), np.nan])
def test_so_is_any_other_value(change):
    with np.errstate(invalid="ignore"), pytest.raises(Impossible):
        explain([0, 3, 6], change=change)


@pytest.mark.parametrize("members", [[0, 2], [0, 1, 2]])
def test_a_blend_may_or_may_not_hold_a_tied_box(members):
    mean = np.average(ANCHORS[members], 0, ANCHORS[members, 4])
    explain([0], 1, blends=True, change=(mean - ANCHORS[0]) * [1, 1, 1, 1, 0, 0])
    with pytest.raises(Impossible):
        explain([0], 1, blends=True, change=[0, 1, 0, 0, 0, 0])


def test_tied_classes_come_in_either_order():
    ranked, decoded = np.array([0.1, 0.5, 0.500001, 0.3]), Decoded("classes", 4, 2)
    for classes in ([1, 2], [2, 1]):
        explain_classes(np.array(classes), ranked, 1e-5, decoded)
    for classes in ([2, 3], [2, 2], [2, 4], [2]):
        with pytest.raises(Impossible):
            explain_classes(np.array(classes), ranked, 1e-5, decoded)


def detector(folder, is_quantized=False, bias=-1.0, **keys):
    model = tiny_detector(folder / "m.onnx", is_quantized, bias)
    return write_pipeline(
        folder / "p.yaml", model, {"x": SETTINGS}, {"y": {"decode": "yolov8", **keys}}
    )


def test_a_score_at_the_threshold_passes_with_or_without_its_box(tmp_path):
    def answers(**keys):
        model = prepare_model(detector(tmp_path, **keys), {})
        return model, Reference(model.source, model.graph.output_names).run(inputs)

    inputs = {"x": random_frame(SETTINGS)}
    every = answers()[1]
    model, expected = answers(min_score=float(every["scores"][3]))
    assert len(expected["scores"]) == 3
    judge, case = ChoiceJudge(model.graph, lambda: model.weights), Case("c", inputs, expected)

    def rule(count):
        found = {name: array[:count].copy() for name, array in every.items()}
        found["scores"][3:] = np.nextafter(found["scores"][3:], 1)
        return judge.rule(case, found, expected)

    assert rule(4).is_near_tie and not failed_pairs(rule(4).checks)
    assert failed_pairs(rule(2).checks) and failed_pairs(rule(5).checks)


def test_a_quantized_detector_is_exercised_and_tests_itself(tmp_path):
    """It finds nothing in noise, nor in the first drawings."""
    path = detector(tmp_path, is_quantized=True, bias=-5.0, min_score=0.5)
    bundle = deploykit.build(path, profile="host", output=tmp_path / "bundle").bundle
    assert len(read_params(bundle / "test/outputs.params")["boxes"])
    assert open_bundle(bundle).manifest.by_twin == ("boxes", "scores", "classes")
    assert deploykit.deploy(bundle, device="local", to=str(tmp_path / "board")).passed


def test_rows_that_are_not_chosen_keep_nothing_of_an_earlier_run(tmp_path):
    """A bundle's kernels are compared with the twin's, whose memory has held other things."""
    every, one = ({"x": np.arange(8) >= first} for first in (0, 7))
    path = saved(model_of("y = NonZero(x)", every), tmp_path / "m.onnx")
    with loaded(path, "host", every) as (model, _):
        model.run(every)
        found = [call.read(-2) for call in paused_calls(model, one) if call.kernel == "nonzero"]
    assert found[0].ravel().tolist() == [7] + [0] * 7


def test_wrong_suppression_fails(tmp_path, monkeypatch):
    overlaps = suppression._overlaps
    monkeypatch.setattr(suppression, "_overlaps", lambda a, b, most: overlaps(a, b, most * 1.1))
    inputs = {"x": random_frame(SETTINGS)}
    path = detector(tmp_path, is_quantized=True, max_iou=0.3)
    result = deploykit.verify(path, profile="host", inputs=inputs)
    assert result.fault == "compiler" and "y:yolov8" in result.diagnosis.kernel.nodes
