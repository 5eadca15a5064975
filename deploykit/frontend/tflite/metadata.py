"""What a TFLite file's own metadata says of its first input, by TFLite Support's schema."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from flatbuffers import Table, number_types

from deploykit.frontend.tflite.schema import schema

# The numbers of fields in ModelMetadata, SubGraphMetadata, TensorMetadata and ProcessUnit.
_SUBGRAPHS, _INPUTS, _PROCESS_UNITS, _OPTIONS_TYPE, _OPTIONS = 3, 2, 4, 0, 1
_NORMALIZATION = 1


def stated_normalisation(content: bytes) -> tuple[list[float], list[float]] | None:
    """The mean and the deviation. Metadata that is damaged counts as none."""
    try:
        for root in _metadata(content):
            subgraph = next(_tables(root, _SUBGRAPHS))
            for unit in _tables(next(_tables(subgraph, _INPUTS)), _PROCESS_UNITS):
                if (
                    _field(unit, _OPTIONS_TYPE)
                    and unit.Bytes[_place(unit, _OPTIONS_TYPE)] == _NORMALIZATION
                ):
                    options = Table(unit.Bytes, unit.Indirect(_place(unit, _OPTIONS)))
                    mean, std = (_floats(options, number) for number in (0, 1))
                    return (mean, std) if mean and std else None
    except (StopIteration, struct.error, ValueError, TypeError, LookupError):
        pass
    return None


def _metadata(content: bytes) -> Iterator[Any]:
    model = schema().Model.GetRootAs(content, 0)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == b"TFLITE_METADATA":
            data = np.asarray(model.Buffers(entry.Buffer()).DataAsNumpy(), np.uint8).tobytes()
            yield Table(data, struct.unpack_from("<I", data)[0])


def _field(table: Any, number: int) -> int:
    """Its offset in the table, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * number))


def _place(table: Any, number: int) -> int:
    return int(table.Pos) + _field(table, number)


def _tables(table: Any, number: int) -> Iterator[Any]:
    offset = _field(table, number)
    for position in range(table.VectorLen(offset) if offset else 0):
        yield Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * position))


def _floats(table: Any, number: int) -> list[float]:
    offset = _field(table, number)
    values = table.GetVectorAsNumpy(number_types.Float32Flags, offset) if offset else []
    return [float(str(value)) for value in values]
