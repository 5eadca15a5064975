"""One quantized operator of a file as a float model, which shows what its integers should mean."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.tflite.file import Operator, Tensor, unpacked
from deploykit.frontend.tflite.schema import packed, schema


def model_in_floats(
    content: bytes, subgraph: int, operator: Operator, values: Mapping[Tensor, Array]
) -> bytes:
    """Its first operand is the input. The others are stored, with these values."""
    model, types = unpacked(content), schema()
    result = operator.outputs[0]
    (record,) = (o for o in model.subgraphs[subgraph].operators if result.index in o.outputs)
    buffers, tensors = [types.BufferT()], []
    for position, tensor in enumerate(filter(None, operator.inputs)):
        array = real_values(tensor, values[tensor])
        tensors.append(_tensor_like(array))
        if position:
            tensors[-1].buffer = len(buffers)
            buffers.append(types.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
    numbers = iter(range(len(tensors)))
    record.inputs = [next(numbers) if tensor else -1 for tensor in operator.inputs]
    record.outputs = [len(tensors)]
    tensors.append(_tensor_like(real_values(result, values[result])))
    code = model.operatorCodes[record.opcodeIndex]
    code.version, record.opcodeIndex = 1, 0
    alone = types.SubGraphT(tensors, [0], record.outputs, [record])
    return packed(types.ModelT(3, [code], [alone], buffers=buffers))


def real_values(tensor: Tensor, array: Array) -> Array:
    return tensor.quantization.dequantized(array) if tensor.is_quantized else array


def in_steps(tensor: Tensor, real: Array) -> Array:
    """Not rounded, but within the type's range. A float stays as it is."""
    if not tensor.is_quantized:
        return real
    limits = np.iinfo(tensor.dtype)
    return np.asarray(np.clip(real / tensor.scale + tensor.zero_point, limits.min, limits.max))


def _tensor_like(array: Array) -> Any:
    types = schema()
    return types.TensorT(list(array.shape), getattr(types.TensorType, array.dtype.name.upper()))
