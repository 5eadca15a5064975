"""Hands NEON's assembly a run of tiles, and finishes those that it cannot store itself."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.kernels.quantized.dead_filters import DeadFilters
from deploykit.compiler.kernels.quantized.finishing import Finish, tile_on_stack
from deploykit.compiler.kernels.quantized.layer import Layer
from deploykit.compiler.kernels.quantized.storing import (
    Columns,
    Destination,
    spill,
    store_spilled,
)
from deploykit.compiler.kernels.quantized.tiles.scheduled import ScheduledTile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Sums, Tile
from deploykit.compiler.microkernels.arm import Neon
from deploykit.compiler.microkernels.neon.product import Run, Steps, write_run
from deploykit.compiler.microkernels.neon.requantizing import last_store
from deploykit.compiler.microkernels.neon.selection import assembler_for
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir.assembly import Either, address, assembly
from deploykit.compiler.tir.code import Code, Register, index, load
from deploykit.compiler.tir.stages import Buffer, Expr

_LANES = 4


@dataclass(frozen=True)
class Place:
    """What one tile reads, and where it goes."""

    lhs: Operand
    rhs: Operand
    columns: Columns
    row_sums: Operand | None
    destination: Destination


@dataclass(frozen=True)
class Runs:
    tile: ScheduledTile
    layer: Layer
    cpu: Cpu
    depth: int
    steps: Steps
    dead: DeadFilters | None
    sums_of: Callable[[Code, Tile, Place], Sums]
    """The twin's way to a tile's sums. It then requantizes each as if its panel were slow."""
    prefetches_weights: bool = False
    rows_ahead: int = 0

    def multiply(
        self, code: Code, count: Expr, evenly_spaced: Expr, place_of: Callable[[Expr], Place]
    ) -> None:
        """So many tiles. Any after those that are `evenly_spaced` has moved back."""
        mr, nr = self.tile.mr, self.tile.nr
        done = Register(code, index(0))
        with code.as_long_as(done.value < count):
            place = place_of(done.value)
            spilled = code.array(mr * nr + 2, "int32")
            own = tile_on_stack(code, mr, place.destination.count, self.layer.requantization.dtype)
            length = code.let(
                self._either(tirx.max(evenly_spaced - done.value, index(1)), index(1))
            )
            unfinished = self._run(code, place, length, spilled, own)
            done.set(done.value + length - unfinished)
            with code.when(unfinished > 0):
                store_spilled(code, _LANES, spilled, mr, place_of(done.value).columns, own)
                done.set(done.value + 1)
            if self.layer.finish:
                self._deliver(code, own, place.destination)
            else:
                with code.when(self._either(unfinished > 0, tirx.const(True))):
                    self._deliver(code, own, place_of(done.value - 1).destination)

    def _either(self, if_direct: Expr, otherwise: Expr) -> Expr:
        """By whether tiles go straight to the output, or one at a time through the stack."""
        if self.layer.finish:
            return otherwise
        return tirx.Select(self.dead.is_sparse, otherwise, if_direct) if self.dead else if_direct

    def _deliver(self, code: Code, own: Destination, where: Destination) -> None:
        if not self.dead:
            self._store(code, own, where)
            return
        with code.when(self.dead.is_sparse):
            self.dead.scatter(code, own, self.tile.mr, where)
        with code.otherwise():
            self._store(code, own, where)

    def _store(self, code: Code, own: Destination, where: Destination) -> None:
        finish = self.layer.finish or Finish((), where.buffer)
        finish.store(code, self.tile.microkernel.arithmetic, own, self.tile.mr, where)

    def _run(
        self, code: Code, place: Place, length: Expr, spilled: Buffer, own: Destination
    ) -> Expr:
        """Gives how many tiles are unfinished. The first of those has its sums in `spilled`."""
        tile, layer, where = self.tile, self.layer, place.destination
        if not isinstance(tile.microkernel.arithmetic, Neon):
            spill(code, self.sums_of(code, tile, place), spilled)
            return length
        has_zero_points = layer.has_weight_zero_points and not layer.has_one_weight_zero_point
        run = Run(
            tile.has_dot,
            tile.mr,
            tile.nr,
            self.depth,
            where.count,
            where.stride,
            self.steps,
            layer.requantization,
            flag_offset=4 * layer.column_rows * tile.nr,
            has_terms=layer.has_weight_zero_points,
            zero_points_offset=4 * (layer.column_rows - 1) * tile.nr if has_zero_points else 0,
            prefetches_weights=self.prefetches_weights,
            rows_ahead=self.rows_ahead,
        )
        asm = assembler_for(self.cpu)
        write_run(asm, run)
        stride = self._either(index(where.stride), index(own.stride))
        code.store(spilled, tile.mr * tile.nr + 1, stride - last_store(where.count))
        lhs, output = place.lhs, address(where.buffer, where.start)
        if layer.finish:
            output = address(own.buffer, 0)
        elif self.dead:
            output = Either(self.dead.is_sparse, address(own.buffer, 0), output)
        operands = {
            **{f"row{r}": address(lhs.buffer, lhs.start + r * lhs.stride) for r in range(tile.mr)},
            "weights": address(place.rhs.buffer, place.rhs.start),
            "columns": address(place.columns.buffer, place.columns.start),
            "output": output,
            "spill": address(spilled, 0),
            "count": length,
        }
        if place.row_sums:
            operands["terms"] = address(place.row_sums.buffer, place.row_sums.start)
        assembly(code, asm.finish(), operands, asm.clobbers)
        return code.let(load(spilled, tile.mr * tile.nr))
