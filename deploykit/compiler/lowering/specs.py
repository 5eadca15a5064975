"""Describes values for the manifest, where a size is a number, a symbol or a question mark."""

from collections.abc import Sequence
from dataclasses import replace

import tvm

from deploykit.compiler.building.values import Value
from deploykit.data.tensors import DLPACK_CODES, TensorSpec
from deploykit.errors import InputError

ANY_RANK = ("...",)
"""The shape of an output whose rank differs between runs."""


def output_spec(name: str, value: Value) -> TensorSpec:
    if value.dtype not in DLPACK_CODES:
        hint = "Make it a tensor of a standard type, as with a Cast or a ConcatFromSequence."
        raise InputError(f"output '{name}' has the unsupported type {value.dtype}", hint)
    return spec_of(name, value)


def covering_spec(specs: Sequence[TensorSpec]) -> TensorSpec:
    """Of an output that has one for each path."""
    if len({spec.dtype for spec in specs}) > 1:
        raise InputError(f"the type of output '{specs[0].name}' differs between branches")
    if len({len(spec.shape) for spec in specs}) > 1:
        return replace(specs[0], shape=ANY_RANK)
    axes = zip(*(spec.shape for spec in specs), strict=True)
    return replace(specs[0], shape=tuple(a[0] if len(set(a)) == 1 else "?" for a in axes))


def spec_of(name: str, value: Value) -> TensorSpec:
    return TensorSpec(
        name, value.dtype, tuple(d if isinstance(d, int) else _dim_name(d) for d in value.shape)
    )


def _dim_name(dim: tvm.ir.Expr) -> str:
    return str(dim.name) if isinstance(dim, tvm.ir.Var) else "?"
