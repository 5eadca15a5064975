"""Loops around the formulas of `frontend/signal`. All is scalar, and needs no FPU."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from tvm import tirx

from deploykit.compiler.tir import loops, scalars
from deploykit.compiler.tir.code import (
    Code,
    Register,
    convert,
    element_type,
    index,
    intrinsic,
    load,
)
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.data.tensors import Array
from deploykit.frontend.signal import formulas
from deploykit.frontend.signal.formulas import Complex, FftPlan, Integer


@dataclass(frozen=True)
class _Scalar(Integer):
    code: Code
    value: Expr
    table: Buffer | None = None

    def of(self, value: Expr) -> Self:
        dtype = "int32" if np.can_cast(element_type(value), "int32") else "int64"
        return replace(self, value=self.code.let(convert(value, dtype)))

    def read(self, buffer: Buffer, place: Expr) -> Self:
        return self.of(load(buffer, place))

    def apply(self, name: str, other: Self | int) -> Self:
        return self.of(getattr(operator, name)(*_alike(self, other)))

    def if_less(self, other: Self | int, then: Self | int, otherwise: Self | int) -> Self:
        return self.of(tirx.Select(tirx.LT(*_alike(self, other)), *_alike(then, otherwise)))

    def wrapped(self, dtype: str) -> Self:
        return self.of(self.code.let(convert(self.value, dtype)))

    def bit_length(self) -> Self:
        zeros = intrinsic("int32", "ctlz", convert(self.value, "int32"), tirx.const(False))
        return self.of(32 - zeros)

    def entry(self) -> Self:
        return self.read(self.table, self.value)

    def nearest_root(self) -> Self:
        """A digit at a time. Those of the upper half need only 32 bits."""
        code, number = self.code, convert(self.value, "uint64")
        rest, root = _root_digits(code, convert(number >> _number(32, number), "uint32"))
        rest, root = (Register(code, convert(each, "uint64")) for each in (rest, root))
        lower = Register(code, convert(number, "uint32"))
        with code.loop(16):
            pair = code.let(convert(lower.value >> _number(30, lower.value), "uint64"))
            lower.set(lower.value << _number(2, lower.value))
            _next_digit(code, rest, root, pair)
        return self.of(root.value + convert(rest.value > root.value, "uint64"))


def _number(value: int, like: Expr) -> Expr:
    return scalars.number(value, like)


def _root_digits(code: Code, number: Expr) -> tuple[Expr, Expr]:
    """What is left over, and the square root of a uint32, rounded down."""
    number = code.let(number)
    rest, root = (Register(code, _number(0, number)) for _ in range(2))
    zeros = intrinsic("int32", "ctlz", convert(number, "int32"), tirx.const(False))
    count = code.let((33 - zeros) >> 1)
    with code.loop(count) as digit:
        pair = (number >> convert(2 * (count - 1 - digit), "uint32")) & _number(3, number)
        _next_digit(code, rest, root, pair)
    return rest.value, root.value


def _next_digit(code: Code, rest: Register, root: Register, pair: Expr) -> None:
    one, two = _number(1, pair), _number(2, pair)
    rest.set((rest.value << two) | pair)
    trial = code.let((root.value << two) | one)
    root.set(root.value << one)
    with code.when(rest.value >= trial):
        rest.set(rest.value - trial)
        root.set(root.value | one)


def _alike(*operands: _Scalar | int) -> list[Expr]:
    """In the wider of their types."""
    types = (element_type(x.value) for x in operands if isinstance(x, _Scalar))
    dtype = max(types, default="int32")
    return [
        tirx.const(x, dtype) if isinstance(x, int) else convert(x.value, dtype) for x in operands
    ]


def _store(buffer: Buffer, place: Expr, number: Any) -> None:
    number.code.store(buffer, place, convert(number.value, str(buffer.dtype)))


def _shape(matrix: Buffer) -> tuple[int, int]:
    return int(matrix.shape[0]), int(matrix.shape[1])


def _place(matrix: Buffer, row: Expr, column: Expr) -> Expr:
    """A lone row or column stands for each."""
    rows, columns = _shape(matrix)
    return (row * columns if rows > 1 else 0) + (column if columns > 1 else 0)


def elementwise(
    formula: Callable[..., Integer], operands: Sequence[Buffer], table: Buffer, result: Buffer
) -> loops.Stmt:
    code, (rows, columns) = Code(), _shape(result)
    numbers = _Scalar(code, 0, table)
    with code.loop(rows) as row, code.loop(columns) as column:
        values = [numbers.read(each, _place(each, row, column)) for each in operands]
        _store(result, _place(result, row, column), formula(*values))
    return code.finish()


def headroom(is_operator: bool, frames: Buffer, result: Buffer) -> loops.Stmt:
    code, (rows, length) = Code(), _shape(frames)
    numbers = _Scalar(code, 0)
    with code.loop(rows) as row:
        peak = Register(code, index(0))
        with code.loop(length) as i:
            x, so_far = numbers.read(frames, row * length + i), numbers.of(peak.value)
            if is_operator:
                larger = so_far.if_less(x, x, so_far.at_least(x * -1).wrapped("int16"))
            else:
                larger = so_far.at_least(x.at_least(x * -1).wrapped("int16"))
            peak.set(larger.value)
        _store(result, row, formulas.headroom(numbers.of(peak.value), is_operator))
    return code.finish()


def fft_table(plan: FftPlan) -> Array:
    """The twiddle factors, those that unmix, and where each point of the signal goes."""
    parts = plan.twiddles.ravel(), plan.unmixing.ravel(), np.argsort(plan.order)
    return np.concatenate(parts).astype(np.int16)


def fft(plan: FftPlan, frames: Buffer, table: Buffer, result: Buffer) -> loops.Stmt:
    """It works in the result."""
    code, (rows, samples), points = Code(), _shape(frames), plan.points
    numbers, zero = _Scalar(code, 0), _Scalar(code, index(0))

    def read(buffer: Buffer, place: Expr) -> Complex:
        return Complex(numbers.read(buffer, 2 * place), numbers.read(buffer, 2 * place + 1))

    def write(place: Expr, value: Complex) -> None:
        _store(result, 2 * place, value.real)
        _store(result, 2 * place + 1, value.imag)

    with code.loop(rows) as row:
        start = code.let(row * (points + 1))

        def place_of(point: Expr) -> Expr:
            order = plan.twiddles.size + plan.unmixing.size
            return start + numbers.read(table, order + point).value

        with code.loop(points) as point:
            write(start + point, Complex(zero, zero))
        with code.loop(samples // 2) as point:
            pair = (numbers.read(frames, row * samples + 2 * point + part) for part in (0, 1))
            write(place_of(point), Complex(*pair))
        if samples % 2:
            last = numbers.read(frames, row * samples + samples - 1)
            _store(result, 2 * place_of(samples // 2), last)
        for radix, length in plan.passes:
            groups = points // (radix * length)
            with code.loop(length) as k:
                twiddles = [read(table, j * k * groups) for j in range(1, radix)]
                if length == 1:
                    one = _Scalar(code, index(int(plan.twiddles[0, 0])))
                    twiddles = [Complex(one, zero)] * (radix - 1)
                with code.loop(groups) as group:
                    places = [start + (group * radix + j) * length + k for j in range(radix)]
                    made = formulas.butterfly([read(result, each) for each in places], twiddles)
                    for place, value in zip(places, made, strict=True):
                        write(place, value)
        lowest, highest = formulas.ends_of_spectrum(read(result, start))
        write(start, Complex(lowest, zero))
        write(start + points, Complex(highest, zero))
        with code.loop(points // 2) as k:
            places = [start + 1 + k, start + points - 1 - k]
            point, mirror = (read(result, each) for each in places)
            low, high = formulas.unmixed(point, mirror, read(table, points + 1 + k))
            write(places[0], low)
            write(places[1], high)
    return code.finish()


def filter_table(weights: Array) -> Array:
    """For each band, its first bin, its width and where its weights start. Then all the weights."""
    heads, runs = [], list[int]()
    for band in weights:
        run = np.trim_zeros(band)
        heads += [int(np.argmax(band != 0)), len(run), 3 * len(weights) + len(runs)]
        runs += run.tolist()
    return np.array(heads + runs, np.int32)


def filter_bank(energies: Buffer, table: Buffer, result: Buffer) -> loops.Stmt:
    code, (rows, bins), bands = Code(), _shape(energies), _shape(result)[1]
    with code.loop(rows) as row, code.loop(bands) as band:
        first, width, weights = (code.let(load(table, 3 * band + k)) for k in range(3))
        total = Register(code, tirx.const(0, "uint64"))
        with code.loop(width) as k:
            # Unsigned, the product is one instruction of a 32-bit CPU.
            weight = code.let(convert(load(table, weights + k), "uint32"))
            energy = convert(load(energies, row * bins + first + k), "uint64")
            total.set(total.value + energy * convert(weight, "uint64"))
        code.store(result, row * bands + band, total.value)
    return code.finish()


def noise(settings: dict[str, int], bands: Buffer, *others: Buffer) -> loops.Stmt:
    (*vectors, result), code, (rows, count) = others, Code(), _shape(bands)
    numbers = _Scalar(code, 0)
    with code.loop(count) as band:
        first, smoothing, keeping = (numbers.read(each, band) for each in vectors)
        estimate = Register(code, convert(first.value, "uint32"))
        with code.loop(rows) as row:
            x, before = numbers.read(bands, row * count + band), numbers.of(estimate.value)
            after = formulas.next_noise(x, before, smoothing, keeping, **settings)
            _store(result, row * count + band, after)
            estimate.set(load(result, row * count + band))
    return code.finish()
