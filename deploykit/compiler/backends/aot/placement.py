"""Gives each tensor of a plan its place: the caller's array, a dead input's, or the workspace."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from deploykit.compiler.backends.aot.plan import (
    Block,
    Call,
    Control,
    Copy,
    Operand,
    Peak,
    Plan,
    Step,
    operands_of,
)

# Past this many, only the first order is tried: each takes quadratic time.
_MOST_BLOCKS_TO_RETRY = 1000


@dataclass
class _Life:
    """Positions of steps, both inclusive."""

    first: int
    last: int


@dataclass(eq=False)
class _Slot:
    """Blocks that take one place in turn, each computed over the one before."""

    blocks: list[Block]
    size: int
    first: int
    last: int

    def overlaps(self, other: "_Slot") -> bool:
        return other.first <= self.last and self.first <= other.last


def place_blocks(plan: Plan) -> None:
    _write_outputs_directly(plan)
    lives = _lives(plan.steps)
    slots = _slots(plan, lives)
    plan.peak, least = _peak(plan, slots, lives)
    best: dict[_Slot, int] = {}
    for order in _ORDERS[: None if len(slots) <= _MOST_BLOCKS_TO_RETRY else 1]:
        offsets = _first_fit(plan, sorted(slots, key=order))
        if not best or _extent(offsets) < _extent(best):
            best = offsets
        if _extent(best) <= least:
            break
    for slot, offset in best.items():
        for block in slot.blocks:
            block.offset = offset
    plan.arena_bytes = plan.aligned(_extent(best))
    scratch = (call.arguments[-1] for call in plan.calls if call.private)
    sizes = (plan.aligned(each.block.size) for each in scratch if isinstance(each, Operand))
    plan.thread_bytes = max(sizes, default=0)


def shared_buffers(plan: Plan) -> list[list[Block]]:
    """Groups of blocks that can take turns in one buffer, whatever their sizes turn out to be.

    It is "greedy by size": each in turn, largest first, joins the smallest buffer that is free.
    """
    buffers: list[list[_Slot]] = []
    for slot in sorted(_slots(plan, _lives(plan.steps)), key=lambda slot: -slot.size):
        free = (each for each in reversed(buffers) if not any(map(slot.overlaps, each)))
        if buffer := next(free, None):
            buffer.append(slot)
        else:
            buffers.append([slot])
    return [[block for slot in buffer for block in slot.blocks] for buffer in buffers]


_ORDERS: Sequence[Callable[[_Slot], tuple[int, ...]]] = (
    lambda slot: (-slot.size,),
    lambda slot: (-slot.size * (slot.last - slot.first + 1),),
    lambda slot: (slot.first, -slot.size),
    lambda slot: (-slot.last, -slot.size),
    lambda slot: (slot.first - slot.last, -slot.size),
)


def _lives(steps: Sequence[Step]) -> dict[Block, _Life]:
    lives: dict[Block, _Life] = {}
    opened: list[tuple[int, str]] = []
    loops = []
    for now, step in enumerate(steps):
        for operand in operands_of(step):
            lives.setdefault(operand.block, _Life(now, now)).last = now
        if isinstance(step, Control) and step.kind in ("if", "while"):
            opened.append((now, step.kind))
        elif isinstance(step, Control) and step.kind == "end":
            start, kind = opened.pop()
            loops += [_Life(start, now)] if kind == "while" else []
    # What crosses the edge of a loop must last through all of its iterations.
    for loop in loops:
        for life in lives.values():
            overlaps = life.first <= loop.last and loop.first <= life.last
            if overlaps and not (loop.first < life.first and life.last < loop.last):
                life.first, life.last = min(life.first, loop.first), max(life.last, loop.last)
    return lives


def _write_outputs_directly(plan: Plan) -> None:
    """Only once every input has been read, since a caller may pass one array as both."""
    lives = _lives(plan.steps)
    inputs_read = max((life.last for b, life in lives.items() if b.kind == "input"), default=-1)
    users: dict[Block, set[object]] = defaultdict(set)
    copies, pinned = Counter[Block](), set()
    for step in plan.steps:
        for operand in operands_of(step):
            users[operand.block].add(step.kernel if isinstance(step, Call) else None)
            copies[operand.block] += not isinstance(step, Call)
        if isinstance(step, Call):
            wide = (step.arguments[position] for position in step.needs_alignment)
            pinned |= {each.block for each in wide if isinstance(each, Operand)}

    def is_redundant(step: Step) -> bool:
        if not isinstance(step, Copy) or step.target.block.kind != "output":
            return False
        block, output = step.source.block, step.target.block
        is_only_written = len(users[block]) == 2 and copies[block] == 1
        if block.kind != "workspace" or block in pinned or not is_only_written:
            return False
        if lives[block].first <= inputs_read or block.size > output.size:
            return False
        block.kind, block.index = output.kind, output.index
        return True

    plan.steps = [step for step in plan.steps if not is_redundant(step)]


def _slots(plan: Plan, lives: Mapping[Block, _Life]) -> list[_Slot]:
    lives = {block: life for block, life in lives.items() if block.kind == "workspace"}
    slots = {
        block: _Slot([block], block.size, life.first, life.last) for block, life in lives.items()
    }
    for now, step in enumerate(plan.steps):
        if not isinstance(step, Call):
            continue
        blocks = {i: a.block for i, a in enumerate(step.arguments) if isinstance(a, Operand)}
        results = {result.block for result in step.kernel.results}
        for source, target in step.may_overwrite:
            old, new = blocks[source], blocks[target]
            if old not in lives or new not in lives or list(blocks.values()).count(old) > 1:
                continue
            if old in results or any(source == taken for taken, _ in step.in_place):
                continue
            slot = slots[old]
            if slot.last == now == slots[new].first and slots[new].blocks == [new]:
                step.in_place.append((source, target))
                slot.blocks.append(new)
                slot.size, slot.last = max(slot.size, new.size), lives[new].last
                slots[new] = slot
    return list(dict.fromkeys(slots.values()))


def _first_fit(plan: Plan, slots: Sequence[_Slot]) -> dict[_Slot, int]:
    """Each in turn, at the lowest offset that is free for all its life."""
    offsets: dict[_Slot, int] = {}
    for slot in slots:
        others = filter(slot.overlaps, offsets)
        offset = 0
        for other in sorted(others, key=offsets.__getitem__):
            if offset + slot.size <= offsets[other]:
                break
            offset = max(offset, plan.aligned(offsets[other] + other.size))
        offsets[slot] = offset
    return offsets


def _extent(offsets: Mapping[_Slot, int]) -> int:
    return max((offset + slot.size for slot, offset in offsets.items()), default=0)


def _peak(plan: Plan, slots: Sequence[_Slot], lives: Mapping[Block, _Life]) -> tuple[Peak, int]:
    """Also gives its bytes, below which no placement can go."""
    changes = [0] * (len(plan.steps) + 1)
    for slot in slots:
        changes[slot.first] += plan.aligned(slot.size)
        changes[slot.last + 1] -= plan.aligned(slot.size)
    total = most = moment = 0
    for now, change in enumerate(changes):
        total += change
        if total > most:
            most, moment = total, now
    alive = [
        (next(b for b in reversed(slot.blocks) if lives[b].first <= moment).made_by, slot.size)
        for slot in slots
        if slot.first <= moment <= slot.last and slot.size
    ]
    calls = [step for step in plan.steps[: moment + 1] if isinstance(step, Call)]
    nodes = calls[-1].kernel.nodes if calls else ()
    return Peak(nodes, tuple(sorted(alive, key=lambda pair: -pair[1]))), most
