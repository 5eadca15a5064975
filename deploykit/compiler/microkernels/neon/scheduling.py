"""List scheduling: orders straight-line code for a core that issues two instructions, in order."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# Looking further ahead finds little, and takes longer.
_WINDOW = 40


class Instruction(NamedTuple):
    text: str
    kind: str
    writes: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    accumulator: str | None = None
    """A register that it changes, and needs only as it ends."""
    pointer: str | None = None
    """A register that it reads, and moves on within a cycle."""


class Timing(NamedTuple):
    units: tuple[str, ...] = ()
    """Those that it holds, beside a slot of issue. NEON has two halves."""
    cycles: int = 1
    latency: int = 1
    lateness: int = 0
    """How long after it starts the accumulator may arrive."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    timings: Mapping[str, Timing]


_HALF, _WHOLE = ("neon",), ("neon", "neon")
_UNITS = {"issue": 2, "neon": 2, "memory": 1, "multiplier": 1}

# From ocxtal/insn_bench_aarch64, and ncnn's arm-a53-a55-dual-issue.md.
CORTEX_A53 = Pipeline(
    {
        "scalar": Timing(),
        "shifted": Timing(latency=2),
        "scalar load": Timing(("memory",), latency=2),
        "scalar multiply": Timing(("multiplier",), latency=3, lateness=2),
        "store": Timing(("memory",), lateness=2),
        "load": Timing(("memory", *_HALF), cycles=2, latency=4),
        "half load": Timing(("memory", *_HALF), latency=3),
        "insert": Timing(_HALF, latency=3, lateness=2),
        "load and insert": Timing(("issue", "issue", "memory", *_WHOLE), latency=3, lateness=2),
        "half": Timing(_HALF, latency=2),
        "narrow": Timing(_HALF, latency=4, lateness=3),
        "vector": Timing(_WHOLE, latency=2),
        "widen": Timing(_WHOLE, latency=3),
        "multiply": Timing(_WHOLE, latency=4, lateness=3),
        "multiply words": Timing(_WHOLE, latency=4, lateness=3),
        "accumulate": Timing(_WHOLE, cycles=2, latency=4, lateness=2),
    }
)
# Loads of 64 bits, and inserts, pair with anything.
CORTEX_A55 = Pipeline(
    {
        **CORTEX_A53.timings,
        "half load": Timing(("memory",), latency=3),
        "insert": Timing(latency=2, lateness=1),
    }
)
# A core that reorders needs only that its loads come early.
OUT_OF_ORDER = Pipeline({**CORTEX_A55.timings, "load": Timing(("memory",), latency=6)})
# From GCC's cortex-a9-neon.md. The A7 is slower at each, and so never waits in this order.
CORTEX_A9 = Pipeline(
    {
        "scalar": Timing(),
        "scalar load": Timing(("memory",), latency=3),
        "store": Timing(("memory", *_WHOLE)),
        "load": Timing(("memory", *_WHOLE), cycles=2, latency=3),
        "half load": Timing(("memory", *_WHOLE), latency=2),
        "half": Timing(_WHOLE, latency=3),
        "narrow": Timing(_WHOLE, latency=4, lateness=3),
        "vector": Timing(_WHOLE, latency=3),
        "widen": Timing(_WHOLE, latency=3),
        "multiply": Timing(_WHOLE, latency=6, lateness=5),
        "multiply words": Timing(_WHOLE, cycles=4, latency=7, lateness=3),
        "accumulate": Timing(_WHOLE, latency=6, lateness=4),
    }
)


@functools.cache
def scheduled(block: tuple[Instruction, ...], pipeline: Pipeline) -> tuple[str, ...]:
    """Each time, takes what can start soonest: NEON's work first, then the longest chain.

    Only registers order the instructions, so no two may load and store the same memory.
    """
    timings = [pipeline.timings[instruction.kind] for instruction in block]
    followers = _followers(block, timings)
    heights, waits_for = [0] * len(block), [0] * len(block)
    for number in reversed(range(len(block))):
        for follower, delay in followers[number]:
            heights[number] = max(heights[number], heights[follower] + max(delay, 1))
            waits_for[follower] += 1
    free = {unit: [0] * count for unit, count in _UNITS.items()}
    needs = [
        [(free[unit], timing.units.count(unit) - 1) for unit in set(timing.units)]
        for timing in timings
    ]
    earliest, left, clock, lines = [0] * len(block), list(range(len(block))), 0, []

    def urgency(number: int) -> tuple[int, bool, int, int]:
        start = max(clock, earliest[number], *(times[place] for times, place in needs[number]))
        return start, "neon" not in timings[number].units, -heights[number], number

    while left:
        start, *_, chosen = min(urgency(n) for n in left[:_WINDOW] if not waits_for[n])
        left.remove(chosen)
        lines.extend(block[chosen].text.split("\n"))
        for unit in timings[chosen].units:
            free[unit][:] = sorted([*free[unit][1:], start + timings[chosen].cycles])
        if "issue" not in timings[chosen].units:
            free["issue"][:] = sorted([*free["issue"][1:], start + 1])
        clock = max(start, free["issue"][0])
        for follower, delay in followers[chosen]:
            earliest[follower] = max(earliest[follower], start + delay)
            waits_for[follower] -= 1
    return tuple(lines)


def _followers(
    block: tuple[Instruction, ...], timings: list[Timing]
) -> list[list[tuple[int, int]]]:
    """For each instruction, those that must come after it, and by how many cycles."""
    followers: list[list[tuple[int, int]]] = [[] for _ in block]
    writers: dict[str, tuple[int, int]] = {}
    readers: dict[str, list[int]] = {}
    for number, (instruction, timing) in enumerate(zip(block, timings, strict=True)):
        needed = dict.fromkeys(instruction.reads, 0)
        changed = dict.fromkeys(instruction.writes, timing.latency)
        if instruction.accumulator:
            needed.setdefault(instruction.accumulator, timing.lateness)
            changed[instruction.accumulator] = timing.latency
        if instruction.pointer:
            needed[instruction.pointer], changed[instruction.pointer] = 0, 1
        for register, lateness in needed.items():
            if register in writers:
                writer, latency = writers[register]
                followers[writer].append((number, max(1, latency - lateness)))
            readers.setdefault(register, []).append(number)
        for register, latency in changed.items():
            earlier = readers.pop(register, []) + list(writers.get(register, ())[:1])
            for other in set(earlier) - {number}:
                followers[other].append((number, 0))
            writers[register] = number, latency
    return followers
