"""Arithmetic on dimensions, each an integer or an expression in the model's symbols."""

import functools
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Dim = Any
Shape = tuple[Dim, ...]

LARGEST_DIM = 2**31 - 1


def plain(dim: Dim) -> Dim:
    """A Python int where the value is known, else the simplified expression."""
    if isinstance(dim, tvm.ir.Expr) and not isinstance(dim, tirx.IntImm | tirx.Var):
        dim = _analyzer(dim).simplify(dim)
    return dim if isinstance(dim, tvm.ir.Expr) and not isinstance(dim, tirx.IntImm) else int(dim)


def as_expr(dim: Dim) -> tvm.ir.Expr:
    return dim if isinstance(dim, tvm.ir.Expr) else tirx.IntImm("int64", int(dim))


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def is_value(dim: Dim, value: int) -> bool:
    return isinstance(dim, int) and dim == value


def same(first: Dim, second: Dim) -> bool:
    if is_static(first, second):
        return bool(first == second)
    # Simplifying a deep expression can take a second.
    if isinstance(first, tvm.ir.Expr) and tvm_ffi.structural_equal(first, second):
        return True
    return is_value(plain(first - second), 0)


def provably(condition: Any) -> bool:
    if isinstance(condition, bool):
        return condition
    condition = tirx.convert(condition)
    return bool(_analyzer(condition).can_prove(condition))


def product(dims: Iterable[Dim]) -> Dim:
    return plain(functools.reduce(operator.mul, dims, 1))


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    return plain((dividend + divisor - 1) // divisor)


def smaller(first: Dim, second: Dim) -> Dim:
    static = is_static(first, second)
    return min(first, second) if static else plain(tirx.min(as_expr(first), as_expr(second)))


def larger(first: Dim, second: Dim) -> Dim:
    static = is_static(first, second)
    return max(first, second) if static else plain(tirx.max(as_expr(first), as_expr(second)))


def quotient(dividends: Iterable[Dim], divisors: Iterable[Dim]) -> Dim:
    """One product over another. Cancels common symbols, which TVM's simplifier does not."""
    above = [factor for dim in dividends for factor in _factors(dim)]
    below = []
    for factor in (factor for dim in divisors for factor in _factors(dim)):
        twin = next((i for i, other in enumerate(above) if same(factor, other)), None)
        if twin is None:
            below.append(factor)
        else:
            del above[twin]
    divisor = product(below)
    result = plain(product(above) // divisor)
    if is_static(divisor) or not isinstance(result, tirx.FloorDiv):
        return result
    # An empty tensor must not make the device trap.
    return plain(product(above) // larger(divisor, 1))


def symbols_in(expression: Any) -> list[tvm.ir.Var]:
    found: list[tvm.ir.Var] = []
    tvm_ffi.structural_walk(expression, (tvm.ir.Var, found.append))
    return found


def key(dim: Dim) -> Hashable:
    """For a dictionary. Different symbols may print alike."""
    return dim if is_static(dim) else (str(dim), *symbols_in(dim))


def _factors(dim: Dim) -> list[Dim]:
    return _factors(dim.a) + _factors(dim.b) if isinstance(dim, tirx.Mul) else [plain(dim)]


def _analyzer(expression: tvm.ir.Expr) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for symbol in symbols_in(expression):
        analyzer.update(symbol, tvm.sym.ConstIntBound(0, LARGEST_DIM), override=True)
    return analyzer
