"""Finds the key-value caches of a plan that can grow in place.

A cache is [batch, head, token, width]. To grow where it lies, each head needs room for more tokens
than it has. That number is its pitch, which the stages that touch it take as further sizes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deploykit.compiler.backends.aot.plan import Block, Call, Operand, Size, Step, operands_of
from deploykit.compiler.backends.aot.stages import Kernel
from deploykit.compiler.kernels.attention.cache import Append
from deploykit.compiler.kernels.attention.definition import Attention
from deploykit.compiler.kernels.family import routine_tag

TOKEN_AXIS = 2


@dataclass(frozen=True)
class Cache:
    past: Operand
    present: Operand
    output: int
    """Its position among the results."""
    appending: Call
    copying: Call
    """The kernel's last stage, which copies the past and does nothing else."""
    readers: Sequence[Call]

    def set_pitches(self, of_past: Size, of_present: Size) -> None:
        self.past.block.pitch, self.present.block.pitch = of_past, of_present
        for call in (self.appending, self.copying, *self.readers):
            for position, argument in enumerate(list(call.arguments)):
                if isinstance(argument, Operand) and argument.block in self._blocks:
                    _add_pitch(call, position, argument.block)

    @property
    def _blocks(self) -> tuple[Block, Block]:
        return self.past.block, self.present.block


def find_caches(
    steps: Sequence[Step],
    kernels: Mapping[str, Kernel],
    inputs: Sequence[Operand],
    results: Sequence[Operand],
) -> list[Cache]:
    """Each has an input that is only appended to, and a result that only attention reads."""
    users: dict[Block, list[Step]] = defaultdict(list)
    for step in steps:
        for block in {operand.block for operand in operands_of(step)}:
            users[block].append(step)

    def family_of(step: Step) -> object:
        if not isinstance(step, Call):
            return None
        return routine_tag(kernels[step.kernel.name].function).family

    caches = []
    for copying in steps:
        if not isinstance(copying, Call) or not copying.is_last:
            continue
        if not isinstance(family := family_of(copying), Append) or not family.has_past:
            continue
        past, present = copying.kernel.operands[1], copying.kernel.results[0]
        if isinstance(past.shape[TOKEN_AXIS], int) or users[past.block] != [copying]:
            continue
        ends = [i for i, each in enumerate(results) if each.block in (past.block, present.block)]
        if len(ends) != 1 or not _is_same(results[ends[0]], present):
            continue
        if not any(_is_same(each, past) for each in inputs):
            continue
        appending, _, *others = users[present.block]
        readers = [step for step in others if isinstance(step, Call)]
        are_attention = all(_reads_heads(call, family_of(call), present) for call in readers)
        if isinstance(appending, Call) and readers == others and are_attention:
            caches.append(Cache(past, present, ends[0], appending, copying, readers))
    return caches


def _is_same(first: Operand, second: Operand) -> bool:
    """A batch may have several names, but a reshape would show on the other axes."""
    return first.block is second.block and first.shape[1:] == second.shape[1:]


def _reads_heads(call: Call, family: object, present: Operand) -> bool:
    """Whether it is attention, and takes the cache only as its keys or its values."""
    return isinstance(family, Attention) and all(
        position in (1, 2) and not family.have_tokens_first[position] and _is_same(operand, present)
        for position, operand in enumerate(call.kernel.operands)
        if operand.block is present.block
    )


def _add_pitch(call: Call, position: int, block: Block) -> None:
    """After any others, and before the scratch, which must come last."""
    assert block.pitch is not None
    place = len(call.arguments) - call.private
    call.arguments.insert(place, block.pitch)
    call.pitched.append(position)
    call.may_overwrite = ()
    call.needs_alignment = frozenset(each + (each >= place) for each in call.needs_alignment)
