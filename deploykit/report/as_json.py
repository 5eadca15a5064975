"""A result as one strict JSON document."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path


def to_json(result: object) -> str:
    return json.dumps(_plain(result), indent=2, allow_nan=False)


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return {"dtype": value.dtype.name, "shape": list(value.shape)}
    return value
