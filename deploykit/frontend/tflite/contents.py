"""What a TFLite file holds, whether or not it can be translated."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError
from deploykit.frontend.contents import Contents, weights_among
from deploykit.frontend.tflite.file import MAX_FILE_BYTES, Operator, Tensor, read_file
from deploykit.frontend.tflite.loader import chosen_signature
from deploykit.frontend.tflite.operators.control import subgraphs_called
from deploykit.frontend.tflite.operators.table import translator_of
from deploykit.support.files import check_readable


def read_contents(path: Path, key: str | None) -> Contents:
    """Of the subgraphs that the signature of that key reaches."""
    check_readable(path, "model", MAX_FILE_BYTES)
    try:
        file = read_file(path.read_bytes())
        signature = chosen_signature(file, key)
        reached, operators = [signature.subgraph], list[Operator]()
        for number in reached:
            for operator in file.subgraph(number).operators:
                operators.append(operator)
                reached += [other for other in subgraphs_called(operator) if other not in reached]
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error
    tensors = [tensor for number in reached for tensor in file.subgraph(number).tensors]
    # A short bias is no list of sizes, which has no scale.
    stored = [tensor for tensor in tensors if tensor.data is not None]
    quantized = [_spec(t.name, t) for t in stored if t.is_quantized]
    others = weights_among(_spec(t.name, t) for t in stored if not t.is_quantized)
    return Contents(
        _specs(signature.inputs),
        _specs(signature.outputs),
        Counter(map(_kind, operators)),
        quantized + others,
        any(tensor.is_quantized for tensor in tensors),
        sorted({_kind(operator) for operator in operators if not translator_of(operator)}),
    )


def _kind(operator: Operator) -> str:
    return f"{operator.kind} (custom)" if operator.is_custom else operator.kind


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name, tensor.dtype, tensor.shape)


def _specs(tensors: Mapping[str, Tensor]) -> list[TensorSpec]:
    return [
        TensorSpec(name, t.dtype, tuple("?" if n is None else n for n in t.signature or t.shape))
        for name, t in tensors.items()
    ]
