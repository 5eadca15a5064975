"""Skips the filters that are all zero, as training with weight decay leaves many.

The weight transform decides, so that the same code suits any weights. If few filters are live, it
puts those first. The kernel then fills its rows with what dead filters give, multiplies only the
first panels, and scatters their results. Where tiles overlap, a thread may fill what another has
finished, but it then scatters the same results again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, Weight
from deploykit.compiler.kernels.quantized.finishing import tile_on_stack
from deploykit.compiler.kernels.quantized.layer import Layer
from deploykit.compiler.kernels.quantized.storing import (
    Columns,
    Destination,
    finishing,
    spill,
    store_tile,
)
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, convert, index, load, smaller
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend import transform
from deploykit.frontend.dead_filters import DENSE

# In a smaller layer, scattering costs what is saved.
_LEAST_DEPTH, _LEAST_COLUMNS = 64, 128
_MOST_COLUMNS = 2**15 - 1
# One thread takes all the live columns of its rows, so they are no more than its usual share.
_MOST_LIVE = 128
_FILLED_AT_ONCE = 16


def may_skip_filters(layer: Layer, depth: int, columns: int) -> bool:
    return (
        layer.groups == 1 and depth >= _LEAST_DEPTH and _LEAST_COLUMNS <= columns <= _MOST_COLUMNS
    )


def sort_filters(
    layer: Layer, weights: Tensor, zero_points: Tensor, scaling: Sequence[Constant | Weight]
) -> tuple[Tensor, list[Value]]:
    """The order in which to pack the columns, and the buffers of `DeadFilters`.

    `scaling` has the bias, the multipliers, the shifts and any offsets, each for every column.
    """
    assert isinstance(weights.value, Weight) and isinstance(zero_points.value, Constant | Weight)
    steps, columns, how = weights.context.emit.transform, weights.shape[1], layer.requantization
    order, places = steps.own_step(
        transform.SORT_FILTERS,
        [weights.value, zero_points.value],
        [((columns,), "int64"), ((1 + columns,), "int16")],
        most=min(_MOST_LIVE, columns // 2),
    )
    (results,) = steps.own_step(
        transform.REQUANTIZE_BIAS,
        scaling,
        [((columns,), "int32")],
        rounding=how.rounding,
        zero_point=how.zero_point,
        low=how.low,
        high=how.high,
    )
    return weights.like(order), [places, weights.like(results).astype(how.dtype).value]


@dataclass(frozen=True)
class DeadFilters:
    places: Buffer
    """The number of live filters, and then the column of the output for each that is packed."""
    results: Buffer
    """For each column of the output, what it is if its filter is dead."""
    layer: Layer
    arithmetic: Arithmetic
    output: Buffer

    @property
    def _live(self) -> Expr:
        return convert(load(self.places, 0), "int32")

    @property
    def is_sparse(self) -> Expr:
        return self._live > DENSE

    @property
    def _columns(self) -> int:
        return int(self.results.shape[0])

    def start_block(
        self, code: Code, rows: tuple[Expr, Expr], panels: tuple[Expr, Expr], nr: int
    ) -> tuple[Expr, Expr]:
        """Fills the rows if it must, and gives the panels to take. Each is a first and a count."""
        first, count = map(index, panels)
        is_sparse, is_first = self.is_sparse, tirx.EQ(first, 0)
        with code.when(tirx.all(is_sparse, is_first)):
            self._fill(code, *rows)
        live_panels = tirx.Select(is_first, (self._live + (nr - 1)) // nr, index(0))
        return first, code.let(tirx.Select(is_sparse, live_panels, count))

    def _fill(self, code: Code, first_row: Expr, rows: Expr) -> None:
        vectors = dims.ceil_div(self._columns, _FILLED_AT_ONCE)
        with code.loop(self._unseen(code, vectors)) as vector:
            column = code.let(smaller(vector * _FILLED_AT_ONCE, self._columns - _FILLED_AT_ONCE))
            results = code.let(load(self.results, column, _FILLED_AT_ONCE))
            with code.loop(self._unseen(code, rows)) as row:
                start = code.let((first_row + row) * self._columns + column)
                where = Destination(self.output, start, self._columns, _FILLED_AT_ONCE)
                with finishing(code, self.arithmetic, self.layer, 1, where) as target:
                    code.store(target.buffer, target.start, results)

    def store_tile(
        self, code: Code, sums: Sequence[Sequence[Expr]], columns: Columns, where: Destination
    ) -> None:
        """As `storing.store_tile`, for which `where` is meant."""
        with code.when(self._live <= DENSE):
            store_tile(code, self.arithmetic, sums, columns, where)
        with code.otherwise():
            self.scatter(
                code, self._requantized(code, sums, columns, where.count), len(sums), where
            )

    def _requantized(
        self, code: Code, sums: Sequence[Sequence[Expr]], columns: Columns, count: int
    ) -> Destination:
        """In a loop, to keep small what few layers need."""
        lanes, nr = self.arithmetic.lanes, columns.width
        spilled = code.array(len(sums) * nr, "int32")
        spill(code, sums, spilled)
        tile = tile_on_stack(code, len(sums), count, self.layer.requantization.dtype)
        unfinished = replace(columns, layer=replace(self.layer, finish=None))
        with code.loop(self._unseen(code, len(sums))) as row:
            registers = [load(spilled, row * nr + start, lanes) for start in range(0, nr, lanes)]
            line = replace(tile, start=tile.place(row))
            store_tile(code, self.arithmetic, [registers], unfinished, line)
        return tile

    def scatter(self, code: Code, tile: Destination, rows: int, where: Destination) -> None:
        first = code.let(convert(convert(index(where.start), "uint32") % self._columns, "int32"))
        with code.loop(self._unseen(code, tile.count)) as lane:
            column = convert(load(self.places, 1 + first + lane), "int32")
            single = replace(where, start=code.let(where.start - first + column), count=1)
            with finishing(code, self.arithmetic, self.layer, rows, single) as target:
                for row in range(rows):
                    value = load(tile.buffer, tile.place(row) + lane)
                    code.store(target.buffer, target.place(row), value)

    def _unseen(self, code: Code, count: Expr) -> Expr:
        """The same, but LLVM cannot tell that, and so does not unroll a loop of that length."""
        return code.let(count + (convert(load(self.places, 1), "int32") >> 15))
