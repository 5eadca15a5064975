"""The bounds on a program's symbols: those of --max-shape, and those that operators imply."""

import math
from collections.abc import Collection, Mapping, Sequence

import tvm

from deploykit.compiler.backends.aot.sizes import Bindings, Sizes
from deploykit.compiler.building.size_limits import SizeLimits
from deploykit.compiler.tir import dims
from deploykit.data.max_shapes import MaxShapes, max_shape_flags
from deploykit.data.tensors import TensorSpec, format_shape
from deploykit.errors import InputError


class Bounds:
    def __init__(self, limits: SizeLimits, max_shapes: MaxShapes, inputs: Sequence[TensorSpec]):
        self._limits = limits
        self._given: dict[str, int] = {}
        own = {dim for spec in inputs for dim in spec.shape}
        names = {spec.name for spec in inputs}
        for name, shape in limits.values:
            if name in max_shapes and name not in names:
                _check_fits(name, shape, max_shapes[name])
                for dim, most in zip(shape, max_shapes[name], strict=True):
                    for symbol in set(_names_in(dim)) - own:
                        self._given[symbol] = min(most, self._given.get(symbol, most))

    def given(self, dim: dims.Dim | None) -> float:
        """The user's bound, if it is a symbol that has one."""
        is_symbol = isinstance(dim, tvm.ir.Var)
        return (
            self._given.get(str(dim.name), math.inf) if is_symbol and dim is not None else math.inf
        )

    def of_symbol(self, symbol: tvm.ir.Var, sizes: Sizes, bindings: Bindings) -> float:
        implied = self._limits.symbols.get(str(symbol.name))
        return min(self.given(symbol), _bound_by_names(implied, sizes, bindings))

    def of_loop(self, step: str, sizes: Sizes, bindings: Bindings) -> float:
        """The most iterations of a loop."""
        found = []
        for loop in self._limits.loops[step]:
            most = _bound_by_names(loop.limit, sizes, bindings)
            # Exporters write a loop without a limit as one with the largest integer.
            found.append(min(most if most < dims.LARGEST_DIM else math.inf, self.given(loop.count)))
        return max(found)

    def counts_of(self, step: str) -> list[str]:
        """The symbols that stand for how often that loop ran."""
        loops = self._limits.loops[step]
        return [name for loop in loops if loop.count is not None for name in _names_in(loop.count)]

    def missing(self, origins: Collection[str], nodes: Sequence[str]) -> InputError:
        """For a tensor of `nodes` whose size comes from those symbols, and has no bound."""
        for name, shape in self._limits.values:
            if any(symbol in origins for dim in shape for symbol in _names_in(dim)):
                flag = max_shape_flags([_spec(name, shape)])
                return InputError(
                    f"the size of '{name}' depends on the data, and nothing bounds it",
                    f"Give the largest that each N can be: {flag}",
                )
        place = ", ".join(nodes) or "the inputs"
        return InputError(f"a size at or after {place} depends on the data, and nothing bounds it")


def _names_in(dim: dims.Dim) -> list[str]:
    return [] if dims.is_static(dim) else [str(symbol.name) for symbol in dims.symbols_in(dim)]


def _bound_by_names(dim: dims.Dim | None, sizes: Sizes, bindings: Bindings) -> float:
    if dim is None or dims.is_static(dim):
        return math.inf if dim is None else dim
    by_name: Mapping[str, tvm.ir.Var] = {str(symbol.name): symbol for symbol in bindings}
    symbols = [symbol for symbol in dims.symbols_in(dim) if str(symbol.name) in by_name]
    return sizes.bound_of(dim, {s: bindings[by_name[str(s.name)]] for s in symbols})


def _spec(name: str, shape: dims.Shape) -> TensorSpec:
    return TensorSpec(name, "", tuple(dim if dims.is_static(dim) else "N" for dim in shape))


def _check_fits(name: str, shape: dims.Shape, most: Sequence[int]) -> None:
    pairs = zip(shape, most, strict=False)
    if len(shape) != len(most) or any(dims.is_static(dim) and dim != size for dim, size in pairs):
        raise InputError(
            f"--max-shape: '{name}' cannot be {format_shape(most)}: "
            f"the model has {format_shape(_spec(name, shape).shape)}"
        )
