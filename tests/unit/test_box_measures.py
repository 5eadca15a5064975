"""Labels of boxes and masks, and the measures of both."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from deploykit.data.box_labels import BoxLabels
from deploykit.data.boxes import AveragePrecision, BoxAgreement, Boxes
from deploykit.data.datasets import open_dataset
from deploykit.data.input_rules import InputRules
from deploykit.data.masks import MaskLabels, MaskOverlap
from deploykit.data.steps import Frame
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError

RULES = InputRules([TensorSpec("x", "uint8", (8, 8))], frames={"x": Frame("gray", 8, 8)})
IDS = [1, 3, 7]


def pictures(folder, count):
    (folder / "images").mkdir()
    for number in range(count):
        Image.new("L", (200, 100)).save(folder / f"images/{number}.png")
    return open_dataset(folder / "images").samples(RULES)


def coco_file(count, annotations):
    return {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 200, "height": 100} for n in range(count)
        ],
        "annotations": [{"id": n, "area": 1, **each} for n, each in enumerate(annotations, 1)],
        "categories": [{"id": each, "name": f"kind {each}"} for each in IDS],
    }


def boxes(*rows):
    """Of four edges, a class and a score each."""
    table = np.array(rows, float).reshape(-1, 6)
    return Boxes.of({"boxes": table[:, :4], "classes": table[:, 4], "scores": table[:, 5]})


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_is_that_of_pycocotools(seed, tmp_path):
    random, labels, answers = np.random.default_rng(seed), [], []
    for image in random.integers(18, size=70).tolist():
        box, category = random.integers(8, 50, 4), int(random.choice(IDS))
        is_crowd = int(random.random() < 0.15)
        entry = {"image_id": image, "category_id": category}
        labels.append({**entry, "bbox": box.tolist(), "iscrowd": is_crowd})
        for _ in range(random.integers(4)):
            near, score = box + random.integers(-3, 4, 4), round(random.random(), 1)
            wrong = {"category_id": 3, "image_id": 18} if random.random() < 0.1 else {}
            answers.append({**entry, **wrong, "bbox": near.tolist(), "score": score})
    (tmp_path / "a.json").write_text(json.dumps(coco_file(20, labels)))
    known, precision = (
        BoxLabels(tmp_path / "a.json", pictures(tmp_path, 20), 3, ()),
        AveragePrecision(),
    )
    for image, label in enumerate(known.take(range(20))):
        rows = [
            (x, y, x + width, y + height, IDS.index(each["category_id"]), each["score"])
            for each in answers
            for x, y, width, height in [each["bbox"]]
            if each["image_id"] == image
        ]
        precision.add(boxes(*rows), Boxes.of(label))
    truth = COCO(tmp_path / "a.json")
    theirs = COCOeval(truth, truth.loadRes(answers), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    ours = precision.by_overlap()
    assert [ours.mean(), ours[0], ours[5]] == pytest.approx(theirs.stats[:3], abs=1e-9)


def test_a_box_is_kept_once_and_only_by_its_class():
    agreement = BoxAgreement(min_score=0.5)
    theirs = boxes((0, 0, 10, 10, 0, 0.9), (0, 0, 10, 9, 0, 0.8), (20, 0, 30, 10, 1, 0.7))
    agreement.add(boxes((0, 0, 10, 8, 0, 0.9), (20, 0, 30, 10, 0, 0.7)), theirs)
    agreement.add(boxes(), boxes())
    assert (agreement.theirs, agreement.kept, agreement.added) == (3, 1, 1)
    assert agreement.overlap_sum == pytest.approx(8 / 9)


def test_yolo_files_hold_boxes_outlines_or_nothing(tmp_path):
    samples = pictures(tmp_path, 3)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/0.txt").write_text("\ufeff2 0.5 0.5 0.2 0.4\r\n\r\n")
    (tmp_path / "labels/1.txt").touch()
    (tmp_path / "labels/2.txt").write_text("1 .4 .3 .6 .3 .5 .7")
    for dataset in (samples, open_dataset(tmp_path).samples(RULES)):
        for folder in (tmp_path / "labels", tmp_path):
            found = list(BoxLabels(folder, dataset, 3, ()).take(range(3)))
            assert [each["classes"].tolist() for each in found] == [[2], [], [1]]
            np.testing.assert_allclose(
                [found[n]["boxes"][0] for n in (0, 2)], [[80, 30, 120, 70]] * 2
            )
    for text, message in [
        ("0 100 50 40 40", "shares of the picture"),
        ("3 .5 .5 .2 .2", "the class is 3"),
        ("0 0,5 0,5 0,2 0,2", "a box is a class number"),
    ]:
        (tmp_path / "labels/1.txt").write_text(text)
        with pytest.raises(InputError, match=rf"1\.txt:1: .*{message}"):
            BoxLabels(tmp_path / "labels", samples, 3, ())


def test_coco_files_that_do_not_fit_are_refused(tmp_path):
    samples, path = pictures(tmp_path, 2), tmp_path / "a.json"
    content = coco_file(2, [{"image_id": 0, "category_id": 3, "bbox": [1, 2, 3, 4]}])
    path.write_text(json.dumps(content))
    assert next(BoxLabels(path, samples, 1, ["kind 3"]).take([0]))["classes"].tolist() == [0]
    with pytest.raises(InputError, match="3 categories, and the model 80 classes"):
        BoxLabels(path, samples, 80, ())
    for change, message in [
        ({"images": content["images"][:1]}, r"its images lack '1\.png'"),
        ({"images": [{"id": 0, "file_name": "0.png", "width": 100, "height": 200}]}, "200x100"),
        ({"annotations": [{"image_id": 0, "category_id": 3}]}, r"annotations\.0\.bbox"),
        ({"annotations": []}, "no box"),
    ]:
        path.write_text(json.dumps(content | change))
        with pytest.raises(InputError, match=message):
            BoxLabels(path, samples, 3, ())


def test_masks_overlap_by_class_and_void_pixels_do_not_count(tmp_path):
    samples = pictures(tmp_path, 1)
    (tmp_path / "masks").mkdir()
    image = Image.frombytes("P", (3, 2), bytes([0, 0, 2, 2, 2, 255]))
    image.putpalette(bytes(range(256)) * 3)
    image.save(tmp_path / "masks/0.png")
    (label,) = MaskLabels(tmp_path / "masks", samples, 3).take([0])
    overlap = MaskOverlap()
    overlap.add(np.array([[0, 2, 2], [2, 2, 1]]), label["mask"])
    assert overlap.mean == pytest.approx((1 / 2 + 3 / 4) / 2)
