"""The model behind the usual methods of LiteRT's Interpreter."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from ._description import INPUTS, OUTPUTS, Tensor, check_is_this_model
from ._model import Model, checked

# Far from the file's own numbers, so that one written into a program is refused.
_TENSORS = dict(enumerate([*INPUTS, *OUTPUTS], start=1_000_000))
_INPUTS, _OUTPUTS = list(_TENSORS)[: len(INPUTS)], list(_TENSORS)[len(INPUTS) :]


class Interpreter:
    def __init__(
        self,
        model_path: Any = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
    ) -> None:
        check_is_this_model(model_content if model_path is None else model_path)
        if experimental_delegates:
            raise ValueError("the model is compiled for the CPU, and takes no delegate")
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

    def get_signature_runner(self) -> Callable[..., dict[str, Any]]:
        """Of the signature that was compiled."""
        return lambda **inputs: self._model.run(inputs)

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


def _tensor(index: int, allowed: Sequence[int]) -> Tensor:
    if index not in allowed:
        raise ValueError(f"{index} is none of {list(allowed)}: take an index from the details")
    return _TENSORS[index]
