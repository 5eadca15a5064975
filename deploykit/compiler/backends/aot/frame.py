"""A run's frame: an array of words that holds each base address, and then each computed size.

Every argument of a stage is one of its words plus a constant. An observer is shown the frame.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.compiler.backends.aot.plan import Operand, Plan, Size, Variable

ZERO, WORKSPACE, DATA, FIRST_PORT = range(4)


@dataclass(frozen=True)
class Frame:
    plan: Plan
    weight_offsets: Sequence[int]
    constant_offsets: Sequence[int]
    """Both in the library's read-only data."""

    @property
    def first_buffer(self) -> int:
        return FIRST_PORT + len(self.plan.ports) + len(self.plan.tensors)

    @property
    def first_size(self) -> int:
        return self.first_buffer + self.plan.buffer_count

    @property
    def length(self) -> int:
        return self.first_size + self.plan.variable_count

    def place(self, argument: Operand | Size) -> tuple[int, int]:
        """The position of its word, and the constant."""
        if isinstance(argument, int):
            return ZERO, argument
        if isinstance(argument, Variable):
            return self.first_size + argument.index, 0
        block, plan = argument.block, self.plan
        if block.kind == "workspace":
            return WORKSPACE, block.offset + argument.offset
        if block.kind in ("weight", "constant"):
            offsets = self.weight_offsets if block.kind == "weight" else self.constant_offsets
            return DATA, offsets[block.index]
        if block.kind in ("tensor", "buffer"):
            return (FIRST_PORT if block.kind == "tensor" else self.first_buffer) + block.index, 0
        before = {"input": 0, "output": len(plan.inputs), "state": len(plan.inputs + plan.outputs)}
        return FIRST_PORT + before[block.kind] + block.index, 0

    def size_in(self, words: Sequence[int], size: Size) -> int:
        position, constant = self.place(size)
        return constant if position == ZERO else words[position]
