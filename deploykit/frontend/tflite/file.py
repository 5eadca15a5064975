"""A TFLite file as plain records, in which every index has been checked."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from deploykit.data.quantization import Quantization
from deploykit.data.tensors import Array
from deploykit.errors import InputError, Unsupported
from deploykit.frontend.tflite.buffers import PACKED_BITS, held_as, stored_array
from deploykit.frontend.tflite.schema import IDENTIFIER, name_of, operator_name, schema
from deploykit.support.files import check_readable

MAX_FILE_BYTES = 2**31 - 1
MAX_RECORDS = 200_000
"""Of tensors and operators together."""
DAMAGED_HINT = "Convert or download it again."

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class Tensor:
    index: int
    name: str
    stored_type: str
    """The file's own, which may be narrower than a byte."""
    shape: tuple[int, ...]
    signature: tuple[int | None, ...] | None
    """The shape with None for each free size, if the file says which those are."""
    scales: Array
    """Empty unless it is quantized."""
    zero_points: Array
    quantized_axis: int
    is_variable: bool
    is_sparse: bool
    data: Array | None

    @property
    def dtype(self) -> str:
        return held_as(self.stored_type)

    @property
    def is_packed(self) -> bool:
        return self.stored_type in PACKED_BITS

    @property
    def limits(self) -> tuple[int, int]:
        """Of an integer type."""
        bits = PACKED_BITS.get(self.stored_type) or np.iinfo(self.dtype).bits
        low = 0 if self.dtype.startswith("u") else -(1 << bits - 1)
        return low, low + (1 << bits) - 1

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales.size) and "int" in self.dtype

    @property
    def scale(self) -> np.float32:
        if not self.scales.size or not 0 < self.scales[0] < np.inf:
            raise InputError(f"tensor '{self.name}' needs a positive scale, and has none")
        if (self.scales != self.scales[0]).any():
            raise Unsupported(f"'{self.name}' has a scale for each channel, and must have one")
        return np.float32(self.scales[0])

    @property
    def quantization(self) -> Quantization:
        """Where all of its channels agree on a zero point, or on a scale too, it has only one."""
        scales, zero_points = self.scales.tolist(), self.zero_points.tolist() or [0]
        if len(set(scales)) == len(set(zero_points)) == 1:
            return Quantization((scales[0],), (zero_points[0],), self.dtype)
        if len(set(zero_points)) == 1:
            zero_points = zero_points[:1]
        return Quantization(tuple(scales), tuple(zero_points), self.dtype, self.quantized_axis)

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if self.zero_points.size else 0


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    """A built-in operator's name, or a custom one's."""
    name: str
    is_custom: bool
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    intermediates: list[Tensor]
    options: Any
    """The schema's record or, for a custom operator, bytes."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(frozen=True)
class Signature:
    """A way into the model, with names for its inputs and outputs."""

    key: str | None
    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(frozen=True)
class File:
    content: bytes
    subgraphs: list[Subgraph]
    signatures: list[Signature]
    """A file that declares none has one here, with no key and its tensors' names."""

    def subgraph(self, index: int) -> Subgraph:
        return _item(self.subgraphs, index, "subgraph")


def read_file(content: bytes) -> File:
    model = unpacked(content)
    subgraphs = [_subgraph(model, number) for number in range(len(model.subgraphs or ()))]
    signatures = [_signature(entry, subgraphs) for entry in model.signatureDefs or ()]
    main = _item(subgraphs, 0, "subgraph")
    unnamed = Signature(None, 0, _by_name(main.inputs), _by_name(main.outputs))
    return File(content, subgraphs, signatures or [unnamed])


def read_stored_tensors(path: Path) -> dict[str, Array]:
    check_readable(path, "model", MAX_FILE_BYTES)
    try:
        subgraphs = read_file(path.read_bytes()).subgraphs
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error
    return {t.name: t.data for each in subgraphs for t in each.tensors if t.data is not None}


def unpacked(content: bytes) -> Any:
    """The schema's ModelT, with the buffers that follow a large FlatBuffer taken in."""
    if content[4:8] != IDENTIFIER:
        raise InputError("not a TFLite model", DAMAGED_HINT)
    try:
        root = schema().Model.GetRootAs(content, 0)
        _check_size(root)
        model = schema().ModelT.InitFromObj(root)
        for buffer in model.buffers or ():
            if buffer.offset > 1:
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
    except (struct.error, ValueError, TypeError, LookupError, OverflowError) as error:
        raise InputError("a damaged TFLite model, or a truncated one", DAMAGED_HINT) from error
    return model


def _check_size(root: Any) -> None:
    """Subgraphs can share one list, so a small file can stand for any number of records."""
    total = 0
    for number in range(root.SubgraphsLength()):
        subgraph = root.Subgraphs(number)
        total += 1 + subgraph.TensorsLength() + subgraph.OperatorsLength()
        if total > MAX_RECORDS:
            message = f"it is damaged, or has more than {MAX_RECORDS:,} tensors and operators"
            raise InputError(message, DAMAGED_HINT)


def _subgraph(model: Any, number: int) -> Subgraph:
    record = model.subgraphs[number]
    tensors = [_tensor(model, entry, index) for index, entry in enumerate(record.tensors or ())]

    def listed(indices: Any) -> list[Tensor]:
        return [_item(tensors, index, "tensor") for index in integers(indices)]

    operators = []
    for index, entry in enumerate(record.operators or ()):
        code = _item(model.operatorCodes or (), entry.opcodeIndex, "operator code")
        is_custom = operator_name(code) == "CUSTOM"
        kind = _text(code.customCode) if is_custom else operator_name(code)
        custom_options = bytes(integers(entry.customOptions))
        operator = Operator(
            kind=kind,
            name=f"{kind}:{number}.{index}" if number else f"{kind}:{index}",
            is_custom=is_custom,
            inputs=[None if i == -1 else listed([i])[0] for i in integers(entry.inputs)],
            outputs=listed(entry.outputs),
            intermediates=listed(entry.intermediates),
            options=custom_options if is_custom else entry.builtinOptions or entry.builtinOptions2,
        )
        operators.append(operator)
    return Subgraph(tensors, listed(record.inputs), listed(record.outputs), operators)


def _tensor(model: Any, record: Any, index: int) -> Tensor:
    name = _text(record.name) or f"tensor {index}"
    dtype = name_of("TensorType", record.type).lower()
    shape = tuple(integers(record.shape))
    signature = tuple(None if size < 0 else size for size in integers(record.shapeSignature))
    quantization = record.quantization or schema().QuantizationParametersT()
    if quantization.details is not None:
        raise InputError(f"tensor '{name}' is quantized in blocks, which is not supported")
    buffer = _item(model.buffers or (), record.buffer, "buffer").data if record.buffer else None
    try:
        data = stored_array(buffer, dtype, shape, record.sparsity)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(
            f"the data of tensor '{name}' is damaged: {error}", DAMAGED_HINT
        ) from error
    return Tensor(
        index=index,
        name=name,
        stored_type=dtype,
        shape=shape,
        signature=signature or None,
        scales=np.array(() if quantization.scale is None else quantization.scale, np.float32),
        zero_points=np.array(integers(quantization.zeroPoint), np.int64),
        quantized_axis=quantization.quantizedDimension,
        is_variable=bool(record.isVariable),
        is_sparse=record.sparsity is not None,
        data=data,
    )


def _signature(record: Any, subgraphs: Sequence[Subgraph]) -> Signature:
    subgraph = _item(subgraphs, record.subgraphIndex, "subgraph")

    def named(entries: Any) -> list[tuple[str, Tensor]]:
        return [(_text(e.name), _item(subgraph.tensors, e.tensorIndex, "tensor")) for e in entries]

    inputs, outputs = named(record.inputs or ()), named(record.outputs or ())
    if len({tensor for _, tensor in inputs}) < len(inputs):
        raise InputError("its signature has two inputs that are one tensor", DAMAGED_HINT)
    return Signature(
        _text(record.signatureKey),
        record.subgraphIndex,
        _by_name(subgraph.inputs, inputs),
        _by_name([*subgraph.outputs, *(tensor for _, tensor in outputs)], outputs),
    )


def _by_name(
    tensors: Sequence[Tensor], named: Sequence[tuple[str, Tensor]] = ()
) -> dict[str, Tensor]:
    """Each tensor under every name that it is given, or else under its own."""
    found: dict[str, Tensor] = {}
    for tensor in dict.fromkeys(tensors):
        given = [name for name, other in named if other is tensor and name]
        for name in given or [tensor.name]:
            found[f"{name} ({tensor.index})" if name in found else name] = tensor
    return found


def _item(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise InputError(f"it is damaged: it has no {what} number {index}", DAMAGED_HINT)
    return items[index]


def integers(vector: Any) -> list[int]:
    """The schema gives None for a vector that is left out."""
    return [] if vector is None else [int(entry) for entry in vector]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
