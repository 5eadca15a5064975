"""The table of the kinds of file that a dataset's folder may hold, one for each sample."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.data.array_files import read_arrays, read_stored_inputs
from deploykit.data.columns import UNNAMED
from deploykit.data.file_order import in_order
from deploykit.data.input_rules import InputRules
from deploykit.data.pictures import PICTURE_SUFFIXES, check_picture, picture_input
from deploykit.data.recordings import SOUND_SUFFIXES
from deploykit.data.tensors import Array, Tensors, TensorSpec
from deploykit.errors import InputError
from deploykit.support.terminal import one_line

_TEST_DATA_SET = re.compile(r"test_data_set_\d+")
# What archivers and notebooks leave behind.
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Medium:
    """Files that hold no arrays, and so are decoded for the input that they feed."""

    check: Callable[[Path], None]
    """Quick, so that a bad file is named before any sample runs."""
    decode: Callable[[Path, TensorSpec, InputRules], Array]


@dataclass(frozen=True)
class FileKind:
    suffixes: tuple[str, ...]
    medium: Medium | None = None


def _decode_picture(path: Path, spec: TensorSpec, rules: InputRules) -> Array:
    return picture_input(path, spec, rules.frames.get(spec.name))


ARRAYS = FileKind((".npy", ".npz", ".safetensors", ".pb"))
PICTURES = FileKind(PICTURE_SUFFIXES, Medium(check_picture, _decode_picture))
SOUNDS = FileKind(SOUND_SUFFIXES)
FILE_KINDS = (ARRAYS, PICTURES, SOUNDS)


@dataclass(frozen=True)
class Listing:
    kind: FileKind
    files: Sequence[str]
    """In order, and relative to the folder."""
    ignored: Sequence[str]


def list_samples(folder: Path, beside: Path | None) -> Listing:
    """The files of the commonest kind: the folder's own or, if it has none, its subfolders'.

    `beside` is a file or a folder of labels, which may lie among them.
    """
    names = _entries(folder, "", beside)
    if not any(map(_kind_of, names)):
        names = _descendants(folder, names, beside, [folder.resolve()])
    kinds = list(map(_kind_of, names))
    kind = max(FILE_KINDS, key=kinds.count)
    if kind not in kinds:
        suffixes = ", ".join(suffix for each in FILE_KINDS for suffix in each.suffixes)
        raise InputError(f"{folder}: it has no {suffixes} files")
    files = in_order([name for name, found in zip(names, kinds, strict=True) if found is kind])
    return Listing(kind, files, sorted(set(names).difference(files)))


def read_sample_arrays(path: Path) -> Tensors:
    if not path.is_dir():
        return read_arrays(path, [UNNAMED])
    inputs = read_stored_inputs(path)
    return {UNNAMED: inputs[0][1]} if len(inputs) == 1 else dict(inputs)


def _kind_of(name: str) -> FileKind | None:
    if _TEST_DATA_SET.fullmatch(name.lower()):
        return ARRAYS
    return next((kind for kind in FILE_KINDS if name.lower().endswith(kind.suffixes)), None)


def _entries(root: Path, prefix: str, beside: Path | None) -> list[str]:
    folder = root / prefix
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries]
    except OSError as error:
        raise InputError(f"{folder}: cannot read the dataset: {error.strerror}") from error
    if beside and beside.parent == folder.resolve() and beside.name in names:
        names.remove(beside.name)
    return [prefix + n for n in names if not n.startswith(".") and n.lower() not in _LITTER]


def _descendants(
    root: Path, names: Sequence[str], beside: Path | None, above: list[Path]
) -> list[str]:
    found = []
    for name in names:
        path = root / name
        if not path.is_dir():
            found.append(name)
        elif path.resolve() in above:
            raise InputError(f"{root}: '{one_line(name)}' is a link to a folder that holds it")
        else:
            inner = _entries(root, f"{name}/", beside)
            found += _descendants(root, inner, beside, [*above, path.resolve()])
    return found
