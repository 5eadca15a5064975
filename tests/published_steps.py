"""A pipeline's steps as their makers do them: OpenCV, and each family's decoding in plain loops."""

import math

import cv2
import numpy as np

_TO_RGB = {
    "bgr": cv2.COLOR_BGR2RGB,
    "gray": cv2.COLOR_GRAY2RGB,
    "nv12": cv2.COLOR_YUV2RGB_NV12,
    "nv21": cv2.COLOR_YUV2RGB_NV21,
    "i420": cv2.COLOR_YUV2RGB_I420,
    "yuyv": cv2.COLOR_YUV2RGB_YUY2,
}


def fitted(frame, settings, size):
    """The RGB picture of that width and height, and what takes its boxes back to the frame."""
    kind, width, height = settings["image"].values()
    rgb = frame if kind == "rgb" else cv2.cvtColor(frame, _TO_RGB[kind])
    fit, left, top, x, y = settings.get("fit", "letterbox"), 0, 0, 0, 0
    new = size
    if fit == "letterbox":
        ratio = min(size[0] / width, size[1] / height)
        new = round(width * ratio), round(height * ratio)
        left, top = (round((whole - part) / 2 - 0.1) for whole, part in zip(size, new, strict=True))
    elif fit == "crop":
        ratio = min(width / size[0], height / size[1])
        columns, rows = round(size[0] * ratio), round(size[1] * ratio)
        x, y = (width - columns) // 2, (height - rows) // 2
        rgb = rgb[y : y + rows, x : x + columns]
    picture = np.full((size[1], size[0], 3), settings.get("fill", 114), np.uint8)
    picture[top : top + new[1], left : left + new[0]] = cv2.resize(rgb, new)

    def back(boxes):
        scale = np.tile(np.divide(rgb.shape[1::-1], new), 2)
        moved = (np.reshape(boxes, (-1, 4)) - [left, top] * 2) * scale + [x, y] * 2
        return moved.clip(0, [width, height] * 2)

    return picture, back


def normalised(picture, settings):
    """With its channels last, and a batch."""
    channels = settings.get("channels", "rgb")
    if channels == "gray":
        picture = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None]
    pixels = (picture[..., ::-1] if channels == "bgr" else picture).astype(np.float32)
    return ((pixels - np.float32(settings.get("mean", 0))) / np.float32(settings.get("std", 1)))[
        None
    ]


def overlap(a, b):
    width, height = (max(0, min(a[k + 2], b[k + 2]) - max(a[k], b[k])) for k in (0, 1))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (areas - width * height) if width * height else 0


def suppressed(found, min_score, max_iou, max_count=100):
    """Each is a box, a score and a class."""
    boxes = [[x0, y0, x1 - x0, y1 - y0] for (x0, y0, x1, y1), _, _ in found]
    scores, classes = [float(each[1]) for each in found], [int(each[2]) for each in found]
    kept = cv2.dnn.NMSBoxesBatched(np.float64(boxes), scores, classes, min_score, max_iou)
    return [found[number] for number in kept][:max_count]


def blended(found, min_score, max_iou, max_count=100):
    """MediaPipe's weighted suppression."""
    left, results = sorted((d for d in found if d[1] > min_score), key=lambda d: -d[1]), []
    while left:
        is_near = [overlap(left[0][0], other[0]) > max_iou for other in left]
        is_near[0] = True
        boxes, weights, _ = zip(
            *(d for d, near in zip(left, is_near, strict=True) if near), strict=True
        )
        results.append((np.average(boxes, 0, weights), *left[0][1:]))
        left = [each for each, near in zip(left, is_near, strict=True) if not near]
    return results[:max_count]


def _corners(x, y, width, height):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def yolov8(table, scale=1):
    rows = table[0].T.astype(float)
    return [(_corners(*row[:4] * scale), row[4:].max(), row[4:].argmax()) for row in rows]


def yolov5(table):
    rows = table[0].astype(float)
    return [(_corners(*row[:4]), row[4] * row[5:].max(), row[5:].argmax()) for row in rows]


def yunet(outputs, size):
    found = []
    for stride in (8, 16, 32):
        cls, obj, box = (outputs[f"{kind}_{stride}"][0] for kind in ("cls", "obj", "bbox"))
        for number, (dx, dy, width, height) in enumerate(box.astype(float)):
            row, column = divmod(number, size[0] // stride)
            score = math.sqrt(np.clip(cls[number, 0], 0, 1) * np.clip(obj[number, 0], 0, 1))
            sides = math.exp(width) * stride, math.exp(height) * stride
            found.append((_corners((column + dx) * stride, (row + dy) * stride, *sides), score, 0))
    return found


def blazeface(regressors, logits, size):
    centres = [
        ((x + 0.5) * stride, (y + 0.5) * stride)
        for stride, count in ((8, 2), (16, 6))
        for y in range(size[1] // stride)
        for x in range(size[0] // stride)
        for _ in range(count)
    ]
    rows = zip(centres, regressors[0].astype(float), logits[0, :, 0].clip(-100, 100), strict=True)
    return [
        (_corners(x + row[0], y + row[1], *row[2:4]), 1 / (1 + math.exp(-logit)), 0)
        for (x, y), row, logit in rows
    ]


def ultraface_priors(size):
    priors = []
    sides = [10, 16, 24], [32, 48], [64, 96], [128, 192, 256]
    for stride, listed in zip((8, 16, 32, 64), sides, strict=True):
        across, down = (math.ceil(length / stride) for length in size)
        priors += [
            [(x + 0.5) / across, (y + 0.5) / down, side / size[0], side / size[1]]
            for y in range(down)
            for x in range(across)
            for side in listed
        ]
    return np.clip(priors, 0, 1)


def ssd(offsets, logits, priors, size):
    """The first class is the background."""
    found = []
    for (dx, dy, dw, dh), row, (x, y, w, h) in zip(offsets[0], logits[0], priors, strict=True):
        box = _corners(x + dx / 10 * w, y + dy / 10 * h, w * math.exp(dw / 5), h * math.exp(dh / 5))
        shares = np.exp(row.astype(float)) / np.exp(row.astype(float)).sum()
        found.append((np.multiply(box, size * 2), shares[1:].max(), shares[1:].argmax()))
    return found


def assert_same_detections(outputs, expected, back):
    assert outputs["classes"].tolist() == [each[2] for each in expected]
    np.testing.assert_allclose(outputs["scores"], [each[1] for each in expected], 1e-4)
    np.testing.assert_allclose(outputs["boxes"], back([each[0] for each in expected]), atol=0.02)
