"""Measures the range of each float value in a model, with ONNX Runtime's calibrator."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx

from deploykit.data.tensors import Tensors
from deploykit.reference.onnx_runtimes import import_onnx_runtime

Range = tuple[float, float]

# The calibrator keeps each sample's ranges until it has been through all that it was given.
_SAMPLES_AT_ONCE = 64


class _Reader:
    """What the calibrator takes samples from."""

    def __init__(self, samples: Iterator[Tensors]) -> None:
        self._samples = samples

    def get_next(self) -> Tensors | None:
        return next(self._samples, None)


def calibrate(model: onnx.ModelProto, samples: Iterable[Tensors]) -> dict[str, Range]:
    """The least and the greatest value of each. Values inside an If or a Loop are left out."""
    import_onnx_runtime()
    from onnxruntime.quantization import create_calibrator

    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        path = Path(scratch, "model.onnx")
        path.write_bytes(model.SerializeToString())
        calibrator = create_calibrator(path, augmented_model_path=f"{scratch}/measuring.onnx")
        remaining = iter(samples)
        for first in remaining:
            some = itertools.chain([first], itertools.islice(remaining, _SAMPLES_AT_ONCE - 1))
            calibrator.collect_data(_Reader(some))
        found = calibrator.compute_data()
    return {
        name: (float(np.min(data.range_value[0])), float(np.max(data.range_value[1])))
        for name, data in found.items()
    }
