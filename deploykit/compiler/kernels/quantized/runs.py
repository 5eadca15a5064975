"""Hands NEON's assembly a run of tiles, and finishes those that it cannot store itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.kernels.quantized.dead_filters import DeadFilters
from deploykit.compiler.kernels.quantized.finishing import Finish, tile_on_stack
from deploykit.compiler.kernels.quantized.layer import Layer
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, spill, store_spilled
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Sums
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.arm import Neon
from deploykit.compiler.microkernels.neon.assembler import Assembler
from deploykit.compiler.microkernels.neon.requantizing import last_store
from deploykit.compiler.microkernels.neon.run import Run, Template
from deploykit.compiler.microkernels.neon.selection import assembler_for
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir.assembly import Either, address, assembly
from deploykit.compiler.tir.code import Code, Register, index, load
from deploykit.compiler.tir.stages import Buffer, Expr


@dataclass(frozen=True)
class Place:
    """What one tile reads, and where it goes."""

    lhs: Operand
    rhs: Operand
    columns: Columns
    destination: Destination
    row_sums: Operand | None = None
    starts: Operand | None = None
    """Where each row is in `lhs`, if they are not evenly spaced."""


@dataclass(frozen=True)
class Runs:
    layer: Layer
    arithmetic: Arithmetic
    cpu: Cpu
    mr: int
    along_rows: bool
    template: Callable[[Assembler, Run], Template]
    operands_of: Callable[[Place], Mapping[str, Expr]]
    """Those that are the template's own."""
    sums_of: Callable[[Place], Sums]
    """The twin's way to a tile's sums. It then requantizes each as if its panel were slow."""
    dead: DeadFilters | None = None
    output_ahead: int = 0

    def multiply(
        self,
        code: Code,
        count: Expr,
        evenly_spaced: Callable[[Expr], Expr],
        place_of: Callable[[Expr], Place],
    ) -> None:
        """So many tiles. `evenly_spaced` says how many are so from one on, as a run must be."""
        mr, lanes = self.mr, self.arithmetic.lanes
        done = Register(code, index(0))
        with code.as_long_as(done.value < count):
            place = place_of(done.value)
            spilled = code.array(mr * place.columns.width + 2, "int32")
            own = tile_on_stack(code, mr, place.destination.count, self.layer.requantization.dtype)
            if keeps_sums := self.layer.requantization.keeps_sums:
                own = Destination(spilled, 0, place.columns.width, own.count)
            longest = tirx.max(index(evenly_spaced(done.value)), index(1))
            length = code.let(self._either(longest, index(1)))
            unfinished = self._run(code, place, length, spilled, own)
            done.set(done.value + length - unfinished)
            with code.when(unfinished > 0):
                if not keeps_sums:
                    store_spilled(code, lanes, spilled, mr, place_of(done.value).columns, own)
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
        finish = self.layer.finish or Finish((), where.buffer)
        if not self.dead:
            finish.store(code, self.arithmetic, own, self.mr, where)
            return
        with code.when(self.dead.is_sparse):
            self.dead.scatter(code, own, self.mr, where)
        with code.otherwise():
            finish.store(code, self.arithmetic, own, self.mr, where)

    def _run(
        self, code: Code, place: Place, length: Expr, spilled: Buffer, own: Destination
    ) -> Expr:
        """Gives how many tiles are unfinished. The first of those has its sums in `spilled`."""
        layer, where, nr = self.layer, place.destination, place.columns.width
        if not isinstance(self.arithmetic, Neon):
            spill(code, self.sums_of(place), spilled)
            return length
        run = Run(
            self.mr,
            nr,
            where.count,
            layer.requantization,
            layer.column_rows,
            where.stride,
            self.along_rows,
            0 if layer.finish else self.output_ahead,
        )
        stride = self._either(index(where.stride), index(own.stride))
        code.store(spilled, self.mr * nr + 1, stride - last_store(where.count))
        output = address(own.buffer, 0) if layer.finish else address(where.buffer, where.start)
        if self.dead and not layer.finish:
            output = Either(self.dead.is_sparse, address(own.buffer, 0), output)
        operands = {
            **self.operands_of(place),
            "weights": address(place.rhs.buffer, place.rhs.start),
            "columns": address(place.columns.buffer, place.columns.start),
            "output": output,
            "spill": address(spilled, 0),
            "count": length,
        }
        asm = assembler_for(self.cpu)
        assembly(code, self.template(asm, run).lines(), operands, asm.clobbers)
        return code.let(load(spilled, self.mr * nr))
