"""Turns values into Relax expressions, in whatever axis order a kernel asks for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from deploykit.compiler import dims
from deploykit.compiler.values import (
    Computed,
    Constant,
    Opaque,
    Order,
    Symbolic,
    Value,
    Weight,
    identity_order,
    order_of,
)
from deploykit.compiler.weights import TransformRecorder

# Larger constants go with the weights: the loader copies whatever is embedded in the library.
_LARGEST_EMBEDDED_CONSTANT = 1024
# TVM's kOpaque.
_OPAQUE = 8


class View:
    """A tensor inside a kernel's definition, indexed by ONNX axes whatever its order in memory."""

    def __init__(self, tensor: te.Tensor, order: Order) -> None:
        self._tensor, self._order = tensor, order
        self.dtype = str(tensor.dtype)
        self.shape = tuple(dims.plain(tensor.shape[order.index(a)]) for a in range(len(order)))

    def __call__(self, *indices: Any) -> tvm.ir.Expr:
        return self._tensor(*(dims.as_expr(indices[axis]) for axis in self._order))


def define(shape: Sequence[dims.Dim], element: Callable[..., Any], name: str, **attrs: Any) -> Any:
    """A tensor expression, with every index 64 bits wide as in the rest of Relax."""
    extents = [dims.as_expr(dim) for dim in shape]
    return te.compute(extents, lambda *index: element(*index), name=name, attrs=attrs or None)


class Emitter:
    def __init__(self, transform: TransformRecorder) -> None:
        self.builder = relax.BlockBuilder()
        self.transform = transform
        self.parameters: dict[str, tuple[Weight, relax.Var]] = {}
        self._arranged: dict[tuple[Value, Order], relax.Expr] = {}

    def expr(self, value: Value, order: Order | None = None) -> relax.Expr:
        """The value with its axes in `order`; by default, in ONNX's."""
        if isinstance(value, Opaque):
            return value.expr
        key = (value, identity_order(len(value.shape)) if order is None else order)
        if key not in self._arranged:
            self._arranged[key] = self._arrange(*key)
        return self._arranged[key]

    def operand(self, value: Value, order: Order | None) -> relax.Expr:
        """Like `expr`, but one of lower rank, which is to be broadcast, keeps ONNX's order."""
        return self.expr(value, order if order and len(order) == len(value.shape) else None)

    def value(self, expr: Any, order: Order | None = None) -> Value:
        """Emits `expr`, whose axes are in `order`."""
        if isinstance(expr, tvm.ir.GenericConst):
            array = expr.value.numpy()
            return Constant(array.transpose(np.argsort(order)) if order else array)
        if not isinstance(expr, relax.Expr) or isinstance(expr, relax.Tuple):
            return Opaque(expr)
        var = expr if isinstance(expr, relax.Var) else self.builder.emit(expr)
        if not isinstance(var.ty, relax.TensorType):
            return Opaque(var)
        if var.ty.ndim < 0:
            raise ValueError("the rank of its result is not known until it runs")
        if not isinstance(var.ty.shape, relax.ShapeExpr):
            # A size that depends on the data gets a symbol, so that later kernels can use it.
            symbols = [
                tirx.Var(self.builder.get_unique_name("size"), "int64") for _ in range(var.ty.ndim)
            ]
            var = self.builder.match_cast(var, relax.TensorType(symbols, var.ty.dtype))
        return Computed(var, identity_order(var.ty.ndim) if order is None else order)

    def kernel(
        self,
        name: str,
        definition: Callable[..., Any],
        *arguments: Any,
        order: Order | None = None,
        **attrs: Any,
    ) -> Value:
        """Emits a kernel. `definition` gets each value as a View, and returns a tensor in `order`.

        A symbolic dimension must reach it through `arguments`: TVM gives kernels their own symbols.
        """
        orders = {i: order_of(a) for i, a in enumerate(arguments) if isinstance(a, Value)}

        def with_views(*lowered: Any) -> Any:
            return definition(
                *(View(a, orders[i]) if i in orders else a for i, a in enumerate(lowered))
            )

        lowered = [self.expr(a, orders[i]) if i in orders else a for i, a in enumerate(arguments)]
        call = self.builder.call_te(
            with_views, *lowered, primfunc_name_hint=name, primfunc_attrs=attrs
        )
        return self.value(call, order)

    def routine(
        self,
        name: str,
        body: Callable[..., Any],
        inputs: Sequence[Value],
        results: Sequence[tuple[Sequence[dims.Dim], str]],
    ) -> list[Value]:
        """Emits a kernel that is written as statements, and so is neither fused nor scheduled.

        `body` gets the buffers of the inputs and then of the results, with axes in ONNX's order.
        """

        def definition(shapes: Sequence[Sequence[dims.Dim]], *sources: te.Tensor) -> Any:
            kinds = zip(shapes, (dtype for _, dtype in results), strict=True)
            made = [
                tirx.decl_buffer([*map(dims.as_expr, s)], d, name, layout=None) for s, d in kinds
            ]
            extents = [list(buffer.shape) for buffer in made]
            return te.extern(
                extents, sources, lambda given, new: body(*given, *new), name, out_buffers=made
            )

        operands = [list(shape) for shape, _ in results], *map(self.expr, inputs)
        options = {"primfunc_name_hint": name, "primfunc_attrs": {"op_pattern": _OPAQUE}}
        call = self.builder.emit(self.builder.call_te(definition, *operands, **options))
        if len(results) == 1:
            return [self.value(call)]
        return [self.value(relax.TupleGetItem(call, i)) for i in range(len(results))]

    def size_from(self, count: Value) -> dims.Dim:
        """A new symbol for a size that the device computes. `count` is one int64, in a vector."""
        size = tirx.Var(self.builder.get_unique_name("size"), "int64")
        shape = relax.call_pure_packed(
            "vm.builtin.tensor_to_shape", self.expr(count), ty_args=relax.ShapeType(ndim=1)
        )
        self.builder.match_cast(self.builder.emit(shape), relax.ShapeType([size]))
        return size

    def assume_shape(self, value: Value, shape: dims.Shape) -> Value:
        """Symbols that must be equal often have different names. The VM checks that they are."""
        if all(map(dims.same, value.shape, shape)):
            return value
        if any(dims.is_static(a, b) and a != b for a, b in zip(value.shape, shape, strict=True)):
            raise ValueError(f"shapes {list(value.shape)} and {list(shape)} do not fit together")
        order = order_of(value)
        stored = relax.TensorType([shape[axis] for axis in order], value.dtype)
        return Computed(self.builder.match_cast(self.expr(value, order), stored), order)

    def _arrange(self, value: Value, order: Order) -> relax.Expr:
        if isinstance(value, Constant):
            array = value.array.transpose(order).copy()
            # The VM cannot load an empty constant.
            if 0 < array.size <= _LARGEST_EMBEDDED_CONSTANT:
                return relax.const(tvm.runtime.tensor(array))
            return self._parameter(self.transform.as_weight(Constant(array)))
        if isinstance(value, Computed):
            stored = value.expr
        elif isinstance(value, Symbolic):
            stored = self._tensor_of_dims(value)
        else:
            assert isinstance(value, Weight)
            stored = self._parameter(value)
        if order == order_of(value):
            return stored
        axes = [order_of(value).index(axis) for axis in order]
        return self.builder.emit(relax.op.permute_dims(stored, axes))

    def _parameter(self, weight: Weight) -> relax.Var:
        if weight.name not in self.parameters:
            kind = relax.TensorType(list(weight.shape), weight.dtype)
            self.parameters[weight.name] = weight, relax.Var(f"weight{len(self.parameters)}", kind)
        return self.parameters[weight.name][1]

    def _tensor_of_dims(self, value: Symbolic) -> relax.Expr:
        def definition(entries: Sequence[Any]) -> Any:
            def pick(i: Any) -> Any:
                return functools.reduce(
                    lambda rest, k: tirx.Select(tirx.EQ(i, dims.as_expr(k)), entries[k], rest),
                    range(1, len(entries)),
                    entries[0],
                )

            return define([len(entries)], pick, "dims")

        flat = self.kernel("dims", definition, [dims.as_expr(dim) for dim in value.array.flat])
        return self.builder.emit(relax.op.reshape(self.expr(flat), list(value.shape)))
