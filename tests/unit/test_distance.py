"""Each part of an output is judged against its own size."""

import numpy as np
import pytest
from helpers import normal

from deploykit.data.distance import Distance


def measured(actual, expected, has_scores=False):
    distance = Distance(has_scores)
    for ours, theirs in zip(actual, expected, strict=True):
        distance.add(ours[None], theirs[None])
    return distance


@pytest.mark.parametrize(
    "arrange", [lambda y: y, lambda y: y.swapaxes(1, 2), lambda y: y.reshape(40, -1)]
)
def test_a_rare_score_that_is_lost_shows_beside_boxes(arrange):
    expected = np.concatenate([300 + 100 * normal(40, 4, 600), np.full((40, 3, 600), 1e-5)], 1)
    expected[7, 5, 9] = 0.9
    distance = measured(arrange(expected * (expected > 1)), arrange(expected), has_scores=True)
    assert distance.whole.snr_db > 40
    assert (distance.worst_part.snr_db, distance.score_error) == (0, 0.9)


def test_a_small_channel_an_offset_and_quiet_samples_show():
    expected = normal(100, 3) * [1000, 0.001, 1000]
    worst = measured(expected * [1, 0, 1], expected).worst_part
    assert (worst.name, worst.snr_db) == ("index 1 of axis 1", 0)
    kelvins = 300 + normal(100, 3) / 2
    assert measured(np.full((100, 3), 300), kelvins).worst_part.snr_db < 13
    loudness = np.array([[1000]] * 20 + [[1]] * 80)
    worst = measured(
        normal(100, 3) * loudness * (loudness > 1), normal(100, 3) * loudness
    ).worst_part
    assert (worst.name, worst.snr_db) == ("all but the largest samples", 0)


def test_classes_and_features_that_hardly_occur_raise_no_alarm():
    scores = np.eye(100)[np.arange(50) % 5] * 0.99 + 1e-4
    assert measured(np.round(scores * 255) / 255, scores, has_scores=True).worst_part.snr_db > 40
    features = np.maximum(normal(50, 20) - [2.2, *[-1] * 19], 0)
    assert measured(np.round(features * 50) / 50, features).worst_part.snr_db > 40
