"""The model behind the usual methods of ONNX Runtime's InferenceSession."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ._description import INPUTS, OUTPUTS, Tensor, check_is_this_model
from ._model import Model

_TYPE_NAMES = {"float32": "float", "float64": "double"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class SessionOptions:
    """The other settings of ONNX Runtime may be set, and have nothing to act on."""

    intra_op_num_threads = 0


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
        return ["CPUExecutionProvider"]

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
