"""Attention for a token or two. Keys and values are read once, where they lie.

It is flash decoding: threads take stretches of the keys, whose results are then merged.
"""

from tvm import tirx

from deploykit.compiler.kernels.attention.heads import Heads, in_tasks, scratch
from deploykit.compiler.kernels.attention.problem import Problem, outer_products
from deploykit.compiler.kernels.attention.softmax import Row, number, reduced
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, load, pieces, shuffle, size, splat
from deploykit.compiler.tir.stages import Buffer, Expr

# In keys. It is fixed, so that the results do not depend on the number of threads.
_STRETCH = 128
_MOST_ROWS = 4
_KEYS_AHEAD = 16
_LINE_FLOATS = 16


class FewQueries:
    def __init__(self, problem: Problem, cpu: Cpu, length: dims.Dim) -> None:
        """`length` is the number of queries, or 0 in a run that takes the other path."""
        self._problem, self._length = problem, length
        self._lanes, self._group = problem.lanes, problem.group
        self._rows = max(n for n in range(1, _MOST_ROWS + 1) if self._group % n == 0)
        # Beside the sums are a vector of values for each column of them, and a weight.
        self._vectors = min(1 << ((cpu.registers - 1) // (self._rows + 1)).bit_length() - 1, 8)
        self._stretches = dims.ceil_div(problem.keys.extent(2), _STRETCH)

    def write(self, code: Code) -> None:
        problem, length = self._problem, self._length
        batch, heads, width = (problem.results.extent(axis) for axis in (0, 1, 3))
        parts = dims.product([batch, heads, length, self._stretches])
        self._sums, self._parts = scratch(code, parts * width + 1), scratch(code, parts * 2 + 1)
        extents = [batch * length, problem.keys.shape[1], self._stretches]
        code.add(in_tasks(extents, problem.multiply_adds, self._attend))
        with code.loop(size(batch * length)) as token, code.loop(heads) as head:
            self._merge(code, self._row(code, token, head))

    def _row(self, code: Code, token: Expr, head: Expr) -> Row:
        length = index(self._problem.queries.shape[2])
        batch, query = tirx.truncdiv(index(token), length), tirx.truncmod(index(token), length)
        return Row(code.let(batch), head, code.let(query))

    def _first_part(self, row: Row) -> Expr:
        _, heads, length, _ = self._problem.queries.shape
        return ((row.batch * length + row.query) * heads + row.head) * size(self._stretches)

    def _attend(self, code: Code, token: Expr, shared: Expr, stretch: Expr) -> None:
        """One query of each of the heads that share these keys."""
        softmax, leader = self._problem.softmax, self._row(code, token, shared * self._group)
        first = code.let(stretch * _STRETCH)
        left = softmax.key_count(leader.batch, self._problem.queries.shape[2]) - first
        count = code.let(tirx.max(tirx.min(left, _STRETCH), 0))
        scores = scratch(code, self._group * _STRETCH)
        self._multiply_keys(code, scores, leader, shared, first, count)
        with code.loop(self._group) as member:
            row = leader._replace(head=leader.head + member)
            weighed = softmax.weigh(code, scores, member * _STRETCH, row, (first, count), _STRETCH)
            for offset, value in enumerate(weighed):
                code.store(self._parts, (self._first_part(row) + stretch) * 2 + offset, value)
        with code.loop(self._group // self._rows) as tile:
            row = leader._replace(head=leader.head + tile * self._rows)
            start = tile * self._rows * _STRETCH
            self._multiply_values(code, (scores, start), row, shared, stretch, count)

    def _multiply_keys(
        self, code: Code, scores: Buffer, leader: Row, shared: Expr, first: Expr, count: Expr
    ) -> None:
        lanes, queries, keys = self._lanes, self._problem.queries, self._problem.keys
        width = keys.shape[3]

        def partial_sums(member: Expr, key: Expr, many: int) -> list[Expr]:
            """For each of so many keys, a vector whose lanes add up to its score."""
            sums = scratch(code, many * lanes)
            for offset in range(many):
                code.store(sums, offset * lanes, splat(number(0), lanes))
            with code.loop(width // lanes) as step:
                place = leader.batch, leader.head + member, leader.query, step * lanes
                query = code.let(queries.load(*place, lanes))
                for offset in range(many):
                    other = keys.load(leader.batch, shared, key + offset, step * lanes, lanes)
                    total = query * other + load(sums, offset * lanes, lanes)
                    code.store(sums, offset * lanes, total)
            return [load(sums, offset * lanes, lanes) for offset in range(many)]

        whole = code.let(tirx.truncdiv(count, lanes))
        with code.loop(whole) as block:
            key = code.let(first + block * lanes)
            with code.loop(lanes) as offset:
                self._prefetch(code, keys, leader.batch, shared, key + offset)
            with code.loop(self._group) as member:
                products = _sum_of_each(code, partial_sums(member, key, lanes))
                code.store(scores, member * _STRETCH + block * lanes, products)
        with code.loop(count - whole * lanes) as rest, code.loop(self._group) as member:
            (sums,) = partial_sums(member, first + whole * lanes + rest, 1)
            place = member * _STRETCH + whole * lanes + rest
            code.store(scores, place, reduced(code, sums, tirx.Add))

    def _prefetch(self, code: Code, heads: Heads, batch: Expr, head: Expr, key: Expr) -> None:
        for line in range(0, heads.shape[3], _LINE_FLOATS):
            code.add(loops.prefetch(heads.load(batch, head, key + _KEYS_AHEAD, line), index(0), 1))

    def _multiply_values(
        self,
        code: Code,
        weights: tuple[Buffer, Expr],
        row: Row,
        shared: Expr,
        stretch: Expr,
        count: Expr,
    ) -> None:
        lanes, values, (scores, start) = self._lanes, self._problem.values, weights
        width = values.shape[3]

        def column(key: Expr) -> list[Expr]:
            return [load(scores, start + member * _STRETCH + key) for member in range(self._rows)]

        for first, columns in pieces(width, self._vectors * lanes):
            places = range(first, first + columns, lanes)

            def vectors(key: Expr, places: range = places) -> list[Expr]:
                token = stretch * _STRETCH + key
                return [values.load(row.batch, shared, token, place, lanes) for place in places]

            sums = iter(outer_products(code, count, lanes, column, vectors))
            for member in range(self._rows):
                part = self._first_part(row._replace(head=row.head + member)) + stretch
                for place in places:
                    code.store(self._sums, part * width + place, next(sums))

    def _merge(self, code: Code, row: Row) -> None:
        lanes, results, count = self._lanes, self._problem.results, size(self._stretches)
        first, width = code.let(self._first_part(row)), results.shape[3]
        self._problem.softmax.normalise(code, row, self._parts, first * 2, count)
        with code.loop(width // lanes) as vector:
            (total,) = outer_products(
                code,
                count,
                lanes,
                lambda part: [load(self._parts, (first + part) * 2)],
                lambda part: [load(self._sums, (first + part) * width + vector * lanes, lanes)],
            )
            code.add(loops.assign(results.load(*row, vector * lanes, lanes), total))


def _sum_of_each(code: Code, vectors: list[Expr]) -> Expr:
    """As many vectors as each has lanes give one vector, by adding neighbours in pairs."""
    evens, odds = range(0, 2 * len(vectors), 2), range(1, 2 * len(vectors), 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.let(shuffle(pair, evens) + shuffle(pair, odds)) for pair in pairs]
    return vectors[0]
