"""Inner loops for AVX2 in assembly. LLVM reorders such sums, and then spills half of the tile.

Each takes the addresses `inputs`, `filters` and `sums`, and a register `count` to work in. The sums
are [row, column]. A step of the filters is [column, as many channels as an instruction takes].
"""

from collections.abc import Callable
from dataclasses import dataclass

from deploykit.frontend.paired_weights import CHUNK as CHUNK

LANES = 8
REGISTERS = 16
# On x86, LLVM does not take `cc` to mean the flags.
CLOBBERS = ("flags", *(f"ymm{number}" for number in range(REGISTERS)))

_ROW, _PRODUCT = "%ymm14", "%ymm15"


def registers(mr: int, vectors: int) -> int:
    """The sums, a step of the filters, a row's inputs and a product."""
    return mr * vectors + vectors + 2


def scratch_bytes(mr: int) -> int:
    return 2 * CHUNK * (mr + 1)


@dataclass(frozen=True)
class Avx2Loop:
    mr: int
    nr: int
    depth: int
    starting_rows: int
    """Of `sums` that hold values to start from: none, one for all rows, or all."""

    @property
    def _vectors(self) -> int:
        return self.nr // LANES

    def of_words(self) -> list[str]:
        """Both sides are int16. The inputs are [chunk, row, channel]."""

        def chunk(channels: int) -> list[str]:
            return self._by_pairs(channels, "inputs", "vmovdqu", filter_bytes=2)

        return self._whole(chunk, 2 * CHUNK * self.mr, 2 * CHUNK * self.nr)

    def of_widened_bytes(self, stride: int) -> list[str]:
        """Rows of uint8, `stride` apart, by int8. A chunk of each row is widened into `scratch`."""

        def chunk(channels: int) -> list[str]:
            lines = []
            for row in range(self.mr):
                # The last chunk reads nothing past its row.
                for start in range(0, channels, CHUNK if channels == CHUNK else 4):
                    source = f"{row * stride + start}(%[inputs])"
                    target = f"{2 * (row * CHUNK + start)}(%[scratch])"
                    if channels == CHUNK:
                        lines += [f"vpmovzxbw {source}, %ymm15", f"vmovdqu %ymm15, {target}"]
                    else:
                        lines += [f"vmovd {source}, %xmm15", "vpmovzxbw %xmm15, %xmm15"]
                        lines.append(f"vmovq %xmm15, {target}")
            return lines + self._by_pairs(channels, "scratch", "vpmovsxbw", filter_bytes=1)

        return self._whole(chunk, CHUNK, CHUNK * self.nr)

    def of_paired_bytes(self, stride: int) -> list[str]:
        """The same in fours. A chunk of each row is first shuffled as `order` says."""
        has_room = registers(self.mr, self._vectors) < REGISTERS
        ones = "%ymm13" if has_room else f"{2 * CHUNK * self.mr}(%[scratch])"

        def products(filters: str) -> list[str]:
            pairs = f"vpmaddubsw {filters}, {_ROW}, {_PRODUCT}"
            return [pairs, f"vpmaddwd {ones}, {_PRODUCT}, {_PRODUCT}"]

        def chunk(channels: int) -> list[str]:
            lines, source, step = [], "inputs", stride
            if channels == CHUNK:
                source, step = "scratch", CHUNK
                lines += ["vmovdqu (%[order]), %xmm14", f"addq ${CHUNK}, %[order]"]
                for row in range(self.mr):
                    lines.append(f"vmovdqu {row * stride}(%[inputs]), %xmm15")
                    lines.append("vpshufb %xmm14, %xmm15, %xmm15")
                    lines.append(f"vmovdqu %xmm15, {row * CHUNK}(%[scratch])")
            for k in range(0, channels, 4):
                rows = [f"{row * step + k}(%[{source}])" for row in range(self.mr)]
                lines += self._step("vmovdqu", k * self.nr, 32, rows, products)
            return lines

        start = ["vpcmpeqw %ymm15, %ymm15, %ymm15", "vpabsw %ymm15, %ymm15"]
        return [*start, f"vmovdqu %ymm15, {ones}", *self._whole(chunk, CHUNK, CHUNK * self.nr)]

    def _by_pairs(self, channels: int, inputs: str, load: str, filter_bytes: int) -> list[str]:
        def products(filters: str) -> list[str]:
            return [f"vpmaddwd {filters}, {_ROW}, {_PRODUCT}"]

        lines = []
        for k in range(0, channels, 2):
            rows = [f"{2 * (row * CHUNK + k)}(%[{inputs}])" for row in range(self.mr)]
            lines += self._step(load, k * self.nr * filter_bytes, 16 * filter_bytes, rows, products)
        return lines

    def _step(
        self,
        load: str,
        offset: int,
        length: int,
        rows: list[str],
        products: Callable[[str], list[str]],
    ) -> list[str]:
        """Each register of filters is `length` bytes, from `offset` on."""
        filters = [f"%ymm{self.mr * self._vectors + number}" for number in range(self._vectors)]
        lines = [
            f"{load} {offset + number * length}(%[filters]), {register}"
            for number, register in enumerate(filters)
        ]
        for row, place in enumerate(rows):
            lines.append(f"vpbroadcastd {place}, {_ROW}")
            for number, register in enumerate(filters):
                total = f"%ymm{row * self._vectors + number}"
                lines += [*products(register), f"vpaddd {_PRODUCT}, {total}, {total}"]
        return lines

    def _whole(
        self, chunk: Callable[[int], list[str]], input_step: int, filter_step: int
    ) -> list[str]:
        sums, given = range(self.mr * self._vectors), self.starting_rows * self._vectors
        if given:
            lines = [f"vmovdqu {32 * (n % given)}(%[sums]), %ymm{n}" for n in sums]
        else:
            lines = [f"vpxor %ymm{n}, %ymm{n}, %ymm{n}" for n in sums]
        chunks, rest = divmod(self.depth, CHUNK)
        if chunks:
            lines += [f"movl ${chunks}, %[count]", "1:", *chunk(CHUNK)]
            lines += [f"addq ${input_step}, %[inputs]", f"addq ${filter_step}, %[filters]"]
            lines += ["decl %[count]", "jnz 1b"]
        if rest:
            lines += chunk(rest)
        return lines + [f"vmovdqu %ymm{n}, {32 * n}(%[sums])" for n in sums]
