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

_HINT = "Bound the inputs, or the values whose sizes depend on the data, with --max-shape."


class NeedsBound(InputError):
    """A tensor has no largest size, or one above the limit."""

    def __init__(self, message: str, values: Sequence[TensorSpec] = ()) -> None:
        super().__init__(message, _HINT)
        self.values = values
        """Those of the model whose bounds may mend that, earliest first."""


class Bounds:
    def __init__(self, limits: SizeLimits, max_shapes: MaxShapes, inputs: Sequence[TensorSpec]):
        self._limits = limits
        self._given: dict[str, int] = {}
        self._of_inputs = {dim for spec in inputs for dim in spec.shape}
        for name in max_shapes.keys() - {spec.name for spec in inputs}:
            # A value in a loop or in a branch may have several shapes.
            shapes = [shape for value, shape in limits.values if value == name]
            for shape in _fitting(name, shapes, max_shapes[name]):
                for dim, most in zip(shape, max_shapes[name], strict=True):
                    for symbol in set(_names_in(dim)) - self._of_inputs:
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

    def values_sized_by(self, origins: Collection[str]) -> list[TensorSpec]:
        """The model's values whose shapes have any of those symbols that is yet to be bounded."""
        symbols = set(origins) - self._of_inputs - self._given.keys()
        return [
            _spec(name, shape)
            for name, shape in self._limits.values
            if any(symbols.intersection(_names_in(dim)) for dim in shape)
        ]


def missing_bounds(inputs: Sequence[TensorSpec], values: Sequence[TensorSpec]) -> InputError:
    faults = [f"input {spec} has a symbolic dimension with no bound" for spec in inputs[:1]]
    if names := ", ".join(f"'{spec.name}'" for spec in values):
        size = "each size" if len(values) > 1 else "the size"
        faults.append(f"{size} of {names} depends on the data, and nothing bounds it")
    hint = f"Give the largest that each N can be: {max_shape_flags([*inputs, *values])}"
    if inputs:
        fixed = max_shape_flags(inputs[:1]).replace("--max-shape", "--shape", 1)
        hint += f"\nOr fix the shape when building, as with {fixed}"
    return InputError("; ".join(faults), hint)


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


def _fitting(name: str, shapes: Sequence[dims.Shape], most: Sequence[int]) -> list[dims.Shape]:
    def fits(shape: dims.Shape) -> bool:
        fixed = [(dim, size) for dim, size in zip(shape, most, strict=False) if dims.is_static(dim)]
        return len(shape) == len(most) and all(dim == size for dim, size in fixed)

    found = list(filter(fits, shapes))
    if shapes and not found:
        raise InputError(
            f"--max-shape: '{name}' cannot be {format_shape(most)}: "
            f"the model has {format_shape(_spec(name, shapes[-1]).shape)}"
        )
    return found
