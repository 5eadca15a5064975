"""A layer of this package as a `Family`, so that TVM fuses the elementwise operators that follow.

That is how sums become floats, or 16-bit codes, while their tile is in the cache. The layer's loops
are written for stand-ins of a plain input and output, as in `fused.py`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import tvm
from tvm import te, tirx

from deploykit.compiler.building.broadcasting import broadcast_index
from deploykit.compiler.building.context import Context
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.values import Computed, Value, in_memory_order
from deploykit.compiler.kernels.epilogue import Epilogue, with_epilogue
from deploykit.compiler.kernels.family import Family, FusedKernel, Work, tagged
from deploykit.compiler.kernels.quantized.finishing import Destination
from deploykit.compiler.kernels.quantized.fused import stand_in
from deploykit.compiler.kernels.strides import runs_on
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, lanes_of, load, pieces, size, smaller
from deploykit.compiler.tir.stages import Buffer, Expr, find, is_call, loads, replace_loads

# Several registers at a time, or a core that issues in order waits for each step of a formula.
_LEAST_LANES = 16


@dataclass(frozen=True)
class Blocks:
    """A product that `packing.py` prepared: the layer is run for each matrix and block of it."""

    batch_rank: int
    columns: int
    """Of a block. The last may reach past the matrix."""


@dataclass(frozen=True)
class LayerWithEpilogue(Family):
    routine: Any
    """One with a `layer`."""
    blocks: Blocks | None

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(self.routine.name)

    def schedule(self, kernel: FusedKernel, cpu: Cpu) -> loops.Stmt:
        (call,) = (c for c in find(kernel.anchor.value, tvm.ir.Call) if is_call(c, "call_extern"))
        buffers = [loads(kernel.anchor.value)[0].source, *(x.source for x in call.args[1:])]

        def write(epilogue: Epilogue) -> loops.Stmt:
            if self.blocks:
                return self._each_block(self.blocks, buffers, epilogue, kernel.anchor.work)
            return self._write(buffers, _Storing(epilogue, (), 0, epilogue.shape[-1]))

        return with_epilogue(kernel, cpu, write)

    def work(self, kernel: FusedKernel) -> Work:
        return 2, [axis.extent for axis in kernel.anchor.axes + kernel.anchor.steps]

    def portable(self) -> Self:
        return replace(self, routine=self.routine.portable())

    def _write(self, buffers: Sequence[Buffer], storing: "_Storing") -> loops.Stmt:
        layer = replace(self.routine.layer, finish=storing)
        output = stand_in([*storing.row_extents, storing.columns], layer.requantization.dtype)
        return replace(self.routine, layer=layer).write([*buffers, output], storing.epilogue.cpu)

    def _each_block(
        self, blocks: Blocks, buffers: Sequence[Buffer], epilogue: Epilogue, work: dims.Dim
    ) -> loops.Stmt:
        source, weights, columns, *constants = buffers
        grid = [*epilogue.shape[: blocks.batch_rank], dims.plain(weights.shape[-3])]

        def run(place: list[Expr]) -> loops.Stmt:
            code, (*batch, block) = Code(), place
            first_column = code.let(index(block * blocks.columns))
            source_rank = 2 if batch else len(source.shape)
            parts = [
                _Part(code, source, batch, source_rank),
                _Part(code, weights, place, 2),
                _Part(code, columns, place, 2),
            ]
            storing = _Storing(epilogue, tuple(batch), first_column, blocks.columns)
            body = self._write([*(part.stand_in for part in parts), *constants], storing)
            for part in parts:
                body = replace_loads(body, part.stand_in, part.load)
            code.add(body if dims.is_value(dims.product(grid), 1) else loops.serial(body))
            return code.finish()

        return loops.tasks(grid, work, run)


class _Part:
    """The last `rank` axes of a buffer, at an index of the others, which broadcast."""

    def __init__(self, code: Code, buffer: Buffer, place: Sequence[Expr], rank: int) -> None:
        shape = [dims.plain(extent) for extent in buffer.shape]
        number: Expr = 0
        for extent, i in zip(shape, broadcast_index(place, tuple(shape[:-rank])), strict=False):
            number = number * extent + i
        self._buffer = buffer
        self._start = code.let(index(number * dims.product(shape[-rank:])))
        self.stand_in = stand_in(shape[-rank:], str(buffer.dtype))

    def load(self, indices: Sequence[Expr]) -> Expr:
        place = indices[-1]
        first = place.base if isinstance(place, tirx.Ramp) else place
        return load(self._buffer, self._start + first, lanes_of(place))


@dataclass(frozen=True, eq=False)
class _Storing:
    """Takes each tile of a matrix, or of a block of its columns, through the epilogue."""

    epilogue: Epilogue
    batch: tuple[Expr, ...]
    first_column: Expr
    columns: int

    @property
    def row_extents(self) -> list[dims.Dim]:
        return self.epilogue.shape[len(self.batch) : -1]

    @functools.cached_property
    def _is_flat(self) -> bool:
        return runs_on(self.epilogue.formula, self.epilogue.stage.axes[len(self.batch) : -1])

    def store(
        self, code: Code, arithmetic: Arithmetic, tile: Destination, rows: int, where: Destination
    ) -> None:
        start = index(where.start).astype("uint32")
        first_row = code.let(index(tirx.truncdiv(start, tirx.const(self.columns, "uint32"))))
        first = code.let(where.start - first_row * self.columns + self.first_column)

        def store(row: Expr, position: Expr, column: Expr, lane: Expr) -> loops.Stmt:
            total = load(tile.buffer, tile.place(row) + column + index(lane))
            place = dims.as_expr(first + column).astype("int64") + lane
            return self.epilogue.store(total, [*self.batch, *position, place])

        def store_columns(column: Expr, lanes: int) -> None:
            with code.loop(rows) as row:
                position = self._position(code, first_row + row * (where.stride // self.columns))
                code.add(loops.vector(lanes, functools.partial(store, row, position, column)))

        def store_all() -> None:
            # On RISC-V, LLVM would hold two of the tile's vectors as one, and then spill the tile.
            least = 1 if self.epilogue.cpu.architecture == "riscv64" else _LEAST_LANES
            lanes = self.epilogue.lanes(max(least, arithmetic.lanes))
            lanes = lanes if arithmetic.lanes > 1 else 1
            whole, rest = divmod(tile.count, lanes)
            if whole:
                with code.loop(whole) as number:
                    store_columns(number * lanes, lanes)
            for column, width in pieces(rest, lanes):
                store_columns(whole * lanes + column, width)

        existing = self.epilogue.shape[-1]
        if dims.is_value(existing, self.columns):
            store_all()
            return
        with code.when(first + tile.count <= size(existing)):
            store_all()
        with code.otherwise(), code.loop(smaller(size(existing) - first, tile.count)) as column:
            store_columns(column, 1)

    def _position(self, code: Code, row: Expr) -> list[Expr]:
        extents = self.row_extents
        if not self._is_flat:
            return [code.let(index(each)) for each in loops.unflatten(index(row), extents)]
        long = [axis for axis, extent in enumerate(extents) if not dims.is_value(extent, 1)]
        return [row if [axis] == long[-1:] else 0 for axis in range(len(extents))]


def emit_with_epilogue(
    context: Context,
    name: str,
    family: LayerWithEpilogue,
    source: Computed,
    packed: Sequence[Value],
    shape: Sequence[dims.Dim],
    depth: int,
) -> Value:
    """`shape` is in memory, where the result's axes lie as the source's do."""
    dtype = family.routine.layer.requantization.dtype

    def definition(shape: Sequence[dims.Dim], *operands: View) -> Any:
        # Only the layer's loops can read its packing, so this just names their buffers.
        first, *others = (view(*[0] * len(view.shape)) for view in operands)
        term = first.astype(dtype) * tirx.call_extern(dtype, "never_scheduled", *others)
        step = te.reduce_axis((dims.as_expr(0), dims.as_expr(depth)), "k")
        notes = tagged(family, context.choices)
        sums = define(shape, lambda *_: te.sum(term, step), f"{name}_tiles", notes=notes)
        return define(shape, sums, name)

    return context.emit.kernel(
        name,
        definition,
        list(shape),
        in_memory_order(source),
        *packed,
        order=source.order if len(source.order) == len(shape) else None,
        fusion=Fusion.TAKES_EPILOGUE,
    )
