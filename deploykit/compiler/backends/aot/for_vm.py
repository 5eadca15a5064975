"""A static plan for the VM to run in one call, where every size follows from those of the inputs.

Its tensors are main's arguments, the constants and the outputs. Sizes need no bounds: each run
first computes them all, and from them the workspace that it needs.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import relax, tirx

from deploykit.compiler.backends.aot.backend import plan_alignment
from deploykit.compiler.backends.aot.bounds import Bounds
from deploykit.compiler.backends.aot.caches import TOKEN_AXIS, Cache, find_caches
from deploykit.compiler.backends.aot.placement import place_blocks, shared_buffers
from deploykit.compiler.backends.aot.plan import (
    Block,
    Call,
    Control,
    Copy,
    Operand,
    Plan,
    Require,
    SetSize,
    Size,
    Step,
    Variable,
    operands_of,
)
from deploykit.compiler.backends.aot.sizes import Range, factored
from deploykit.compiler.backends.aot.stages import Kernel, split_kernels
from deploykit.compiler.backends.aot.tracing import Tracer
from deploykit.compiler.building.emitter import MAX_TENSOR_BYTES
from deploykit.compiler.program import LoweredProgram
from deploykit.compiler.relax_passes import bindings_of, is_call_of, straight_functions
from deploykit.compiler.tir import dims
from deploykit.errors import InputError
from deploykit.profile.schema import Profile

_ALIGNMENT_OF_TENSORS = 64

Bytes = tuple[Size, ...]
"""The factors of a number of bytes."""


@dataclass(frozen=True)
class VmCache:
    """A key-value cache. In a stream, native/plan/vm_entry.c sets its variables anew."""

    input: int
    output: int
    past_pitch: Variable
    pitch: Variable
    is_in_place: Variable


@dataclass
class VmPlan:
    plan: Plan
    kernels: dict[str, Kernel]
    parameter_count: int
    input_count: int = 0
    """Of the parameters, up to the last that has a symbolic size."""
    sizing: list[Step] = field(default_factory=list)
    """What computes the sizes from `dims`, which holds every dimension of those inputs."""
    buffers: list[list[Bytes]] = field(default_factory=list)
    """If sizes vary, the workspace is these in a row, each as large as the most that it holds."""
    private_count: int = 0
    """The last so many buffers are scratch, of which each thread needs its own."""
    caches: list[VmCache] = field(default_factory=list)

    @property
    def outputs(self) -> list[Operand]:
        return self.plan.tensors[self.parameter_count + len(self.plan.constants) :]


class _UnboundedTracer(Tracer):
    def most_bytes(self, shape: Sequence[Size], dtype: str) -> int:
        """With no limit, since it serves only to tell large tensors from small ones."""
        if math.isinf(count := self.sizes.most_elements(shape)):
            raise InputError("a size depends on the data")
        return int(count) * np.dtype(dtype).itemsize


def plan_for_vm(program: LoweredProgram, profile: Profile) -> VmPlan | None:
    """None if some size depends on the data."""
    if _reads_sizes(program):
        return None
    main = program.module["main"]
    plan = Plan(min(plan_alignment(profile), _ALIGNMENT_OF_TENSORS))
    made = VmPlan(plan, split_kernels(program), len(main.params))
    tracer = _UnboundedTracer(program, made.kernels, Bounds(program.size_limits, {}, ()), plan)
    try:
        results = tracer.run(main, _parameters(made, tracer, main.params))
    except InputError:
        return None
    known = _hoist_sizes(made)
    _pass_constants(plan, results)
    needs = _needs_of_blocks(plan.steps)
    used = [size for need in needs.values() for factors in need for size in factors]
    used += [size for result in results for size in result.shape]
    used += [size for call in plan.calls for size in _sizes_of(call)]
    if not known.issuperset(size for size in used if isinstance(size, Variable)):
        return None
    caches = find_caches(plan.steps, made.kernels, plan.tensors[: made.input_count], results)
    for result in results:
        _pass_output(plan, result, needs)
    for cache in caches:
        if cache.present.block.kind == "tensor":
            _pass_cache(made, tracer, cache)
    plan.variable_count = tracer.sizes.count
    if made.input_count:
        _place_in_buffers(made, needs)
    else:
        place_blocks(plan)
    return made if plan.arena_bytes <= MAX_TENSOR_BYTES else None


def bytes_of(operand: Operand) -> Bytes:
    return (operand.itemsize, *operand.shape)


def _reads_sizes(program: LoweredProgram) -> bool:
    """Whether a kernel computes one, or a loop collects a number of rows that is not fixed."""
    for loops in program.size_limits.loops.values():
        if any(loop.count is not None and not dims.is_static(loop.count) for loop in loops):
            return True
    functions = (program.module[name] for name in straight_functions(program.module))
    values = [binding.value for function in functions for binding in bindings_of(function)]
    built_ins = (value.args[0] for value in values if is_call_of(value, "relax.call_pure_packed"))
    return any(each.global_symbol == "vm.builtin.tensor_to_shape" for each in built_ins)


def _new_tensor(plan: Plan, dtype: str, shape: Iterable[Size]) -> Operand:
    tensor = Operand(Block("tensor", 0, len(plan.tensors)), dtype, tuple(shape))
    plan.tensors.append(tensor)
    return tensor


def _parameters(made: VmPlan, tracer: Tracer, parameters: Sequence[relax.Var]) -> list[Operand]:
    variables: dict[tirx.Var, Variable] = {}
    position = 0
    for number, parameter in enumerate(parameters, 1):
        shape: list[Size] = []
        for dim in map(dims.plain, parameter.ty.shape.values):
            given = f"dims[{position}]"
            position += 1
            if dims.is_static(dim):
                shape.append(dim)
                continue
            if dim in variables:
                tracer.emit(Require(given, str(variables[dim])))
            else:
                variables[dim] = tracer.sizes.new(Range(0, dims.LARGEST_DIM))
                tracer.emit(SetSize(variables[dim], given, 0, dims.LARGEST_DIM))
            shape.append(variables[dim])
            made.input_count = number
        _new_tensor(made.plan, str(parameter.ty.dtype.dtype), shape)
    return list(made.plan.tensors)


def _hoist_sizes(made: VmPlan) -> set[Variable]:
    """Moves what depends only on the inputs' sizes to `sizing`, and gives the sizes so known.

    The checks of a branch or of a loop's body stay in it, since it may never run.
    """
    steps = made.plan.steps
    settings = (step for step in steps if isinstance(step, SetSize))
    changes = Counter(step.variable for step in settings if step.value != str(step.variable))
    known: set[Variable] = set()

    def is_known(step: SetSize) -> bool:
        return changes[step.variable] <= 1 and known >= _variables_in(step.value)

    remaining, depth = list[Step](), 0
    for step in steps:
        if isinstance(step, Control):
            depth += {"if": 1, "while": 1, "else": 0, "end": -1}[step.kind]
        is_hoisted = False
        if isinstance(step, Require):
            is_hoisted = not depth and known >= _variables_in(step.condition)
        elif isinstance(step, SetSize) and is_known(step):
            is_hoisted = not depth
            if depth and step.variable not in known:
                least = -dims.LARGEST_DIM if step.least is None else step.least
                held = f"smaller(larger({step.value}, {least}), {dims.LARGEST_DIM})"
                made.sizing.append(SetSize(step.variable, held))
            known.add(step.variable)
        (made.sizing if is_hoisted else remaining).append(step)
    made.plan.steps = remaining
    return known


def _variables_in(text: str) -> set[Variable]:
    return {Variable(int(index)) for index in re.findall(r"SIZE\((\d+)\)", text)}


def _sizes_of(call: Call) -> Iterable[Size]:
    for argument in (*call.arguments, *call.kernel.arguments, call.tasks or 0):
        yield from argument.shape if isinstance(argument, Operand) else [argument]


def _needs_of_blocks(steps: Sequence[Step]) -> dict[Block, list[Bytes]]:
    """The room that each use of a block takes."""
    needs = defaultdict(list)
    for step in steps:
        if isinstance(step, Copy):
            needs[step.target.block].append((step.target.block.rows, *bytes_of(step.source)))
        elif isinstance(step, Call):
            for operand in operands_of(step):
                needs[operand.block].append(bytes_of(operand))
    return needs


def _pass_constants(plan: Plan, results: Sequence[Operand]) -> None:
    first = len(plan.tensors)
    for array in plan.constants:
        _new_tensor(plan, array.dtype.name, array.shape)
    used = [operand for step in plan.steps for operand in operands_of(step)]
    given = [operand for call in plan.calls for operand in call.kernel.operands]
    for block in {operand.block for operand in (*used, *given, *results)}:
        if block.kind == "constant":
            block.kind, block.index = "tensor", first + block.index


def _pass_output(plan: Plan, result: Operand, needs: dict[Block, list[Bytes]]) -> None:
    """It has memory of its own, so whatever makes it writes there, unless that may need more."""
    output, block = _new_tensor(plan, result.dtype, result.shape), result.block
    room = factored(bytes_of(result))
    if block.kind == "workspace" and all(factored(need) == room for need in needs[block]):
        block.kind, block.index = output.block.kind, output.block.index
    else:
        plan.steps.append(Copy(result, output))


def _pass_cache(made: VmPlan, tracer: Tracer, cache: Cache) -> None:
    """Outside a stream both ends are dense, and the past is copied."""
    values = cache.past.shape[TOKEN_AXIS], cache.present.shape[TOKEN_AXIS], 0
    variables = [tracer.sizes.new(Range(0, dims.LARGEST_DIM)) for _ in values]
    made.sizing += map(SetSize, variables, map(str, values))
    past_pitch, pitch, cache.copying.unless = variables
    cache.set_pitches(past_pitch, pitch)
    made.caches.append(VmCache(cache.past.block.index, cache.output, *variables))


def _place_in_buffers(made: VmPlan, needs: dict[Block, list[Bytes]]) -> None:
    """The scratch of shared loops comes last, with the nth array of each in the same buffer."""
    private: dict[int, list[tuple[Block, Bytes]]] = defaultdict(list)
    for call in made.plan.calls:
        for number, position in enumerate(range(-call.private, 0)):
            scratch = call.arguments[position]
            assert isinstance(scratch, Operand)
            block = Block("buffer", 0)
            call.arguments[position] = replace(scratch, block=block, offset=0)
            private[number].append((block, bytes_of(scratch)))
    groups = [
        [(block, need) for block in blocks for need in needs[block]]
        for blocks in shared_buffers(made.plan)
    ]
    for index, group in enumerate([*groups, *private.values()]):
        made.buffers.append([need for _, need in group])
        for block, _ in group:
            block.kind, block.index = "buffer", index
    made.plan.buffer_count, made.private_count = len(made.buffers), len(private)
