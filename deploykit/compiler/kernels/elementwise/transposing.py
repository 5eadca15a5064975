"""For a stage that reads along another axis than it writes.

A tile is computed in vectors along what it reads, and then stored along the other axis. So each
line of the cache is used whole, on both sides, while it is there.
"""

from collections import Counter
from dataclasses import replace

from tvm import tirx

from deploykit.compiler.kernels.elementwise.parts import Part
from deploykit.compiler.kernels.prefetching import Streams
from deploykit.compiler.kernels.strides import strides_of
from deploykit.compiler.kernels.vectorizing import (
    bytes_of,
    in_order_core,
    in_tasks,
    is_strided,
    item_bytes,
    vector_lanes,
    widest_lanes,
    with_interior,
)
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, Expr, loads, uses

# In elements: a line of the cache, and what fits on the stack.
_SIDE, _TILE = 16, 1024
_FEW_PLANES = 4


def axis_read_along(part: Part, inner: int, cpu: Cpu) -> int | None:
    """None if that is `inner`, or if tiles would not pay."""
    stage = part.stage
    length = stage.axes[inner].extent
    if vector_lanes(stage, cpu.lanes(stage.dtype), cpu.computes_halves) == 1:
        return None
    if not dims.is_static(length) or length == 1 or not is_strided(stage, stage.axes[inner]):
        return None
    votes = Counter[int]()
    for load in loads(stage.value):
        if bytes_of(load.source) <= cpu.l1_bytes // 2 or not uses(load, stage.axes[inner].var):
            continue
        for position, axis in enumerate(stage.axes):
            if dims.is_static(axis.extent) and axis.extent > 1:
                votes[position] += strides_of(load, [axis]) == [1]
    across = max(votes, key=votes.__getitem__, default=inner)
    if votes[across] <= votes[inner]:
        return None
    # LLVM interleaves a few planes by itself, and only a weak prefetcher loses track of those.
    if min(length, stage.axes[across].extent) <= _FEW_PLANES:
        return across if in_order_core(cpu) else None
    # Storing lane by lane costs more than reading a line of bytes again.
    return across if item_bytes(stage.buffer) > 1 else None


def in_tiles(part: Part, across: int, inner: int, cpu: Cpu) -> loops.Stmt:
    whole = part.lengthened(across).lengthened(inner)
    segments = whole.segments(across)
    others = [1 if i in (across, inner) else extent for i, extent in enumerate(whole.extents)]
    if len(segments) > 1:
        return in_tasks(
            others,
            whole.stage,
            lambda index: loops.sequence(
                _Tiles(each, across, inner, cpu).all_of(index) for each in segments
            ),
        )
    tiles = _Tiles(whole, across, inner, cpu)
    return in_tasks(
        [*others, *tiles.counts], whole.stage, lambda index: tiles.one(index[:-2], index[-2:])
    )


class _Tiles:
    """The last one along each axis moves back, and stores some values a second time."""

    def __init__(self, part: Part, across: int, inner: int, cpu: Cpu) -> None:
        self.part, self.across, self.inner, self.cpu = part, across, inner, cpu
        stage = part.stage
        self.lengths = height, width = part.extents[across], part.extents[inner]
        self.store_lanes = cpu.lanes(stage.dtype)
        # Stores to one line after another need not read those lines first, so tiles are wide.
        tile_width = _even_side(width, _TILE // min(height, _SIDE))
        self.sides = _even_side(height, _TILE // tile_width), tile_width
        self.counts = list(map(dims.ceil_div, self.lengths, self.sides))
        self.lanes = 1
        if is_strided(stage, stage.axes[across]):
            self.lanes = max(_SIDE, widest_lanes(stage, stage.axes[across], cpu))

    def all_of(self, index: list[Expr]) -> loops.Stmt:
        return loops.nest(self.counts, lambda numbers: self.one(index, numbers))

    def one(self, index: list[Expr], numbers: list[Expr]) -> loops.Stmt:
        """`index` has the other axes."""
        height, width = self.sides
        pairs = zip(numbers, self.sides, self.lengths, strict=True)
        corner = [tirx.min(number * side, length - side) for number, side, length in pairs]
        return loops.let(
            corner,
            lambda start: loops.with_scratch(
                height * width, self.part.stage.dtype, lambda tile: self._moved(index, start, tile)
            ),
        )

    def _moved(self, index: list[Expr], corner: list[Expr], tile: Buffer) -> loops.Stmt:
        part, (height, width) = self.part, self.sides
        # What the loops reach next: the same rows further on, if a tile has all of them.
        row, rows = part.stage.axes[self.across], part.stage.axes[self.inner]
        axes = [row] if self.counts[1] == 1 else [rows, replace(row, extent=height)]
        streams = Streams.of(part.stage, axes, self.lanes, self.cpu)

        def place(down: Expr, along: Expr) -> list[Expr]:
            moved = list(index)
            moved[self.across], moved[self.inner] = corner[0] + down, corner[1] + along
            return moved

        def compute(along: Expr) -> loops.Stmt:
            def vectors(streams: Streams) -> loops.Stmt:
                def element(down: Expr, _: Expr) -> loops.Stmt:
                    at = place(down, along)
                    kept = loops.store(tile, [along * height + down], streams.stage.value_at(at))
                    return loops.sequence([*streams.prefetches(at), kept])

                return loops.in_vectors(height, self.lanes, element)

            return streams.anchored(place(0, along), row, vectors)

        def store(down: Expr) -> loops.Stmt:
            def element(along: Expr, _: Expr) -> loops.Stmt:
                return part.store(place(down, along), loops.load(tile, along * height + down))

            return loops.in_vectors(width, self.store_lanes, element)

        return with_interior(
            loops.sequence([loops.loop(width, compute), loops.loop(height, store)])
        )


def _even_side(length: int, most: int) -> int:
    """In whole lines of the cache, unless one tile has it all."""
    if length <= most:
        return length
    lines = dims.ceil_div(length, _SIDE)
    return int(_SIDE * dims.ceil_div(lines, dims.ceil_div(lines, most // _SIDE)))
