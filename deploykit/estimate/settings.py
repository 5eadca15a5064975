"""What QEMU's plugin is told of a core and its board."""

import importlib.util
import sys
from pathlib import Path

from deploykit.estimate.cores import Board, Core
from deploykit.estimate.instructions.operation import KINDS
from deploykit.profile.schema import Profile
from deploykit.toolchain.elf import uses_be8

_WRITE_CALLS = {"aarch64": 64, "arm": 4, "mips": 4004, "powerpc": 4, "riscv": 64}
_FORK_AND_JOIN_CYCLES = 1000
"""A guess: a few lines of cache go to each spinning worker, and come back."""


def board_of(profile: Profile, core: Core) -> Board:
    """The profile's figures, and for the rest those of a typical board."""
    given = {"clock_mhz": profile.clock_mhz, **dict(profile.caches), **dict(profile.memory)}
    given = {key: value for key, value in given.items() if value is not None}
    if "l2_kb" in given or "l3_kb" in given:
        given = {"l2_kb": 0, "l3_kb": 0, **given}
    return core.typical.model_copy(update=given)


def instruction_set_of(profile: Profile, core: Core) -> str:
    """The later Cortex-A cores run 32-bit programs too."""
    is_32_bit = profile.architecture.bits == 32
    return "arm" if core.instruction_set == "aarch64" and is_32_bit else core.instruction_set


def has_big_endian_code(profile: Profile, core: Core) -> bool:
    """Since ARMv6, ARM's instructions are little-endian whatever the data are."""
    is_big = profile.architecture.byte_order == "big"
    return is_big and instruction_set_of(profile, core) != "aarch64" and not uses_be8(profile)


def plugin_settings(
    core: Core, board: Board, instruction_set: str, big_endian_code: bool
) -> dict[str, object]:
    """By the names in native/qemu/settings.h. Times are in cycles."""
    line_ns = 1000 * core.caches.line_bytes / board.bandwidth_mb_s
    cycles_per_ns = board.clock_mhz / 1000
    return {
        "python": sys.executable,
        "decoder": _decoder_program(core, instruction_set, big_endian_code),
        "units": "".join(map(str, core.units.values())),
        "lookahead": core.issue.lookahead,
        **core.branches.model_dump(exclude={"source"}),
        **core.caches.model_dump(exclude={"source"}),
        **core.misses.model_dump(exclude={"source"}),
        **core.prefetcher.model_dump(exclude={"source"}),
        **board.model_dump(include={"l1_kb", "l2_kb", "l3_kb"}),
        "memory_cycles": round(board.latency_ns * cycles_per_ns),
        "line_cycles": round(line_ns * cycles_per_ns),
        "fork_and_join": _FORK_AND_JOIN_CYCLES,
        "write_call": _WRITE_CALLS[instruction_set],
    }


def _decoder_program(core: Core, instruction_set: str, big_endian_code: bool) -> str:
    """Python's source. It names its own folders, since the environment is the guest's."""
    numbers = {unit: number for number, unit in enumerate(core.units)}
    costs = {}
    for kind in KINDS:
        timing = core.timing(kind)
        costs[kind] = [
            [numbers[unit] for unit in timing.uses],
            [numbers[unit] for unit in timing.wide or timing.uses],
            timing.cycles,
            timing.bytes,
            timing.latency,
            timing.latency - timing.accumulate if timing.accumulate else timing.late,
        ]
    specs = [importlib.util.find_spec(name) for name in ("deploykit", "capstone")]
    folders = [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]
    return (
        f"import sys; sys.path += {folders!a}; from deploykit.estimate.decoder import serve; "
        f"serve({instruction_set!r}, {big_endian_code}, {costs})"
    )
