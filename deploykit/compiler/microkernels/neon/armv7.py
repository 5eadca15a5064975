"""ARMv7's spelling. Each half of a vector is a register of its own."""

from deploykit.compiler.microkernels.neon.assembler import UPPER, Assembler
from deploykit.compiler.microkernels.neon.scheduling import CORTEX_A9

_NAMES = {
    "add": "vadd.i",
    "sqadd": "vqadd.s",
    "smin": "vmin.s",
    "smax": "vmax.s",
    "umin": "vmin.u",
    "umax": "vmax.u",
    "srshl": "vrshl.s",
    "sqdmulh": "vqdmulh.s",
    "sqrdmulh": "vqrdmulh.s",
    "mls": "vmls.i",
}


def _d(vector: int, half: int = 0) -> str:
    return f"d{2 * vector + half}"


def _list(vector: int, size: int) -> str:
    return f"{{{_d(vector)}, {_d(vector, UPPER)}}}" if size == 16 else f"{{{_d(vector)}}}"


class ArmV7(Assembler):
    registers = 16
    scratch = "r12"

    def __init__(self, core: str, is_big_endian: bool) -> None:
        super().__init__(CORTEX_A9, is_big_endian)
        self.line_bytes = 32 if core in ("cortex-a5", "cortex-a9") else 64

    @property
    def clobbers(self) -> list[str]:
        return [*(f"q{number}" for number in range(self.registers)), self.scratch]

    def word(self, register: str) -> str:
        return register

    def _is_immediate(self, number: int) -> bool:
        """A byte, moved by an even number of bits."""
        return any(number & ~(0xFF << shift) == 0 for shift in range(0, 24, 2))

    def set(self, register: str, number: int) -> None:
        high, low = divmod(number, 2**16)
        self.emit(f"movw {register}, #{low}", "scalar", [register])
        if high:
            self.emit(f"movt {register}, #{high}", "scalar", accumulator=register)

    def prefetch(self, pointer: str, distance: int) -> None:
        self.emit(f"pld [{pointer}, #{distance}]", "scalar load", reads=[pointer])

    def load(self, vector: int, pointer: str, bits: int, inverts_upper: bool = False) -> None:
        self._load(f"vld1.{bits} {_list(vector, 16)}", "load", vector, pointer)
        if inverts_upper:
            self.emit(f"vmvn {_d(vector, UPPER)}, {_d(vector, UPPER)}", "half", [vector], [vector])

    def load_bytes(self, vector: int, pointer: str, count: int, step: str | None = None) -> None:
        text = f"vld1.8 {_list(vector, 8)}" if count == 8 else f"vld1.32 {{{_d(vector)}[]}}"
        self._load(text, "half load", vector, pointer, step)
        if count == 4 and self._is_big_endian:
            self.emit(f"vrev32.8 {_d(vector)}, {_d(vector)}", "half", [vector], [vector])

    def load_repeated(self, vector: int, pointer: str) -> None:
        self._load(f"vld1.32 {{{_d(vector)}[], {_d(vector, UPPER)}[]}}", "load", vector, pointer)

    def _load(
        self, text: str, kind: str, vector: int, pointer: str, step: str | None = None
    ) -> None:
        text += f", [{pointer}], {step}" if step else f", [{pointer}]!"
        self.emit(text, kind, [vector], [step] if step else [], pointer=pointer)

    def store(
        self, vector: int, pointer: str, bits: int, size: int = 16, step: str | None = None
    ) -> None:
        self._store(f"vst1.{bits} {_list(vector, size)}", vector, pointer, step)

    def store_bytes(
        self, vector: int, first: int, count: int, pointer: str, step: str | None, spare: int
    ) -> None:
        half, within = divmod(first, 8)
        if self._is_big_endian and count > 1:
            text = f"vrev{8 * count}.8 {_d(spare, half)}, {_d(vector, half)}"
            self.emit(text, "half", [spare], [vector])
            vector = spare
        text = f"vst1.{8 * count} {{{_d(vector, half)}[{within // count}]}}"
        self._store(text, vector, pointer, step)

    def _store(self, text: str, vector: int, pointer: str, step: str | None) -> None:
        text += f", [{pointer}], {step}" if step else f", [{pointer}]!"
        self.emit(text, "store", reads=[vector, step] if step else [vector], pointer=pointer)

    def fill(self, vector: int, bits: int, number: int) -> None:
        name, byte = ("vmvn", ~number) if bits > 8 and number < 0 else ("vmov", number & 0xFF)
        self.emit(f"{name}.i{bits} q{vector}, #{byte}", "vector", [vector])

    def move(self, target: int, source: int) -> None:
        self.emit(f"vmov q{target}, q{source}", "vector", [target], [source])

    def swap_neighbours(self, target: int, source: int, bits: int) -> None:
        self.emit(f"vrev{2 * bits}.{bits} q{target}, q{source}", "vector", [target], [source])

    def spread(self, vector: int, count: int, spare: int) -> None:
        lower, upper = _d(vector), _d(vector, UPPER)
        self.emit(f"vdup.{4 * count} {upper}, {lower}[1]", "half", [vector], [vector])
        self.emit(f"vdup.{4 * count} {lower}, {lower}[0]", "half", [vector], [vector])
        self.emit(f"vmvn {upper}, {upper}", "half", [vector], [vector])

    def lanewise(
        self, name: str, bits: int, target: int, first: int, second: int, size: int = 16
    ) -> None:
        operands = (f"q{each}" if size == 16 else _d(each) for each in (target, first, second))
        kind = "multiply words" if name in ("sqdmulh", "sqrdmulh", "mls") else "vector"
        text = f"{_NAMES[name]}{bits} {', '.join(operands)}"
        self.emit(text, kind, [target], [first, second], target if name == "mls" else None)

    def multiply_long(
        self, name: str, bits: int, target: int, first: int, second: int, half: int
    ) -> None:
        text = f"v{name[1:]}.s{bits} q{target}, {_d(first, half)}, {_d(second, half)}"
        self.emit(text, "multiply", [target], [first, second], None if name == "smull" else target)

    def subtract_long(
        self, target: int, first: int, second: int, half: int, is_signed: bool
    ) -> None:
        text = (
            f"vsubl.{'s' if is_signed else 'u'}8 q{target}, {_d(first, half)}, {_d(second, half)}"
        )
        self.emit(text, "widen", [target], [first, second])

    def add_pairs(self, target: int, source: int) -> None:
        self.emit(f"vpadal.s16 q{target}, q{source}", "accumulate", [], [source], target)

    def lower_negatives(self, vector: int) -> None:
        self.emit(f"vsra.s32 q{vector}, q{vector}, #31", "accumulate", [vector], [vector])

    def narrow(self, bits: int, target: int, half: int, source: int, is_signed: bool) -> None:
        text = f"vqmov{'' if is_signed else 'u'}n.s{2 * bits} {_d(target, half)}, q{source}"
        self.emit(text, "narrow", [target], [source], target if half else None)
