"""The product of int16 in assembly, with each load placed where an in-order core loses least.

A loop takes the addresses `inputs`, `filters` and `sums`, in the layouts of `products.py`, and a
register `count`. It is written in chunks of eight channels: the first, a loop, and the last. The
first starts the sums. The last loads nothing past its operands, and stores the sums.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

from deploykit.compiler.target import Cpu

_CHUNK = 8
# In bytes. The filters may come from memory, and the inputs from the second-level cache.
_FILTERS_AHEAD, _INPUTS_AHEAD = 512, 256


@dataclass(frozen=True)
class _Tile:
    mr: int
    nr: int
    accumulates: bool

    @property
    def vectors(self) -> int:
        return self.nr // 4

    def instruction(self, starts_sums: bool) -> str:
        return "mull" if starts_sums and not self.accumulates else "mlal"


class Loop(ABC):
    shapes: ClassVar[tuple[tuple[int, int], ...]]
    """For each number of registers in a row of the tile, the most rows."""
    _clobbers: ClassVar[tuple[str, ...]]
    _count: ClassVar[str]

    def text(
        self, mr: int, nr: int, depth: int, accumulates: bool
    ) -> tuple[list[str], tuple[str, ...]]:
        """The lines, and the registers that they change."""
        tile, chunks = _Tile(mr, nr, accumulates), depth // _CHUNK
        lines = [*self._start(tile), *self._chunk(tile, is_first=True, is_last=chunks == 1)]
        if chunks > 2:
            middle = self._chunk(tile, is_first=False, is_last=False)
            lines.insert(0, f"mov {self._count}, #{chunks - 2}")
            count_down = f"subs {self._count}, {self._count}, #1"
            lines += ["1:", *middle[:-2], count_down, *middle[-2:], "bne 1b"]
        if chunks > 1:
            lines += self._chunk(tile, is_first=False, is_last=True)
        return lines, self._clobbers

    @abstractmethod
    def _start(self, tile: _Tile) -> list[str]: ...

    @abstractmethod
    def _chunk(self, tile: _Tile, is_first: bool, is_last: bool) -> list[str]: ...


def loop_for(cpu: Cpu) -> Loop:
    if cpu.architecture.startswith("aarch64"):
        return Armv8Loop(is_big_endian=cpu.architecture == "aarch64_be")
    return Armv7Loop(line_bytes=32 if cpu.core in ("cortex-a9", "cortex-a5") else 64)


@dataclass(frozen=True)
class _Load:
    """Of a register, as two halves. The second may be absent."""

    register: int
    operand: str
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class Armv8Loop(Loop):
    """On a Cortex-A53, no vector load pairs with a multiply, but an integer load does.

    So half of a register comes through x17, and is inserted while the next register's other half is
    loaded. A register of inputs holds four channels of two rows. Those of the filters are a
    ring of four, with eight columns each.

    On a big-endian core, each load of a half reverses its four lanes. For the inputs, the lane's
    number undoes that. For the filters, storing the sums as whole registers does.
    """

    shapes = ((2, 8), (4, 5), (6, 4))
    _clobbers = ("x17", *(f"v{number}" for number in range(32)))
    _count = "%w[count]"
    is_big_endian: bool

    @staticmethod
    def _pairs(tile: _Tile) -> int:
        return (tile.mr + 1) // 2

    def _filters(self, tile: _Tile, number: int) -> _Load:
        register = 2 * self._pairs(tile) + number % 4
        return _Load(register, "filters", (16 * number, 16 * number + 8))

    def _inputs(self, tile: _Tile, half: int, pair: int) -> _Load:
        """`half` is 0 or 1 for this chunk, and 2 for the start of the next."""
        rows = range(2 * pair, min(2 * pair + 2, tile.mr))
        offsets = tuple(16 * (half // 2 * tile.mr + row) + 8 * (half % 2) for row in rows)
        return _Load(half % 2 * self._pairs(tile) + pair, "inputs", offsets)

    @staticmethod
    def _sum(tile: _Tile, row: int, vector: int) -> int:
        return 31 - row * tile.vectors - vector

    def _start(self, tile: _Tile) -> list[str]:
        """It ends as a chunk does, with the upper half of the second filters still in x17."""
        lines: list[str] = []
        pending: list[str] = []
        inputs = [self._inputs(tile, 0, pair) for pair in range(self._pairs(tile))]
        for each in (self._filters(tile, 0), *inputs, self._filters(tile, 1)):
            lower, upper, insertion = self._halves(each)
            lines += [lower, *pending, *upper]
            pending = insertion
        for number in range(tile.mr * tile.vectors * tile.accumulates):
            lines.append(f"ldr q{31 - number}, [%[sums], #{16 * number}]")
        return lines

    @staticmethod
    def _halves(each: _Load) -> tuple[str, list[str], list[str]]:
        """The load of the lower half, that of any upper one, and its insertion."""
        lower, *upper = (f"[%[{each.operand}], #{offset}]" for offset in each.offsets)
        return (
            f"ldr d{each.register}, {lower}",
            [f"ldr x17, {place}" for place in upper],
            [f"mov v{each.register}.d[1], x17" for _ in upper],
        )

    def _chunk(self, tile: _Tile, is_first: bool, is_last: bool) -> list[str]:
        multiplies, stores = self._multiplies(tile, is_first)
        loads = self._loads(tile, is_last)
        lines = []
        pending = self._halves(self._filters(tile, 1))[2]
        urgent: list[str] = []
        spare = self._prefetches(tile, is_last)
        for position, multiply in enumerate(multiplies):
            if position in loads:
                lower, upper, insertion = self._halves(loads[position])
                lines += [*urgent, lower, *pending]
                urgent, pending = upper, insertion
            elif is_last and position == max(loads) + 2:
                lines += pending
            lines.append(multiply)
            # One integer instruction or store pairs with each multiply.
            if urgent:
                lines.append(urgent.pop())
            elif is_last and stores and position >= stores[0][0]:
                lines.append(stores.pop(0)[1])
            elif spare:
                lines.append(spare.pop(0))
        lines += [*urgent, *spare]
        if is_last:
            return lines + [store for _, store in stores]
        lines.insert(-1, f"add %[inputs], %[inputs], #{16 * tile.mr}")
        return [*lines, f"add %[filters], %[filters], #{16 * tile.nr}"]

    def _multiplies(self, tile: _Tile, is_first: bool) -> tuple[list[str], list[tuple[int, str]]]:
        """With them, the store of each sum, and the multiply after which it need not wait."""
        multiplies, stores = [], []
        for number in range(tile.nr):
            k, eight = divmod(number, tile.nr // 8)
            filters = self._filters(tile, number).register
            name = "s" + tile.instruction(is_first and k == 0)
            for row in range(tile.mr):
                inputs = self._inputs(tile, k // 4, row // 2).register
                lane = 4 * (row % 2) + (3 - k % 4 if self.is_big_endian else k % 4)
                for half, (suffix, lanes) in enumerate((("", "4h"), ("2", "8h"))):
                    total = self._sum(tile, row, 2 * eight + half)
                    operands = f"v{total}.4s, v{filters}.{lanes}, v{inputs}.h[{lane}]"
                    multiplies.append(f"{name}{suffix} {operands}")
                    if k == _CHUNK - 1:
                        store = f"str q{total}, [%[sums], #{16 * (31 - total)}]"
                        stores.append((len(multiplies) + 1, store))
        return multiplies, stores

    def _loads(self, tile: _Tile, is_last: bool) -> dict[int, _Load]:
        """By the multiply before which each goes. Filters are loaded two registers ahead."""
        turn, loads = 2 * tile.mr, {}
        for number in range(tile.nr - 2 * is_last):
            loads[number * turn] = self._filters(tile, number + 2)
        for half in range(2 - is_last):
            for pair in range(self._pairs(tile)):
                # Before its turn's filters, whose load is the last of the chunk.
                position = (half * tile.nr // 2 + pair // 2) * turn + 2 * (1 + pair % 2)
                loads[position - (turn == 2)] = self._inputs(tile, half + 1, pair)
        return loads

    @staticmethod
    def _prefetches(tile: _Tile, is_last: bool) -> list[str]:
        streams = [
            ("filters", _FILTERS_AHEAD, 16 * tile.nr),
            ("inputs", _INPUTS_AHEAD, 16 * tile.mr),
        ]
        if is_last:
            streams.append(("sums", 4 * tile.mr * tile.nr, 4 * tile.mr * tile.nr))
        return [
            f"prfm pldl1keep, [%[{operand}], #{ahead + offset}]"
            for operand, ahead, length in streams
            for offset in range(0, length, 64)
        ]


@dataclass(frozen=True)
class Armv7Loop(Loop):
    """q0 to q3 each hold a chunk of one row, q4 to q7 four steps of filters, and the rest sums."""

    shapes = ((2, 4),)
    _clobbers = tuple(f"q{number}" for number in range(16))
    _count = "%[count]"
    line_bytes: int

    @staticmethod
    def _listed(first: int, count: int) -> str:
        """So many whole registers."""
        return f"{{d{2 * first}-d{2 * (first + count) - 1}}}"

    def _load_inputs(self, tile: _Tile, row: int) -> str:
        return f"vld1.16 {self._listed(row, min(2, tile.mr - row))}, [%[inputs]:64]!"

    def _load_filters(self, k: int) -> str:
        return f"vld1.16 {self._listed(4 + k % 4, 2)}, [%[filters]:64]!"

    def _start(self, tile: _Tile) -> list[str]:
        lines = [self._load_filters(0), *(self._load_inputs(tile, r) for r in range(0, tile.mr, 2))]
        if tile.accumulates:
            rows = (self._listed(8 + 2 * row, 2) for row in range(tile.mr))
            lines += [f"vld1.32 {registers}, [%[sums]:64]!" for registers in rows]
            lines.append(f"sub %[sums], %[sums], #{32 * tile.mr}")
        return lines

    def _prefetches(self, operand: str, ahead: int, length: int) -> list[str]:
        return [f"pld [%[{operand}], #{ahead + n}]" for n in range(0, length, self.line_bytes)]

    def _chunk(self, tile: _Tile, is_first: bool, is_last: bool) -> list[str]:
        after: dict[tuple[int, int], list[str]] = defaultdict(list)
        for k in range(0, _CHUNK - 2 * is_last, 2):
            after[k, 0].append(self._load_filters(k + 2))
        for k in range(0, _CHUNK, self.line_bytes // 16):
            after[k, 0].append(f"pld [%[filters], #{_FILTERS_AHEAD}]")
        after[1, 0] += self._prefetches("inputs", _INPUTS_AHEAD, 16 * tile.mr)
        for row in range(0, 0 if is_last else tile.mr, 2):
            after[_CHUNK - 1, min(row + 1, tile.mr - 1)].append(self._load_inputs(tile, row))
        lines = []
        for k in range(_CHUNK):
            name = "v" + tile.instruction(is_first and k == 0)
            for row in range(tile.mr):
                for half in (0, 1):
                    total, filters = 8 + 2 * row + half, 8 + 2 * (k % 4) + half
                    lines.append(f"{name}.s16 q{total}, d{filters}, d{2 * row + k // 4}[{k % 4}]")
                lines += after[k, row]
        for row in range(tile.mr * is_last):
            if 32 * row % self.line_bytes == 0:
                lines.append(f"pld [%[sums], #{32 * tile.mr}]")
            lines.append(f"vst1.32 {self._listed(8 + 2 * row, 2)}, [%[sums]:64]!")
        return lines
