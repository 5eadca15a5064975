"""The FlatBuffers schema of TFLite files, which comes with LiteRT."""

import functools
from typing import Any

from deploykit.errors import InputError

IDENTIFIER = b"TFL3"

_OLDEST_CODE_LIMIT = 127


@functools.cache
def schema() -> Any:
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError as error:
        raise InputError(
            "reading a TFLite model takes the Python package ai-edge-litert",
            "Run: pip install ai-edge-litert\nOr, in deploykit's folder: pip install '.[tflite]'",
        ) from error
    return schema_py_generated


@functools.cache
def _names(enumeration: str) -> dict[int, str]:
    members = vars(getattr(schema(), enumeration))
    return {number: name for name, number in members.items() if name.isupper()}


def name_of(enumeration: str, number: int) -> str:
    return _names(enumeration).get(number, f"{enumeration} {number}")


def operator_name(code: Any) -> str:
    """Files from before there were 128 operators have only the older, one-byte field."""
    return name_of("BuiltinOperator", max(code.builtinCode, code.deprecatedBuiltinCode))


def operator_code(name: str) -> Any:
    number = getattr(schema().BuiltinOperator, name)
    return schema().OperatorCodeT(min(number, _OLDEST_CODE_LIMIT), builtinCode=number)


def packed(model: Any) -> bytes:
    """The file that holds a ModelT."""
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())
