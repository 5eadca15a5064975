"""How each family of ARM cores spells a tile's inner loop, and what may issue beside what."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from deploykit.compiler.target import Cpu

VECTOR_BYTES = 16
ROW_BYTES = 8
"""So much of a row is loaded at once."""


class Load(NamedTuple):
    """Fills a register, or half of one. Times count multiply-adds from the start of a run."""

    register: int
    pointers: Sequence[str]
    """Each is moved past what it gave. Two give half of the register each, and none zeros."""
    size: int
    """Bytes from each pointer."""
    earliest: int
    """The register is in use until then."""
    latest: int
    step: str | None = None
    """A register by which the pointer is moved instead."""
    ahead: int = 0
    """The distance of a prefetch that goes with it."""


class Slot(NamedTuple):
    """What issues between two multiply-adds."""

    lines: Sequence[str]
    earliest: int
    latest: int


@dataclass(frozen=True)
class Instructions:
    """AArch64's, for cores that reorder loads themselves. They suit either byte order."""

    dtype: str

    registers: ClassVar[int] = 32
    most_rows: ClassVar[int] = 10
    rows_per_register: ClassVar[int] = 1
    lead: ClassVar[int] = 4
    """Multiply-adds that hide the latency of a load."""
    in_flight: ClassVar[int] = 8
    """Multiply-adds from one to the next into the same register, if that is not to wait."""
    load_cost: ClassVar[float] = 0.3
    """Of 16 bytes, in multiply-adds."""
    follows_rows: ClassVar[bool] = True
    """Whether the core's own prefetcher follows as many streams as a tile has rows."""
    line_bytes: ClassVar[int] = 64
    furthest_prefetch: ClassVar[int] = 32760
    temporary: ClassVar[str] = "x9"
    word: ClassVar[str] = "int64"

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def row_registers(self, mr: int) -> int:
        return -(-mr // self.rows_per_register)

    def vectors_for_rows(self, mr: int) -> int:
        """How many of the whole registers those take up."""
        return self.row_registers(mr)

    def fits(self, mr: int, vectors: int) -> bool:
        """Beside the tile are the rows' inputs, and the weights of two steps."""
        needed = self.vectors_for_rows(mr) + 2 * vectors + mr * vectors
        return mr <= self.most_rows and needed <= self.registers

    def name(self, register: int) -> str:
        return f"v{register}"

    def zero(self, register: int) -> str:
        # Half the width clears it all, and pairs with a load.
        return f"movi v{register}.2s, #0"

    def multiply_add(self, total: int, weights: int, row: int, element: int) -> str:
        whole, (register, half) = self._lanes(VECTOR_BYTES), divmod(row, self.rows_per_register)
        lane = half * ROW_BYTES // self.itemsize + element
        return f"fmla v{total}.{whole}, v{weights}.{whole}, v{register}.{whole[-1]}[{lane}]"

    def lanewise(self, total: int, first: int, second: int, adds: bool) -> str:
        registers = (f"v{each}.{self._lanes(VECTOR_BYTES)}" for each in (total, first, second))
        return f"{'fmla' if adds else 'fmul'} {', '.join(registers)}"

    def slots(self, loads: Sequence[Load]) -> list[Slot]:
        slots = []
        for load in loads:
            lines = self._load(load) if load.pointers else [self.zero(load.register)]
            slots += [Slot([x], load.earliest, load.latest) for x in self._ahead(load) + lines]
        return slots

    def _ahead(self, load: Load) -> list[str]:
        return [self.prefetch(load.pointers[0], load.ahead)] if load.ahead else []

    def _load(self, load: Load) -> list[str]:
        lanes = self._lanes(load.size)
        target = f"{{v{load.register}.{lanes}}}"
        if load.size == self.itemsize:
            target = f"{{v{load.register}.{lanes[-1]}}}[0]"
        return [f"ld1 {target}, [{load.pointers[0]}], {load.step or f'#{load.size}'}"]

    def _lanes(self, size: int) -> str:
        return f"{size // self.itemsize}{'h' if self.itemsize == 2 else 's'}"

    def prefetch(self, pointer: str, distance: int, level: int = 1) -> str:
        return f"prfm pldl{level}keep, [{pointer}, #{distance}]"

    def set(self, register: str, number: int) -> list[str]:
        high, low = divmod(number, 2**16)
        lines = [f"mov {register}, #{low}"]
        return [*lines, f"movk {register}, #{high}, lsl #16"] if high else lines


class _CortexA55(Instructions):
    """Only loads of 64 bits, and inserts, issue beside a multiply-add."""

    lead = 6
    follows_rows = False

    def _load(self, load: Load) -> list[str]:
        if load.size < VECTOR_BYTES:
            return super()._load(load)
        (pointer,) = load.pointers
        return [
            f"ldr {self.temporary}, [{pointer}, #8]",
            f"ld1 {{v{load.register}.2s}}, [{pointer}], {load.step}"
            if load.step
            else f"ldr d{load.register}, [{pointer}], #16",
            f"ins v{load.register}.d[1], {self.temporary}",
        ]


class _CortexA53(Instructions):
    """Only an integer load issues beside a multiply-add. One half of a register goes that way.

    It is inserted in the cycle that loads the other half of the next, so 16 bytes cost one cycle.
    """

    rows_per_register = 2
    follows_rows = False
    lead = 2
    load_cost = 1.0

    def slots(self, loads: Sequence[Load]) -> list[Slot]:
        slots: list[Slot] = []
        insert: Slot | None = None
        for load in loads:
            low, *high = self._halves(load)
            # The insert comes two slots later.
            latest = max(load.earliest, load.latest - 2)
            first = Slot([low], load.earliest, latest)
            if insert and load.earliest <= insert.latest:
                first = Slot([low, *insert.lines], load.earliest, min(latest, insert.latest))
            elif insert:
                slots.append(insert)
            slots.append(first)
            insert = None
            if high:
                slots += [Slot([line], load.earliest, latest + 1) for line in high]
                line = f"ins v{load.register}.d[1], {self.temporary}"
                insert = Slot([line], load.earliest, load.latest)
        return [*slots, insert] if insert else slots

    def _halves(self, load: Load) -> list[str]:
        """The line that fills the low half, and then any others."""
        if not load.pointers:
            return [self.zero(load.register)]
        if load.step:
            (pointer,) = load.pointers
            halves = f"ldr d{load.register}, [{pointer}]", f"ldr x9, [{pointer}, #8]"
            return [*halves, *self._ahead(load), f"add {pointer}, {pointer}, {load.step}"]
        pointers = list(load.pointers) * 2 if load.size == VECTOR_BYTES else load.pointers
        size = min(load.size, ROW_BYTES)
        targets = (f"d{load.register}", "x9") if size == ROW_BYTES else (f"s{load.register}", "w9")
        return [f"ldr {t}, [{p}], #{size}" for t, p in zip(targets, pointers, strict=False)]


class _Armv7(Instructions):
    """Nothing of NEON's pairs, so loads only have to come early enough. A row has a D register."""

    registers = 16
    most_rows = 5
    lead = 2
    in_flight = 4
    load_cost = 1.0
    follows_rows = False
    line_bytes = 32
    furthest_prefetch = 4095
    temporary = "r12"
    word = "int32"

    def vectors_for_rows(self, mr: int) -> int:
        return -(-mr // 2)

    def name(self, register: int) -> str:
        return f"q{register}"

    def zero(self, register: int) -> str:
        return f"vmov.i32 q{register}, #0"

    def multiply_add(self, total: int, weights: int, row: int, element: int) -> str:
        return f"vmla.f32 q{total}, q{weights}, d{row}[{element}]"

    def _load(self, load: Load) -> list[str]:
        number = load.register
        targets = {4: f"d{number}[0]", 8: f"d{number}", 16: f"d{2 * number}, d{2 * number + 1}"}
        onward = f", {load.step}" if load.step else "!"
        return [f"vld1.32 {{{targets[load.size]}}}, [{load.pointers[0]}]{onward}"]

    def lanewise(self, total: int, first: int, second: int, adds: bool) -> str:
        return f"{'vmla' if adds else 'vmul'}.f32 q{total}, q{first}, q{second}"

    def prefetch(self, pointer: str, distance: int, level: int = 1) -> str:
        return f"pld [{pointer}, #{distance}]"

    def set(self, register: str, number: int) -> list[str]:
        high, low = divmod(number, 2**16)
        lines = [f"movw {register}, #{low}"]
        return [*lines, f"movt {register}, #{high}"] if high else lines


class _CortexA7(_Armv7):
    load_cost = 0.5
    line_bytes = 64


def instructions_for(cpu: Cpu, dtype: str) -> Instructions | None:
    """None where LLVM writes the loop."""
    if not cpu.vector_bits or not cpu.computes(dtype):
        return None
    if cpu.architecture in ("arm", "armeb"):
        return _CortexA7(dtype) if cpu.core == "cortex-a7" else _Armv7(dtype)
    if cpu.architecture == "aarch64" and cpu.core == "cortex-a55":
        return _CortexA55(dtype)
    if cpu.architecture == "aarch64" and cpu.core == "cortex-a53" and dtype == "float32":
        return _CortexA53(dtype)
    return Instructions(dtype) if cpu.architecture in ("aarch64", "aarch64_be") else None
