"""Attention for a token or two. Keys and values are read once, where they lie.

It is flash decoding: threads take stretches of the keys, whose results are then merged. A long
cache comes from memory, so a stretch's values are prefetched while its keys are multiplied, and the
next keys while its values are.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from deploykit.compiler.kernels.attention.heads import Heads, in_tasks, scratch
from deploykit.compiler.kernels.attention.problem import Problem, add_products, outer_products
from deploykit.compiler.kernels.attention.softmax import Row, number, reduced
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, load, pieces, shuffle, size, splat
from deploykit.compiler.tir.stages import Buffer, Expr

# In keys. It is fixed, so that the results do not depend on the number of threads.
_STRETCH = 128
_MOST_ROWS = 4
_LINE_FLOATS = 16


class FewQueries:
    def __init__(self, problem: Problem, cpu: Cpu, length: dims.Dim) -> None:
        """`length` is the number of queries, or 0 in a run that takes the other path."""
        self._problem, self._length = problem, length
        self._lanes, self._group = problem.lanes, problem.group
        self._rows = max(n for n in range(1, _MOST_ROWS + 1) if self._group % n == 0)
        # Beside the sums are a register for each row, and one for a key or a value.
        fitting = (n for n in (8, 4, 2) if self._rows * (n + 1) < cpu.registers)
        self._vectors = next(fitting, 1)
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
        lanes, rows = self._lanes, self._rows
        many, whole = min(self._vectors, lanes), code.let(tirx.truncdiv(count, lanes))
        partials = scratch(code, rows * lanes * lanes)
        with code.loop(whole) as block, code.loop(self._group // rows) as tile:
            top = leader._replace(head=leader.head + tile * rows)
            with code.loop(lanes // many) as part:
                key = code.let(first + block * lanes + part * many)
                sums = self._partial_scores(code, top, shared, key, many)
                for position, total in enumerate(sums):
                    member, offset = divmod(position, many)
                    code.store(partials, (member * lanes + part * many + offset) * lanes, total)
            with code.loop(rows) as member:
                own = [load(partials, (member * lanes + k) * lanes, lanes) for k in range(lanes)]
                place = (tile * rows + member) * _STRETCH + block * lanes
                code.store(scores, place, _sum_of_each(code, own))
        with code.loop(count - whole * lanes) as rest, code.loop(self._group // rows) as tile:
            top, key = leader._replace(head=leader.head + tile * rows), whole * lanes + rest
            for member, total in enumerate(self._partial_scores(code, top, shared, first + key, 1)):
                place = (tile * rows + member) * _STRETCH + key
                code.store(scores, place, reduced(code, total, tirx.Add))

    def _partial_scores(
        self, code: Code, top: Row, shared: Expr, key: Expr, many: int
    ) -> list[Expr]:
        """For each row of a tile and each of so many keys, lanes that add up to the score."""
        problem, lanes, count = self._problem, self._lanes, self._rows * many
        sums, width = scratch(code, count * lanes), problem.keys.shape[3]
        for total in range(count):
            code.store(sums, total * lanes, splat(number(0), lanes))
        tokens = [(top.batch, shared, key + offset) for offset in range(many)]
        members = [(top.batch, top.head + member, top.query) for member in range(self._rows)]
        line = math.gcd(width, max(_LINE_FLOATS, lanes))
        with code.loop(width // line) as step:
            _prefetch(code, problem.values, tokens[0], step * (many * line), many * line)
            with code.loop(line // lanes) as vector:
                column = step * line + vector * lanes
                queries = [problem.queries.load(*member, column, lanes) for member in members]
                keys = [problem.keys.load(*token, column, lanes) for token in tokens]
                add_products(code, sums, queries, keys)
        return [load(sums, total * lanes, lanes) for total in range(count)]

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
        keys, width = self._problem.keys, values.shape[3]
        is_last = (stretch + 1) * _STRETCH >= keys.shape[2]
        next_head = code.let(tirx.Select(is_last, index(shared + 1), index(shared)))
        next_key = code.let(tirx.Select(is_last, index(0), index((stretch + 1) * _STRETCH)))

        def column(key: Expr) -> list[Expr]:
            return [load(scores, start + member * _STRETCH + key) for member in range(self._rows)]

        for first, columns in pieces(width, self._vectors * lanes):
            places = range(first, first + columns, lanes)

            def vectors(key: Expr, places: range = places) -> list[Expr]:
                token = stretch * _STRETCH + key
                return [values.load(row.batch, shared, token, place, lanes) for place in places]

            def prefetch(key: Expr, first: int = first, columns: int = columns) -> None:
                start = first * _STRETCH + key * columns
                _prefetch(code, keys, (row.batch, next_head, next_key), start, columns)

            sums = iter(outer_products(code, count, lanes, column, vectors, prefetch))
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


def _prefetch(code: Code, heads: Heads, token: Sequence[Expr], start: Expr, count: int) -> None:
    """So many elements, from `start` past that token's first. Memory is fastest read in order."""
    batch, head, place = token
    for line in range(0, count, _LINE_FLOATS):
        code.add(loops.prefetch(heads.load(batch, head, place, start), index(line), 1))


def _sum_of_each(code: Code, vectors: list[Expr]) -> Expr:
    """As many vectors as each has lanes give one vector, by adding neighbours in pairs."""
    evens, odds = range(0, 2 * len(vectors), 2), range(1, 2 * len(vectors), 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.let(shuffle(pair, evens) + shuffle(pair, odds)) for pair in pairs]
    return vectors[0]
