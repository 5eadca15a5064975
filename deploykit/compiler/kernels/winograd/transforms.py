"""The transforms of F(2, 3) and F(4, 3) along one axis. They take numbers or expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deploykit.data.tensors import Array

Transform = Callable[[Sequence[Any]], list[Any]]

# F(4, 3) interpolates at 0, infinity, and these with both signs. They round a quarter as much as
# the usual 1 and 2 do, and their powers are exact.
_A, _B = 0.75, 1.5


@dataclass(frozen=True)
class Method:
    outputs: int
    """Along each side of a tile."""
    of_input: Transform
    of_filter: Transform
    of_products: Transform
    cost: int
    """Of transforming one vector of a tile either way, in multiply-adds."""

    @property
    def side(self) -> int:
        return self.outputs + 2

    @property
    def points(self) -> int:
        return self.side**2


def as_matrix(transform: Transform, size: int) -> Array:
    return np.array(transform(list(np.eye(size))))


def _input_2(d: Sequence[Any]) -> list[Any]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _filter_2(g: Sequence[Any]) -> list[Any]:
    return [g[0], (g[0] + g[1] + g[2]) / 2, (g[0] - g[1] + g[2]) / 2, g[2]]


def _products_2(m: Sequence[Any]) -> list[Any]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _input_4(d: Sequence[Any]) -> list[Any]:
    def end(first: int) -> Any:
        return d[first] * (_A * _B) ** 2 + (d[first + 2] * -(_A**2 + _B**2) + d[first + 4])

    def pair(point: float, other: float) -> list[Any]:
        even, odd = d[2] * -(other**2) + d[4], d[1] * -(other**2) + d[3]
        return [odd * point + even, odd * -point + even]

    return [end(0), *pair(_A, _B), *pair(_B, _A), end(1)]


def _filter_4(g: Sequence[Any]) -> list[Any]:
    def at(point: float, other: float) -> Any:
        return (g[0] + g[1] * point + g[2] * point**2) / (2 * point**2 * (point**2 - other**2))

    return [g[0] / (_A * _B) ** 2, at(_A, _B), at(-_A, _B), at(_B, _A), at(-_B, _A), g[2]]


def _products_4(m: Sequence[Any]) -> list[Any]:
    sum_a, sum_b, difference_a, difference_b = m[1] + m[2], m[3] + m[4], m[1] - m[2], m[3] - m[4]
    return [
        m[0] + sum_a + sum_b,
        difference_a * _A + difference_b * _B,
        sum_a * _A**2 + sum_b * _B**2,
        difference_a * _A**3 + (difference_b * _B**3 + m[5]),
    ]


F2X2 = Method(2, _input_2, _filter_2, _products_2, cost=100)
F4X4 = Method(4, _input_4, _filter_4, _products_4, cost=380)
