"""What a template is written in: NEON's operations, however AArch64 or ARMv7 spells them.

A vector register is a number, and `bits` is the width of the narrower operand's elements. A
template writes in a plain order, and each stretch between labels and branches is then scheduled.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from deploykit.compiler.microkernels.neon.scheduling import Instruction, Pipeline, scheduled

LOWER, UPPER = 0, 1


class Assembler(ABC):
    registers: ClassVar[int]
    scratch: ClassVar[str]
    """A general register, which `add` changes if its number is large."""
    line_bytes = 64
    pixels_at_once = 1

    def __init__(self, pipeline: Pipeline, is_big_endian: bool) -> None:
        self._pipeline, self._is_big_endian = pipeline, is_big_endian
        self._lines: list[str] = []
        self._block: list[Instruction] = []

    def finish(self) -> list[str]:
        self._end_block()
        return self._lines

    def label(self, number: int) -> None:
        self._control(f"{number}:")

    def jump(self, label: str) -> None:
        self._control(f"b {label}")

    @contextmanager
    def loop(self, label: int, counter: str, end: int | None = None) -> Iterator[None]:
        """Counts down to 0. It runs at least once, unless it has a label for its `end`."""
        if end:
            self.jump_if(counter, "le", f"{end}f")
        self.label(label)
        yield
        self.emit(f"subs {self.word(counter)}, {self.word(counter)}, #1", "scalar", [counter])
        self._control(f"bne {label}b")
        if end:
            self.label(end)

    def jump_if(self, register: str, condition: str, label: str) -> None:
        """By how the word in it compares with 0."""
        self.emit(f"cmp {self.word(register)}, #0", "scalar", reads=[register])
        self._control(f"b{condition} {label}")

    def load_word(self, register: str, pointer: str, offset: int) -> None:
        text = f"ldr {self.word(register)}, [{pointer}, #{offset}]"
        self.emit(text, "scalar load", [register], [pointer])

    def store_word(self, register: str, pointer: str) -> None:
        self.emit(f"str {self.word(register)}, [{pointer}]", "store", reads=[register, pointer])

    def add(self, target: str, source: str, number: int) -> None:
        if not number and target == source:
            return
        name, operand, reads = "add" if number >= 0 else "sub", f"#{abs(number)}", [source]
        if not self._is_immediate(abs(number)):
            self.set(self.scratch, abs(number))
            operand, reads = self.scratch, [source, self.scratch]
        self.emit(f"{name} {target}, {source}, {operand}", "scalar", [target], reads)

    def load_pixels(
        self, vector: int, pointer: str, gaps: Sequence[int], step: str, ahead: int
    ) -> None:
        """Eight bytes of each of up to `pixels_at_once`, and a prefetch so far `ahead` of each.

        The `gaps` are from the first to any other. The pointer ends a `step` past the last.
        """
        if ahead:
            self.prefetch(pointer, ahead)
        self.load_bytes(vector, pointer, 8, step)

    def emit(
        self,
        text: str,
        kind: str,
        writes: Sequence[int | str] = (),
        reads: Sequence[int | str] = (),
        accumulator: int | str | None = None,
        pointer: str | None = None,
    ) -> None:
        changed = None if accumulator is None else str(accumulator)
        names = tuple(map(str, writes)), tuple(map(str, reads))
        self._block.append(Instruction(text, kind, *names, changed, pointer))

    def _end_block(self) -> None:
        self._lines += scheduled(tuple(self._block), self._pipeline)
        self._block = []

    def _control(self, text: str) -> None:
        self._end_block()
        self._lines.append(text)

    @property
    @abstractmethod
    def clobbers(self) -> list[str]: ...

    @abstractmethod
    def word(self, register: str) -> str:
        """Its lower 32 bits."""

    @abstractmethod
    def _is_immediate(self, number: int) -> bool: ...

    @abstractmethod
    def set(self, register: str, number: int) -> None:
        """To a number that is not negative."""

    @abstractmethod
    def prefetch(self, pointer: str, distance: int) -> None: ...

    @abstractmethod
    def load(self, vector: int, pointer: str, bits: int, inverts_upper: bool = False) -> None:
        """Sixteen bytes. Every load and store moves its pointer past them, or by a `step`."""

    @abstractmethod
    def load_bytes(self, vector: int, pointer: str, count: int, step: str | None = None) -> None:
        """Fills the lower half with eight bytes, or its first word with four."""

    @abstractmethod
    def load_repeated(self, vector: int, pointer: str) -> None:
        """One int32, into every lane."""

    @abstractmethod
    def store(
        self, vector: int, pointer: str, bits: int, size: int = 16, step: str | None = None
    ) -> None:
        """All of it, or its lower half."""

    @abstractmethod
    def store_bytes(
        self, vector: int, first: int, count: int, pointer: str, step: str | None, spare: int
    ) -> None:
        """One, two or four of them."""

    @abstractmethod
    def fill(self, vector: int, bits: int, number: int) -> None:
        """Bytes with anything, or halfwords with -256 to 255."""

    @abstractmethod
    def move(self, target: int, source: int) -> None: ...

    @abstractmethod
    def swap_neighbours(self, target: int, source: int, bits: int) -> None: ...

    @abstractmethod
    def spread(self, vector: int, count: int, spare: int) -> None:
        """Repeats half of its `count` bytes in its lower half, and the rest, inverted, above."""

    @abstractmethod
    def lanewise(
        self, name: str, bits: int, target: int, first: int, second: int, size: int = 16
    ) -> None:
        """By AArch64's name."""

    @abstractmethod
    def multiply_long(
        self, name: str, bits: int, target: int, first: int, second: int, half: int
    ) -> None:
        """SMULL, SMLAL or SMLSL, of that half of each."""

    @abstractmethod
    def subtract_long(
        self, target: int, first: int, second: int, half: int, is_signed: bool
    ) -> None:
        """Of the bytes in that half of each."""

    @abstractmethod
    def add_pairs(self, target: int, source: int) -> None:
        """Each word gains two neighbouring halfwords."""

    @abstractmethod
    def lower_negatives(self, vector: int) -> None:
        """Takes 1 from each word that is negative."""

    @abstractmethod
    def narrow(self, bits: int, target: int, half: int, source: int, is_signed: bool) -> None:
        """Saturates signed elements into that half. The lower must be written first."""
