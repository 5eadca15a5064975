"""Runs a file that has Signal operators in TFLite Micro, since LiteRT has none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.tflite.file import File, read_file
from deploykit.frontend.tflite.litert import Invoker, LiteRt
from deploykit.frontend.tflite.operators import signal

_SPARE_ARENA_BYTES = 2**24


def needs_micro(file: File) -> bool:
    return any(op.kind in signal.TRANSLATORS for each in file.subgraphs for op in each.operators)


class TfliteMicro(LiteRt):
    name = "TFLite Micro"

    def _make_loadable(self) -> None:
        _runtime()

    def _invoker(self) -> Invoker:
        runtime, subgraph = _runtime(), read_file(self._content).subgraph(0)
        size = _SPARE_ARENA_BYTES + sum(8 * int(np.prod(t.shape)) for t in subgraph.tensors)
        keeping = runtime.InterpreterConfig.kPreserveAllTensors
        interpreter = runtime.Interpreter.from_bytes(self._content, None, size, keeping)
        positions = [tensor.index for tensor in subgraph.inputs]

        def invoke(inputs: Tensors, wanted: Mapping[str, int]) -> dict[str, Array]:
            for name, tensor in self._signature.inputs.items():
                interpreter.set_input(np.array(inputs[name]), positions.index(tensor.index))
            interpreter.invoke()
            return {
                n: np.array(interpreter.GetTensor(i, 0)["tensor_data"]) for n, i in wanted.items()
            }

        return invoke


def _runtime() -> Any:
    try:
        from tflite_micro.python.tflite_micro import runtime
    except ImportError as error:
        raise ReferenceFailure("Signal operators need it: pip install tflite-micro") from error
    return runtime
