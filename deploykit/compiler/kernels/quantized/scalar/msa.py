"""Loops for MIPS's vector extension, MSA, which use the scalar loops around them.

They are assembly, and pass vectors through memory, because LLVM cannot be given MSA: it fails on
some loops, and miscompiles others on big-endian. Inside a register, byte order does not matter.
"""

from collections.abc import Mapping, Sequence

from deploykit.compiler.kernels.quantized.layer import BIAS, MULTIPLIER, SHIFT
from deploykit.compiler.kernels.quantized.scalar.method import Block, Method, StoredSums
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, finishing
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.tir.assembly import address, assembly
from deploykit.compiler.tir.code import Code, index, load
from deploykit.compiler.tir.stages import Expr

BYTES, WORDS = 16, 4
"""In a register."""
_PREFETCH_BYTES = 256


def run(code: Code, lines: Sequence[str], operands: Mapping[str, Expr]) -> None:
    """The assembler fills the delay slots. Each vector register holds one of the FPU's."""
    clobbers = [f"$f{number}" for number in range(32)]
    assembly(code, [".set mips32r5", ".set msa", *lines], operands, clobbers)


def store_row(
    code: Code, sums: Operand, row_sum: Expr | None, columns: Columns, destination: Destination
) -> None:
    """Adds the bias to a panel's sums, and requantizes them in 32 bits."""
    layer, how, vectors = columns.layer, columns.layer.requantization, columns.width // WORDS
    operands = {"sums": address(sums.buffer, sums.start)}
    operands["columns"] = address(columns.buffer, columns.start)

    def each(text: str, row: int = 0) -> list[str]:
        """For every vector: its sums, a spare register, and their places."""
        return [
            text.format(
                x=f"$w{v}", t=f"$w{4 + v}", at=BYTES * v, of=4 * row * columns.width + BYTES * v
            )
            for v in range(vectors)
        ]

    def by_columns(row: int, *texts: str) -> list[str]:
        loads = each("ld.w {t}, {of}(%[columns])", row)
        return [*loads, *(line for text in texts for line in each(text))]

    lines = [*each("ld.w {x}, {at}(%[sums])"), *by_columns(BIAS, "addv.w {x}, {x}, {t}")]
    if row_sum is not None:
        operands["total"] = row_sum
        lines += [
            "fill.w $w8, %[total]",
            *by_columns(layer.column_rows - 1, "msubv.w {x}, {t}, $w8"),
        ]
    multiply = "mulr_q.w" if how.rounds_twice else "mul_q.w"
    lines += by_columns(MULTIPLIER, multiply + " {x}, {x}, {t}")
    if how.lowers_negative_ties:
        lines += [*each("srai.w {t}, {x}, 31"), *each("addv.w {x}, {x}, {t}")]
    lines += by_columns(
        SHIFT, "subvi.w {t}, {t}, 31", "srar.w {x}, {x}, {t}", "sat_s.w {x}, {x}, 14"
    )
    lines += ["pckev.h $w0, $w1, $w0", "pckev.h $w2, $w3, $w2"][: (vectors + 1) // 2]
    for name, value in (("addv", how.zero_point), ("max_s", how.low), ("min_s", how.high)):
        lines.append(f"ldi.h $w8, {value}")
        lines += [f"{name}.h $w{v}, $w{v}, $w8" for v in range(0, vectors, 2)]
    lines += ["pckev.b $w0, $w2, $w0", "st.b $w0, 0(%[bytes])"]
    with finishing(code, Arithmetic(1), layer, 1, destination) as target:
        if target.count == BYTES:
            run(code, lines, {**operands, "bytes": address(target.buffer, target.start)})
            return
        whole = code.array(BYTES, how.dtype)
        run(code, lines, {**operands, "bytes": address(whole, 0)})
        for lane in range(target.count):
            code.store(target.buffer, target.start + lane, load(whole, lane))


class VectorSums(StoredSums):
    """Those that `store_row` can take."""


class MsaDots(Method):
    """DOTP widens the even bytes of each side, and the odd. DPADD then adds pairs of products."""

    reads_words = True
    slack = BYTES

    def multiply(self, code: Code, block: Block, panel: Operand) -> VectorSums:
        rows = block.rows
        sums = code.array(block.most * self.nr, "uint32")
        tiles = (block.count + (self.mr - 1)) // self.mr
        with code.loop(block.rolled(tiles)) as tile:
            operands = {
                f"row{row}": address(rows.buffer, rows.start + (tile * self.mr + row) * rows.stride)
                for row in range(self.mr)
            }
            operands["weights"] = address(panel.buffer, panel.start)
            operands["sums"] = address(sums, tile * (self.mr * self.nr))
            operands["count"] = index(block.depth // BYTES)
            run(code, self._lines(block.depth), operands)
        return VectorSums(sums, self.nr, self.run)

    def _lines(self, depth: int) -> list[str]:
        """The sums are from w0 on, the rows' bytes from w16, and their widened steps from w20."""
        registers = range(self.mr * self.nr // WORDS)
        lines = ["ldi.h $w30, 1", "ldi.h $w31, 256", *(f"ldi.w $w{n}, 0" for n in registers)]
        if depth >= BYTES:
            lines += ["1:", *self._steps(BYTES // 4), "addiu %[count], %[count], -1"]
            lines += [f"addiu %[row{row}], %[row{row}], {BYTES}" for row in range(self.mr)]
            lines += [f"addiu %[weights], %[weights], {BYTES * self.nr}", "bnez %[count], 1b"]
        if depth % BYTES:
            lines += self._steps(depth % BYTES // 4)
        return [*lines, *(f"st.w $w{n}, {BYTES * n}(%[sums])" for n in registers)]

    def _steps(self, count: int) -> list[str]:
        vectors, rows = self.nr // WORDS, range(self.mr)
        lines = [f"ld.b $w{16 + row}, 0(%[row{row}])" for row in rows]
        for step in range(count):
            for row in rows:
                even, odd = f"$w{20 + 2 * row}", f"$w{21 + 2 * row}"
                lines.append(f"splati.w {odd}, $w{16 + row}[{step}]")
                lines += [f"dotp_s.h {even}, {odd}, $w30", f"dotp_s.h {odd}, {odd}, $w31"]
            for vector in range(vectors):
                place = BYTES * (step * vectors + vector)
                lines.append(f"ld.b $w29, {place}(%[weights])")
                if place % (2 * BYTES) == 0:
                    lines.append(f"pref 0, {place + _PREFETCH_BYTES}(%[weights])")
                lines += ["dotp_s.h $w28, $w29, $w30", "dotp_s.h $w29, $w29, $w31"]
                for side in (0, 1):
                    for row in rows:
                        total, values = row * vectors + vector, 20 + 2 * row + side
                        lines.append(f"dpadd_s.w $w{total}, $w{values}, $w{28 + side}")
        return lines


class MsaDotsOfFourRows(MsaDots):
    mr = 4
