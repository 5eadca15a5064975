"""A depthwise convolution's tile: eight channels of a strip of outputs, which share their loads.

Its own operands are `input`, at the first pixel that it reads, and how many `rows` of the window
are in the image. The `WORKING` ones are only registers.
"""

import itertools
from dataclasses import dataclass

from deploykit.compiler.microkernels.neon.assembler import LOWER, UPPER, Assembler
from deploykit.compiler.microkernels.neon.run import FIRST_FREE_LABEL, WEIGHTS, Run, Template

CHANNELS = 8
WORKING = ("pixel", "taps", "step", "counter")
_INPUT, _ROWS = "%[input]", "%[rows]"
_PIXEL, _TAPS, _STEP, _COUNTER = (f"%[{name}]" for name in WORKING)
_ROW, _SUMMED = FIRST_FREE_LABEL, FIRST_FREE_LABEL + 1

Reads = tuple[tuple[tuple[int, int], ...], ...]
"""For each output of a strip, its taps inside the image and how far along each reads."""


@dataclass(frozen=True)
class Strip:
    reads: Reads
    height: int
    width: int
    """Of the window."""
    pixel_bytes: int
    row_bytes: int
    """From one row of the window to the next."""
    stride: int
    zero_point: int
    is_signed: bool
    may_lack_rows: bool
    input_ahead: int = 0
    """How far ahead each pixel is prefetched, if at all."""


def longest_strip(registers: int, width: int) -> int:
    """Beside its sums are a row of weights, the zero point, and inputs on their way."""
    return (registers - max(width + 1 + registers // 8, 5)) // 2


def first_read(reads: Reads) -> int:
    return min((distance for taps in reads for _, distance in taps), default=0)


class Depthwise(Template):
    def __init__(self, asm: Assembler, run: Run, strip: Strip) -> None:
        super().__init__(asm, run)
        self.strip = strip
        self.zero_point, *others = self.others
        self.weights, self.ring = others[: strip.width], others[strip.width :]
        self.users: dict[int, list[tuple[int, int]]] = {}
        for output, taps in enumerate(strip.reads):
            for tap, distance in taps:
                self.users.setdefault(distance, []).append((output, tap))

    def _accumulate(self) -> None:
        asm, strip = self.asm, self.strip
        self._load_bias()
        self._copy_bias()
        if not self.users:
            return
        asm.fill(self.zero_point, 8, strip.zero_point)
        asm.add(_PIXEL, _INPUT, 0)
        asm.add(_TAPS, WEIGHTS, 0)
        asm.set(_STEP, strip.pixel_bytes)
        asm.add(_COUNTER, _ROWS, 0)
        with asm.loop(_ROW, _COUNTER, _SUMMED if strip.may_lack_rows else None):
            self._row()

    def _row(self) -> None:
        asm, strip, distances = self.asm, self.strip, sorted(self.users)
        size = asm.pixels_at_once
        groups = [distances[first : first + size] for first in range(0, len(distances), size)]
        ring = itertools.cycle(self.ring[: len(self.ring) // size * size])
        registers = {distance: next(ring) for distance in distances}
        lead, at = len(self.ring) // size, distances[0]

        def load(group: list[int]) -> None:
            nonlocal at
            asm.add(_PIXEL, _PIXEL, (group[0] - at) * strip.pixel_bytes)
            gaps = [(distance - group[0]) * strip.pixel_bytes for distance in group[1:]]
            asm.load_pixels(registers[group[0]], _PIXEL, gaps, _STEP, strip.input_ahead)
            at = group[-1] + 1

        for group in groups[:lead]:
            load(group)
        for register in self.weights:
            asm.load(register, _TAPS, 16)
        for number, group in enumerate(groups):
            for half, distance in reversed(list(enumerate(group))):
                target, source = registers[distance], registers[group[0]]
                asm.subtract_long(target, source, self.zero_point, half, strip.is_signed)
            for distance in group:
                for (output, tap), half in itertools.product(self.users[distance], (LOWER, UPPER)):
                    total, weights = self.sums[output][half], self.weights[tap]
                    asm.multiply_long("smlal", 16, total, registers[distance], weights, half)
            if number + lead < len(groups):
                load(groups[number + lead])
        asm.add(_PIXEL, _PIXEL, strip.row_bytes - (at - distances[0]) * strip.pixel_bytes)

    def _move_on(self) -> None:
        asm, strip = self.asm, self.strip
        if self.run.along_rows:
            asm.add(_INPUT, _INPUT, CHANNELS)
            asm.add(WEIGHTS, WEIGHTS, 2 * CHANNELS * strip.height * strip.width)
        else:
            asm.add(_INPUT, _INPUT, self.run.mr * strip.stride * strip.pixel_bytes)
