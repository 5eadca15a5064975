"""Reads and replaces a kernel's tensors while a static runner is paused."""

import math
from collections.abc import Sequence

import numpy as np

from deploykit.compiler.backends.aot.frame import Frame
from deploykit.compiler.backends.aot.plan import Call, Operand
from deploykit.data.tensors import Array
from deploykit.device.connection import Connection
from deploykit.device.runners.static_memory import RunnerMemory


class PausedKernel:
    """Make it before the kernel's first stage, and use it after its last."""

    def __init__(self, session: Connection, frame: Frame, stages: Sequence[Call]) -> None:
        use = stages[0].kernel
        self.kernel = use.name
        self._client, self._memory, self._frame = session.client, RunnerMemory(session), frame
        self._arguments = use.arguments
        self._words = self._memory.frame() if frame.plan.variable_count else []
        self._earlier = {
            position: self._fetched(operand)
            for position, operand in stages[-1].overwritten_inputs.items()
        }
        """The inputs whose memory the kernel itself may reuse."""

    def read(self, position: int) -> Array:
        position %= len(self._arguments)
        if position in self._earlier:
            return self._earlier[position]
        return self._fetched(self._operand(position))

    def replace(self, position: int, array: Array) -> None:
        operand = self._operand(position)
        word, offsets = self._frame.place(operand)[0], self._offsets(operand)
        for offset, part in zip(offsets, np.split(array.ravel(), len(offsets)), strict=True):
            self._client.exchange(list(self._memory.writing(("write_paused", word), part, offset)))

    def read_all(self) -> list[Array | int]:
        return [
            self.read(i) if isinstance(each, Operand) else self._frame.size_in(self._words, each)
            for i, each in enumerate(self._arguments)
        ]

    def _operand(self, position: int) -> Operand:
        operand = self._arguments[position]
        assert isinstance(operand, Operand)
        return operand

    def _fetched(self, operand: Operand) -> Array:
        shape, offsets = self._shape(operand), self._offsets(operand)
        place = "read_paused", self._frame.place(operand)[0]
        size = math.prod(shape) * operand.itemsize // len(offsets)
        requests = [each for start in offsets for each in self._memory.reading(place, size, start)]
        return self._memory.array(self._client.exchange(requests), operand.dtype, shape)

    def _shape(self, operand: Operand) -> list[int]:
        return [self._frame.size_in(self._words, size) for size in operand.shape]

    def _offsets(self, operand: Operand) -> list[int]:
        """Where each of its dense parts starts. A key-value cache has one for each head."""
        offset, pitch = self._frame.place(operand)[1], operand.block.pitch
        if not isinstance(pitch, int):
            return [offset]
        batch, heads, _, width = self._shape(operand)
        stride = pitch * width * operand.itemsize
        return [offset + head * stride for head in range(max(1, batch * heads))]
