"""Each family's boxes are those of its published decoding.

The models here hand on their other inputs, so that a test chooses what is decoded.
"""

import cv2
import numpy as np
import published_steps as published
import pytest
from helpers import model_of, saved
from pipeline_files import image_input, loaded, random_frame, write_pipeline
from published_steps import assert_same_detections, blended, fitted, suppressed

from deploykit.errors import InputError
from deploykit.frontend.preparation import prepare_model
from deploykit.reference.onnx_runtimes import Reference

SIZE = 64, 32
ODD = image_input("rgb", 101, 77)


def pipeline_of(folder, heads, output, settings=ODD, body=None, opset=11, **numbers):
    image = np.zeros((1, 3, *SIZE[::-1]), np.float32)
    body = body or " ".join(f"y{name} = Identity({name})" for name in heads)
    model = model_of(f"yimage = Identity(x) {body}", {"x": image, **heads}, opset, **numbers)
    names = [value.name for value in model.graph.output][1:]
    outputs = {"found": {"values": names, **output}, "yimage": {}}
    return write_pipeline(
        folder / "p.yaml", saved(model, folder / "m.onnx"), {"x": settings}, outputs
    )


def runs(path, cases, profile=None, aot=False, settings=ODD):
    """Yields each case's heads and outputs, from the reference or else from a device."""
    frame = {"x": random_frame(settings)}
    if profile:
        with loaded(path, profile, frame | cases[0], aot) as (model, _):
            yield from [(heads, model.run(frame | heads)) for heads in cases]
    else:
        model = prepare_model(path, {})
        reference = Reference(model.source, model.graph.output_names)
        yield from ((heads, reference.run(frame | heads)) for heads in cases)


def check(results, expected_of, settings=ODD, most=5):
    """The cases are to give no box, a few, and too many."""
    back, counts = fitted(random_frame(settings), settings, SIZE)[1], []
    for heads, outputs in results:
        assert_same_detections(outputs, expected_of(heads), back)
        counts.append(len(outputs["scores"]))
    assert counts[0] == 0 and 0 < counts[1] < most and counts[2] == most


def shares(shape, level, seed=0):
    """Scores of which none, three or most are high, for a level of 0, 1 or 2."""
    random = np.random.default_rng([seed, level])
    scores = random.uniform(0.001, 0.05, shape)
    high = random.permutation(scores.size)[: (0, 3, scores.size * 3 // 4)[level]]
    scores.flat[high] = random.uniform(0.75, 0.99, len(high))
    return scores.astype(np.float32)


def logits(scores):
    return np.log(scores / (1 - scores))


def uniform(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def yolo_boxes(count):
    return np.hstack([uniform(0, 1, count, 2) * SIZE, uniform(8, 30, count, 2)]).astype(np.float32)


@pytest.mark.parametrize(("profile", "aot"), [(None, False), ("mips", True)])
def test_yolov8_with_quantized_scores_beside_float_boxes(profile, aot, tmp_path):
    """Many scores are equal, and a device with no FPU compares only their integers."""
    cases = [
        {"boxes_": yolo_boxes(42).T[None], "codes": (shares((1, 3, 42), n) * 32).astype(np.int8)}
        for n in range(3)
    ]
    body = "s = DequantizeLinear(codes, scale, zero) y = Concat <axis = 1> (boxes_, s)"
    output = {"decode": "yolov8", "max_count": 5, "units": "pixels"}
    numbers = {"scale": np.float32(1 / 32), "zero": np.int8(0)}
    path = pipeline_of(tmp_path, cases[0], output, body=body, opset=18, **numbers)
    kinds = {node.op_type for node in prepare_model(path, {}).graph.proto.graph.node}
    assert "DequantizeLinear" not in kinds

    def expected(heads):
        table = np.concatenate([heads["boxes_"], heads["codes"] / 32], 1)
        return suppressed(published.yolov8(table), 0.25, 0.45, 5)

    check(runs(path, cases, profile, aot), expected)


@pytest.mark.parametrize("fit", ["letterbox", "stretch", "crop"])
def test_yolov5(fit, tmp_path):
    settings, classes = image_input("nv12", 50, 90, fit=fit), uniform(0.4, 1, 126, 80)
    cases = [
        {"t": np.hstack([yolo_boxes(126), shares((126, 1), n), classes])[None]} for n in range(3)
    ]
    output = {"decode": "yolov5", "max_count": 5, "units": "pixels"}
    results = runs(pipeline_of(tmp_path, cases[0], output, settings), cases, settings=settings)
    check(results, lambda heads: suppressed(published.yolov5(heads["t"]), 0.25, 0.45, 5), settings)


@pytest.mark.parametrize("per_class", [True, False])
def test_one_box_in_two_classes(per_class, tmp_path):
    table = np.zeros((1, 6, 42), np.float32)
    table[0, :, :2] = np.transpose([[30, 16, 20, 20, 0.9, 0], [30, 16, 20, 20, 0, 0.8]])
    output = {"decode": "yolov8", "units": "pixels", "per_class": per_class}
    ((_, found),) = runs(pipeline_of(tmp_path, {"t": table}, output), [{"t": table}])
    assert found["classes"].tolist() == ([0, 1] if per_class else [0])


def test_yunet(tmp_path):
    def heads_of(level):
        heads = {}
        for kind in ("cls", "obj", "bbox"):
            for stride, count in ((8, 32), (16, 8), (32, 2)):
                shown = level if stride == 8 or level == 2 else 0
                heads[f"{kind}_{stride}"] = {
                    "cls": uniform(0.6, 1, 1, count, 1),
                    "obj": shares((1, count, 1), shown),
                    "bbox": uniform(-0.5, 1, 1, count, 4),
                }[kind]
        return heads

    cases = list(map(heads_of, range(3)))
    path = pipeline_of(tmp_path, cases[0], {"decode": "yunet", "max_count": 5})
    check(runs(path, cases), lambda h: suppressed(published.yunet(h, SIZE), 0.6, 0.3, 5))


@pytest.mark.parametrize("profile", [None, "armeb"])
def test_blazeface_blends_its_boxes(profile, tmp_path):
    offsets = np.concatenate([uniform(-3, 3, 1, 112, 2), uniform(8, 16, 1, 112, 14)], 2)
    cases = [{"r": offsets, "c": logits(shares((1, 112, 1), n))} for n in range(3)]
    path = pipeline_of(tmp_path, cases[0], {"decode": "blazeface", "max_count": 5})

    def expected(heads):
        return blended(published.blazeface(heads["r"], heads["c"], SIZE), 0.5, 0.3, 5)

    check(runs(path, cases, profile), expected)


@pytest.mark.parametrize("family", ["ultraface", "ssd"])
def test_offsets_from_anchors(family, tmp_path):
    """The file of anchors and the offsets are in TensorFlow's order."""
    priors = published.ultraface_priors(SIZE)
    count, output, order = len(priors), {"decode": family, "max_count": 5}, [0, 1, 2, 3]
    if family == "ssd":
        order = [1, 0, 3, 2]
        np.save(tmp_path / "anchors.npy", priors[:, order])
        output |= {"anchors": "anchors.npy", "order": "yx", "min_score": 0.7, "max_iou": 0.3}
    background = uniform(-2, 2, 1, count, 1)
    cases = [
        {
            "b": uniform(-2, 2, 1, count, 4),
            "s": np.dstack([background, background + logits(shares((1, count, 1), level))]),
        }
        for level in range(3)
    ]

    def expected(heads):
        return suppressed(
            published.ssd(heads["b"][..., order], heads["s"], priors, SIZE), 0.7, 0.3, 5
        )

    check(runs(pipeline_of(tmp_path, cases[0], output), cases), expected)


def test_boxes_that_a_file_of_the_users_decodes(tmp_path):
    """It is in a later operator set than the model, and gives the names that the pipeline does."""
    cases = [{"t": np.hstack([yolo_boxes(50), shares((50, 2), n)])} for n in range(3)]
    body = """
        centres, sides, scores = Split <axis = 1, num_outputs = 3> (table)
        halves = Mul(sides, half)   low = Sub(centres, halves)   high = Add(centres, halves)
        boxes = Concat <axis = 1> (low, high)
    """
    own = model_of(body, {"table": cases[0]["t"]}, 18, half=np.float32(0.5))
    own.graph.output.add(name="scores")
    own.graph.output.add(name="boxes")
    saved(own, tmp_path / "own.onnx")
    output = {"through": "own.onnx", "decode": "corners", "units": "pixels", "max_count": 5}
    results = runs(pipeline_of(tmp_path, cases[0], output), cases)
    check(results, lambda h: suppressed(published.yolov8(h["t"].T[None]), 0.25, 0.45, 5))
    ((heads, outputs),) = runs(pipeline_of(tmp_path, cases[0], {"decode": "own.onnx"}), cases[:1])
    np.testing.assert_array_equal(outputs["scores"], heads["t"][:, 4:])


@pytest.mark.parametrize(
    ("decode", "row", "count", "message"),
    [
        ("yolov8", [30, 16, 9, 9, 0.5, -3], 42, "give 'class_count'"),
        ("yolov8", [3, 2, 1, 1, 0.5], 42, "like neither pixels nor fractions"),
        ("yolov8", [30, 16, 9, 9, 0.5, 0.5], 126, "it is yolov5"),
        ("yolov5", [30, 16, 9, 9, 0.5, 0.5], 42, "it is yolov8"),
    ],
)
def test_another_kind_of_table_is_refused(decode, row, count, message, tmp_path):
    rows = np.tile(np.float32(row), (1, count, 1)).transpose(0, 2, 1)
    heads = {"t": np.zeros_like(rows)}
    path = pipeline_of(tmp_path, heads, {"decode": decode}, body="y = Add(t, rows)", rows=rows)
    with pytest.raises(InputError, match=message):
        prepare_model(path, {})


def test_a_mask_of_more_classes_than_a_byte_holds(tmp_path):
    heads, settings = {"t": uniform(0, 1, 1, 300, 32, 64)}, image_input("gray", 64, 32)
    body = "y = ArgMax <axis = 1> (t)"
    path = pipeline_of(tmp_path, heads, {"decode": "mask"}, settings, body)
    ((_, outputs),) = runs(path, [heads], settings=settings)
    np.testing.assert_array_equal(outputs["mask"], heads["t"][0].argmax(0))


def test_best_classes(tmp_path):
    heads = {"t": uniform(-4, 4, 1, 10)}
    output = {"decode": "classes", "max_count": 3, "activation": "softmax"}
    ((_, outputs),) = runs(pipeline_of(tmp_path, heads, output), [heads])
    best, powers = np.argsort(-heads["t"][0])[:3], np.exp(heads["t"][0])
    assert outputs["classes"].tolist() == best.tolist()
    np.testing.assert_allclose(outputs["scores"], powers[best] / powers.sum(), 1e-5)


@pytest.mark.parametrize(("profile", "classes"), [("armeb", 5), (None, 1)])
def test_a_mask_in_the_frames_pixels(profile, classes, tmp_path):
    """The frame fills the middle half of the letterbox."""
    heads, settings = {"t": uniform(-1, 1, 1, classes, 16, 32)}, image_input("gray", 75, 75)
    path = pipeline_of(tmp_path, heads, {"decode": "mask"}, settings)
    ((_, outputs),) = runs(path, [heads], profile, settings=settings)
    labels = heads["t"][0].argmax(0) if classes > 1 else heads["t"][0, 0] > 0
    seen = labels[:, 8:24].astype(np.uint8)
    expected = cv2.warpAffine(
        seen,
        np.array([[16 / 75, 0, 8 / 75 - 0.4999], [0, 16 / 75, 8 / 75 - 0.4999]]),
        (75, 75),
        flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
    )
    np.testing.assert_array_equal(outputs["mask"], expected, strict=True)
