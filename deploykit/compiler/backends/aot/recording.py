"""Writes down a plan's steps, and finds the room that each new tensor needs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import tvm

from deploykit.compiler.backends.aot.bounds import Bounds, NeedsBound
from deploykit.compiler.backends.aot.plan import Block, Copy, Operand, Size, Step
from deploykit.compiler.backends.aot.sizes import Sizes, covering
from deploykit.compiler.building.emitter import MAX_TENSOR_BYTES


class Recorder:
    def __init__(self, bounds: Bounds, steps: list[Step]) -> None:
        self.bounds = bounds
        self.sizes = Sizes(self.emit)
        self.symbols: dict[tvm.ir.Var, Size] = {}
        self.loop_counts: dict[str, float] = {}
        """The bounds of the symbols that count a loop's iterations."""
        self.nodes: tuple[str, ...] = ()
        """Of the latest kernel."""
        self._steps = steps

    def emit(self, step: Step) -> None:
        self._steps.append(step)

    @contextmanager
    def recording(self, steps: list[Step]) -> Iterator[None]:
        """Steps go into that list meanwhile, and the sizes that they compute stay with them."""
        outer, self._steps = self._steps, steps
        symbols, self.symbols = self.symbols, dict(self.symbols)
        try:
            with self.sizes.scope():
                yield
        finally:
            self._steps, self.symbols = outer, symbols

    def fresh(self, shape: Sequence[Size], dtype: str, made_by: str = "") -> Operand:
        block = Block("workspace", self.most_bytes(shape, dtype), made_by=made_by or self.subject)
        return Operand(block, dtype, tuple(shape))

    @property
    def subject(self) -> str:
        return ", ".join(self.nodes) or "an input"

    def most_bytes(self, shape: Sequence[Size], dtype: str) -> int:
        count = self.sizes.most_elements(shape)
        if (size := count * np.dtype(dtype).itemsize) <= MAX_TENSOR_BYTES:
            return int(size)
        spans = list(map(self.sizes.range_of, shape))
        if math.isinf(size):
            spans = [span for span in spans if math.isinf(span.high)]
            fault = f"a size at or after {self.subject} depends on the data, and nothing bounds it"
        else:
            fault = (
                f"a tensor of {self.subject} may take {int(size):,} bytes, and the limit is "
                f"{MAX_TENSOR_BYTES:,}"
            )
        raise NeedsBound(fault, self.bounds.values_sized_by(covering(spans).origins))

    def copied(self, source: Operand) -> Operand:
        copy = self.fresh(source.shape, source.dtype, source.block.made_by)
        self.emit(Copy(source, copy))
        return copy
