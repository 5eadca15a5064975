"""Which methods each CPU has, and which of them a layer gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from deploykit.compiler.kernels.quantized.layer import Layer
from deploykit.compiler.kernels.quantized.scalar import armv5, depthwise, fields, mips, msa
from deploykit.compiler.kernels.quantized.scalar.method import Method, with_operands
from deploykit.compiler.kernels.quantized.scalar.msa_depthwise import MsaDepthwise
from deploykit.compiler.kernels.quantized.scalar.powerpc import MOST_COLUMNS, PlainColumns
from deploykit.compiler.kernels.quantized.scalar.rescaling import (
    ConditionalRescaling,
    MipsRescaling,
    Rescaling,
)
from deploykit.compiler.kernels.quantized.scalar.upper_halves import UpperHalves
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims
from deploykit.profile.triples import find_architecture

_ARM = ("arm", "armeb")
_MIPS32 = ("mips", "mipsel")
_64_BITS = ("mips64", "powerpc64", "riscv64", "s390x")
_OF_THE_FPU = ("hard-float", "msa")
# To requantize and store one result, and to start a row's.
_STORING, _STARTING = 14, 6
_TYPICAL_BLOCK_ROWS = 48


@dataclass(frozen=True)
class Product:
    """What a method is chosen for."""

    row: MicroKernel
    cpu: Cpu
    rows: int
    depth: int
    columns: int

    @property
    def signed(self) -> MicroKernel:
        """Signed weights, one step at a time."""
        return with_operands(self.row, 1, self.row.lhs, "int8")

    def unsigned(self, kr: int) -> MicroKernel:
        return with_operands(self.row, kr, "uint8", "uint8")

    def cheapest(self, widths: Sequence[int], cost: Callable[[int], float]) -> int:
        """`cost` is that of a panel of that width."""
        return min(widths, key=lambda nr: dims.ceil_div(self.columns, nr) * cost(nr))


@dataclass(frozen=True)
class Choice:
    name: str
    architectures: tuple[str, ...]
    feature: str | None
    """As LLVM spells it."""
    least_rows: int
    cost: float
    """Of a product in a large layer, as a share of the time that one multiply for each takes."""
    method: Callable[[Product], Method]


def _is_big_endian(cpu: Cpu) -> bool:
    architecture = find_architecture(cpu.architecture)
    return architecture is not None and architecture.byte_order == "big"


def _has(cpu: Cpu, feature: str) -> bool:
    return feature in cpu.features and not (feature in _OF_THE_FPU and "soft-float" in cpu.features)


def _width_of_fields(product: Product, kind: type[fields.Fields], held: int, most: int) -> int:
    """`most` is in words."""

    def cost(nr: int) -> float:
        words = nr // kind.run
        steps = min(product.depth, held // words)
        packing = 3 * nr * steps / min(product.rows, _TYPICAL_BLOCK_ROWS)
        each_step = (kind.instructions(words, steps) + packing) / steps
        return product.depth * each_step + _STORING * nr + _STARTING

    return product.cheapest([kind.run * words for words in range(1, most + 1)], cost)


def _in_long_integers(product: Product) -> Method:
    held, most = (8, 1) if product.cpu.registers <= 16 else (14, 2)
    nr = _width_of_fields(product, fields.InLongIntegers, held, most)
    return fields.InLongIntegers(product.signed, nr, held)


def _in_doubles(product: Product) -> Method:
    nr = _width_of_fields(product, fields.InDoubles, held=24, most=4)
    return fields.InDoubles(with_operands(product.row, 1, None, "int8"), nr, held=24)


def _plain_columns(product: Product) -> Method:
    nr = product.cheapest(range(2, MOST_COLUMNS + 1, 2), lambda nr: 2 + 3 * nr)
    return PlainColumns(product.unsigned(1), nr)


def _in_accumulator(product: Product) -> Method:
    return mips.InAccumulator(product.signed, 2, len(mips.FREE), _is_big_endian(product.cpu))


def _dots_in_accumulator(product: Product) -> Method:
    words, most = dims.ceil_div(product.depth, 4), (len(mips.FREE) - 2) // 2
    kr = 4 * dims.ceil_div(words, dims.ceil_div(words, most))
    nr = product.cheapest(range(2, 65, 2), lambda nr: 1 + nr)
    return mips.DotsInAccumulator(product.unsigned(kr), nr)


def _msa_dots(product: Product, kind: type[msa.MsaDots]) -> Method:
    """Only a whole register of results is stored at once."""

    def cost(nr: int) -> float:
        storing = 30 + 3 * nr + (2 * nr if nr < msa.BYTES else 0)
        return product.depth / 4 * (3.5 + nr / 2 + nr / kind.mr) + storing

    nr = product.cheapest(range(msa.WORDS, msa.BYTES + 1, msa.WORDS), cost)
    return kind(with_operands(product.row, 4, "int8", "int8"), nr)


def _halfwords(product: Product) -> Method:
    return armv5.Halfwords(product.signed, 2, _is_big_endian(product.cpu))


def _masked_words(product: Product) -> Method:
    nr = product.cheapest((2, 4, 6), lambda nr: 2 + 6.5 * nr)
    return armv5.MaskedWords(
        with_operands(product.row, 4, None, "uint8"), nr, _is_big_endian(product.cpu)
    )


def _upper_halves(product: Product) -> Method:
    most = 4 if product.cpu.registers <= 16 else 8
    nr = product.cheapest(range(2, most + 1, 2), lambda nr: 6 + 12 * nr)
    return UpperHalves(product.unsigned(8), nr, _is_big_endian(product.cpu))


# fmt: off
CHOICES = (
    # name, architectures, feature, least rows, cost, method
    Choice("4x16c4_msa", _MIPS32, "msa", 3, 0.08, lambda p: _msa_dots(p, msa.MsaDotsOfFourRows)),
    Choice("1x16c4_msa", _MIPS32, "msa", 1, 0.15, lambda p: _msa_dots(p, msa.MsaDots)),
    Choice("2x2c4_dsp", _MIPS32, "dsp", 4, 0.2, lambda p: mips.DspDotsOfTwoRows(p.unsigned(4), 2)),
    Choice("1x4c4_dsp", _MIPS32, "dsp", 1, 0.25, lambda p: mips.DspDots(p.unsigned(4), 4)),
    Choice("two_columns_madd", _MIPS32, None, 4, 0.35, _in_accumulator),
    Choice("two_steps_madd", _MIPS32, "mips32r2", 1, 0.5, _dots_in_accumulator),
    Choice("4x2_armv5te", _ARM, "v5te", 6, 0.45, _halfwords),
    Choice("1x6c4_armv5te", _ARM, "v5te", 1, 0.6, _masked_words),
    Choice("two_columns_fmadd", ("powerpc",), "hard-float", 3, 0.4, _in_doubles),
    Choice("1x16_mullw", ("powerpc",), "hard-float", 1, 1, _plain_columns),
    Choice("three_columns", _64_BITS, None, 5, 0.4, _in_long_integers),
    Choice("three_steps", _64_BITS, None, 1, 0.55, _upper_halves),
)
# fmt: on
_WINDOWS = {
    **dict.fromkeys(_MIPS32, depthwise.MaddWindow()),
    **dict.fromkeys(_64_BITS, depthwise.PackedWindow()),
    "powerpc": depthwise.PlainWindow(),
}


def choices_for(cpu: Cpu, row: MicroKernel) -> list[Choice]:
    """Best first. `row` is the CPU's best micro-kernel, which they beat if it is plain."""
    if row.nr * row.kr > 1:
        return []
    return [
        choice
        for choice in CHOICES
        if cpu.architecture in choice.architectures
        and (choice.feature is None or _has(cpu, choice.feature))
    ]


def relative_cost(cpu: Cpu, row: MicroKernel) -> float:
    """Of the best method, beside the micro-kernel's own tile."""
    return min((choice.cost for choice in choices_for(cpu, row)), default=1)


def _with_rescaling(row: MicroKernel, cpu: Cpu) -> MicroKernel:
    if cpu.architecture in _MIPS32:
        return replace(row, arithmetic=MipsRescaling(1))
    if cpu.architecture in _ARM:
        return replace(row, arithmetic=ConditionalRescaling(1))
    return replace(row, arithmetic=Rescaling(1, is_64_bit=cpu.word_bits == 64))


def choose_method(cpu: Cpu, row: MicroKernel, rows: int, depth: int, columns: int) -> Method | None:
    if not (choice := _choice_for(cpu, row, rows)):
        return None
    return choice.method(Product(_with_rescaling(row, cpu), cpu, rows, depth, columns))


def rows_to_switch_at(cpu: Cpu, row: MicroKernel, few: int, many: int) -> int | None:
    """Where the method for `many` repays repacking the weights too. None if `few` have the same."""
    choice = _choice_for(cpu, row, many)
    return None if not choice or choice is _choice_for(cpu, row, few) else 2 * choice.least_rows


def _choice_for(cpu: Cpu, row: MicroKernel, rows: int) -> Choice | None:
    return next((choice for choice in choices_for(cpu, row) if rows >= choice.least_rows), None)


def choose_window(
    cpu: Cpu, row: MicroKernel, layer: Layer, sizes: Sequence[dims.Dim]
) -> depthwise.SlidingDepthwise | MsaDepthwise | None:
    """For a depthwise layer whose input has that height and width."""
    if cpu.architecture in _MIPS32 and _has(cpu, "msa") and not layer.requantization.keeps_sums:
        return MsaDepthwise(layer, _is_big_endian(cpu))
    window = _WINDOWS.get(cpu.architecture)
    if window is None or row.nr > 1 or not depthwise.suits_window(window, layer, sizes):
        return None
    return depthwise.SlidingDepthwise(layer, _with_rescaling(row, cpu).arithmetic, window)
