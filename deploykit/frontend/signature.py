"""Settles the shapes of a model's inputs, and checks arrays against them."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from deploykit.data.input_rules import match_shape
from deploykit.data.tensors import (
    DLPACK_CODES,
    TensorSpec,
)
from deploykit.errors import InputError, suggest
from deploykit.frontend.graphs import describe, spec_of

Shapes = Mapping[str, Sequence[int]]

MAX_INPUT_ELEMENTS = 2**31 - 1
_PLACEHOLDERS = ("", "?", "None", "-1")


def input_specs(
    inputs: Sequence[onnx.ValueInfoProto], shapes: Shapes, nodes: Sequence[onnx.NodeProto] = ()
) -> list[TensorSpec]:
    """Applies `shapes`. Fixing a named dimension of one input fixes it in all."""
    names = [value.name for value in inputs]
    for name in shapes:
        if name not in names:
            raise InputError(f"--shape: the model has no input '{name}'", suggest(name, names))
    _check_ranks(inputs, shapes)
    specs = [_declared_spec(value, shapes, nodes) for value in inputs]
    sizes: dict[str, int] = {}
    for spec in specs:
        if spec.name in shapes:
            shape = [int(size) for size in shapes[spec.name]]
            if min(shape, default=1) < 1 or np.prod(shape, dtype=object) > MAX_INPUT_ELEMENTS:
                raise InputError(
                    f"--shape: '{spec.name}' must have from 1 to {MAX_INPUT_ELEMENTS:,} elements"
                )
            match_shape(spec, shape, sizes, "--shape")
    return [replace(spec, shape=tuple(sizes.get(str(d), d) for d in spec.shape)) for spec in specs]


def shape_flags(specs: Sequence[TensorSpec]) -> str:
    """Those that would fix these inputs, with N for each symbolic dimension."""
    shapes = ("x".join("N" if isinstance(d, str) else str(d) for d in s.shape) for s in specs)
    flags = (shlex.quote(f"{s.name}={shape}") for s, shape in zip(specs, shapes, strict=True))
    return " ".join(f"--shape {flag}" for flag in flags)


def _check_ranks(inputs: Sequence[onnx.ValueInfoProto], shapes: Shapes) -> None:
    tensors = [value for value in inputs if value.type.HasField("tensor_type")]
    bare = [value.name for value in tensors if not value.type.tensor_type.HasField("shape")]
    if missing := [name for name in bare if name not in shapes]:
        flags = " ".join(f"--shape {shlex.quote(f'{name}=1x3x224x224')}" for name in missing)
        others = f", nor have {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(
            f"input '{missing[0]}' has no declared shape{others}",
            f"Give each its own, such as {flags}.",
        )


def _declared_spec(
    value: onnx.ValueInfoProto, shapes: Shapes, nodes: Sequence[onnx.NodeProto]
) -> TensorSpec:
    reader = next((f" of {describe(node)}" for node in nodes if value.name in node.input), "")
    if not value.type.HasField("tensor_type"):
        raise InputError(
            f"input '{value.name}'{reader} is not a tensor, and only tensors are supported",
            "Export the model with a tensor in its place.",
        )
    spec = spec_of(value)
    if spec.dtype not in DLPACK_CODES:
        raise InputError(
            f"input '{spec.name}'{reader} has the unsupported dtype {spec.dtype}",
            "Export the model with an input of a standard type, and convert in your program.",
        )
    if not value.type.tensor_type.HasField("shape"):
        spec = replace(spec, shape=("",) * len(shapes[spec.name]))
    shape = (f"{spec.name}[{i}]" if d in _PLACEHOLDERS else d for i, d in enumerate(spec.shape))
    return replace(spec, shape=tuple(shape))
