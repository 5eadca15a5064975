"""The kinds of instruction that a core's file times, and one decoded instruction."""

from collections.abc import Iterable
from typing import NamedTuple

KINDS: dict[str, str | None] = {
    "alu": None,
    "alu_two_registers": "alu",
    "alu_shifted": "alu_two_registers",
    "branch": "alu",
    "multiply": None,
    "multiply_16": "multiply",
    "multiply_long": "multiply",
    "multiply_high": "multiply_long",
    "multiply_hi_lo": "multiply",
    "move_hi_lo": "alu",
    "divide": "multiply",
    "load": None,
    "store": None,
    "prefetch": "store",
    "float": "multiply",
    "float_move": "float",
    "float_multiply": "float",
    "float_multiply_add": "float_multiply",
    "float_divide": "float",
    "float_load": "load",
    "float_store": "store",
    "to_float_register": "float_move",
    "from_float_register": "float_move",
    "vector": "float",
    "vector_widen": "vector",
    "vector_shift": "vector",
    "vector_narrow": "vector_shift",
    "vector_permute": "vector",
    "vector_table": "vector_permute",
    "vector_reduce": "vector_widen",
    "vector_accumulate": "vector_widen",
    "vector_multiply": "vector",
    "vector_multiply_32": "vector_multiply",
    "vector_multiply_long": "vector_multiply",
    "vector_dot": "vector_multiply",
    "vector_float": "vector",
    "vector_float_multiply": "vector_float",
    "vector_float_multiply_add": "vector_float_multiply",
    "vector_float_divide": "float_divide",
    "vector_convert": "vector_float",
    "vector_load": "float_load",
    "vector_load_lane": "vector_load",
    "vector_load_interleaved": "vector_load",
    "vector_store": "float_store",
    "vector_store_interleaved": "vector_store",
}
"""Each with the kind whose timing it takes on a core that gives it none."""

# Registers are numbered: 32 for integers, 64 for floats or parts of vectors, then special ones.
FIRST_FLOAT = 32
FLAGS = 96


class Address(NamedTuple):
    base: int
    offset: int


class Operation(NamedTuple):
    kind: str
    writes: Iterable[int] = ()
    reads: Iterable[int] = ()
    late_reads: Iterable[int] = ()
    """What is needed only at the end: an accumulator, or the value to store."""
    size: int = 4
    """Bytes that it moves or computes."""
    address: Address | None = None
    """Of a load, store or prefetch, if it is a register plus a constant."""
    stepped: Address | None = None
    """A register that it adds a constant to, in place."""
    updates: Iterable[int] = ()
    """A base register that it writes back, which is ready in the next cycle."""
