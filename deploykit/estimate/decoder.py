"""Tells QEMU's plugin what the instructions of each block cost on one core.

It runs as the plugin's child, so it imports as little as it can. native/qemu/decoder.h is the
other side.
"""

import functools
import importlib
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import capstone

from deploykit.estimate.instructions.operation import Operation

MAX_USES = 8
_HEADER = struct.Struct("=II")
_INSTRUCTION = struct.Struct(f"=16s16s16s16si6B{MAX_USES}s6x")
_MODES = {
    "aarch64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
    "arm": (capstone.CS_ARCH_ARM, capstone.CS_MODE_V8),
    "mips": (capstone.CS_ARCH_MIPS, capstone.CS_MODE_MIPS64),
    "powerpc": (capstone.CS_ARCH_PPC, capstone.CS_MODE_32),
    "riscv": (capstone.CS_ARCH_RISCV, capstone.CS_MODE_RISCV64 | capstone.CS_MODE_RISCVC),
}
_LONGEST_CYCLES = 100
"""So that the plugin can keep each time in a byte."""
_Reach = tuple[int, tuple[int, int], int]
"""An instruction's position, the value that its address starts from, and the offset from that."""


class Cost(NamedTuple):
    """A core's timing of one kind, with its units as numbers."""

    units: Sequence[int]
    wide_units: Sequence[int]
    cycles: int
    bytes_at_once: int
    latency: int
    lateness: int


class Decoder:
    def __init__(self, instruction_set: str, big_endian: bool) -> None:
        self._syntax = importlib.import_module(f"{__package__}.instructions.{instruction_set}")
        self._decode_unknown = getattr(self._syntax, "decode_unknown", lambda _: Operation("alu"))
        self._big_endian = big_endian
        self._has_thumb = instruction_set == "arm"
        architecture, mode = _MODES[instruction_set]
        mode |= capstone.CS_MODE_BIG_ENDIAN if big_endian else 0
        self._usual = capstone.Cs(architecture, mode)
        if self._has_thumb:
            self._thumb = capstone.Cs(architecture, mode | capstone.CS_MODE_THUMB)
        self.operation = functools.lru_cache(2**16)(self._operation)

    def _operation(self, code: bytes, is_thumb: bool) -> Operation:
        disassembler = self._thumb if is_thumb else self._usual
        for _, _, mnemonic, operands in disassembler.disasm_lite(code, 0, 1):
            decoded: Operation = self._syntax.decode(mnemonic, operands)
            return decoded
        unknown: Operation = self._decode_unknown(code)
        return unknown

    def is_thumb(self, block: Sequence[bytes], was_thumb: bool) -> bool:
        """QEMU does not say. A block that could be either is taken to be like the last one."""
        if not self._has_thumb:
            return False
        if any(len(code) == 2 for code in block):
            return True
        high_byte, first_of_32_bits = 0 if self._big_endian else 1, 0xE8
        return was_thumb and all(code[high_byte] >= first_of_32_bits for code in block)


def prefetch_distances(block: Sequence[Operation]) -> dict[int, int]:
    """For some loads and stores, by position, how far from them a prefetch reaches.

    QEMU skips prefetches, and so gives no address for them. One is known only if an access in the
    same block has the same base register, moved by no more than constants.
    """
    if all(operation.kind != "prefetch" for operation in block):
        return {}
    # Each register is some earlier value plus a constant. That value is named by where it was set.
    origins: dict[int, tuple[int, int]] = {}
    prefetches: list[_Reach] = []
    accesses: list[_Reach] = []
    for position, operation in enumerate(block):
        if operation.address:
            base, offset = operation.address
            origin, moved = origins.get(base, (-1, 0))
            found = prefetches if operation.kind == "prefetch" else accesses
            found.append((position, (base, origin), moved + offset))
        for register in (*operation.writes, *operation.updates):
            origin, moved = origins.get(register, (-1, 0))
            if operation.stepped and operation.stepped.base == register:
                origins[register] = origin, moved + operation.stepped.offset
            else:
                origins[register] = position, 0
    distances: dict[int, int] = {}
    for position, value, target in prefetches:
        free = [
            (abs(other - position), other, offset)
            for other, others_value, offset in accesses
            if others_value == value and other not in distances
        ]
        if free:
            _, nearest, offset = min(free)
            distances[nearest] = target - offset
    return distances


def _bits(registers: Iterable[int]) -> bytes:
    mask = sum(1 << register for register in set(registers))
    return struct.pack("=QQ", mask % 2**64, mask >> 64)


def _packed(operation: Operation, cost: Cost, prefetch_distance: int | None) -> bytes:
    beats = -(-operation.size // cost.bytes_at_once) if cost.bytes_at_once else 1
    cycles = min(cost.cycles * max(beats, 1), _LONGEST_CYCLES)
    units = cost.wide_units if operation.size > 8 else cost.units
    return _INSTRUCTION.pack(
        _bits(operation.reads),
        _bits(operation.late_reads),
        _bits(operation.writes),
        _bits(operation.updates),
        prefetch_distance or 0,
        prefetch_distance is not None,
        cycles,
        cost.latency,
        cost.lateness,
        cycles - 1 if "load" in operation.kind else 0,
        len(units),
        bytes(units),
    )


def serve(instruction_set: str, big_endian: bool, timings: dict[str, list[Any]]) -> None:
    """Each line is a block: 1 if the last was Thumb, then each instruction in hexadecimal."""
    decoder = Decoder(instruction_set, big_endian)
    costs = {kind: Cost(*values) for kind, values in timings.items()}

    @functools.lru_cache(2**16)
    def packed(code: bytes, is_thumb: bool, prefetch_distance: int | None) -> bytes:
        operation = decoder.operation(code, is_thumb)
        return _packed(operation, costs[operation.kind], prefetch_distance)

    for line in sys.stdin:
        was_thumb, *words = line.split()
        block = [bytes.fromhex(word) for word in words]
        is_thumb = decoder.is_thumb(block, was_thumb == "1")
        operations = [decoder.operation(code, is_thumb) for code in block]
        distances = prefetch_distances(operations)
        # On MIPS a delay slot follows.
        branches = any(operation.kind == "branch" for operation in operations[-2:])
        reply = [packed(code, is_thumb, distances.get(i)) for i, code in enumerate(block)]
        sys.stdout.buffer.write(_HEADER.pack(is_thumb, branches) + b"".join(reply))
        sys.stdout.buffer.flush()
