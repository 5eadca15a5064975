"""Recipes for operators that move data, or make it from shapes."""

import numpy as np
import onnx

from deploykit.data.tensors import is_float
from deploykit.frontend.graphs import element_type
from differential.oracle import Kind, Rejected
from differential.recipes import has_nan, recipe

RANKED = range(1, 5)


@recipe(Kind.MOVES, "Dropout Identity")
@recipe(Kind.JUMPS, "NonZero Size")
def plain(g, op):
    g.add(op, g.data(op, RANKED))


@recipe(Kind.JUMPS, "Shape")
def shape(g, op):
    g.add(op, g.data(op), start=g.pick(None, -2, 1, 9), end=g.pick(None, -1, 3, -9))


@recipe(Kind.MOVES, "Reshape")
def reshape(g, op):
    x = g.data(op, RANKED)
    target, left = [], x.array.size
    if not left:
        g.add(op, x, g.setting([2, 0, 3]), allowzero=1)
        return
    if g.opset >= 13 and g.chance(0.3):
        text = """{t}s = Shape({x}) {t}c = Cast<to=%d>({t}s) {t}d = Gather({t}c, {at})
            {t}l = Cast<to=7>({t}d) {t}n = Concat<axis=0>({t}l, {free}) {y} = Reshape({x}, {t}n)"""
        at, free = (g.setting([value], share_stored=1) for value in (g.axis(x.rank), -1))
        g.add_text(text % g.pick(6, 7, 7), x=x, at=at, free=free)
        return
    for _ in range(g.integer(0, 3)):
        target.append(g.pick(*(n for n in range(1, left + 1) if left % n == 0)))
        left //= target[-1]
    target.append(left)
    target = [0 if x.shape[i : i + 1] == (n,) and g.chance() else n for i, n in enumerate(target)]
    if g.chance():
        target[g.integer(0, len(target) - 1)] = -1
    g.add(op, x, g.setting(target))


@recipe(Kind.MOVES, "Flatten")
def flatten(g, op):
    x = g.data(op, RANKED)
    g.add(op, x, axis=g.pick(g.axis(x.rank), x.rank))


@recipe(Kind.MOVES, "Squeeze")
def squeeze(g, op):
    x = g.data(op, RANKED)
    ones = [g.signed(axis, x.rank) for axis, size in enumerate(x.shape) if size == 1]
    g.add_with_list(op, x, "axes", ones[: g.integer(0, 2)] or None)


@recipe(Kind.MOVES, "Unsqueeze")
def unsqueeze(g, op):
    x, count = g.data(op, range(4)), g.integer(1, 2)
    g.add_with_list(op, x, "axes", g.axes(x.rank + count, count)[:count])


@recipe(Kind.MOVES, "Transpose")
def transpose(g, op):
    x = g.data(op, RANKED)
    g.add(op, x, perm=g.random.permutation(x.rank).tolist() if g.chance(0.9) else None)


@recipe(Kind.MOVES, "Concat")
def concat(g, op):
    x = g.data(op, RANKED)
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.integer(0, 3)):
        other = list(x.shape)
        other[axis] = g.pick(0, 1, 3, other[axis], other[axis])
        parts.insert(g.integer(0, len(parts)), g.beside(other, x.dtype))
    g.add(op, *parts, axis=axis)


@recipe(Kind.MOVES, "Split")
def split(g, op):
    x = g.data(op, RANKED)
    axis, count = g.axis(x.rank), g.integer(1, 3)
    if g.chance():
        cuts = sorted(g.integers(count - 1, 0, x.shape[axis]))
        sizes = np.diff([0, *cuts, x.shape[axis]]).tolist()
        g.add_with_list(op, x, "split", sizes, share_stored=1, axis=axis, outputs=count)
    else:
        g.add(op, x, axis=axis, outputs=count, num_outputs=count)


@recipe(Kind.MOVES, "Slice")
def slice_(g, op):
    x = g.data(op, RANKED)
    axes, dtype = g.axes(x.rank), g.pick("int64", "int64", "int32")
    far = np.iinfo(dtype)

    def bounds(*extremes):
        near = (g.integer(-x.shape[axis] - 2, x.shape[axis] + 2) for axis in axes)
        return [g.pick(bound, bound, bound, *extremes) for bound in near]

    # Going backwards, ONNX Runtime takes the largest end for "to the start".
    starts, ends = bounds(0, far.min, far.max), bounds(far.min, far.max - 1)
    if g.opset < 10:
        g.add(op, x, starts=starts, ends=ends, axes=axes)
        return
    steps = [g.pick(1, 1, 2, 3, -1, -2, 100) for _ in axes]
    if g.opset >= 13 and g.chance(0.2):
        text = (
            "{t}s = Shape({other}) {t}e = Sub({t}s, {less}) {y} = Slice({x}, {start}, {t}e, {axis})"
        )
        other = g.fresh([g.size()], "float32")
        numbers = {"less": g.pick(0, 1, 9), "start": g.pick(0, 1, -2), "axis": axes[0]}
        settings = {name: g.setting([n], share_stored=1) for name, n in numbers.items()}
        g.add_text(text, x=x, other=other, **settings)
        return
    lists = [starts, ends, axes, steps][: g.pick(3, 4, 4)]
    g.add(op, x, *(g.setting(values, dtype, 0.92) for values in lists))


@recipe(Kind.MOVES, "Expand")
def expand(g, op):
    x = g.data(op, range(4))
    target = [g.integer(1, 3) if size == 1 else g.pick(1, size) for size in x.shape]
    g.add(op, x, g.setting(g.pick(target, [2, *target], target[1:])))


@recipe(Kind.MOVES, "Tile")
def tile(g, op):
    x = g.data(op, RANKED)
    g.add(op, x, g.setting([g.pick(1, 1, 2, 3) for _ in x.shape]))


@recipe(Kind.MOVES, "Trilu")
def trilu(g, op):
    k = g.setting(g.integer(-4, 4), share_stored=0.5) if g.chance() else None
    g.add(op, g.data(op, range(2, 5)), k, upper=g.flag())


@recipe(Kind.MOVES, "Pad")
def pad(g, op):
    x = g.data(op, RANKED)
    mode = g.pick("constant", "constant", "edge", "reflect", "wrap" if g.opset >= 19 else "edge")
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance() else None
    sizes = [x.shape[axis] for axis in axes or range(x.rank)] * 2
    pads = [g.pick(0, g.integer(0, 3 if mode != "reflect" else max(n - 1, 0))) for n in sizes]
    if mode == "constant" and sizes[0] > 1 and g.chance(0.3):
        pads[0] = -1
    fill = g.setting(3, x.dtype, 0.5) if g.chance() else None
    others = fill, axes and g.setting(axes, share_stored=1)
    value = g.pick(None, 1.5)
    g.add_with_list(op, x, "pads", pads, *others, share_stored=1, mode=mode, value=value)


@recipe(Kind.MOVES, "DepthToSpace SpaceToDepth")
def blocks(g, op):
    block, (batch, channels, height, width) = g.integer(1, 3), g.integers(4, 1, 3)
    sizes = (channels, height * block, width * block)
    if op == "DepthToSpace":
        sizes = (channels * block**2, height, width)
    x = g.fresh((batch, *sizes), g.pick(*g.types(op)))
    g.add(op, x, blocksize=block, mode=g.pick("DCR", "CRD"))


def indices(g, shape, size, dtype="int64"):
    if not size:
        raise Rejected
    values = g.random.integers(-size if g.opset >= 11 else 0, size, shape)
    return g.given(np.asarray(values).astype(dtype))


@recipe(Kind.MOVES, "Gather")
def gather(g, op):
    x = g.data(op, RANKED)
    axis, dtype = g.axis(x.rank), g.pick("int32", "int64")
    g.add(op, x, indices(g, g.shape(g.integer(0, 2)), x.shape[axis], dtype), axis=axis)


@recipe(Kind.MOVES, "GatherElements")
def gather_elements(g, op):
    x = g.data(op, RANKED)
    axis, sizes = g.axis(x.rank), [g.pick(size, size, min(size, 2)) for size in x.shape]
    sizes[axis] = g.integer(1, 5)
    g.add(op, x, indices(g, sizes, x.shape[axis], g.pick("int32", "int64")), axis=axis)


@recipe(Kind.MOVES, "GatherND")
def gather_tuples(g, op):
    x = g.data(op, RANKED)
    batch = g.integer(0, x.rank - 1) if g.opset >= 12 else 0
    sizes = x.shape[batch : batch + g.integer(1, x.rank - batch)]
    outer = (*x.shape[:batch], *g.integers(g.integer(0, 2), 1, 4))
    columns = [indices(g, outer, size).array for size in sizes]
    g.add(op, x, g.given(np.stack(columns, -1)), batch_dims=batch)


def reduction_of(g):
    return g.pick("none", "add", "mul", *(("max", "min") if g.opset >= 18 else ()))


def reject_nan_in_extremes(reduction, *tensors):
    """Both references lose it, and ONNX Runtime loses the extreme so far with it."""
    if reduction in ("max", "min") and has_nan(*tensors):
        raise Rejected("no reference keeps a NaN")


@recipe(Kind.SUMS, "Scatter ScatterElements")
def scatter_elements(g, op):
    x = g.data(op, RANKED)
    axis, reduction = g.axis(x.rank), reduction_of(g) if g.opset >= 16 else "none"
    sizes = [g.pick(size, min(size, 2)) for size in x.shape]
    places = g.random.random(sizes).argsort(axis)
    if reduction != "none":
        places //= 2
    updates = g.beside(sizes, x.dtype)
    places = g.given(places - g.pick(0, x.shape[axis] if g.opset >= 11 else 0))
    reject_nan_in_extremes(reduction, x, updates)
    g.add(op, x, places, updates, axis=axis, reduction=reduction)


@recipe(Kind.SUMS, "ScatterND")
def scatter_tuples(g, op):
    x = g.data(op, RANKED)
    length, reduction = g.integer(1, x.rank), reduction_of(g) if g.opset >= 16 else "none"
    places = g.random.permutation(np.argwhere(np.ones(x.shape[:length])))[: g.integer(1, 6)]
    if reduction != "none":
        places //= 2
    updates = g.beside((len(places), *x.shape[length:]), x.dtype)
    reject_nan_in_extremes(reduction, x, updates)
    g.add(op, x, g.given(places), updates, reduction=reduction)


@recipe(Kind.MOVES, "Compress")
def compress(g, op):
    x = g.data(op, RANKED)
    axis = g.pick(None, g.axis(x.rank))
    length = x.array.size if axis is None else x.shape[axis]
    g.add(op, x, g.beside([g.pick(length, length // 2 + 1)], "bool"), axis=axis)


@recipe(Kind.MOVES, "ReverseSequence")
def reverse_sequence(g, op):
    x, time = g.data(op, range(2, 5)), g.flag()
    lengths = g.given(g.random.integers(1, max(x.shape[time], 1) + 1, x.shape[1 - time]))
    g.add(op, x, lengths, time_axis=time, batch_axis=1 - time)


@recipe(Kind.JUMPS, "OneHot")
def one_hot(g, op):
    depth = g.integer(1, 6)
    x = indices(g, g.shape(g.integer(1, 2)), depth + 2, g.pick("int64", "int32", "float32"))
    values = g.setting([g.pick(0, 2), 5], g.pick("float32", "int64"), 0.5)
    g.add(op, x, g.setting(depth, g.pick("int64", "float32")), values, axis=g.axis(x.rank + 1))


@recipe(Kind.JUMPS, "EyeLike")
def eye_like(g, op):
    dtype = g.pick(None, element_type("float32"), element_type("int64"))
    g.add(op, g.data(op, [2]), k=g.integer(-3, 3), dtype=dtype)


@recipe(Kind.JUMPS, "ConstantOfShape")
def constant_of_shape(g, op):
    value = onnx.numpy_helper.from_array(g.values((1,), g.pick("float32", "int32", "bool")))
    g.add(op, g.setting(g.integers(g.integer(1, 3), 0, 4), share_stored=0.5), value=value)


@recipe(Kind.JUMPS, "Range")
def range_(g, op):
    dtype = g.pick(*g.types(op))
    unit = 0.25 if is_float(dtype) else 1
    numbers = g.integer(-9, 9), g.integer(-20, 40), g.pick(1, 2, 7, -1, -3)
    g.add(op, *(g.setting(number * unit, dtype, 0.6) for number in numbers))


@recipe(Kind.MOVES, "CenterCropPad")
def center_crop_pad(g, op):
    x = g.data(op, RANKED)
    axes = g.axes(x.rank)
    g.add(op, x, g.setting(g.integers(len(axes), 1, 9), share_stored=1), axes=axes)


@recipe(Kind.MOVES, "SplitToSequence")
def sequence(g, op):
    x = g.data(op, RANKED, ["float32", "int64"])
    axis = g.axis(x.rank)
    if not 1 < x.shape[axis] < 10:
        raise Rejected
    start = g.pick(
        f"{{t}}a = SplitToSequence<axis={axis}, keepdims={g.flag()}>({{x}})",
        f"{{t}}a = SplitToSequence<axis={axis}>({{x}}, {{part}})",
        "{t}a = SequenceConstruct({x}, {x})",
    )
    change = g.pick(
        "{t}i = SequenceAt({t}a, {at}) {t}b = SequenceInsert({t}a, {t}i, {to})",
        "{t}i = SequenceAt({t}a, {at}) {t}b = SequenceInsert({t}a, {t}i)",
        "{t}b = SequenceErase({t}a, {at})",
    )
    end = f"{{y}} = ConcatFromSequence<axis={axis}, new_axis={g.flag()}>({{t}}b)"
    numbers = {"part": g.integer(1, 4), "at": g.pick(0, 1, -1), "to": g.pick(0, 1, -1)}
    settings = {name: g.setting(n, share_stored=1) for name, n in numbers.items()}
    g.add_text(f"{start} {change} {end}", x=x, **settings)


@recipe(Kind.SUMS, "If Loop Scan")
def control(g, op):
    x = g.data(op, range(1, 4), ["float32"])
    if g.opset < 13 or x.shape[0] > 9:
        raise Rejected
    if op == "If":
        text = """{y} = If({chosen})<then_branch = a () => (float[] {t}a) {{ {t}a = Neg({x}) }},
            else_branch = b () => (float[] {t}b) {{ {t}b = Add({x}, {x}) }}>"""
        g.add_text(text, x=x, chosen=g.given(np.array(g.chance())))
    elif op == "Loop":
        text = """{t}last, {y} = Loop({count}, "", {x})<body =
            b (int64 {t}i, bool {t}c, float[] {t}s) => (bool {t}d, float[] {t}n, float[] {t}o)
            {{ {t}d = Identity({t}c) {t}f = Cast<to=1>({t}i)
            {t}n = Add({t}s, {t}f) {t}o = Mul({t}n, {x}) }}>"""
        g.add_text(text, x=x, count=g.setting(g.integer(1, 4), share_stored=1))
    else:
        options = f"scan_input_directions=[{g.flag()}], scan_output_directions=[{g.flag()}]"
        text = """{t}last, {y} = Scan({state}, {x})<num_scan_inputs=1, %s,
            body = b (float[] {t}s, float[] {t}e) => (float[] {t}n, float[] {t}o)
            {{ {t}n = Add({t}s, {t}e) {t}o = Neg({t}n) }}>"""
        g.add_text(text % options, x=x, state=g.beside(x.shape[1:], x.dtype))
