"""Calls the model's library."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from typing import Any, Mapping

import numpy as np

from ._description import FACTS, FOLDER, INPUTS, OUTPUTS, STATES, Tensor

_LIBRARY = ctypes.CDLL(str(FOLDER / FACTS["library"]))
_RUN = _LIBRARY[f"{FACTS['name']}_run_with"]
_FAILURES = {
    1: "an index is out of range, or the shapes do not fit each other",
    2: "a size is beyond the bound that the model was compiled for",
}
_NUMBERS = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}


class Model:
    """One stream of runs, with its own state and workspace. Calls on one take their turns."""

    inputs, outputs = INPUTS, OUTPUTS

    def __init__(self, threads: int = 1) -> None:
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self._threads = None
        if threads > 1:
            from ._threads import Threads

            self._threads = Threads(threads)
        size = FACTS["workspace_bytes"] + (threads - 1) * FACTS["thread_bytes"]
        self._workspace = ctypes.create_string_buffer(size)
        self._state = _state_type()() if STATES else None
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Has the next run start from the initial state."""
        if self._state is not None:
            with self._lock:
                _LIBRARY[f"{FACTS['name']}_reset"](ctypes.byref(self._state))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes and gives arrays by name. Other threads run meanwhile."""
        if FACTS["frozen"]:
            inputs = _without_frozen(inputs)
        if len(inputs) != len(INPUTS) or any(tensor.name not in inputs for tensor in INPUTS):
            raise ValueError(f"the inputs are {[t.name for t in INPUTS]}, not {list(inputs)}")
        arrays = [checked(tensor, inputs[tensor.name]) for tensor in INPUTS]
        return self._threads.lead(self._run, arrays) if self._threads else self._run(arrays)

    def _run(self, inputs: list[Any]) -> dict[str, Any]:
        outputs = [np.empty(tensor.room, tensor.dtype) for tensor in OUTPUTS]
        arguments: list[Any] = []
        shapes: dict[str, Any] = {}
        for tensor, array in zip(INPUTS, inputs):
            arguments.append(ctypes.c_void_p(array.ctypes.data))
            if tensor.varies:
                arguments.append((ctypes.c_int64 * array.ndim)(*array.shape))
        for tensor, array in zip(OUTPUTS, outputs):
            arguments.append(ctypes.c_void_p(array.ctypes.data))
            if tensor.varies:
                shapes[tensor.name] = (ctypes.c_int64 * len(tensor.max_shape))()
                arguments.append(shapes[tensor.name])
        if self._state is not None:
            arguments.append(ctypes.byref(self._state))
        with self._lock:
            status = _RUN(*arguments, self._workspace, self._threads and self._threads.options)
        if status:
            raise ValueError(f"the run failed: {_FAILURES[status]}")
        return {
            tensor.name: np.ndarray(shapes.get(tensor.name, tensor.max_shape), array.dtype, array)
            for tensor, array in zip(OUTPUTS, outputs)
        }


def checked(tensor: Tensor, value: Any) -> Any:
    """The array as the library reads it: dense, aligned, and in this machine's byte order."""
    array = np.asarray(value)
    if array.dtype != tensor.dtype and array.dtype.name != tensor.dtype:
        raise ValueError(f"'{tensor.name}' must be {tensor.dtype}, not {array.dtype.name}")
    if list(array.shape) != tensor.max_shape:
        sizes = zip(array.shape, tensor.shape, tensor.max_shape)
        fits = all(n == most if isinstance(dim, int) else n <= most for n, dim, most in sizes)
        if not (tensor.varies and fits and array.ndim == len(tensor.shape)):
            bound = f", at most {tensor.max_shape}" if tensor.varies else ""
            raise ValueError(
                f"'{tensor.name}' must have the shape {tensor.shape}{bound}, "
                f"not {list(array.shape)}"
            )
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, tensor.dtype, order="C")


def _without_frozen(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A program may still give an input that --const made part of the code, with that value."""
    for name in FACTS["frozen"].keys() & inputs.keys():
        array = np.asarray(inputs[name])
        content = array.astype(array.dtype.newbyteorder("<")).tobytes()
        digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode() + content)
        if digest.hexdigest() != FACTS["frozen"][name]:
            raise ValueError(f"'{name}' was compiled in by --const, with another value or type")
    return {name: value for name, value in inputs.items() if name not in FACTS["frozen"]}


def _state_type() -> type[ctypes.Structure]:
    """As the header declares it."""
    fields: list[tuple[str, Any]] = []
    for number, tensor in enumerate(STATES):
        element = _NUMBERS[np.dtype(tensor.dtype).itemsize]
        fields.append((f"state{number}", element * (tensor.room or 1)))
        if tensor.varies:
            fields.append((f"shape{number}", ctypes.c_int64 * len(tensor.max_shape)))
    return type("State", (ctypes.Structure,), {"_fields_": fields})
