"""Lets a formula be written with Python's operators, each of which applies an ONNX one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self


class Expression(ABC):
    """A tensor in a formula. A translator's adds nodes to a graph, and a converter's makes kernels.

    A number beside it takes its type.
    """

    # So that NumPy leaves `array * expression` to us.
    __array_ufunc__ = None

    @abstractmethod
    def like(self, other: object) -> Self:
        """A number, an array or another tensor, as an operand for this one."""

    @abstractmethod
    def indices(self, numbers: Any) -> Self:
        """A size or a list of sizes, as int64."""

    @abstractmethod
    def apply(self, op_type: str, *others: object, **attributes: Any) -> Self:
        """The first result of an operator, of which this is the first operand."""

    def transpose(self, *perm: int) -> Self:
        return self.apply("Transpose", perm=perm)

    def take(self, indices: Any, axis: int = 0) -> Self:
        chosen = indices if isinstance(indices, Expression) else self.indices(indices)
        return self.apply("Gather", chosen, axis=axis)

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = True) -> Self:
        """`kind` is what follows Reduce in the operator's name."""
        if not axes:
            return self
        return self.apply(f"Reduce{kind}", self.indices(list(axes)), keepdims=int(keep))

    def replaced(self, where: Self, by: object) -> Self:
        return where.apply("Where", self.like(by), self)

    def equals(self, other: object) -> Self:
        return self.apply("Equal", other)

    def __add__(self, other: object) -> Self:
        return self.apply("Add", other)

    def __radd__(self, other: object) -> Self:
        return self + other

    def __sub__(self, other: object) -> Self:
        return self.apply("Sub", other)

    def __rsub__(self, other: object) -> Self:
        return self.like(other) - self

    def __mul__(self, other: object) -> Self:
        return self.apply("Mul", other)

    def __rmul__(self, other: object) -> Self:
        return self * other

    def __truediv__(self, other: object) -> Self:
        """Of integers, the quotient is rounded towards zero."""
        return self.apply("Div", other)

    def __rtruediv__(self, other: object) -> Self:
        return self.like(other) / self

    def __mod__(self, other: object) -> Self:
        return self.apply("Mod", other)

    def __matmul__(self, other: object) -> Self:
        return self.apply("MatMul", other)

    def __neg__(self) -> Self:
        return self.apply("Neg")

    def __abs__(self) -> Self:
        return self.apply("Abs")

    def __lt__(self, other: object) -> Self:
        return self.apply("Less", other)

    def __gt__(self, other: object) -> Self:
        return self.apply("Greater", other)

    def __ge__(self, other: object) -> Self:
        return self.apply("GreaterOrEqual", other)

    def __or__(self, other: Self) -> Self:
        return self.apply("Or", other)

    def __and__(self, other: Self) -> Self:
        return self.apply("And", other)

    def __invert__(self) -> Self:
        return self.apply("Not")
