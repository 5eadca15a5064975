"""Attention for a prompt or a picture, as two tiled products for each block of queries.

Keys and values are first packed in panels. A block's scores stay in the cache from the one product
to the other, and keys that none of its queries sees are skipped.
"""

from collections.abc import Sequence

from tvm import tirx

from deploykit.compiler.kernels.attention.heads import in_tasks, scratch
from deploykit.compiler.kernels.attention.problem import Problem, outer_products
from deploykit.compiler.kernels.attention.softmax import Row, number, reduced
from deploykit.compiler.kernels.gemm.instructions import Instructions
from deploykit.compiler.kernels.gemm.pipelined import PipelinedLoop
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, Register, index, load, shuffle, size, splat
from deploykit.compiler.tir.stages import Buffer, Expr

_VECTORS = 2
_TILES_IN_A_BLOCK = 4
# In keys. The values of a long slice stay in the first-level cache, and short ones cover the rest.
_LONG_SLICE, _SHORT_SLICE = 64, 8
# The bits of 1e15. Among smaller numbers, no key that is masked can reach a result.
_TAME = 0x58635FA9


class ManyQueries:
    def __init__(
        self, problem: Problem, cpu: Cpu, instructions: Instructions | None, is_taken: Expr
    ) -> None:
        """`is_taken` is 1, or 0 in a run that takes the other path."""
        self._problem, self._instructions, self._is_taken = problem, instructions, is_taken
        self._lanes, self._nr = problem.lanes, _VECTORS * problem.lanes
        self._mr = 8 if cpu.registers >= 24 else 6 if cpu.registers >= 16 else 4
        while instructions and not instructions.fits(self._mr, _VECTORS):
            self._mr -= 2
        self._mc = _TILES_IN_A_BLOCK * self._mr
        self._unit = max(self._nr, _SHORT_SLICE)
        """Keys are padded to a multiple of it."""
        self._units = dims.ceil_div(problem.keys.extent(2), self._unit)
        self._padded = size(self._units) * self._unit
        self._columns = dims.ceil_div(problem.values.shape[3], self._nr) * self._nr
        self._skips = problem.softmax.has("ends") or problem.softmax.has("reach")

    def write(self, code: Code) -> None:
        problem = self._problem
        batch = dims.plain(problem.keys.extent(0) * self._is_taken)
        _, groups, _, width = problem.keys.shape
        units = dims.product([batch, groups, self._units])
        self._keys = scratch(code, units * self._unit * width + 1)
        self._values = scratch(code, units * self._unit * self._columns + 1)
        self._largest = scratch(code, units + 1, "int32")
        """For each unit, the bits of the largest magnitude among its keys and values."""
        code.add(in_tasks([batch, groups, self._units], units * self._unit * width, self._pack))
        blocks = dims.ceil_div(problem.queries.extent(2), self._mc)
        extents = [batch, problem.queries.shape[1], blocks]
        code.add(in_tasks(extents, problem.multiply_adds, self._attend))

    def _pack(self, code: Code, batch: Expr, shared: Expr, unit: Expr) -> None:
        problem, lanes, nr = self._problem, self._lanes, self._nr
        keys, values = problem.keys, problem.values
        width, head = keys.shape[3], code.let(batch * keys.shape[1] + shared)
        count = code.let(problem.softmax.key_count(batch, problem.queries.shape[2]))
        largest = Register(code, splat(index(0), lanes))
        with code.when(unit * self._unit < count), code.loop(self._unit // lanes) as part:
            first = code.let(unit * self._unit + part * lanes)
            panel = head * self._padded + tirx.truncdiv(first, nr) * nr
            start = code.let(panel * width + tirx.truncmod(first, nr))
            with code.loop(width // lanes) as step:
                tokens = (tirx.min(first + offset, count - 1) for offset in range(lanes))
                rows = [keys.load(batch, shared, token, step * lanes, lanes) for token in tokens]
                rows = [self._noted(code, largest, row) for row in rows]
                for offset, column in enumerate(_transposed(code, rows)):
                    code.store(self._keys, start + (step * lanes + offset) * nr, column)
            with code.loop(lanes) as offset:
                key = first + offset
                columns = range(0, values.shape[3], lanes)
                places = {c: self._place_of_value(head, c // nr, key) + c % nr for c in columns}
                with code.when(key < count):
                    for column, place in places.items():
                        row = values.load(batch, shared, key, column, lanes)
                        code.store(self._values, place, self._noted(code, largest, row))
                with code.otherwise():
                    for place in places.values():
                        code.store(self._values, place, splat(number(0), lanes))
        if self._skips:
            place = head * size(self._units) + unit
            code.store(self._largest, place, reduced(code, largest.value, tirx.max))

    def _noted(self, code: Code, largest: Register, vector: Expr) -> Expr:
        """As integers, the magnitudes of floats keep their order, with NaN at the top."""
        vector = code.let(vector)
        if self._skips:
            bits = tirx.reinterpret(largest.value.ty, vector)
            largest.set(tirx.max(largest.value, bits & splat(index(2**31 - 1), self._lanes)))
        return vector

    def _place_of_value(self, head: Expr, panel: Expr, key: Expr) -> Expr:
        return ((head * (self._columns // self._nr) + panel) * self._padded + key) * self._nr

    def _attend(self, code: Code, batch: Expr, head: Expr, turn: Expr) -> None:
        problem, lanes, mr, mc = self._problem, self._lanes, self._mr, self._mc
        _, _, length, width = problem.queries.shape
        # Early blocks see few keys and late ones many, so they take turns, to even the shares.
        half, last = tirx.truncdiv(turn, 2), tirx.truncdiv(index(length - 1), mc)
        first = code.let(tirx.Select(tirx.truncmod(turn, 2) > 0, last - half, half) * mc)
        rows = code.let(tirx.min(length - first, mc))
        tiles = code.let(tirx.truncdiv(rows + (mr - 1), mr))
        shared = code.let(batch * problem.keys.shape[1] + tirx.truncdiv(head, problem.group))

        queries, largest = scratch(code, mc * width), Register(code, splat(index(0), lanes))
        with code.loop(tiles * mr) as row, code.loop(width // lanes) as step:
            query = first + tirx.min(row, rows - 1)
            vector = problem.queries.load(batch, head, query, step * lanes, lanes)
            code.store(queries, row * width + step * lanes, self._noted(code, largest, vector))
        count = self._keys_to_read(code, Row(batch, head, first), rows, shared, largest.value)
        room = code.let(tirx.truncdiv(count + (self._unit - 1), self._unit) * self._unit)

        # A stride of a power of two would put every row in one set of the cache.
        scores = scratch(code, mc * (self._units * self._unit + lanes))
        stride = code.let(room + lanes)
        with code.loop(tirx.truncdiv(count + (self._nr - 1), self._nr)) as panel:
            keys = code.let((shared * self._padded + panel * self._nr) * width)
            with code.loop(tiles) as tile:
                starts = [(tile * mr + row) * width for row in range(mr)]
                sums = self._tile(code, (queries, starts), (self._keys, keys), width, _VECTORS)
                for (row, column), total in sums.items():
                    code.store(
                        scores, (tile * mr + row) * stride + panel * self._nr + column, total
                    )

        parts = scratch(code, 2 * mc)
        with code.loop(rows) as row:
            own = Row(batch, head, first + row)
            weighed = problem.softmax.weigh(code, scores, row * stride, own, (0, count), room)
            for offset, value in enumerate(weighed):
                code.store(parts, 2 * row + offset, value)
            problem.softmax.normalise(code, own, parts, 2 * row, 1)
        with code.loop(tiles * mr - rows) as row, code.loop(tirx.truncdiv(room, lanes)) as step:
            code.store(scores, (rows + row) * stride + step * lanes, splat(number(0), lanes))

        mixed = self._multiply_values(code, (scores, stride), tiles, shared, count)
        with code.loop(rows) as row, code.loop(problem.values.shape[3] // lanes) as step:
            total = load(mixed, row * self._columns + step * lanes, lanes)
            result = problem.results.load(batch, head, first + row, step * lanes, lanes)
            code.add(loops.assign(result, total * splat(load(parts, 2 * row), lanes)))

    def _keys_to_read(self, code: Code, top: Row, rows: Expr, shared: Expr, largest: Expr) -> Expr:
        """A weight of 0 does not hide a NaN, so keys are skipped only if all numbers are tame."""
        softmax = self._problem.softmax
        count = Register(code, softmax.key_count(top.batch, self._problem.queries.shape[2]))
        if self._skips:
            most = Register(code, reduced(code, largest, tirx.max))
            with code.loop(size(self._units)) as unit:
                most.set(
                    tirx.max(most.value, load(self._largest, shared * size(self._units) + unit))
                )
            with code.when(most.value < _TAME):
                reach = Register(code, index(0))
                with code.loop(rows) as offset:
                    row = top._replace(query=top.query + offset)
                    own = tirx.min(softmax.bound("ends", row), softmax.bound("reach", row))
                    reach.set(tirx.max(reach.value, own))
                count.set(tirx.min(count.value, reach.value))
        return count.value

    def _multiply_values(
        self, code: Code, weights: tuple[Buffer, Expr], tiles: Expr, shared: Expr, count: Expr
    ) -> Buffer:
        lanes, mr, nr, (scores, stride) = self._lanes, self._mr, self._nr, weights
        mixed = scratch(code, self._mc * self._columns)
        with code.loop(tiles * (mr * self._columns // lanes)) as step:
            code.store(mixed, step * lanes, splat(number(0), lanes))

        def add_panel(key: Expr, run: int, panel: Expr, vectors: int) -> None:
            values = self._values, code.let(self._place_of_value(shared, panel, key))
            with code.loop(tiles) as tile:
                starts = [(tile * mr + row) * stride + key for row in range(mr)]
                sums = self._tile(code, (scores, starts), values, run, vectors)
                for (row, column), total in sums.items():
                    place = (tile * mr + row) * self._columns + panel * nr + column
                    code.store(mixed, place, load(mixed, place, lanes) + total)

        def add_slices(first: Expr, slices: Expr, run: int) -> None:
            panels, rest = divmod(self._problem.values.shape[3], nr)
            with code.loop(slices) as each:
                with code.loop(panels) as panel:
                    add_panel(first + each * run, run, panel, _VECTORS)
                if rest:
                    add_panel(first + each * run, run, panels, rest // lanes)

        shorts = code.let(tirx.truncdiv(count + (_SHORT_SLICE - 1), _SHORT_SLICE))
        ratio = _LONG_SLICE // _SHORT_SLICE
        longs = code.let(tirx.truncdiv(shorts, ratio))
        add_slices(index(0), longs, _LONG_SLICE)
        add_slices(longs * _LONG_SLICE, shorts - longs * ratio, _SHORT_SLICE)
        return mixed

    def _tile(
        self,
        code: Code,
        left: tuple[Buffer, Sequence[Expr]],
        right: tuple[Buffer, Expr],
        run: int,
        vectors: int,
    ) -> dict[tuple[int, int], Expr]:
        """The products of `mr` rows with a panel, by each vector's row and first column."""
        (rows, starts), (panels, start), lanes, nr = left, right, self._lanes, self._nr
        columns = range(0, vectors * lanes, lanes)
        places = [(row, column) for row in range(self._mr) for column in columns]
        if self._instructions:
            tile = scratch(code, len(places) * lanes)
            loop = PipelinedLoop(self._instructions, self._mr, vectors, nr, run, (), True)
            code.add(loop.sum_into(tile, [load(rows, s) for s in starts], load(panels, start), 0))
            sums = [load(tile, total * lanes, lanes) for total in range(len(places))]
        else:
            starts = [code.let(index(each)) for each in starts]
            sums = outer_products(
                code,
                run,
                lanes,
                lambda step: [load(rows, each + step) for each in starts],
                lambda step: [load(panels, start + step * nr + c, lanes) for c in columns],
            )
        return dict(zip(places, sums, strict=True))


def _transposed(code: Code, rows: list[Expr]) -> list[Expr]:
    """Of a square. Each round interleaves the upper rows with the lower ones."""
    lanes, half = len(rows), len(rows) // 2
    zipped = [lane + offset for lane in range(lanes) for offset in (0, lanes)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        halves = zipped[:lanes], zipped[lanes:]
        rows = [code.let(shuffle(pair, chosen)) for pair in pairs for chosen in halves]
    return rows
