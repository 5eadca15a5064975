"""The params verbs."""

from pathlib import Path

import numpy as np

from deploykit.data.plausibility import looks_swapped, swapped
from deploykit.data.tensors import DLPACK_CODES, Array, Tensors
from deploykit.frontend.weight_files import read_weights, write_weights
from deploykit.support.files import PathLike
from deploykit.workflows.results.shipping import ParamsResult, WeightSummary


def params_show(file: PathLike) -> ParamsResult:
    """Describes the weights in a .params, .npz or .safetensors file, a model or a bundle."""
    path = Path(file) / "model.params" if Path(file).is_dir() else Path(file)
    return _described(path, read_weights(path))


def params_convert(
    source: PathLike, destination: PathLike, *, swap_bytes: bool = False
) -> ParamsResult:
    """Writes the weights in the format that the destination's ending names, and describes those."""
    weights = read_weights(Path(source))
    if swap_bytes:
        weights = {name: swapped(array) for name, array in weights.items()}
    result = _described(Path(destination).absolute(), weights)
    write_weights(Path(destination), weights)
    return result


def _described(path: Path, weights: Tensors) -> ParamsResult:
    summaries = tuple(_summary(name, array) for name, array in weights.items())
    return ParamsResult(path, sum(array.nbytes for array in weights.values()), summaries)


def _summary(name: str, array: Array) -> WeightSummary:
    with np.errstate(all="ignore"):
        values = np.abs(array) if array.dtype.kind == "c" else array
        values = values if values.dtype.kind in "iuf" else values.astype(np.float32)
        finite, nans = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    suspect = array.dtype.name in DLPACK_CODES and looks_swapped(array)
    return WeightSummary(
        name,
        array.dtype.name,
        array.shape,
        low,
        high,
        nans,
        array.size - finite.size - nans,
        suspect,
    )
