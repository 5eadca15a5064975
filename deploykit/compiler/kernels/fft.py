"""Stockham's FFT in mixed radices, a vector of butterflies at a time.

Each pass reads one array and writes another, so no bits are reversed. A real signal of even length
is transformed as a complex one of half that length, whose spectrum is then unmixed.
"""

import cmath
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from tvm import tirx

from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import (
    Code,
    element_type,
    index,
    lanes_of,
    load,
    shuffle,
    smaller,
    splat,
)
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.data.tensors import Array

# Fours come first, so that each later pass has runs as long as a vector.
_RADICES = (4, 2, 3, 5, 7, 11, 13)


def radices_of(length: int) -> list[int] | None:
    """None if it has a prime factor for which there is no butterfly."""
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


@dataclass(frozen=True)
class _Complex:
    """A number, or a vector of them."""

    real: Expr
    imag: Expr

    def __add__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "_Complex") -> "_Complex":
        return _Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def scaled(self, number: float) -> "_Complex":
        factor = splat(tirx.const(number, element_type(self.real)), lanes_of(self.real))
        return _Complex(self.real * factor, self.imag * factor)

    def plus_and_minus_i(self, other: "_Complex") -> tuple["_Complex", "_Complex"]:
        return (
            _Complex(self.real - other.imag, self.imag + other.real),
            _Complex(self.real + other.imag, self.imag - other.real),
        )

    def reversed(self) -> "_Complex":
        order = range(lanes_of(self.real))[::-1]
        return _Complex(shuffle([self.real], order), shuffle([self.imag], order))

    def held(self, code: Code) -> "_Complex":
        return _Complex(code.let(self.real), code.let(self.imag))


@dataclass(frozen=True)
class _Planar:
    """Complex numbers in memory: `count` real parts, and then the imaginary ones."""

    code: Code
    buffer: Buffer
    count: int

    def read(self, place: Expr, lanes: int) -> _Complex:
        parts = (load(self.buffer, place + offset, lanes) for offset in (0, self.count))
        return _Complex(*parts).held(self.code)

    def write(self, place: Expr, value: _Complex) -> None:
        self.code.store(self.buffer, place, value.real)
        self.code.store(self.buffer, place + self.count, value.imag)


@dataclass(frozen=True)
class _Interleaved:
    """Complex numbers in memory, as ONNX has them."""

    code: Code
    buffer: Buffer
    start: Expr

    def read(self, place: Expr, lanes: int) -> _Complex:
        first = self.start + 2 * place
        if lanes == 1:
            return _Complex(load(self.buffer, first), load(self.buffer, first + 1)).held(self.code)
        both = self.code.let(load(self.buffer, first, 2 * lanes))
        parts = (shuffle([both], range(part, 2 * lanes, 2)) for part in (0, 1))
        return _Complex(*parts).held(self.code)

    def write(self, place: Expr, value: _Complex) -> None:
        first = self.start + 2 * place
        if lanes_of(value.real) == 1:
            self.code.store(self.buffer, first, value.real)
            self.code.store(self.buffer, first + 1, value.imag)
        else:
            self.code.store(self.buffer, first, _zipped([value.real, value.imag]))


_Array = _Planar | _Interleaved


@dataclass(frozen=True)
class Fft:
    """The transform of each row of a matrix. An inverse one is divided by its length.

    A complex row has `points` pairs. If it `is_real`, the signal has twice `points` samples, and
    its spectrum `points + 1` pairs.
    """

    points: int
    is_real: bool
    is_inverse: bool
    lanes: int

    def table(self, dtype: str) -> Array:
        """The twiddle factors, which `write` takes as its second buffer."""
        factors = np.concatenate(self._twiddles)
        return np.concatenate([factors.real, factors.imag]).astype(dtype)

    @property
    def result_size(self) -> int:
        return 2 * (self.points + (self.is_real and not self.is_inverse))

    def write(self, source: Buffer, table: Buffer, result: Buffer) -> loops.Stmt:
        def transform(rows: list[Expr]) -> loops.Stmt:
            code, row = Code(), index(rows[0])
            given = _Interleaved(code, source, code.let(row * int(source.shape[1])))
            made = _Interleaved(code, result, code.let(row * self.result_size))
            self._write_row(given, _Planar(code, table, int(table.shape[0]) // 2), made)
            return code.finish()

        rows = dims.plain(source.shape[0])
        work = dims.product([rows, 4 * self.points * self.points.bit_length()])
        return loops.tasks([rows], work, transform)

    @property
    def _sign(self) -> int:
        return 1 if self.is_inverse else -1

    @property
    def _unmixing_scale(self) -> float:
        return 0.5 / self.points if self.is_inverse else 0.5

    @cached_property
    def _radices(self) -> list[int]:
        radices = radices_of(self.points)
        assert radices
        return radices

    @cached_property
    def _twiddles(self) -> list[Array]:
        """Those of each pass and, for a real signal, those that unmix it."""
        tables, length = [], self.points
        for radix in self._radices:
            turns = np.outer(np.arange(1, radix), np.arange(length // radix)).ravel() / length
            tables.append(np.exp(self._sign * 2j * np.pi * turns))
            length //= radix
        if self.is_real:
            turns = np.arange(1, self.points // 2 + 1) / (2 * self.points) + 0.25
            tables.append(self._unmixing_scale * np.exp(self._sign * 2j * np.pi * turns))
        return tables

    def _write_row(self, given: _Interleaved, table: _Planar, made: _Interleaved) -> None:
        code, dtype = given.code, str(given.buffer.dtype)
        spare = itertools.cycle(
            [_Planar(code, code.array(2 * self.points, dtype), self.points) for _ in range(2)]
        )
        starts = [0, *itertools.accumulate(map(len, self._twiddles))]
        source: _Array = given
        if self.is_real and self.is_inverse:
            source = next(spare)
            self._unmix(given, source, table, starts[-2])
        ends_by_unmixing = self.is_real and not self.is_inverse
        for number in range(len(self._radices)):
            is_last = number == len(self._radices) - 1 and not ends_by_unmixing
            target = made if is_last else next(spare)
            self._pass(number, source, target, table, starts[number])
            source = target
        if ends_by_unmixing:
            self._unmix(source, made, table, starts[-2])

    def _pass(self, number: int, source: _Array, target: _Array, table: _Planar, at: int) -> None:
        """Splits each of `stride` interleaved transforms into `radix` shorter ones."""
        code, radix = source.code, self._radices[number]
        stride, spacing = math.prod(self._radices[:number]), self.points // radix
        groups = spacing // stride

        def twiddles(group: Expr, lanes: int) -> list[_Complex]:
            count = radix - 1 if groups > 1 else 0
            return [table.read(at + k * groups + group, lanes) for k in range(count)]

        def results(place: Expr, lanes: int, factors: Sequence[_Complex]) -> list[_Complex]:
            terms = [source.read(place + k * spacing, lanes) for k in range(radix)]
            sums = _butterfly(code, terms, self._sign)
            if number == 0 and self.is_inverse and not self.is_real:
                sums = [each.scaled(1 / self.points) for each in sums]
            for k, factor in enumerate(factors, 1):
                sums[k] = sums[k].held(code) * factor
            return sums

        if stride == 1 and self.lanes > 1:
            with self._in_vectors(code, groups) as (group, lanes):
                found = results(group, lanes, twiddles(group, lanes))
                real, imag = [each.real for each in found], [each.imag for each in found]
                target.write(radix * group, _Complex(_zipped(real), _zipped(imag)))
            return
        with code.loop(groups) as group:
            factors = twiddles(group, 1)
            with self._in_vectors(code, stride) as (offset, lanes):
                spread = [_Complex(splat(f.real, lanes), splat(f.imag, lanes)) for f in factors]
                for k, value in enumerate(results(group * stride + offset, lanes, spread)):
                    target.write((radix * group + k) * stride + offset, value)

    def _unmix(self, source: _Array, target: _Array, table: _Planar, at: int) -> None:
        """Between a real signal's spectrum, and that of its even and odd samples as one."""
        code, scale = source.code, self._unmixing_scale
        first = source.read(0, 1)
        if self.is_inverse:
            last = source.read(self.points, 1)
            target.write(0, _Complex(first.real + last.real, first.real - last.real).scaled(scale))
        else:
            zero = tirx.const(0, element_type(first.real))
            target.write(0, _Complex(first.real + first.imag, zero))
            target.write(self.points, _Complex(first.real - first.imag, zero))
        with self._in_vectors(code, self.points // 2) as (offset, lanes):
            mirror = self.points - lanes - offset
            a, b = source.read(1 + offset, lanes), source.read(mirror, lanes).reversed().held(code)
            even = _Complex(a.real + b.real, a.imag - b.imag).scaled(scale).held(code)
            odd = _Complex(a.real - b.real, a.imag + b.imag).held(code)
            odd = (odd * table.read(at + offset, lanes)).held(code)
            target.write(1 + offset, even + odd)
            target.write(mirror, _Complex(even.real - odd.real, odd.imag - even.imag).reversed())

    @contextmanager
    def _in_vectors(self, code: Code, count: int) -> Iterator[tuple[Expr, int]]:
        """A loop that gives a position and a width. Its last vector may overlap the one before."""
        lanes = self.lanes
        while lanes > count:
            lanes //= 2
        with code.loop(dims.ceil_div(count, lanes)) as i:
            yield (
                (code.let(smaller(i * lanes, count - lanes)) if count % lanes else i * lanes),
                lanes,
            )


def _butterfly(code: Code, terms: Sequence[_Complex], sign: int) -> list[_Complex]:
    """The DFT of 2, 4 or an odd number of terms."""
    radix = len(terms)
    if radix == 2:
        return [terms[0] + terms[1], terms[0] - terms[1]]
    if radix == 4:
        even, odd = ([x.held(code) for x in _butterfly(code, terms[k::2], sign)] for k in (0, 1))
        first, third = even[1].plus_and_minus_i(odd[1])[::sign]
        return [even[0] + odd[0], first, even[0] - odd[0], third]
    halves = range(1, radix // 2 + 1)
    sums = [(terms[j] + terms[-j]).held(code) for j in halves]
    differences = [(terms[j] - terms[-j]).held(code) for j in halves]
    results = [sum(sums, terms[0])] * radix
    for k in halves:
        roots = [cmath.exp(sign * 2j * math.pi * (j * k % radix) / radix) for j in halves]
        cosines = sum((x.scaled(w.real) for x, w in zip(sums, roots, strict=True)), terms[0])
        sines = [x.scaled(w.imag) for x, w in zip(differences, roots, strict=True)]
        turned = reduce(_Complex.__add__, sines).held(code)
        results[k], results[-k] = cosines.held(code).plus_and_minus_i(turned)
    return results


def _zipped(vectors: Sequence[Expr]) -> Expr:
    """The first lane of each, then the second of each, and so on."""
    lanes = lanes_of(vectors[0])
    return shuffle(vectors, (k * lanes + i for i in range(lanes) for k in range(len(vectors))))
