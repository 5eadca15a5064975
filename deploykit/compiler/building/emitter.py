"""Turns values into Relax expressions, in whatever axis order a kernel asks for."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from deploykit.compiler.building.recipes import Recipe
from deploykit.compiler.building.scopes import Scope
from deploykit.compiler.building.size_limits import SizeLimits
from deploykit.compiler.building.size_order import in_size_order, with_sizes_in_order
from deploykit.compiler.building.values import (
    Computed,
    Constant,
    Order,
    Symbolic,
    Value,
    Weight,
    identity_order,
    order_of,
)
from deploykit.compiler.building.weights import TransformRecorder
from deploykit.compiler.tir import dims
from deploykit.data.tensors import DLPACK_CODES
from deploykit.errors import Unsupported

MAX_TENSOR_BYTES = 2**31 - 1
# Larger constants go with the weights: the loader copies whatever is embedded in the library.
_LARGEST_EMBEDDED_CONSTANT = 1024


class Fusion(IntEnum):
    """How TVM may fuse a kernel with its neighbours. The numbers are those of its OpPatternKind."""

    AS_BROADCAST = 1
    """It is fused with elementwise operators, and into a reduction that follows."""
    AS_MOVEMENT = 2
    """The same, as a Transpose is, but never behind a kernel that takes an epilogue."""
    TAKES_EPILOGUE = 4
    """Elementwise operators that follow are fused into it."""
    NEVER = 8


class View:
    """A tensor inside a kernel's definition, indexed by ONNX axes whatever its order in memory."""

    def __init__(self, tensor: te.Tensor, order: Order) -> None:
        self._tensor, self._order = tensor, order
        self.dtype = str(tensor.dtype)
        self.shape = tuple(dims.plain(tensor.shape[order.index(a)]) for a in range(len(order)))

    def __call__(self, *indices: Any) -> tvm.ir.Expr:
        return self._tensor(*(dims.as_expr(indices[axis]) for axis in self._order))


def define(
    shape: Sequence[dims.Dim],
    element: Callable[..., Any],
    name: str,
    order: Order | None = None,
    notes: Mapping[str, Any] | None = None,
) -> Any:
    """A tensor expression, whose axes lie in memory in `order`.

    Every index is 64 bits wide, as in the rest of Relax.
    """
    stored = identity_order(len(shape)) if order is None else order

    def by_memory_axes(*index: Any) -> Any:
        return element(*(index[stored.index(axis)] for axis in range(len(shape))))

    extents = [dims.as_expr(shape[axis]) for axis in stored]
    return te.compute(extents, by_memory_axes, name=name, attrs=notes or None)


def check_size(shape: Sequence[dims.Dim], dtype: str) -> None:
    fixed = [dim for dim in shape if dims.is_static(dim)]
    if (size := math.prod(fixed) * np.dtype(dtype).itemsize) > MAX_TENSOR_BYTES:
        raise Unsupported(
            f"it makes a tensor of {size:,} bytes, and the limit is {MAX_TENSOR_BYTES:,}"
        )


class Emitter:
    def __init__(self, transform: TransformRecorder) -> None:
        self.builder = relax.BlockBuilder()
        self.transform = transform
        self.parameters: dict[str, tuple[Weight, relax.Var]] = {}
        self.scope = Scope()
        self.equal_sizes: list[tuple[dims.Dim, dims.Dim]] = []
        """Pairs that a run needs to be equal, or most likely does."""
        self.size_limits = SizeLimits()
        self._reserved: set[object] = set()
        self._followed: list[str] = []

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Adds what is emitted meanwhile to `scope`, which may be entered any number of times."""
        outer, self.scope = self.scope, scope
        self.builder._begin_dataflow_block()
        try:
            yield
        finally:
            scope.bindings.extend(self.builder._end_block().bindings)
            self.scope = outer

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If it ends in an exception, nothing is left of what it emitted."""
        scope, parameters = self.scope.child(), dict(self.parameters)
        try:
            with self.inside(scope):
                yield
        except Exception:
            self.parameters = parameters
            raise
        for binding in scope.bindings:
            self.builder.emit_normalized(binding)
        self.scope.absorb(scope)

    @contextmanager
    def discarded(self) -> Iterator[None]:
        """Nothing is left of what is emitted meanwhile."""
        parameters = dict(self.parameters)
        try:
            with self.inside(self.scope.child(is_conditional=True)):
                yield
        finally:
            self.parameters = parameters

    def reserve_names(self, names: Iterable[object]) -> None:
        """Keeps new symbols from being called as the model's own are."""
        self._reserved.update(names)

    def new_size(self) -> dims.Dim:
        """A symbol, which the caller must define by a match."""
        while (name := str(self.builder.get_unique_name("size"))) in self._reserved:
            pass
        size = tirx.Var(name, "int64")
        self.scope.symbols.add(size)
        return size

    def expr(self, value: Value, order: Order | None = None) -> relax.Expr:
        """The value with its axes in `order`; by default, in ONNX's."""
        key = (value, identity_order(len(value.shape)) if order is None else order)
        if key not in self.scope.shared:
            self.scope.shared[key] = self._arrange(*key)
        return self.scope.shared[key]

    def arranged(self, value: Value, order: Order) -> Computed:
        """The value on the device, with its axes in `order`."""
        return Computed(self.expr(value, order), order)

    def value(self, expr: Any, order: Order | None = None) -> Value:
        """Emits `expr`, a tensor whose axes are in `order`."""
        var = expr if isinstance(expr, relax.Var) else self.builder.emit(expr)
        made = Computed(var, identity_order(var.ty.ndim) if order is None else order)
        check_size(made.shape, made.dtype)
        return made

    def leave_recipe(self, value: Value, recipe: Recipe, nodes: Sequence[str] = ()) -> None:
        """`nodes` are the user's nodes whose work it describes."""
        assert isinstance(value, Computed)
        self.scope.shared[Recipe, value.expr] = recipe, nodes

    def recipe_of(self, value: Value) -> Recipe | None:
        key = Recipe, value.expr if isinstance(value, Computed) else None
        return self.scope.shared[key][0] if key in self.scope.shared else None

    def follow_recipe(self, value: Value) -> Recipe:
        """Has the node at hand credited with its work."""
        assert isinstance(value, Computed)
        recipe, nodes = self.scope.shared[Recipe, value.expr]
        assert isinstance(recipe, Recipe)
        self.credit(nodes)
        return recipe

    def credit(self, nodes: Sequence[str]) -> None:
        """Says that the node at hand does the work of those too."""
        self._followed += nodes

    def take_followed(self) -> list[str]:
        """The nodes whose recipes have been followed since the last call."""
        followed, self._followed = self._followed, []
        return followed

    def kernel(
        self,
        name: str,
        definition: Callable[..., Any],
        *arguments: Any,
        order: Order | None = None,
        fusion: Fusion | None = None,
    ) -> Value:
        """Emits a kernel. `definition` gets each value as a View, and returns a tensor in `order`.

        A symbolic dimension must reach it through `arguments`: TVM gives kernels their own symbols.
        Without `fusion`, TVM works that out from the kernel's indices.
        """
        orders = {i: order_of(a) for i, a in enumerate(arguments) if isinstance(a, Value)}

        def with_views(*lowered: Any) -> Any:
            return definition(
                *(View(a, orders[i]) if i in orders else a for i, a in enumerate(lowered))
            )

        lowered = [self.expr(a, orders[i]) if i in orders else a for i, a in enumerate(arguments)]
        attrs = {} if fusion is None else {"op_pattern": int(fusion)}
        return self.value(_call_te(self.builder, name, with_views, lowered, attrs), order)

    def routine(
        self,
        name: str,
        body: Callable[..., Any],
        inputs: Sequence[Value],
        results: Sequence[tuple[Sequence[dims.Dim], str]],
        notes: Mapping[str, str] | None = None,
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
        attrs = {"op_pattern": int(Fusion.NEVER), **(notes or {})}
        call = self.builder.emit(_call_te(self.builder, name, definition, operands, attrs))
        if len(results) == 1:
            return [self.value(call)]
        return [self.value(relax.TupleGetItem(call, i)) for i in range(len(results))]

    def view(self, value: Value, shape: Sequence[dims.Dim]) -> Value:
        """A reshape that the VM does, and that no pass of TVM's looks into."""
        wanted = relax.ShapeExpr(shape)
        kind = relax.TensorType(wanted, value.dtype)
        source = self.expr(value)
        return self.value(
            relax.call_pure_packed("vm.builtin.reshape", source, wanted, ty_args=kind)
        )

    def sizes_from(self, vector: Value, most: Sequence[dims.Dim] = ()) -> list[dims.Dim]:
        """A new symbol for each size that the device computes, in a vector of int64.

        `most` is the largest that each can be in a run that succeeds, if that is known.
        """
        count = vector.shape[0]
        sizes = [self.new_size() for _ in range(count)]
        self.size_limits.symbols |= {str(s.name): m for s, m in zip(sizes, most, strict=False)}
        shape = relax.call_pure_packed(
            "vm.builtin.tensor_to_shape", self.expr(vector), ty_args=relax.ShapeType(ndim=count)
        )
        self.builder.match_cast(self.builder.emit(shape), relax.ShapeType(sizes))
        return sizes

    def assume_shape(self, value: Value, shape: dims.Shape) -> Value:
        """Symbols that must be equal often have different names. The VM checks that they are."""
        pairs = list(zip(value.shape, shape, strict=False))
        if len(value.shape) != len(shape) or any(dims.is_static(a, b) and a != b for a, b in pairs):
            raise Unsupported(f"shapes {list(value.shape)} and {list(shape)} do not fit together")
        if all(dims.same(*pair) for pair in pairs):
            return value
        self.equal_sizes += [pair for pair in pairs if not dims.same(*pair)]
        order = order_of(value)
        stored = relax.TensorType([shape[axis] for axis in order], value.dtype)
        source = self.expr(value, order)
        if not all(dims.is_static(wanted) or dims.same(given, wanted) for given, wanted in pairs):
            # Seeing both shapes, TVM would drop the check, and rename the symbol in some places.
            shapeless = relax.TensorType(dtype=value.dtype, ndim=len(shape))
            alias = relax.call_pure_packed("vm.builtin.copy", source, ty_args=shapeless)
            source = self.builder.emit(alias)
        return Computed(self.builder.match_cast(source, stored), order)

    def _arrange(self, value: Value, order: Order) -> relax.Expr:
        if value.dtype not in DLPACK_CODES:
            raise Unsupported(f"no device can hold a value of type {value.dtype}")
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

            return define([len(entries)], lambda i: pick(i).astype(value.dtype), "dims")

        # FuseTIR fails on a size that is both a kernel's argument and part of a tensor's shape.
        entries = [dims.as_expr(dim) for dim in value.array.flat]
        flat = self.kernel("dims", definition, entries, fusion=Fusion.NEVER)
        return self.builder.emit(relax.op.reshape(self.expr(flat), list(value.shape)))


def _call_te(
    builder: relax.BlockBuilder,
    name: str,
    definition: Callable[..., Any],
    arguments: Sequence[Any],
    attrs: Mapping[str, Any],
) -> relax.Call:
    """As the builder's own, but the same every time."""
    kernel, operands, results = relax.utils.gen_call_tir_inputs(
        definition, *arguments, primfunc_attrs=attrs
    )
    var = builder.add_func(with_sizes_in_order(kernel), name)
    return relax.call_tir(var, in_size_order(kernel, operands), results)
