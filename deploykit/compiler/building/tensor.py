"""The expressions in which a converter writes a formula."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deploykit.compiler.building.context import Context, along_axis, cast, reshaped
from deploykit.compiler.building.values import Value, from_dims, scalar
from deploykit.compiler.tir import dims
from deploykit.frontend.expressions import Expression


@dataclass(frozen=True, eq=False)
class Tensor(Expression):
    """A value with its context. A number or a dimension beside it takes its type."""

    context: Context
    value: Value

    @staticmethod
    def range(context: Context, count: dims.Dim) -> "Tensor":
        return Tensor(context, context.apply("Range", *map(from_dims, (0, count, 1))))

    @property
    def shape(self) -> dims.Shape:
        return self.value.shape

    @property
    def dtype(self) -> str:
        return self.value.dtype

    def like(self, other: object) -> "Tensor":
        """A number, a dimension or a value, as an operand for this tensor."""
        if isinstance(other, Tensor):
            return other
        if isinstance(other, Value):
            return Tensor(self.context, other)
        if isinstance(other, int | float | np.number):
            return Tensor(self.context, scalar(other, self.dtype))
        return Tensor(self.context, from_dims(other)).astype(self.dtype)

    def indices(self, numbers: Any) -> "Tensor":
        return Tensor(self.context, from_dims(numbers))

    def apply(self, op_type: str, *others: object, **attributes: Any) -> "Tensor":
        operands = (self.like(other).value for other in others)
        return self.like(self.context.apply(op_type, self.value, *operands, **attributes))

    def astype(self, dtype: str) -> "Tensor":
        return self.like(cast(self.context, self.value, dtype))

    def reshape(self, *shape: dims.Dim) -> "Tensor":
        return self.like(reshaped(self.context, self.value, shape))

    def along(self, axis: int, rank: int) -> "Tensor":
        return self.like(along_axis(self.context, self.value, axis, rank))

    def cut(self, axis: int, start: dims.Dim, end: dims.Dim) -> "Tensor":
        return self.apply("Slice", *(from_dims([bound]) for bound in (start, end, axis)))

    def clip(self, low: object, high: object) -> "Tensor":
        return self.apply("Max", low).apply("Min", high)
