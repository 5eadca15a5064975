"""Rewrites the expressions that TVM's C generator prints with another meaning, or with none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.tir.scalars import Expr, dtype_of

_GENERATOR = "target.build.cuda"
_PROMOTED = ("int8", "uint8", "int16", "uint16")
_MAY_SET_HIGH_BITS = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.BitwiseNot, tirx.LShift)


@contextmanager
def mending_c_semantics() -> Iterator[None]:
    """It wraps the generator itself, since any pass that came later would undo the rewrites."""
    generate = tvm.get_global_func(_GENERATOR)

    def mend_and_generate(module: tvm.IRModule, target: tvm.target.Target) -> Any:
        mended = {name: _mended(kernel) for name, kernel in module.functions_items()}
        return generate(tvm.IRModule(mended, attrs=module.attrs), target)

    tvm.register_global_func(_GENERATOR, mend_and_generate, override=True)
    try:
        yield
    finally:
        tvm.register_global_func(_GENERATOR, generate, override=True)


def _mended(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    rewrites = [(kind, _truncated) for kind in _MAY_SET_HIGH_BITS] + [(tvm.ir.Call, _folded)]
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, rewrites))


def _folded(call: Any) -> Expr:
    """To reinterpret a literal, TVM would take its address."""
    if getattr(call.op, "name", "") != "tirx.reinterpret":
        return call
    if not isinstance(call.args[0], tirx.IntImm | tirx.FloatImm):
        return call
    literal = np.array(call.args[0].value, dtype_of(call.args[0]))
    return tirx.const(literal.view(dtype_of(call)).item(), dtype_of(call))


def _truncated(result: Expr) -> Expr:
    """C computes narrow integers as `int`, and keeps the high bits until it stores them."""
    if dtype_of(result) not in _PROMOTED:
        return result
    return tirx.Cast(dtype_of(result), tirx.Cast("int32", result))
