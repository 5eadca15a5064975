"""Turns symbolic dimensions into C that computes them, and finds how large each can be.

Every bound that the plan relies on is checked as it runs, so one that is too low is never unsafe.
"""

import math
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from deploykit.compiler.backends.aot.plan import Require, SetSize, Size, Step, Variable
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.stages import is_call
from deploykit.errors import InputError

Bindings = Mapping[tvm.ir.Var, Size]


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    """Infinite if nothing bounds it."""
    origins: frozenset[str] = frozenset()
    """The symbols that it comes from."""


_COMPARISONS = {tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">", tirx.GE: ">=", tirx.EQ: "=="}
_COMPARISONS |= {tirx.NE: "!=", tirx.And: "&&", tirx.Or: "||"}


def _times(first: float, second: float) -> float:
    return first * second if first and second else 0


_MONOTONIC: dict[type, tuple[str, Callable[[float, float], float]]] = {
    tirx.Add: ("({} + {})", operator.add),
    tirx.Mul: ("({} * {})", _times),
    tirx.Min: ("smaller({}, {})", min),
    tirx.Max: ("larger({}, {})", max),
}
_DIVISIONS = {tirx.FloorDiv: "floor_div({}, {})", tirx.Div: "trunc_div({}, {})"}
_REMAINDERS = {tirx.FloorMod: "floor_mod({}, {})", tirx.Mod: "trunc_mod({}, {})"}


class Sizes:
    def __init__(self, emit: Callable[[Step], None]) -> None:
        self.count = 0
        self._emit = emit
        self._computed = ChainMap[str, Size]()
        self._ranges = ChainMap[Variable, Range]()
        self._products = ChainMap[tuple[Variable, ...], float]()
        """Bounds on products, which may be far below the product of the bounds."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed or learnt in a branch or a loop does not hold outside it."""
        outer = self._computed, self._ranges, self._products
        self._computed = self._computed.new_child()
        self._ranges = self._ranges.new_child()
        self._products = self._products.new_child()
        try:
            yield
        finally:
            self._computed, self._ranges, self._products = outer

    def new(self, span: Range) -> Variable:
        """A variable, which the caller must set."""
        variable = Variable(self.count)
        self.count += 1
        self._ranges[variable] = span
        return variable

    def range_of(self, size: Size) -> Range:
        return Range(size, size) if isinstance(size, int) else self._ranges[size]

    def is_defined(self, size: Size) -> bool:
        """Whether it has been computed in this scope, or in one around it."""
        return isinstance(size, int) or size in self._ranges

    def limit(self, size: Size, most: float) -> None:
        """Ends the run if the size is larger."""
        if (span := self.range_of(size)).high > most:
            kept = size if isinstance(size, Variable) else self.new(span)
            self._emit(SetSize(kept, str(size), most=int(most)))
            self._ranges[kept] = replace(span, high=most)

    def set_range(self, variable: Variable, span: Range) -> None:
        self._ranges[variable] = span

    def evaluate(self, dim: dims.Dim, bindings: Bindings, signed: bool = False) -> Size:
        """Unless it is `signed`, a negative result ends the run."""
        dim = dims.plain(dim)
        if isinstance(dim, int):
            return dim
        if dim in bindings:
            return bindings[dim]
        text, span = self._translated(dim, bindings)
        least = -dims.LARGEST_DIM if signed else 0
        if span.low == span.high >= least:
            return int(span.low)
        if (key := f"{text} >= {least}") not in self._computed:
            low = max(span.low, least)
            variable = self.new(replace(span, low=low, high=max(span.high, low)))
            lower = least if span.low < least else None
            upper = dims.LARGEST_DIM if span.high > dims.LARGEST_DIM else None
            self._emit(SetSize(variable, text, lower, upper))
            self._computed[key] = variable
        return self._computed[key]

    def bound_of(self, dim: dims.Dim, bindings: Bindings) -> float:
        """Computes nothing. Infinite if the expression has a symbol that is not bound."""
        if isinstance(dim := dims.plain(dim), int):
            return dim
        if any(symbol not in bindings for symbol in dims.symbols_in(dim)):
            return math.inf
        return self._translated(dim, bindings)[1].high

    def require_equal(self, first: Size, second: Size) -> None:
        if first == second:
            return
        self._require(str(first), str(second))
        most = min(self.range_of(first).high, self.range_of(second).high)
        for size in (first, second):
            if isinstance(size, Variable):
                self._ranges[size] = replace(self._ranges[size], high=most)

    def require_same_count(self, source: Sequence[Size], view: Sequence[Size]) -> None:
        """For a reshape, whose sizes the source's count then bounds."""
        if factored(source) == factored(view):
            return
        self._require(saturating_product(source), saturating_product(view))
        constant, variables = factored(view)
        if not constant or not variables or math.isinf(most := self.most_elements(source)):
            return
        most //= constant
        self._products[variables] = min(most, self._products.get(variables, most))
        for variable in variables:
            # Beside a size of 0, this one could be anything.
            self.limit(variable, most)

    def most_elements(self, shape: Sequence[Size]) -> float:
        constant, variables = factored(shape)
        best = self._most_of(Counter(variables))
        for known, most in self._products.items():
            if Counter(known) <= Counter(variables):
                best = min(best, _times(most, self._most_of(Counter(variables) - Counter(known))))
        return _times(constant, best)

    def _most_of(self, variables: Counter[Variable]) -> float:
        most: float = 1
        for variable in variables.elements():
            most = _times(most, self._ranges[variable].high)
        return most

    def _require(self, found: str, needed: str) -> None:
        if (step := Require(found, needed)).condition not in self._computed:
            self._computed[step.condition] = 1
            self._emit(step)

    def _translated(self, expr: Any, bindings: Bindings) -> tuple[str, Range]:
        if isinstance(expr, tirx.IntImm):
            return f"INT64_C({expr.value})", Range(expr.value, expr.value)
        if isinstance(expr, tvm.ir.Var) and expr in bindings:
            size = bindings[expr]
            return f"INT64_C({size})" if isinstance(size, int) else str(size), self.range_of(size)
        if isinstance(expr, tirx.Cast) and "int" in str(expr.ty.dtype):
            return self._translated(expr.value, bindings)
        if isinstance(expr, tirx.Not):
            return f"!{self._translated(expr.a, bindings)[0]}", Range(0, 1)
        if isinstance(expr, tirx.Select):
            return self._choice([expr.condition, expr.true_value, expr.false_value], bindings)
        if is_call(expr, "if_then_else"):
            return self._choice(list(expr.args), bindings)
        if not hasattr(expr, "b"):
            raise InputError(f"a size is computed as {expr}, which needs the VM")
        (a, left), (b, right) = (self._translated(side, bindings) for side in (expr.a, expr.b))
        text, low, high = _operation(type(expr), left, right)
        return text.format(a, b), Range(low, high, left.origins | right.origins)

    def _choice(self, parts: list[Any], bindings: Bindings) -> tuple[str, Range]:
        (test, _), (a, left), (b, right) = (self._translated(part, bindings) for part in parts)
        return f"({test} ? {a} : {b})", covering([left, right])


def covering(spans: Sequence[Range]) -> Range:
    origins = frozenset[str]().union(*(span.origins for span in spans))
    return Range(min(span.low for span in spans), max(span.high for span in spans), origins)


def _operation(kind: type, left: Range, right: Range) -> tuple[str, float, float]:
    """The C for it, and the least and most that it gives."""
    if kind in _COMPARISONS:
        return f"({{}} {_COMPARISONS[kind]} {{}})", 0, 1
    if kind is tirx.Sub:
        return "({} - {})", left.low - right.high, left.high - right.low
    if kind in _MONOTONIC:
        text, function = _MONOTONIC[kind]
        corners = [function(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        return text, min(corners), max(corners)
    is_floored = kind in (tirx.FloorDiv, tirx.FloorMod)
    is_plain = right.low >= 0 and (is_floored or left.low >= 0)
    if kind in _REMAINDERS:
        most = max(right.high, -right.low, 1) - 1
        if is_plain and left.low == left.high and 0 < right.low == right.high:
            return _REMAINDERS[kind], left.low % right.low, left.low % right.low
        return _REMAINDERS[kind], 0 if is_plain else -most, most
    if not is_plain:
        most = max(left.high, -left.low)
        return _DIVISIONS[kind], -most, most
    divisors = max(right.low, 1), max(right.high, 1)
    corners = [_floored(a, b) for a in (left.low, left.high) for b in divisors]
    if right.low == 0:
        corners.append(0)  # What a division by zero gives there.
    return _DIVISIONS[kind], min(corners), max(corners)


def _floored(dividend: float, divisor: float) -> float:
    return dividend if math.isinf(dividend) else dividend // divisor


def factored(shape: Sequence[Size]) -> tuple[int, tuple[Variable, ...]]:
    variables = [size for size in shape if isinstance(size, Variable)]
    constant = math.prod(size for size in shape if isinstance(size, int))
    return constant, tuple(sorted(variables, key=lambda variable: variable.index))


def saturating_product(shape: Sequence[Size]) -> str:
    """In C, where it saturates: sizes that the data chose may be anything."""
    constant, variables = factored(shape)
    text = f"INT64_C({min(constant, dims.LARGEST_DIM + 1)})"
    for variable in variables:
        text = f"times({text}, {variable})"
    return text
