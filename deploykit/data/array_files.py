"""Reads and writes the files in which users keep inputs and outputs. Nothing here unpickles."""

import hashlib
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import ml_dtypes  # noqa: F401 - it teaches NumPy the name bfloat16
import numpy as np

from deploykit.data.tensors import Array, Tensors, little_endian
from deploykit.errors import InputError
from deploykit.support.files import check_readable, replacing

MAX_UNPACKED_BYTES = 8 * 2**30
SAFETENSORS_TYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}


@dataclass(frozen=True)
class InputSet:
    origin: str
    inputs: Tensors
    published_outputs: Tensors
    """What came with the inputs in an ONNX test_data_set folder."""


def read_input_sets(
    path: Path, input_names: Sequence[str], output_names: Sequence[str]
) -> list[InputSet]:
    """One set from a file or a test_data_set folder, or several from the folder above those."""
    if not path.is_dir():
        return [InputSet(str(path), read_arrays(path, input_names), {})]
    folders = _numbered(path, r"test_data_set_(\d+)") or [path]
    return [
        InputSet(
            str(folder),
            _read_protobufs(folder, "input", input_names),
            _read_protobufs(folder, "output", output_names),
        )
        for folder in folders
    ]


def read_stored_inputs(folder: Path) -> list[tuple[str, Array]]:
    """Those of a test_data_set folder, each with the name that its file gives it."""
    return [_read_protobuf(file) for file in _numbered(folder, r"input_(\d+)\.pb")]


def write_npz(path: Path, tensors: Tensors, exact: bool = False) -> None:
    """The format has no bfloat16. That becomes float32 or, if `exact`, raw pairs as JAX writes."""
    # numpy.savez takes names as keywords, so it cannot save an output that is called "file".
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in tensors.items():
            if array.dtype.name == "bfloat16":
                array = array.view("V2") if exact else array.astype(np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def digest_of(array: Array) -> str:
    """Equal for arrays of the same type, shape and bits."""
    plain = little_endian(np.asarray(array))
    return hashlib.sha256(f"{plain.dtype.name}{plain.shape}".encode() + plain.tobytes()).hexdigest()


def read_arrays(path: Path, names: Sequence[str] | None) -> dict[str, Array]:
    """An unnamed array takes the only one of `names`."""
    check_readable(path, "file of arrays")
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix == ".pb":
        return _name_only_input(path, _read_protobuf(path)[1], names)
    if suffix not in (".npy", ".npz"):
        raise InputError(
            f"{path}: unknown kind of input file",
            "Use .npz, .npy, .safetensors or an ONNX test_data_set folder.",
        )
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _name_only_input(path, _typed(loaded), names)
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path}: it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
            arrays = {
                m.removesuffix(".npy"): _typed(_read_member(loaded.zip, m))
                for m in loaded.zip.namelist()
            }
    except (
        ValueError,
        OSError,
        OverflowError,
        RuntimeError,
        SyntaxError,
        EOFError,
        MemoryError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = "it is not plain arrays" if "pickle" in str(error) else str(error)
        raise InputError(f"{path}: not a readable NumPy file: {cause}") from error
    # What numpy.savez calls an array that was given no name.
    if list(arrays) == ["arr_0"] and names is not None and "arr_0" not in names:
        return _name_only_input(path, arrays["arr_0"], names)
    return arrays


def _read_member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _typed(array: Array) -> Array:
    return array.view("bfloat16") if array.dtype == np.dtype("V2") else array


def _name_only_input(path: Path, array: Array, names: Sequence[str] | None) -> dict[str, Array]:
    if names is None:
        raise InputError(f"{path}: it holds one array with no name")
    if len(names) != 1:
        raise InputError(
            f"{path}: it holds one unnamed array, but the model has {len(names)} inputs",
            f"Save an .npz with these names: {', '.join(names)}.",
        )
    return {names[0]: array}


def _read_safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    # Its NumPy loader lacks the types that NumPy itself lacks.
    try:
        with safetensors.safe_open(path, "numpy"):
            entries = sorted(safetensors.deserialize(path.read_bytes()), key=lambda entry: entry[0])
        return {
            name: np.frombuffer(e["data"], SAFETENSORS_TYPES[e["dtype"]]).reshape(e["shape"])
            for name, e in entries
        }
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error


def _read_protobufs(folder: Path, role: str, names: Sequence[str]) -> dict[str, Array]:
    files = _numbered(folder, rf"{role}_(\d+)\.pb")
    if role == "input" and names and not files:
        raise InputError(f"{folder}: it has no input_0.pb and no test_data_set_* folders")
    tensors = [_read_protobuf(file) for file in files]
    named = dict(tensors)
    # Further inputs may be ones that were frozen.
    has_spare = role == "input" and len(named) == len(tensors) and "" not in named
    if named.keys() >= set(names) and (has_spare or len(tensors) == len(names)):
        return named
    # Published sets often leave names out, or carry ones from before an export.
    if files and len(files) != len(names):
        raise InputError(f"{folder}: it has {len(files)} {role} files; the model has {len(names)}")
    return {name: array for name, (_, array) in zip(names, tensors, strict=False)}


def _read_protobuf(path: Path) -> tuple[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    check_readable(path, "tensor file")
    try:
        tensor = onnx.load_tensor_from_string(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return tensor.name, little_endian(onnx.numpy_helper.to_array(tensor))
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path}: not a readable ONNX tensor: {error}") from error


def _numbered(folder: Path, pattern: str) -> list[Path]:
    matches = [(re.fullmatch(pattern, path.name.lower()), path) for path in folder.iterdir()]
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]
