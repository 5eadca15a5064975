"""How the addresses that a formula reads move along its axes."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.tir import dims
from deploykit.compiler.tir.indices import place_of
from deploykit.compiler.tir.stages import Axis, Expr, loads, uses


def strides_of(load: Expr, axes: Sequence[Axis]) -> list[int] | None:
    """Elements from one index of each axis to the next. None unless all are fixed."""
    strides = _strides(load, axes)
    return strides if strides is not None and dims.is_static(*strides) else None


def _strides(load: Expr, axes: Sequence[Axis]) -> list[dims.Dim] | None:
    if any(uses(chosen, axis.var) for chosen in loads(list(load.indices)) for axis in axes):
        return None
    line = tvm.sym.detect_linear_equation(place_of(load), [axis.var for axis in axes])
    return [dims.plain(stride) for stride in line][:-1] if line else None


def runs_on(formula: Expr, axes: Sequence[Axis]) -> bool:
    """Whether an index past the end of one of the axes reads what the next line holds there."""
    axes = [axis for axis in axes if not dims.is_value(axis.extent, 1)]
    for load in loads(formula):
        strides = _strides(load, axes)
        if strides is None:
            return False
        for outer, inner, axis in zip(strides, strides[1:], axes[1:], strict=False):
            if not dims.same(outer, dims.plain(inner * axis.extent)):
                return False
    rest = tvm_ffi.structural_map(formula, (tvm.ir.TensorLoad, lambda x: tirx.Var("x", x.ty)))
    return not any(uses(rest, axis.var) for axis in axes)
