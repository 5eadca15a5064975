"""Writes a kernel statement by statement, for schedules that handle whole vectors themselves.

Indices are 32 bits wide, and count elements from the start of a buffer whatever its shape.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, Expr

# Threads under musl have 128 KB of stack.
_MOST_STACK_BYTES = 8192
# More than the stack's own would cost a 32-bit CPU a register, for its frame.
_ALIGNMENT = 8


class Register:
    """A number or a vector that can be assigned to."""

    def __init__(self, code: "Code", initial: Expr) -> None:
        self._code, self._lanes = code, lanes_of(initial)
        self._buffer = code.array(self._lanes, element_type(initial))
        self.set(initial)

    @property
    def value(self) -> Expr:
        return load(self._buffer, 0, self._lanes)

    def set(self, value: Expr) -> None:
        self._code.store(self._buffer, 0, value)


class Code:
    def __init__(self) -> None:
        self._statements: list[loops.Stmt] = []

    def finish(self) -> loops.Stmt:
        return loops.sequence(self._statements)

    def add(self, statement: loops.Stmt) -> None:
        self._statements.append(statement)

    def array(self, size: int, dtype: str) -> Buffer:
        on_stack = size * np.dtype(dtype).itemsize <= _MOST_STACK_BYTES
        declaration, buffer = loops.scratch(size, dtype, on_stack, _ALIGNMENT)
        self.add(declaration)
        return buffer

    def let(self, value: Expr) -> Expr:
        """Computes a value once."""
        if isinstance(value, int | tirx.IntImm | tirx.Var):
            return value
        if lanes_of(value) == 1:
            # TVM would expand each use of a variable that is bound to an integer.
            return Register(self, value).value
        var = tirx.Var("v", value.ty)
        self.add(tirx.Bind(var, value))
        return var

    def store(self, buffer: Buffer, place: Expr, value: Expr) -> None:
        self.add(tirx.BufferStore(buffer, value, _indices(buffer, place, lanes_of(value))))

    @contextmanager
    def loop(self, extent: Expr) -> Iterator[Expr]:
        if dims.is_value(extent, 1):
            yield 0
            return
        var = tirx.Var("i", "int32")
        with self._block() as body:
            yield var
        self.add(tirx.For(var, index(0), index(extent), tirx.ForKind.SERIAL, loops.sequence(body)))

    @contextmanager
    def as_long_as(self, condition: Expr) -> Iterator[None]:
        with self._block() as body:
            yield
        self.add(loops.as_long_as(condition, *body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._block() as body:
            yield
        self.add(loops.when(condition, loops.sequence(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Straight after a `when`."""
        test = self._statements.pop()
        with self._block() as body:
            yield
        self.add(loops.when(test.condition, test.then_case, loops.sequence(body)))

    @contextmanager
    def _block(self) -> Iterator[list[loops.Stmt]]:
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer


def index(value: dims.Dim) -> Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def size(value: dims.Dim) -> dims.Dim:
    """A dimension, fit for arithmetic with indices."""
    value = dims.plain(value)
    return value if dims.is_static(value) else index(value)


def smaller(first: Expr, second: Expr) -> Expr:
    if dims.is_static(first, second):
        return min(first, second)
    return tirx.min(index(first), index(second))


def load(buffer: Buffer, place: Expr, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, _indices(buffer, place, lanes))


def _indices(buffer: Buffer, place: Expr, lanes: int) -> list[Expr]:
    last = index(place) if lanes == 1 else tirx.Ramp(index(place), index(1), lanes)
    return [*(index(0) for _ in range(len(buffer.shape) - 1)), last]


def element_type(value: Expr) -> str:
    return str(value.ty).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(str(value.ty).partition("x")[2] or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def convert(value: Expr, dtype: str) -> Expr:
    """Each lane, extended or truncated."""
    if element_type(value) == dtype:
        return value
    return tirx.Cast(vector_type(dtype, lanes_of(value)), value)


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def filled(number: float, like: Expr) -> Expr:
    return splat(tirx.const(number, element_type(like)), lanes_of(like))


def shuffle(vectors: Sequence[Expr], lanes: Iterable[int]) -> Expr:
    """Those lanes of the vectors, which are numbered as if they were one."""
    chosen = list(lanes)
    if len(vectors) == 1 and chosen == list(range(lanes_of(vectors[0]))):
        return vectors[0]
    # TVM gives no more lanes than it is given.
    copies = dims.ceil_div(len(chosen), sum(map(lanes_of, vectors)))
    return tirx.Shuffle(list(vectors) * copies, [index(lane) for lane in chosen])


def joined(vectors: Sequence[Expr]) -> Expr:
    return shuffle(vectors, range(sum(map(lanes_of, vectors))))


def split(vector: Expr, lanes: int) -> list[Expr]:
    starts = range(0, lanes_of(vector), lanes)
    return [shuffle([vector], range(start, start + lanes)) for start in starts]


def pieces(length: int, widest: int) -> list[tuple[int, int]]:
    """Starts and widths that cover a length. Each width is `widest`, halved as often as needed."""
    found, start = [], 0
    while start < length:
        while start + widest > length:
            widest //= 2
        found.append((start, widest))
        start += widest
    return found


def intrinsic(result_type: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(result_type, f"llvm.{name}", *operands)
