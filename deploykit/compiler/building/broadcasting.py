"""Applies a formula element by element, to operands that broadcast, in any axis order."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tvm import tirx

from deploykit.compiler.building.checks import checked_steps
from deploykit.compiler.building.context import Context, reshaped
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import (
    Computed,
    Constant,
    Order,
    Value,
    Weight,
    from_dims,
    identity_order,
    order_of,
)
from deploykit.compiler.tir import dims, scalars
from deploykit.data.tensors import is_half
from deploykit.errors import Unsupported


def broadcast_shape(shapes: Sequence[dims.Shape]) -> dims.Shape:
    """For shapes whose sizes are equal, unless they are a fixed 1."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    sizes = [
        [dim for dim in axis if not dims.is_value(dim, 1)] for axis in zip(*padded, strict=True)
    ]
    return tuple(next(filter(dims.is_static, axis), axis[0] if axis else 1) for axis in sizes)


def common_shape(context: Context, shapes: Sequence[dims.Shape]) -> dims.Shape:
    """What those shapes broadcast to, given that a symbolic size may turn out to be 1."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    widest = functools.partial(_wider, context)
    return tuple(functools.reduce(widest, axis) for axis in zip(*padded, strict=True))


def _wider(context: Context, first: dims.Dim, second: dims.Dim) -> dims.Dim:
    if dims.is_value(first, 1) or (dims.is_static(second) and second != 1):
        return second
    if dims.is_value(second, 1) or dims.same(first, second) or _is_never_one(first):
        return first
    if _is_never_one(second):
        return second
    shared = context.emit.scope.shared
    if (key := _pair_key(first, second)) not in shared:
        sizes = Tensor(context, from_dims([first]))
        wider = sizes.replaced(sizes.equals(1), from_dims([second]))
        (size,) = context.emit.sizes_from(wider.value, [dims.larger(first, second)])
        context.emit.equal_sizes += [(size, first), (first, second)]
        shared |= {key: size, _pair_key(size, first): size, _pair_key(size, second): size}
    return shared[key]


def _pair_key(first: dims.Dim, second: dims.Dim) -> Hashable:
    return "broadcast", frozenset(map(dims.key, (first, second)))


def _is_never_one(size: dims.Dim) -> bool:
    return (
        bool(size != 1) if dims.is_static(size) else dims.provably(tirx.NE(size, dims.as_expr(1)))
    )


def fitted(context: Context, value: Value, shape: dims.Shape) -> Value:
    """`value`, with each size that is not a fixed 1 made the one in `shape`.

    The device checks that it is that size or, if it is symbolic, that it is 1.
    """
    own = list(zip(value.shape, shape[len(shape) - len(value.shape) :], strict=True))
    wanted = tuple(1 if dims.is_value(size, 1) else whole for size, whole in own)
    pairs = list(zip(value.shape, wanted, strict=True))
    axes = [
        axis
        for axis, (size, whole) in enumerate(pairs)
        if not dims.same(size, whole) and not _is_never_one(size)
    ]
    if axes:
        sizes = tuple(dims.key(wanted[axis]) for axis in axes)
        shared = context.emit.scope.shared
        if (key := (_stretched, value, tuple(axes), sizes)) not in shared:
            shared[key] = _stretched(context, value, {axis: wanted[axis] for axis in axes})
        value = shared[key]
    return context.emit.assume_shape(value, wanted)


def _stretched(context: Context, value: Value, sizes: dict[int, dims.Dim]) -> Value:
    """Repeats it along those of the axes on which it has one element."""
    own = [value.shape[axis] for axis in sizes]
    context.emit.equal_sizes += zip(own, sizes.values(), strict=True)
    steps = checked_steps(context, own, list(sizes.values()))
    shape = [sizes.get(axis, size) for axis, size in enumerate(value.shape)]
    order = order_of(value)

    def definition(source: View, step: View, shape: Sequence[dims.Dim]) -> Any:
        def element(*index: Any) -> Any:
            places = list(index)
            for number, axis in enumerate(sizes):
                places[axis] *= step(number)
            return source(*places)

        return define(shape, element, "broadcast", order)

    return context.emit.kernel("broadcast", definition, value, steps, shape, order=order)


def broadcast_index(index: Sequence[Any], shape: dims.Shape) -> list[Any]:
    """Where an operand of that shape is read, for the result's `index`."""
    own = zip(index[len(index) - len(shape) :], shape, strict=True)
    return [0 if dims.is_value(dim, 1) else i for i, dim in own]


def check_same_type(*values: Value) -> None:
    if len(types := dict.fromkeys(value.dtype for value in values)) > 1:
        raise Unsupported(f"its inputs have different types, {' and '.join(types)}")


def mapped(
    context: Context, name: str, formula: Callable[..., Any], *inputs: Value, widens: bool = True
) -> Value:
    """Emits a kernel. Unless `widens` is false, `formula` gets 16-bit floats as float32."""
    half = next((value.dtype for value in inputs if widens and is_half(value.dtype)), None)
    literals = [_literal(value, bool(half)) for value in inputs]
    if all(literal is not None for literal in literals):
        literals[0] = None
    shape = common_shape(context, [value.shape for value in inputs])
    pairs = zip(inputs, literals, strict=True)
    tensors = [fitted(context, value, shape) for value, literal in pairs if literal is None]
    order = _order_for(tensors, shape)

    def definition(*views: View) -> Any:
        whole = broadcast_shape([(1,) * len(shape), *(view.shape for view in views)])

        def read(view: View, index: Sequence[Any]) -> Any:
            # TVM fuses a kernel into a convolution only if it reads some operand at its own index.
            is_whole = len(view.shape) == len(whole) and all(map(dims.same, view.shape, whole))
            return view(*(index if is_whole else broadcast_index(index, view.shape)))

        def element(*index: Any) -> Any:
            loaded = (read(view, index) for view in views)
            operands = [next(loaded) if literal is None else literal for literal in literals]
            if not half:
                return formula(*operands)
            result = formula(*map(_at_least_single, operands))
            return scalars.cast(result, half) if scalars.dtype_of(result) == "float32" else result

        return define(whole, element, name, order=order)

    operands = [_in_order(context, value, order) for value in tensors]
    return context.emit.kernel(name, definition, *operands, order=order)


def _at_least_single(x: Any) -> Any:
    return x.astype("float32") if is_half(scalars.dtype_of(x)) else x


def _literal(value: Value, widened: bool) -> Any:
    """A constant of one element is written into the code."""
    if not isinstance(value, Constant) or value.array.size != 1:
        return None
    if is_half(value.dtype):
        return tirx.const(float(value.array.item()), "float32") if widened else None
    if value.dtype == "uint64" and value.array.item() >= 2**63:
        return None
    return tirx.const(value.array.item(), value.dtype)


def _order_for(tensors: Sequence[Value], shape: dims.Shape) -> Order:
    """That of the first operand that needs no broadcast."""
    ranked = [v for v in tensors if isinstance(v, Computed) and len(v.shape) == len(shape)]
    whole = [value for value in ranked if all(map(dims.same, value.shape, shape))]
    return next((value.order for value in whole + ranked), identity_order(len(shape)))


def _in_order(context: Context, value: Value, order: Order) -> Value:
    if not value.shape or (len(value.shape) < len(order) and order == identity_order(len(order))):
        return context.emit.arranged(value, identity_order(len(value.shape)))
    if len(value.shape) < len(order):
        value = reshaped(context, value, (1,) * (len(order) - len(value.shape)) + value.shape)
    if isinstance(value, Weight) and order != identity_order(len(order)):
        # A weight is transposed at build time.
        return Computed(context.emit.expr(context.apply("Transpose", value, perm=order)), order)
    return context.emit.arranged(value, order)
