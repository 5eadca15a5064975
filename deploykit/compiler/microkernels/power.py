"""Micro-kernels for POWER and PowerPC."""

from collections.abc import Sequence

from tvm import tirx

from deploykit.compiler.microkernels.arithmetic import Arithmetic, clamped
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.code import (
    Code,
    element_type,
    filled,
    intrinsic,
    lanes_of,
    shuffle,
    split,
)
from deploykit.compiler.tir.stages import Expr


class AltiVec(Arithmetic):
    """Without VSX, and so big-endian. Its multiplies take 16 bits at most."""

    def centred(self, code: Code, values: Expr, zero_point: int) -> list[Expr]:
        """Each is in both halves of its lane."""
        whole = code.let(tirx.reinterpret("int8x16", _repeated_to(values, 16)))
        if element_type(values) == "int8":
            parts = [_call("int16x8", name, whole) for name in ("vupkhsb", "vupklsb")]
        else:
            parts = [_halves(each) for each in _interleaved(filled(0, whole), whole)]
        centred = [code.let(part - filled(zero_point, part)) for part in parts]
        registers = [each for part in centred for each in _interleaved(part, part)]
        return list(map(code.let, registers[: lanes_of(values) // self.lanes]))

    def weights(self, code: Code, values: Expr) -> list[Expr]:
        """Each is beside a zero."""
        parts = split(code.let(_repeated_to(values, 8)), 8)
        registers = [each for part in parts for each in _interleaved(part, filled(0, part))]
        return list(map(code.let, registers[: lanes_of(values) // self.lanes]))

    def multiply_add(self, accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
        return _call("int32x4", "vmsumshm", lhs, rhs, accumulators)

    def rescaled(
        self, code: Code, sums: Expr, factors: Sequence[Expr], how: Requantization
    ) -> Expr:
        """Long multiplication of unsigned halves, less what that makes of each factor's sign."""
        multipliers, rest, half = factors
        left, right = code.let(_halves(sums)), code.let(_halves(multipliers))
        sixteen = filled(16, sums)
        crossed = code.let(_halves(intrinsic("int32x4", "fshl", multipliers, multipliers, sixteen)))
        signs = code.let(sums >> filled(31, sums))

        def upper(words: Expr) -> Expr:
            return _signed(_unsigned(words) >> _unsigned(sixteen))

        carried = upper(_call("int32x4", "vmulouh", left, right))
        if how.rounds_twice:
            carried += filled(2**14, sums)
        if how.lowers_negative_ties:
            # Adds 2**31 here, and takes 2**32 away below.
            carried += signs & filled(2**15, sums)
        first = code.let(_wrapping_sum(_call("int32x4", "vmulouh", left, crossed), carried))
        second = _wrapping_sum(
            _call("int32x4", "vmuleuh", left, crossed), first & filled(2**16 - 1, sums)
        )
        rounding = half + signs if how.lowers_negative_ties else half
        top = _call("int32x4", "vmuleuh", left, right)
        high = _wrapping_sum(top, upper(first), upper(second), rounding)
        surplus = _wrapping_sum(signs & multipliers, (multipliers >> filled(31, sums)) & sums)
        return _signed(_unsigned(high) - _unsigned(surplus)) >> rest

    def narrowed(self, code: Code, steps: Sequence[Expr], how: Requantization) -> Expr:
        four = [steps[min(i, len(steps) - 1)] for i in range(4)]
        pairs = [_call("int16x8", "vpkswss", *four[i : i + 2]) for i in (0, 2)]
        if how.zero_point:
            pairs = [_call("int16x8", "vaddshs", p, filled(how.zero_point, p)) for p in pairs]
        name = "vpkshss" if how.dtype == "int8" else "vpkshus"
        result = _call(f"{how.dtype}x16", name, *pairs)
        return result if how.only_saturates else clamped(result, how)


def vmsummbm(accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
    """Four unsigned bytes by four signed ones."""
    return _call("int32x4", "vmsummbm", rhs, lhs, accumulators)


def _call(result_type: str, name: str, *operands: Expr) -> Expr:
    return intrinsic(result_type, f"ppc.altivec.{name}", *operands)


def _halves(register: Expr) -> Expr:
    return tirx.reinterpret("int16x8", register)


def _unsigned(words: Expr) -> Expr:
    return tirx.reinterpret("uint32x4", words)


def _signed(words: Expr) -> Expr:
    return tirx.reinterpret("int32x4", words)


def _wrapping_sum(*terms: Expr) -> Expr:
    """TVM tells LLVM that a sum of signed integers never overflows."""
    first, *others = map(_unsigned, terms)
    return _signed(sum(others, first))


def _repeated_to(values: Expr, lanes: int) -> Expr:
    """At least so many lanes."""
    count = lanes_of(values)
    return shuffle([values], (lane % count for lane in range(max(count, lanes))))


def _interleaved(even: Expr, odd: Expr) -> list[Expr]:
    """Two registers from two."""
    count = lanes_of(even)
    lanes = [lane + side * count for lane in range(count) for side in (0, 1)]
    return [shuffle([even, odd], lanes[first : first + count]) for first in (0, count)]
