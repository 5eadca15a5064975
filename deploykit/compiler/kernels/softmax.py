"""TFLite's softmax of bytes, a row at a time, with the last bits of gemmlowp's fixed point."""

from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, Node, reshaped
from deploykit.compiler.building.values import Value
from deploykit.compiler.kernels.rows import each_row
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.code import Code, Register
from deploykit.compiler.tir.loops import load
from deploykit.compiler.tir.rounding import wide
from deploykit.compiler.tir.stages import Expr
from deploykit.frontend.graphs import dtype_name
from deploykit.frontend.tflite.gemmlowp import GUESS_OFFSET, GUESS_SLOPE, SUM_BITS

_OPERATIONS_PER_ELEMENT = 8
# The largest element alone adds 2**19 to a row's sum.
_LEAST_SUM_LENGTH = 32 - SUM_BITS


def softmax_of_bytes(context: Context, node: Node) -> Value:
    """Along the last axis. The second input has the exponential of each distance below the top."""
    *outer, length = node[0].shape
    dtype, rows = dtype_name(node.attributes["to"]), dims.product(outer)
    limits = np.iinfo(dtype)

    def body(source: Any, table: Any, output: Any) -> loops.Stmt:
        def one_row(row: Expr) -> loops.Stmt:
            code = Code()
            exponentials = code.array(length, "int32")
            top, total = Register(code, load(source, row, 0)), Register(code, _int32(0))
            with code.loop(length) as k:
                top.set(tirx.max(top.value, load(source, row, k)))
            with code.loop(length) as k:
                distance = top.value.astype("int32") - load(source, row, k).astype("int32")
                exponential = code.let(load(table, distance))
                code.store(exponentials, k, exponential)
                total.set(total.value + _shifted_right(exponential, _int32(SUM_BITS)))
            bits = code.let(_bit_length(total.value, length))
            inverse = _half_over(code, code.let(total.value << (31 - bits)))
            shift = code.let(bits + (SUM_BITS - 1 - limits.bits))
            # Beyond 31 bits, every result is the lowest.
            inverse = code.let(tirx.Select(shift > 31, _int32(0), inverse))
            shift = code.let(tirx.min(shift, 31))
            with code.loop(length) as k:
                steps = _shifted_right(_high_product(load(exponentials, k), inverse), shift)
                result = tirx.min(steps + int(limits.min), int(limits.max))
                code.add(loops.store(output, [row, k], result.astype(dtype)))
            return code.finish()

        return each_row(dims.plain(source.shape[0]), length * _OPERATIONS_PER_ELEMENT, one_row)

    flat = reshaped(context, node[0], [rows, length])
    (result,) = context.emit.routine("softmax", body, [flat, node[1]], [([rows, length], dtype)])
    return reshaped(context, result, node[0].shape)


def _int32(number: int) -> Expr:
    return tirx.const(number, "int32")


def _shifted_right(x: Expr, bits: Expr) -> Expr:
    """Rounded, for a number that is not negative. TVM would add before it shifts, and overflow."""
    return (scalars.opaque(x >> (bits - 1)) + 1) >> 1


def _bit_length(total: Expr, terms: int) -> Expr:
    powers = range(_LEAST_SUM_LENGTH, _LEAST_SUM_LENGTH + terms.bit_length() - 1)
    return sum(((total >= 2**n).astype("int32") for n in powers), _int32(_LEAST_SUM_LENGTH))


def _high_product(a: Expr, b: Expr) -> Expr:
    product = scalars.opaque(a).astype("int64") * scalars.opaque(b).astype("int64")
    return ((scalars.opaque(product) + wide(2**30)) >> wide(31)).astype("int32")


def _half_over(code: Code, half: Expr) -> Expr:
    """1 / (2 * half) by Newton's method, for a number from 0.5 to 1. Only the end can saturate."""
    guess = code.let(_high_product(half, _int32(GUESS_SLOPE)) + GUESS_OFFSET)
    for _ in range(3):
        error = code.let(2**29 - _high_product(half, guess))
        guess = code.let(guess + _high_product(guess, error) * 4)
    return tirx.min(guess.astype("int64") * 2, wide(2**31 - 1)).astype("int32")
