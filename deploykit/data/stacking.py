"""Stacks the outputs of many runs on disk, so that they need no memory."""

import shutil
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from deploykit.data.tensors import Array, Tensors, TensorSpec, format_shape, raw_bytes
from deploykit.errors import InputError
from deploykit.support.files import replacing


class Stacks(ExitStack):
    """A temporary file for each output. They last as long as this context, or any array of them."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, IO[bytes]] = {}
        self._specs: dict[str, TensorSpec] = {}
        self._count = 0

    def append(self, outputs: Tensors, sample: str) -> None:
        for name, array in outputs.items():
            if name not in self._files:
                self._files[name] = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._specs[name] = TensorSpec(name, array.dtype.name, array.shape)
            if array.shape != (first := self._specs[name].shape):
                raise InputError(
                    f"output '{name}' cannot be stacked: it has shape {format_shape(array.shape)} "
                    f"on {sample}, and {format_shape(first)} before",
                    "In Python, deploykit.load gives each run's outputs apart.",
                )
            self._files[name].write(raw_bytes(array))
        self._count += 1

    def arrays(self) -> dict[str, Array]:
        """Mapped, so that only what is read takes memory."""
        arrays = {}
        for name, file in self._files.items():
            file.flush()
            dtype, shape = np.dtype(self._specs[name].dtype), self._shape_of(name)
            if 0 in shape:
                arrays[name] = np.zeros(shape, dtype)
            else:
                arrays[name] = np.asarray(np.memmap(file, dtype, "c", shape=shape))
        return arrays

    def write_npz(self, path: Path) -> None:
        """As `array_files.write_npz`, which would bring each array into memory."""
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, file in self._files.items():
                is_bfloat16 = self._specs[name].dtype == "bfloat16"
                dtype = np.dtype("float32" if is_bfloat16 else self._specs[name].dtype)
                header = {"descr": dtype.str, "fortran_order": False, "shape": self._shape_of(name)}
                file.seek(0)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    if not is_bfloat16:
                        shutil.copyfileobj(file, member)
                    while chunk := file.read(2**16):
                        member.write(np.frombuffer(chunk, "bfloat16").astype(dtype).tobytes())

    def _shape_of(self, name: str) -> tuple[int, ...]:
        return (self._count, *map(int, self._specs[name].shape))
