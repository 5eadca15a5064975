"""The model behind the usual methods of ONNX Runtime's InferenceSession."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ._description import INPUTS, OUTPUTS, Tensor, check_is_this_model
from ._model import Model

_TYPE_NAMES = {"float32": "float", "float64": "double"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """The other settings of ONNX Runtime may be set, and have nothing to act on."""

    intra_op_num_threads = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        """The model is compiled already."""


class RunOptions:
    """Its settings have nothing to act on."""


def get_available_providers() -> list[str]:
    return ["CPUExecutionProvider"]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Nothing is logged."""


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: Any = None,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
    ) -> None:
        check_is_this_model(path_or_bytes)
        self._model = Model(max(sess_options.intra_op_num_threads if sess_options else 1, 1))

    def get_inputs(self) -> list[NodeArg]:
        return [_argument(tensor) for tensor in INPUTS]

    def get_outputs(self) -> list[NodeArg]:
        return [_argument(tensor) for tensor in OUTPUTS]

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        known = [tensor.name for tensor in OUTPUTS]
        if not set(output_names or ()) <= set(known):
            raise ValueError(f"the outputs are {known}, not {output_names}")
        # As ONNX Runtime does, it takes a list for an array of the input's type.
        inputs = dict(input_feed)
        for tensor in INPUTS:
            if isinstance(inputs.get(tensor.name), list):
                inputs[tensor.name] = np.array(inputs[tensor.name], tensor.dtype)
        outputs = self._model.run(inputs)
        return [outputs[name] for name in output_names or known]


def _argument(tensor: Tensor) -> NodeArg:
    kind = _TYPE_NAMES.get(tensor.dtype, tensor.dtype)
    return NodeArg(tensor.name, f"tensor({kind})", list(tensor.shape))
