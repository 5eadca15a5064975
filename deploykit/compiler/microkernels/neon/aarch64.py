"""AArch64's spelling."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from deploykit.compiler.microkernels.neon.assembler import Assembler
from deploykit.compiler.microkernels.neon.scheduling import (
    CORTEX_A53,
    CORTEX_A55,
    OUT_OF_ORDER,
    Instruction,
)

_ELEMENTS = {8: "b", 16: "h", 32: "s", 64: "d"}
_PIPELINES = {"cortex-a53": CORTEX_A53, "cortex-a55": CORTEX_A55}
_UPPER_HALVES = ("x9", "x10", "x11", "x12")
_KINDS = {"sqadd": "widen", **dict.fromkeys(("sqdmulh", "sqrdmulh", "mls"), "multiply words")}


def _v(vector: int, bits: int, size: int = 16) -> str:
    return f"v{vector}.{8 * size // bits}{_ELEMENTS[bits]}"


class _Insert(NamedTuple):
    vector: int
    source: str

    @property
    def text(self) -> str:
        return f"ins v{self.vector}.d[1], {self.source}"


class AArch64(Assembler):
    registers = 32
    scratch = "x8"

    def __init__(self, core: str, is_big_endian: bool) -> None:
        super().__init__(_PIPELINES.get(core, OUT_OF_ORDER), is_big_endian)
        self._upper_halves = itertools.cycle(_UPPER_HALVES)
        self._waiting: _Insert | None = None
        self._lags: dict[str, int] = {}
        self._reserved = [self.scratch, *_UPPER_HALVES]
        self.pixels_at_once = 2 if self._pipeline is CORTEX_A53 else 1

    @property
    def clobbers(self) -> list[str]:
        return [*(f"v{number}" for number in range(self.registers)), *self._reserved]

    def reserve(self, registers: Sequence[str]) -> None:
        """General ones, for a template's own use."""
        self._reserved += registers

    def add(self, target: str, source: str, number: int) -> None:
        """It needs no `scratch` below 16 MB."""
        high, low = divmod(abs(number), 2**12)
        if 0 < high < 2**12:
            text = f"{'add' if number > 0 else 'sub'} {target}, {source}, #{high}, lsl #12"
            self.emit(text, "scalar", [target], [source])
            source, number = target, low if number > 0 else -low
        super().add(target, source, number)

    def word(self, register: str) -> str:
        return re.sub(r"^x", "w", register).replace("%[", "%w[")

    def _is_immediate(self, number: int) -> bool:
        return number < 2**12

    def set(self, register: str, number: int) -> None:
        high, low = divmod(number, 2**16)
        self.emit(f"mov {register}, #{low}", "scalar", [register])
        if high:
            self.emit(f"movk {register}, #{high}, lsl #16", "scalar", accumulator=register)

    def prefetch(self, pointer: str, distance: int) -> None:
        lag = self._lags.pop(pointer, 0)
        text = f"prfm pldl1keep, [{pointer}, #{(lag + distance) & -8}]"
        self.emit(text, "scalar load", reads=[pointer])
        if lag:
            self._lags[pointer] = lag

    def load(self, vector: int, pointer: str, bits: int, inverts_upper: bool = False) -> None:
        """A core that issues in order takes it in halves, the upper through a general register."""
        if self._pipeline is OUT_OF_ORDER and not inverts_upper:
            self._load_whole(vector, pointer, bits)
            return
        upper = self._load_upper(pointer, 8, bits)
        if inverts_upper:
            self.emit(f"mvn {upper}, {upper}", "scalar", [upper], [upper])
        if self._is_big_endian:
            self._join(vector, f"ld1 {{{_v(vector, bits, 8)}}}, [{pointer}], #8", pointer, upper)
            self.add(pointer, pointer, 8)
        else:
            self._join(vector, f"ldr d{vector}, [{pointer}], #16", pointer, upper)

    def _load_whole(self, vector: int, pointer: str, bits: int) -> None:
        """Loads that each moved the pointer would wait for one another, so it lags if it can."""
        if self._is_big_endian:
            text = f"ld1 {{{_v(vector, bits)}}}, [{pointer}], #16"
            self.emit(text, "load", [vector], pointer=pointer)
            return
        lag = self._lags.pop(pointer, 0)
        self.emit(f"ldr q{vector}, [{pointer}, #{lag}]", "load", [vector], [pointer])
        self._lags[pointer] = lag + 16

    def _catch_up(self, pointer: str) -> None:
        self.add(pointer, pointer, self._lags.pop(pointer))

    def load_pixels(
        self, vector: int, pointer: str, gaps: Sequence[int], step: str, ahead: int
    ) -> None:
        if not gaps:
            super().load_pixels(vector, pointer, gaps, step, ahead)
            return
        (gap,) = gaps
        self.add(self.scratch, pointer, gap)
        for each in (pointer, self.scratch) if ahead else ():
            self.prefetch(each, ahead)
        upper = self._load_upper(self.scratch, 0, 8)
        self._join(vector, f"ld1 {{v{vector}.8b}}, [{pointer}], #8", pointer, upper)
        self.emit(
            f"add {pointer}, {self.scratch}, {step}", "scalar", [pointer], [self.scratch, step]
        )

    def _load_upper(self, pointer: str, offset: int, bits: int) -> str:
        upper = next(self._upper_halves)
        self.emit(f"ldr {upper}, [{pointer}, #{offset}]", "scalar load", [upper], [pointer])
        if self._is_big_endian:
            self._as_lanes(upper, bits)
        return upper

    def _join(self, vector: int, lower: str, pointer: str, upper: str) -> None:
        """`lower` loads that half. On the A53 an insert is free only beside such a load, so there
        it waits for the next."""
        if self._waiting and self._waiting.vector == vector:
            self._insert()
        earlier, self._waiting = self._waiting, None
        if earlier:
            text, kind = f"{lower}\n{earlier.text}", "load and insert"
            self.emit(text, kind, [vector], [earlier.source], earlier.vector, pointer)
        else:
            self.emit(lower, "half load", [vector], pointer=pointer)
        self._waiting = _Insert(vector, upper)
        if self._pipeline is not CORTEX_A53:
            self._insert()

    def _as_lanes(self, register: str, bits: int) -> None:
        """A big-endian load has put the first element at the top."""
        texts = {8: ["rev {0}, {0}"], 16: ["rev {0}, {0}", "rev16 {0}, {0}"]}
        for text in texts.get(bits, ["ror {0}, {0}, #32"]):
            self.emit(text.format(register), "scalar", [register], [register])

    def _insert(self) -> None:
        if self._waiting:
            (vector, source), text = self._waiting, self._waiting.text
            self._block.append(Instruction(text, "insert", (), (source,), str(vector)))
            self._waiting = None

    def emit(
        self,
        text: str,
        kind: str,
        writes: Sequence[int | str] = (),
        reads: Sequence[int | str] = (),
        accumulator: int | str | None = None,
        pointer: str | None = None,
    ) -> None:
        if self._waiting and self._waiting.vector in (*writes, *reads, accumulator):
            self._insert()
        for lagging in list(self._lags):
            if lagging in (*reads, accumulator, pointer):
                self._catch_up(lagging)
            elif lagging in writes:
                del self._lags[lagging]
        super().emit(text, kind, writes, reads, accumulator, pointer)

    def _end_block(self) -> None:
        self._insert()
        for lagging in list(self._lags):
            self._catch_up(lagging)
        super()._end_block()

    def load_bytes(self, vector: int, pointer: str, count: int, step: str | None = None) -> None:
        target = f"ld1 {{v{vector}.8b}}" if count == 8 else f"ldr s{vector}"
        text = f"{target}, [{pointer}], {step or f'#{count}'}"
        self.emit(text, "half load", [vector], [step] if step else [], pointer=pointer)
        if count == 4 and self._is_big_endian:
            self.emit(f"rev32 v{vector}.8b, v{vector}.8b", "half", [vector], [vector])

    def load_repeated(self, vector: int, pointer: str) -> None:
        self.emit(f"ld1r {{v{vector}.4s}}, [{pointer}], #4", "half load", [vector], pointer=pointer)

    def store(
        self, vector: int, pointer: str, bits: int, size: int = 16, step: str | None = None
    ) -> None:
        self._store(f"{{{_v(vector, bits, size)}}}", vector, pointer, size, step)

    def store_bytes(
        self, vector: int, first: int, count: int, pointer: str, step: str | None, spare: int
    ) -> None:
        if self._is_big_endian and count > 1:
            self.emit(f"rev{8 * count} v{spare}.16b, v{vector}.16b", "vector", [spare], [vector])
            vector = spare
        lane = f"{{v{vector}.{_ELEMENTS[8 * count]}}}[{first // count}]"
        self._store(lane, vector, pointer, count, step)

    def _store(self, operand: str, vector: int, pointer: str, size: int, step: str | None) -> None:
        text = f"st1 {operand}, [{pointer}], {step or f'#{size}'}"
        self.emit(text, "store", reads=[vector, step] if step else [vector], pointer=pointer)

    def fill(self, vector: int, bits: int, number: int) -> None:
        name, byte = ("mvni", ~number) if bits > 8 and number < 0 else ("movi", number & 0xFF)
        self.emit(f"{name} {_v(vector, bits)}, #{byte}", "vector", [vector])

    def move(self, target: int, source: int) -> None:
        self.emit(f"mov v{target}.16b, v{source}.16b", "vector", [target], [source])

    def swap_neighbours(self, target: int, source: int, bits: int) -> None:
        text = f"rev{2 * bits} {_v(target, bits)}, {_v(source, bits)}"
        self.emit(text, "vector", [target], [source])

    def spread(self, vector: int, count: int, spare: int) -> None:
        bits = 4 * count
        for target, lane in ((spare, 1), (vector, 0)):
            text = f"dup {_v(target, bits, 8)}, v{vector}.{_ELEMENTS[bits]}[{lane}]"
            self.emit(text, "half", [target], [vector])
        self.emit(f"mvn v{spare}.8b, v{spare}.8b", "half", [spare], [spare])
        self.emit(f"ins v{vector}.d[1], v{spare}.d[0]", "half", [vector], [vector, spare])

    def lanewise(
        self, name: str, bits: int, target: int, first: int, second: int, size: int = 16
    ) -> None:
        text = f"{name} " + ", ".join(_v(each, bits, size) for each in (target, first, second))
        kind = _KINDS.get(name, "vector" if size == 16 else "half")
        self.emit(text, kind, [target], [first, second], target if name == "mls" else None)

    def multiply_long(
        self, name: str, bits: int, target: int, first: int, second: int, half: int
    ) -> None:
        factors = ", ".join(_v(each, bits, 8 + 8 * half) for each in (first, second))
        text = f"{name}{'2' if half else ''} {_v(target, 2 * bits)}, {factors}"
        self.emit(text, "multiply", [target], [first, second], None if name == "smull" else target)

    def dot(self, target: int, weights: int, activations: int, lane: int) -> None:
        text = f"sdot v{target}.4s, v{weights}.16b, v{activations}.4b[{lane}]"
        self.emit(text, "multiply", reads=[weights, activations], accumulator=target)

    def subtract_long(
        self, target: int, first: int, second: int, half: int, is_signed: bool
    ) -> None:
        name = ("ssubl" if is_signed else "usubl") + ("2" if half else "")
        terms = ", ".join(_v(each, 8, 8 + 8 * half) for each in (first, second))
        self.emit(f"{name} v{target}.8h, {terms}", "widen", [target], [first, second])

    def add_pairs(self, target: int, source: int) -> None:
        self.emit(f"sadalp v{target}.4s, v{source}.8h", "accumulate", [], [source], target)

    def lower_negatives(self, vector: int) -> None:
        self.emit(f"ssra v{vector}.4s, v{vector}.4s, #31", "accumulate", [vector], [vector])

    def narrow(self, bits: int, target: int, half: int, source: int, is_signed: bool) -> None:
        name = ("sqxtn" if is_signed else "sqxtun") + ("2" if half else "")
        text = f"{name} {_v(target, bits, 8 + 8 * half)}, {_v(source, 2 * bits)}"
        self.emit(text, "narrow", [target], [source], target if half else None)
