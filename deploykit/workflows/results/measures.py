"""The figures that `evaluate` and `quantize` give for boxes, masks and a user's own metric."""

from dataclasses import dataclass
from pathlib import Path

METRIC = "metric"
"""The key of the user's own."""

FIGURES = {
    "accuracy": "top-1 accuracy",
    "agreement": "agreement",
    "map": "mAP",
    "map50": "mAP at an overlap of 0.5",
    "boxes_kept": "boxes kept",
    "boxes_expected": "forecast of boxes kept",
    "boxes_added": "boxes added",
    "box_overlap": "overlap of the kept boxes",
    "mean_iou": "overlap with the labels",
    "mask_overlap": "overlap of the masks",
}
"""By key, the name of each. All are shares."""
BESIDE_ANOTHER = (
    "agreement",
    "boxes_kept",
    "boxes_expected",
    "boxes_added",
    "box_overlap",
    "mask_overlap",
)
"""Those that compare two models."""


def figure_name(key: str) -> str:
    return FIGURES.get(key, key)


def figure_text(key: str, value: float) -> str:
    return f"{value:.2%}" if key in FIGURES else f"{value:.6g}"


@dataclass(frozen=True)
class Alarms:
    """How a score that listens for one sound does at a threshold."""

    threshold: float
    positives: int
    """The number of recordings that hold the sound."""
    missed: tuple[str, ...]
    miss_rate: float | None
    negative_hours: float
    """The length of the others."""
    false_alarms: int
    false_alarms_per_hour: float | None
    first_false_alarms: tuple[str, ...]


@dataclass(frozen=True)
class Box:
    corners: tuple[float, ...]
    """Left, top, right and bottom, in the picture's pixels."""
    label: str
    score: float | None
    is_paired: bool
    """Whether the other side has it too."""


@dataclass(frozen=True)
class Difference:
    """A sample whose boxes differ much from the other model's or, without one, from its labels."""

    sample: str
    picture: Path | None
    size: tuple[int, int]
    ours: tuple[Box, ...]
    theirs: tuple[Box, ...]
