"""Recognises files of frameworks that deploykit does not read, and says how to convert them.

None is ever loaded, since loading a pickle runs whatever code it holds.
"""

import os
import zipfile
from pathlib import Path

from deploykit.data.legacy import refuse_graph_executor_file
from deploykit.errors import InputError

_TORCH_EXPORT = "torch.onnx.export(model, example_inputs, 'model.onnx')"
_WRITE_TFLITE = "open('model.tflite', 'wb').write(tf.lite.TFLiteConverter.{}.convert())"
_FROM_KERAS = _WRITE_TFLITE.format("from_keras_model(keras.models.load_model(FILE))")

# What each is, and the Python that converts it.
_KINDS = {
    "pt2": (
        "a program from torch.export",
        "torch.onnx.export(torch.export.load(FILE), f='model.onnx')",
    ),
    "pt": ("a PyTorch checkpoint or TorchScript file", _TORCH_EXPORT),
    "pte": ("an ExecuTorch program, which cannot be converted back", _TORCH_EXPORT),
    "keras": ("a Keras model", _FROM_KERAS),
    "h5": ("an HDF5 file, as Keras saves", _FROM_KERAS),
    "saved model": ("a TensorFlow SavedModel", _WRITE_TFLITE.format("from_saved_model(FILE)")),
    "pickle": (
        "a Python pickle, which deploykit never loads",
        f"onnx.save(skl2onnx.to_onnx(model, X[:1]), 'model.onnx') for scikit-learn, or "
        f"{_TORCH_EXPORT} for PyTorch",
    ),
    "ort": (
        "in ONNX Runtime's own format. Use the .onnx file that it was made from, if you have it",
        "o = onnxruntime.SessionOptions(); o.optimized_model_filepath = 'model.onnx'; "
        "onnxruntime.InferenceSession(FILE, o)",
    ),
    "task": ("an archive of TFLite models", "zipfile.ZipFile(FILE).extractall()"),
}
_SUFFIXES = {f".{kind}": kind for kind in ("pt2", "pt", "pte", "keras", "h5", "ort", "pickle")}
_SUFFIXES |= {".pth": "pt", ".ckpt": "pt", ".hdf5": "h5", ".pkl": "pickle", ".joblib": "pickle"}
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def refuse_foreign_file(path: Path) -> None:
    if not os.access(path, os.R_OK):
        return
    refuse_graph_executor_file(path)
    if kind := _kind_of(path):
        what, line = _KINDS[kind]
        is_inside = kind == "saved model" and not path.is_dir()
        line = line.replace("FILE", repr(str(path.parent if is_inside else path)))
        hint = f"deploykit reads .onnx and .tflite files. Make one in Python: {line}"
        raise InputError(f"{path}: this is {what}", hint)


def _kind_of(path: Path) -> str | None:
    if path.is_dir():
        is_saved_model = any((path / name).exists() for name in _SAVED_MODEL_FILES)
        return "saved model" if is_saved_model else None
    if not path.is_file():
        return None
    if path.name in _SAVED_MODEL_FILES:
        return "saved model"
    with path.open("rb") as file:
        start = file.read(8)
    if start[4:] == b"TFL3":
        return None
    return _SUFFIXES.get(path.suffix.lower()) or _kind_by_content(path, start)


def _kind_by_content(path: Path, start: bytes) -> str | None:
    if start.startswith(_PICKLE_STARTS):
        return "pickle"
    if start.startswith(b"\x89HDF"):
        return "h5"
    if start[4:] == b"ORTM":
        return "ort"
    if start[4:6] == b"ET" and start[6:].isdigit():
        return "pte"
    # MediaPipe puts two bytes before its archives.
    return _kind_of_archive(path) if b"PK\x03\x04" in start else None


def _kind_of_archive(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "data.pkl" in names:
        return "pt"
    if "model.weights.h5" in names:
        return "keras"
    return "task" if any(name.endswith(".tflite") for name in names) else None
