"""Products of small integers that are packed into 32-bit words."""

import functools
import operator

from tvm import tirx

from deploykit.compiler.schedules import loops
from deploykit.compiler.schedules.stages import Buffer, Expr
from deploykit.profile.architectures import WordProduct

WORD_PARTS = "deploykit.word_parts"
"""Marks a reduction of `word_product`s, whose first load is the same for every lane."""


def word_product(left: Expr, right: Expr, parts: int) -> Expr:
    """The parts of `left` are not negative. Those of `right` are signed."""
    bits = 32 // parts
    products = (
        ((left >> (bits * i)) & (2**bits - 1)) * ((right << (32 - bits * (i + 1))) >> (32 - bits))
        for i in range(parts)
    )
    return functools.reduce(operator.add, products)


def add_word_product(
    instruction: WordProduct, registers: Buffer, place: int, left: Expr, right: Expr
) -> loops.Stmt:
    """The same for a whole register. `left` and `right` are the first lane's loads."""
    lanes, parts = instruction.bits // 32, instruction.parts

    def whole(source: Buffer, *index: Expr) -> Expr:
        first = tirx.convert(index[-1]).astype("int64")
        return tirx.BufferLoad(
            source, [*index[:-1], tirx.Ramp(first, tirx.const(1, "int64"), lanes)]
        )

    held, small, wide = (
        whole(registers, place),
        f"int{32 // parts}x{lanes * parts}",
        f"int32x{lanes}",
    )
    words = tirx.Broadcast(left, lanes), whole(right.source, *right.indices)
    operands = [tirx.reinterpret(small, word) for word in words]
    if parts == 4:
        total = tirx.call_llvm_pure_intrin(wide, instruction.intrinsic, held, *operands)
    else:
        total = held + tirx.call_llvm_pure_intrin(wide, instruction.intrinsic, *operands)
    return tirx.BufferStore(registers, total, list(held.indices))
