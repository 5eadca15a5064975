"""Finds sizes for a model's inputs at which its tensors fit together.

A file does not say that its mask is as long as its cache and its tokens together, or that its
frames must come to one after three strides. Converting it has shown such equations.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.tir import dims
from deploykit.data.generation import is_mask, usual_sizes
from deploykit.data.tensors import TensorSpec

Equation = tuple[dims.Dim, dims.Dim]
Sizes = dict[str, Any]

# Thirty seconds of sound at 16 kHz would be more, but such a size is written in the file.
_CANDIDATES = np.arange(1, 2**15 + 1)
_MOST_EQUATIONS = 64
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Div: lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1)),
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.EQ: operator.eq,
}


def likely_sizes(
    inputs: Sequence[TensorSpec],
    symbols: Mapping[str, dims.Dim],
    max_sizes: Mapping[str, int],
    equations: Sequence[Equation],
    output_sizes: Sequence[dims.Dim],
) -> tuple[dict[str, int], ...]:
    """For each generated case."""
    guesses = _masks_of_caches(inputs, symbols, output_sizes)
    evaluate = _Evaluator(symbols)
    known = evaluate.over_inputs([*equations, *guesses])[:_MOST_EQUATIONS]
    return tuple(_solved(evaluate, known, usual) for usual in usual_sizes(inputs, max_sizes))


def _masks_of_caches(
    inputs: Sequence[TensorSpec], symbols: Mapping[str, dims.Dim], output_sizes: Sequence[dims.Dim]
) -> list[Equation]:
    """A decoder may only index its mask. That is as long as the cache which the decoder gives."""
    sums = [size for size in output_sizes if isinstance(size, tirx.Add)]
    names = [size for spec in inputs for size in spec.shape]
    lengths = [spec.shape[-1] for spec in inputs if is_mask(spec)]
    own = [name for name in lengths if isinstance(name, str) and names.count(name) == 1]
    return [(symbols[name], total) for name in own for total in sums[:1]]


def _solved(
    evaluate: "_Evaluator", equations: Sequence[Equation], usual: Mapping[str, int]
) -> dict[str, int]:
    """From `usual`, it changes one size for each equation that fails, by as little as it can.

    An equation that cannot hold along with those before it is passed over: it may be a branch's.
    """
    sizes: Sizes = dict(usual)
    held: list[Equation] = []
    with np.errstate(all="ignore"):
        for equation in equations:
            if not evaluate.holds([equation], sizes):
                sizes |= _nearest(evaluate, [*held, equation], sizes)
            if evaluate.holds([equation], sizes):
                held.append(equation)
    return sizes


def _nearest(evaluate: "_Evaluator", equations: Sequence[Equation], sizes: Sizes) -> Sizes:
    changes = []
    for name in evaluate.names_in(equations[-1]):
        holds = evaluate.holds(equations, sizes | {name: _CANDIDATES})
        fits = _CANDIDATES[np.broadcast_to(holds, _CANDIDATES.shape)]
        if fits.size:
            best = int(fits[np.argmin(abs(fits - sizes[name]))])
            changes.append((abs(np.log(best / sizes[name])), name, best))
    return {name: size for _, name, size in sorted(changes)[:1]}


class _Evaluator:
    def __init__(self, symbols: Mapping[str, dims.Dim]) -> None:
        self._names = {symbol: name for name, symbol in symbols.items()}
        self._definitions: dict[dims.Dim, dims.Dim] = {}

    def over_inputs(self, equations: Sequence[Equation]) -> list[Equation]:
        """Without repeats. One that has a size of the device's alone on a side defines that."""
        found = {}
        for equation in equations:
            if all(map(self._is_known, equation)):
                found[tuple(map(dims.key, equation))] = equation
                continue
            for size, value in (equation, equation[::-1]):
                if (
                    isinstance(size, tirx.Var)
                    and not self._is_known(size)
                    and self._is_known(value)
                ):
                    self._definitions[size] = value
        return list(found.values())

    def names_in(self, sizes: Sequence[dims.Dim]) -> set[str]:
        symbols = [s for size in sizes if not dims.is_static(size) for s in dims.symbols_in(size)]
        defined = [self._definitions[s] for s in symbols if s in self._definitions]
        own = {self._names[symbol] for symbol in symbols if symbol in self._names}
        return own | self.names_in(defined) if defined else own

    def holds(self, equations: Sequence[Equation], sizes: Sizes) -> Any:
        results = (self._value(a, sizes) == self._value(b, sizes) for a, b in equations)
        return functools.reduce(np.logical_and, results)

    def _is_known(self, size: dims.Dim) -> bool:
        symbols = [] if dims.is_static(size) else dims.symbols_in(size)
        return all(symbol in self._names or symbol in self._definitions for symbol in symbols)

    def _value(self, size: dims.Dim, sizes: Sizes) -> Any:
        """NaN, which equals nothing, for a kind of expression that it does not know."""
        if isinstance(size, int | tirx.IntImm):
            return np.int64(int(size))
        if isinstance(size, tirx.Var):
            if size in self._names:
                return sizes[self._names[size]]
            return self._value(self._definitions[size], sizes)
        if isinstance(size, tirx.Select):
            parts = size.condition, size.true_value, size.false_value
            return np.where(*(self._value(part, sizes) for part in parts))
        if combine := _BINARY.get(type(size)):
            return combine(self._value(size.a, sizes), self._value(size.b, sizes))
        return np.nan
