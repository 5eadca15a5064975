"""What a pipeline takes and gives, as its graph and its bundle both record it."""

from dataclasses import dataclass, field
from typing import Literal

PixelFormat = Literal["rgb", "bgr", "gray", "nv12", "nv21", "i420", "yuyv"]
Fit = Literal["letterbox", "stretch", "crop"]
Kind = Literal["boxes", "classes", "mask"]

BOXES, SCORES, CLASSES, MASK = "boxes", "scores", "classes", "mask"

STEPS = "deploykit.steps"
"""In a pipeline's metadata, as JSON: its `Steps`."""
EMBEDDED_PIPELINE = "deploykit.pipeline"
"""In a bare model's metadata, as JSON: the settings of the steps that loading puts around it."""


@dataclass(frozen=True)
class Frame:
    """An input of bytes from a camera. YUV is BT.601's, with Y from 16 to 235."""

    format: PixelFormat
    width: int
    height: int
    fit: Fit = "letterbox"

    @property
    def shape(self) -> tuple[int, ...]:
        if self.format in ("nv12", "nv21", "i420"):
            return self.height * 3 // 2, self.width
        depth = {"gray": (), "yuyv": (2,)}.get(self.format, (3,))
        return self.height, self.width, *depth


@dataclass(frozen=True)
class Sound:
    """An input of int16 samples in one channel, of which each run takes the next `step`."""

    rate: int
    step: int

    @property
    def seconds(self) -> float:
        """Of a step."""
        return self.step / self.rate


@dataclass(frozen=True)
class Decoded:
    """What a decoder gives.

    | `kind` | Outputs |
    |---|---|
    | `boxes` | `boxes`, `scores` and `classes`, with a row for each detection, best first |
    | `classes` | `classes` and `scores`, best first |
    | `mask` | `mask`, with the class of each of the frame's pixels |
    """

    kind: Kind
    class_count: int
    max_count: int = 0
    min_score: float | None = None
    max_iou: float | None = None
    blends: bool = False
    """Whether a box is the mean of those that it suppresses, weighted by their scores."""
    per_class: bool = True
    """Whether a box suppresses only those of its own class."""

    @property
    def outputs(self) -> tuple[str, ...]:
        by_kind = {"boxes": (BOXES, SCORES, CLASSES), "classes": (CLASSES, SCORES), "mask": (MASK,)}
        return by_kind[self.kind]


@dataclass(frozen=True)
class Steps:
    """Empty for a model that is no pipeline."""

    frames: dict[str, Frame] = field(default_factory=dict)
    """By input."""
    decoded: tuple[Decoded, ...] = ()
    sounds: dict[str, Sound] = field(default_factory=dict)
    """By input."""

    @property
    def constant_outputs(self) -> tuple[str, ...]:
        """Those that can hold only one value: the classes of a detector that knows one."""
        detector = self.of_kind("boxes")
        return (CLASSES,) if detector and detector.class_count == 1 else ()

    def of_kind(self, kind: Kind) -> Decoded | None:
        return next((each for each in self.decoded if each.kind == kind), None)
