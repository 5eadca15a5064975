"""Draws frames in which a detector finds something, since in noise it seldom does.

A few drawings of faces, figures and shapes are tried. If none is detected, the likeliest is
painted over, and each change is kept if it raises the best scores.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.frames import packed
from deploykit.data.steps import Frame
from deploykit.data.tensors import Array

Detect = Callable[[Array], tuple[Array, Array]]
"""From a frame to each anchor's box and its best score."""

_LONGEST_SIDE = 320
_TOP_SCORES = 8
_SKIN, _HAIR, _LIPS, _WHITE = (224, 172, 140), (50, 32, 24), (170, 80, 80), (240, 240, 240)

_Blot = tuple[float, float, float, float, Sequence[float]]
"""An ellipse: its centre, its two radii, and its colour."""

_FACE: Sequence[_Blot] = (
    *((0, 2.2, 1.7, 1.1, (60, 70, 130)), (0, 1, 0.4, 0.5, (195, 145, 118))),
    *((0, -0.2, 0.88, 1.02, _HAIR), (0, 0.08, 0.76, 0.98, _SKIN)),
    *((side * 0.33, -0.12, 0.24, 0.16, (196, 142, 116)) for side in (-1, 1)),
    *((side * 0.33, -0.1, 0.15, 0.07, _WHITE) for side in (-1, 1)),
    *((side * 0.33, -0.1, 0.075, 0.075, _HAIR) for side in (-1, 1)),
    *((side * 0.34, -0.29, 0.2, 0.04, _HAIR) for side in (-1, 1)),
    *((0, 0.3, 0.15, 0.06, (160, 105, 85)), (0, 0.14, 0.07, 0.17, (238, 192, 162))),
    *((0, 0.58, 0.27, 0.085, _LIPS), (0, 0.57, 0.24, 0.02, (90, 40, 40))),
)
_FIGURE: Sequence[_Blot] = (
    *((side * 0.1, 0.5, 0.09, 0.48, (40, 50, 90)) for side in (-1, 1)),
    *((side * 0.12, 0.96, 0.1, 0.04, _HAIR) for side in (-1, 1)),
    *((side * 0.28, 0.08, 0.04, 0.07, _SKIN) for side in (-1, 1)),
    *((side * 0.26, -0.28, 0.06, 0.33, (150, 40, 40)) for side in (-1, 1)),
    *((0, -0.25, 0.22, 0.38, (180, 50, 50)), (0, -0.52, 0.28, 0.11, (180, 50, 50))),
    *((x * 0.14, y * 0.14 - 0.8, a * 0.14, b * 0.14, rgb) for x, y, a, b, rgb in _FACE[1:]),
)


@dataclass(frozen=True)
class _Scene:
    name: str
    canvas: Array
    frame: Array
    scores: Array
    """Of each anchor."""
    box: Array
    """Of the best, on the canvas."""

    @property
    def merit(self) -> float:
        return float(self.scores.max() + np.sort(self.scores)[-_TOP_SCORES:].mean())


def frames_with_detections(
    spec: Frame, detect: Detect, min_score: float, runs: int
) -> dict[str, Array]:
    """By name, the clearest and then the most crowded. It calls `detect` at most so often."""
    shrink = -(-max(spec.width, spec.height) // _LONGEST_SIDE)
    size = -(-spec.height // shrink), -(-spec.width // shrink)
    random = np.random.default_rng(0)

    def tried(name: str, canvas: Array) -> _Scene:
        large = canvas.round().astype(np.uint8).repeat(shrink, 0).repeat(shrink, 1)
        frame = packed(large[: spec.height, : spec.width], spec.format).reshape(spec.shape)
        boxes, scores = detect(frame)
        scores = np.nan_to_num(scores)
        return _Scene(name, canvas, frame, scores, np.nan_to_num(boxes[scores.argmax()]) / shrink)

    scenes = [tried(name, canvas) for name, canvas in _drawings(size, random)]
    best = max(scenes, key=lambda scene: scene.merit)
    # Well past the threshold, so that every CPU finds it.
    wanted = min_score + 0.1 * (1 - min_score)
    for _ in range(runs - len(scenes)):
        if best.scores.max() > wanted:
            break
        painted = tried(best.name, _painted_over(best, random))
        best = painted if painted.merit >= best.merit else best
    others = [scene for scene in scenes if scene.name != best.name]
    crowded = max(others, key=lambda scene: np.count_nonzero(scene.scores > min_score))
    return {s.name: s.frame for s in (best, crowded) if s.scores.max() > min_score}


def _drawings(size: tuple[int, int], random: np.random.Generator) -> Iterator[tuple[str, Array]]:
    height, width = size

    def drawn(shape: Sequence[_Blot], places: Sequence[tuple[float, float, float]]) -> Array:
        wall = np.linspace((190, 200, 210), (120, 125, 110), height)[:, None]
        canvas = wall + random.normal(0, 3, (*size, 3))
        for x, y, scale in places:
            unit = scale * min(size)
            for dx, dy, a, b, rgb in shape:
                _paint(
                    canvas, (x * width + dx * unit, y * height + dy * unit, a * unit, b * unit, rgb)
                )
        return canvas.clip(0, 255)

    yield "a drawn face", drawn(_FACE, [(0.48, 0.45, 0.24)])
    yield "drawn faces", drawn(_FACE, [(0.52, 0.2, 0.1), (0.2, 0.45, 0.15), (0.78, 0.55, 0.17)])
    yield "a drawn figure", drawn(_FIGURE, [(0.48, 0.5, 0.45)])
    yield "drawn figures", drawn(_FIGURE, [(0.2, 0.5, 0.42), (0.5, 0.45, 0.3), (0.8, 0.55, 0.38)])
    blots = [_random_blot(random, np.array([-1, -1, 1, 1]), 0.25) for _ in range(24)]
    yield "drawn shapes", drawn(blots, [(0.5, 0.5, 0.6)])
    yield "drawn squares", 255.0 * (_grain(random, size, 3) > 0)


def _painted_over(scene: _Scene, random: np.random.Generator) -> Array:
    canvas = scene.canvas.copy()
    whole = np.array([0, 0, *canvas.shape[1::-1]])
    box = scene.box.clip(0, np.tile(whole[2:], 2))
    is_near = random.random() < 0.8 and (box[2:] - box[:2]).min() > 4
    area = box if is_near else whole
    if random.random() < 0.5:
        for _ in range(random.integers(1, 4)):
            _paint(canvas, _random_blot(random, area, 0.5), random.uniform(0.3, 1))
        return canvas
    # Some detectors answer to a texture, and not to a shape.
    left, top, right, bottom = np.rint(area).astype(int)
    patch = canvas[top:bottom, left:right]
    grain = _grain(random, patch.shape, 2 ** int(random.integers(4)))
    patch[:] = patch + grain * 2 ** random.uniform(4, 7)
    return canvas.clip(0, 255)


def _grain(random: np.random.Generator, shape: Sequence[int], side: int) -> Array:
    """Squares of normal noise."""
    cells = random.standard_normal((shape[0] // side + 1, shape[1] // side + 1, 3))
    return cells.repeat(side, 0).repeat(side, 1)[: shape[0], : shape[1]]


def _random_blot(random: np.random.Generator, box: Array, largest: float) -> _Blot:
    x, y = random.uniform(box[:2], box[2:])
    a, b = (box[2:] - box[:2]) * largest * 2 ** random.uniform(-4, 0, 2)
    return x, y, a, b, random.uniform(0, 255, 3).tolist()


def _paint(canvas: Array, blot: _Blot, opacity: float = 1) -> None:
    """Darker towards its rim, as a round thing is."""
    x, y, a, b, rgb = blot
    top, left = max(0, int(y - b - 1)), max(0, int(x - a - 1))
    patch = canvas[top : max(top, int(y + b + 2)), left : max(left, int(x + a + 2))]
    rows, columns = np.ogrid[top : top + patch.shape[0], left : left + patch.shape[1]]
    distance = np.hypot((columns - x) / a, (rows - y) / b)[..., None]
    cover = opacity * ((1 - distance) * min(a, b) + 0.5).clip(0, 1)
    patch += cover * (np.array(rgb) * (1 - 0.2 * np.minimum(distance, 1) ** 4) - patch)
