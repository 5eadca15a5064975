"""Suggests a pipeline file for a model whose shapes, or whose own metadata, tell what it is."""

import ast
import json
import math
import zipfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import yaml

from deploykit.data.tensors import TensorSpec, is_float
from deploykit.frontend.formats import is_tflite
from deploykit.frontend.pipeline.decoders import ssd, yolo, yunet
from deploykit.frontend.translated import metadata_of

_LEAST_SIDE = 16
_MOST_METADATA_BYTES = 2**20
_SQUASHES = {"Sigmoid", "Softmax", "LOGISTIC", "SOFTMAX", "com.microsoft.QLinearSoftmax"}
_ULTRALYTICS_TASKS = ("detect", "segment", "pose")


@dataclass(frozen=True)
class _Guess:
    key: str
    output: dict[str, Any]
    input: dict[str, Any] = field(default_factory=dict)
    """With a mean or a deviation, if the family has its own."""


def suggested_pipeline(
    path: Path,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    operators: Collection[str],
) -> str | None:
    """The text of a file that is to lie beside the model."""
    image = inputs[0] if len(inputs) == 1 else None
    if not image or not (sides := _sides(image)):
        return None
    stated = _stated_by_ultralytics(path)
    guess = _detector(sides, outputs, stated) or _other(sides, outputs, operators)
    if not guess:
        return None
    settings = dict(guess.input)
    if normalisation := _stated_normalisation(path):
        settings |= {"mean": normalisation[0], "std": normalisation[1]}
    elif stated:
        settings |= {"std": 255}
    if not is_float(image.dtype):
        # Its own scale has been fitted to the pixels already.
        settings = {key: value for key, value in settings.items() if key not in ("mean", "std")}
    lines = [
        "version: 1",
        f"model: {_inline(path.name)}",
        "inputs:",
        f"  {_inline(image.name)}:",
        "    image: {format: nv12, width: 640, height: 480}  # Your camera's.",
        *(f"    {key}: {_inline(value)}" for key, value in settings.items()),
    ]
    if is_float(image.dtype) and not settings.keys() & {"mean", "std"}:
        lines += ["    mean: FROM_TRAINING  # For pixels from 0 to 255.", "    std: FROM_TRAINING"]
    output = dict(guess.output)
    if (names := stated.get("names")) and output["decode"] != "mask":
        output["names"] = names
    return "\n".join([*lines, "outputs:", f"  {_inline(guess.key)}: {_inline(output)}", ""])


def _inline(value: object) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    return str(yaml.safe_dump([value], default_flow_style=True, **style)).strip()[1:-1]


def _sides(image: TensorSpec) -> tuple[int | str, int | str] | None:
    """The width and the height. A grey one that is not square is more likely a spectrogram."""
    shape = image.shape
    if len(shape) != 4 or (shape[1] in (1, 3)) == (shape[3] in (1, 3)):
        return None
    channels, height, width = shape[1:] if shape[1] in (1, 3) else (shape[3], *shape[1:3])
    is_small = any(isinstance(side, int) and side < _LEAST_SIDE for side in (height, width))
    return None if is_small or (channels == 1 and height != width) else (width, height)


def _detector(
    sides: tuple[int | str, int | str], outputs: Sequence[TensorSpec], stated: Mapping[str, Any]
) -> _Guess | None:
    if yunet.pick(outputs):
        return _Guess("faces", {"decode": "yunet"}, {"channels": "bgr", "mean": 0, "std": 1})
    first, (width, height) = outputs[0], sides
    # Those that suppress inside give a few hundred rows of six.
    if stated.get("task") in _ULTRALYTICS_TASKS and len(first.shape) == 3 and first.shape[2] != 6:
        count = {"class_count": len(stated.get("names") or [0])}
        extra = {} if stated["task"] == "detect" else count
        return _Guess(first.name, {"decode": "yolov8", **extra}, {"std": 255})
    if isinstance(width, str) or isinstance(height, str):
        return None
    size = width, height
    if len(outputs) == 1 and len(first.shape) == 3:
        for family, each in (("yolov8", 1), ("yolov5", 3)):
            if max(first.shape[1:], key=_length) in yolo.anchor_counts(size, each):
                return _Guess(first.name, {"decode": family}, {"std": 255})
    if picked := ssd.pick(outputs):
        rows, columns = next(spec for spec in outputs if spec.name == picked[0]).shape[-2:]
        if columns != 4 and isinstance(rows, int) and ssd.blazeface_centres(size, rows) is not None:
            return _Guess(
                "faces", {"decode": "blazeface"}, {"fill": 0, "mean": 127.5, "std": 127.5}
            )
        if rows == len(ssd.ultraface_anchors(size)):
            return _Guess(
                "faces", {"decode": "ultraface"}, {"fit": "stretch", "mean": 127, "std": 128}
            )
    return None


def _length(size: int | str) -> int:
    return size if isinstance(size, int) else 0


def _other(
    sides: tuple[int | str, int | str], outputs: Sequence[TensorSpec], operators: Collection[str]
) -> _Guess | None:
    (output, *others), (width, height) = outputs, sides
    shape = output.shape[1:]
    if others or not shape:
        return None
    if len(shape) in (2, 3) and (height, width) in (shape[:2], shape[-2:]):
        return _Guess(output.name, {"decode": "mask"}, {"fit": "stretch"})
    if len(shape) == 1 and isinstance(shape[0], int) and shape[0] > 1:
        softmax = {} if _SQUASHES.intersection(operators) else {"activation": "softmax"}
        return _Guess(output.name, {"decode": "classes", **softmax}, {"fit": "crop"})
    return None


def _stated_normalisation(path: Path) -> tuple[list[float], list[float]] | None:
    if not is_tflite(path):
        return None
    from deploykit.frontend.tflite.metadata import stated_normalisation

    return stated_normalisation(path.read_bytes())


def _stated_by_ultralytics(path: Path) -> dict[str, Any]:
    """Its `task`, and its `names` as a list. A TFLite file has them in an archive at its end."""
    stated: Any = {}
    with suppress(
        ValueError, SyntaxError, LookupError, TypeError, AttributeError, zipfile.BadZipFile
    ):
        if is_tflite(path):
            with zipfile.ZipFile(path) as archive, archive.open("metadata.json") as member:
                stated = json.loads(member.read(_MOST_METADATA_BYTES))
        else:
            stated = dict(metadata_of(onnx.load_model_from_string(path.read_bytes())))
            stated["names"] = ast.literal_eval(stated["names"][:_MOST_METADATA_BYTES])
        return {"task": stated.get("task"), "names": list(map(str, stated["names"].values()))}
    return {}
