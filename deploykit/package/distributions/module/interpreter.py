"""The model behind the usual methods of LiteRT's Interpreter."""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable, NoReturn, Sequence

import numpy as np

from ._description import FACTS, INPUTS, OUTPUTS, Tensor, check_is_this_model
from ._model import Model, checked

# Far from the file's own numbers, so that one written into a program is refused.
_TENSORS = dict(enumerate([*INPUTS, *OUTPUTS], start=1_000_000))
_INPUTS, _OUTPUTS = list(_TENSORS)[: len(INPUTS)], list(_TENSORS)[len(INPUTS) :]
_NO_DELEGATE = "the model is compiled for the CPU, and takes no delegate"


class OpResolverType(Enum):
    """Each gives the same compiled kernels."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Any = None) -> NoReturn:
    """LiteRT raises the same type for a missing delegate, and programs then go on without it."""
    raise ValueError(_NO_DELEGATE)


class Interpreter:
    def __init__(
        self,
        model_path: Any = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
    ) -> None:
        check_is_this_model(model_content if model_path is None else model_path)
        if experimental_delegates:
            raise ValueError(_NO_DELEGATE)
        self._model = Model(max(num_threads or 1, 1))
        self._arrays = {
            index: np.zeros([n if isinstance(n, int) else 1 for n in tensor.shape], tensor.dtype)
            for index, tensor in _TENSORS.items()
        }

    def allocate_tensors(self) -> None:
        """They are allocated already."""

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._details(index) for index in _INPUTS]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._details(index) for index in _OUTPUTS]

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        tensor = _tensor(input_index, _INPUTS)
        self._arrays[input_index] = checked(tensor, np.zeros(tensor_size, tensor.dtype))

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        array = checked(_tensor(tensor_index, _INPUTS), value)
        self._keep(tensor_index, array)

    def get_tensor(self, tensor_index: int) -> Any:
        return self.tensor(tensor_index)().copy()

    def tensor(self, tensor_index: int) -> Callable[[], Any]:
        _tensor(tensor_index, [*_INPUTS, *_OUTPUTS])
        return lambda: self._arrays[tensor_index]

    def invoke(self) -> None:
        outputs = self._model.run({_TENSORS[i].name: self._arrays[i] for i in _INPUTS})
        for index in _OUTPUTS:
            self._keep(index, outputs[_TENSORS[index].name])

    def reset_all_variables(self) -> None:
        self._model.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        """It has only the signature that was compiled."""
        if FACTS["signature"] is None:
            return {}
        inputs, outputs = (sorted(tensor.name for tensor in side) for side in (INPUTS, OUTPUTS))
        return {FACTS["signature"]: {"inputs": inputs, "outputs": outputs}}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        if signature_key not in (None, FACTS["signature"]):
            known = list(self.get_signature_list())
            raise ValueError(f"the compiled signatures are {known}, not '{signature_key}'")
        return SignatureRunner(self)

    def _keep(self, index: int, array: Any) -> None:
        """In place, for a program that holds a view."""
        if array.shape == self._arrays[index].shape:
            self._arrays[index][...] = array
        else:
            self._arrays[index] = array.copy()

    def _details(self, index: int) -> dict[str, Any]:
        tensor = _TENSORS[index]
        signature = [size if isinstance(size, int) else -1 for size in tensor.shape]
        has_one_scale = len(tensor.scales) == 1
        return {
            "name": tensor.tensor_name,
            "index": index,
            "shape": np.array(self._arrays[index].shape, np.int32),
            "shape_signature": np.array(signature, np.int32),
            "dtype": np.dtype(tensor.dtype).type,
            "quantization": (tensor.scales[0], tensor.zero_points[0])
            if has_one_scale
            else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(tensor.scales, np.float32),
                "zero_points": np.resize(
                    np.array(tensor.zero_points, np.int32), len(tensor.scales)
                ),
                "quantized_dimension": tensor.axis,
            },
            "sparsity_parameters": {},
        }


class SignatureRunner:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter

    def __call__(self, **inputs: Any) -> dict[str, Any]:
        return self._interpreter._model.run(inputs)

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {_TENSORS[index].name: self._interpreter._details(index) for index in _INPUTS}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {_TENSORS[index].name: self._interpreter._details(index) for index in _OUTPUTS}


def _tensor(index: int, allowed: Sequence[int]) -> Tensor:
    if index not in allowed:
        raise ValueError(f"{index} is none of {list(allowed)}: take an index from the details")
    return _TENSORS[index]
