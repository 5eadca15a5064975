"""The bounds that --max-shape puts on symbolic dimensions."""

import math
import shlex
from collections.abc import Mapping, Sequence

from deploykit.data.tensors import TensorSpec, format_shape
from deploykit.errors import InputError

MAX_ELEMENTS = 2**31 - 1

MaxShapes = Mapping[str, Sequence[int]]


def bounded_sizes(
    specs: Sequence[TensorSpec], max_shapes: MaxShapes, known: Mapping[str, int]
) -> dict[str, int]:
    """The largest size of each dimension of `specs` that is bounded, here or in `known`."""
    given: dict[str, int] = {}
    for spec in specs:
        if spec.name not in max_shapes:
            continue
        shape = max_shapes[spec.name]
        fault = f"--max-shape: '{spec.name}' cannot be {format_shape(shape)}"
        free = [size for dim, size in zip(spec.shape, shape, strict=False) if dim != 0]
        if min(free, default=1) < 1 or math.prod(free) > MAX_ELEMENTS:
            raise InputError(f"{fault}: it must have from 1 to {MAX_ELEMENTS:,} elements")
        if len(shape) != len(spec.shape) or any(
            isinstance(dim, int) and dim != size
            for dim, size in zip(spec.shape, shape, strict=True)
        ):
            raise InputError(f"{fault}: the model has {format_shape(spec.shape)}")
        for dim, size in zip(spec.shape, shape, strict=True):
            if isinstance(dim, str) and given.setdefault(dim, size) != size:
                raise InputError(f"{fault}: dimension '{dim}' is at most {given[dim]} elsewhere")
    return {**known, **{dim: min(size, known.get(dim, size)) for dim, size in given.items()}}


def max_shape_flags(specs: Sequence[TensorSpec]) -> str:
    """Those that would bound these tensors, with N for each symbolic dimension."""
    flags = []
    for spec in specs:
        shape = "x".join("N" if isinstance(dim, str) else str(dim) for dim in spec.shape)
        flags.append(f"--max-shape {shlex.quote(f'{spec.name}={shape}')}")
    return " ".join(flags)
