"""NonMaxSuppression of enough boxes to fill several levels of its heap."""

import numpy as np
from helpers import assert_computes


def test_it_chooses_what_onnx_runtime_does(profile):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 60, (2, 700, 2))
    boxes = np.concatenate([corners, corners + random.uniform(5, 30, corners.shape)], -1)
    # With ties, both zeros and both infinities.
    scores = random.integers(-40, 40, (2, 3, 700)) / 8
    scores[:, :, [3, 50, 51, 400, 600]] = [-0.0, np.inf, -np.inf, np.inf, 0]
    body = """
        y_few = NonMaxSuppression(boxes, scores, few, overlap)
        y_all = NonMaxSuppression(boxes, scores, many, overlap)
        y_above = NonMaxSuppression(boxes, scores, many, overlap, least)
    """
    inputs = {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}
    limits = {"overlap": np.float32([0.3]), "least": np.float32([-0.5])}
    assert_computes(profile, body, inputs, few=[5], many=[1000], **limits)
