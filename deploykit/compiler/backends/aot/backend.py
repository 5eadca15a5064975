"""Makes a lowered program into a plan of calls and an object file, and plans its interface."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tvm
from tvm import relax

from deploykit.compiler.backends.aot.bounds import Bounds, NeedsBound, missing_bounds
from deploykit.compiler.backends.aot.caches import TOKEN_AXIS, Cache, find_caches
from deploykit.compiler.backends.aot.codegen import compile_stages
from deploykit.compiler.backends.aot.control import assign
from deploykit.compiler.backends.aot.placement import place_blocks
from deploykit.compiler.backends.aot.plan import (
    Block,
    Copy,
    Operand,
    Plan,
    Port,
    Require,
    SetSize,
    Size,
    TellSize,
    Variable,
)
from deploykit.compiler.backends.aot.sizes import Range
from deploykit.compiler.backends.aot.stages import Kernel, split_kernels
from deploykit.compiler.backends.aot.tracing import Tracer
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.program import LoweredProgram
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims
from deploykit.data.max_shapes import MaxShapes, bounded_sizes
from deploykit.data.state import State
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError
from deploykit.profile.schema import Profile

_LEAST_ALIGNMENT = 16
_GUESSED_BOUND = 16


@dataclass(frozen=True)
class Signature:
    """Of `main`, apart from its weights."""

    inputs: Sequence[TensorSpec]
    output_names: Sequence[str]
    states: Sequence[State]
    max_shapes: MaxShapes
    max_sizes: Mapping[str, int]
    """Bounds on the inputs' dimensions, besides those of `max_shapes`."""


def compile_plan(
    program: LoweredProgram, signature: Signature, profile: Profile, scratch: Path
) -> tuple[Plan, Path]:
    """The plan, and an object file with its kernels."""
    plan, kernels = make_plan(program, signature, profile)
    with compiler_step(f"generating code for {profile.name}"):
        return plan, compile_stages(plan, kernels, profile, scratch)


def make_plan(
    program: LoweredProgram, signature: Signature, profile: Profile
) -> tuple[Plan, dict[str, Kernel]]:
    with compiler_step("planning the memory"):
        kernels = split_kernels(program)
        known = {**signature.max_sizes}
        for dim, most in program.description.max_sizes.items():
            known[dim] = min(most, known.get(dim, most))
        max_sizes = bounded_sizes(signature.inputs, signature.max_shapes, known)
        plan = _bounded_plan(program, kernels, replace(signature, max_sizes=max_sizes), profile)
        place_blocks(plan)
    return plan, kernels


def plan_alignment(profile: Profile) -> int:
    return max(_LEAST_ALIGNMENT, Cpu.of(profile).vector_bits // 8)


def _bounded_plan(
    program: LoweredProgram, kernels: Mapping[str, Kernel], signature: Signature, profile: Profile
) -> Plan:
    """Where a bound is missing it goes on with a guess, so that one error can name them all."""
    free = {dim for spec in signature.inputs for dim in spec.shape if isinstance(dim, str)}
    free -= signature.max_sizes.keys()
    inputs = [spec for spec in signature.inputs if free.intersection(spec.shape)]
    max_sizes = {**signature.max_sizes, **dict.fromkeys(free, _GUESSED_BOUND)}
    max_shapes, values = dict(signature.max_shapes), list[TensorSpec]()
    while True:
        plan = Plan(plan_alignment(profile))
        bounds = Bounds(program.size_limits, max_shapes, signature.inputs)
        tracer = Tracer(program, kernels, bounds, plan)
        try:
            _Interface(tracer, plan, signature, max_sizes).trace(program.module["main"], kernels)
        except InputError as error:
            wanted = error.values if isinstance(error, NeedsBound) else ()
            if spec := next((each for each in wanted if each.name not in max_shapes), None):
                values.append(spec)
                guess = [_GUESSED_BOUND if isinstance(dim, str) else dim for dim in spec.shape]
                max_shapes[spec.name] = guess
                continue
            if not inputs and not values:
                raise
        if inputs or values:
            raise missing_bounds(inputs, values)
        plan.variable_count = tracer.sizes.count
        return plan


class _Interface:
    """Takes the inputs and their sizes from the caller, and hands the results back."""

    def __init__(
        self, tracer: Tracer, plan: Plan, signature: Signature, max_sizes: Mapping[str, int]
    ) -> None:
        self._tracer, self._plan, self._signature = tracer, plan, signature
        self._max_sizes = max_sizes
        self._sizes: dict[str, Variable] = {}

    def trace(self, main: relax.Function, kernels: Mapping[str, Kernel]) -> None:
        specs, states = self._signature.inputs, self._signature.states
        carried = {state.input_index for state in states}
        given = {i: self._input(spec) for i, spec in enumerate(specs) if i not in carried}
        from_inputs = set(self._sizes)
        given |= {s.input_index: self._state(s, specs[s.input_index], from_inputs) for s in states}
        weights = [_weight(*item) for item in enumerate(main.params[len(specs) :])]
        results = self._tracer.run(main, [*(given[i] for i in range(len(specs))), *weights])
        kept = {state.output_index for state in states}
        # The last checks come before the first change to the state.
        targets = [
            self._next_state(number, given[state.input_index], results[state.output_index])
            for number, state in enumerate(states)
        ]
        caches = find_caches(self._plan.steps, kernels, list(given.values()), results)
        feeding = [state.output_index for state in states]
        for cache in caches:
            number = cache.past.block.index
            is_fed = cache.past.block.kind == "state" and feeding[number] == cache.output
            if is_fed and feeding.count(cache.output) == 1:
                self._grow_in_place(number, cache)
                results[cache.output] = targets[number]
        outputs = [
            (self._signature.output_names[index], result)
            for index, result in enumerate(results)
            if index not in kept
        ]
        # A caller may pass one array as an input and as an output.
        is_read_late = len(outputs) + len(states) > 1
        sources = [self._held(result, is_read_late) for _, result in outputs]
        following = [self._held(results[state.output_index], bool(outputs)) for state in states]
        # The output of a converted state is with the state too, as every other state's is.
        converted = {state.output for state in states if state.conversion}
        for (name, _), source in zip(outputs, sources, strict=True):
            self._output("state" if name in converted else "output", name, source)
        assign(self._tracer, following, targets)
        for port, target in zip(self._plan.states, targets, strict=False):
            self._tell_shape(port, target.shape)

    def _held(self, result: Operand, is_read_late: bool) -> Operand:
        is_input = result.block.kind == "input"
        return self._tracer.copied(result) if is_input and is_read_late else result

    def _input(self, spec: TensorSpec) -> Operand:
        port = self._port("input", len(self._plan.inputs), spec)
        self._plan.inputs.append(port)
        return self._given(port, spec, set())

    def _state(self, state: State, spec: TensorSpec, from_inputs: set[str]) -> Operand:
        pairs = zip(spec.shape, state.initial_shape, strict=True)
        initial = tuple(-1 if dim in from_inputs else size for dim, size in pairs)
        port = self._port("state", len(self._plan.states), spec)
        output_name = self._signature.output_names[state.output_index]
        self._plan.states.append(replace(port, output_name=output_name, initial_shape=initial))
        return self._given(port, spec, from_inputs)

    def _port(self, role: Literal["input", "state"], number: int, spec: TensorSpec) -> Port:
        most = tuple(self._max_sizes[dim] if isinstance(dim, str) else dim for dim in spec.shape)
        varies = any(isinstance(dim, str) for dim in spec.shape)
        return Port(role, number, spec.name, spec.dtype, most, math.prod(most), varies)

    def _given(self, port: Port, spec: TensorSpec, may_be_unset: set[str]) -> Operand:
        tracer = self._tracer
        for axis, dim in enumerate(spec.shape if port.varies else ()):
            given = _shape_entry(port, axis)
            if isinstance(dim, str) and dim not in self._sizes:
                most = self._max_sizes[dim]
                self._sizes[dim] = tracer.sizes.new(Range(0, most, frozenset([dim])))
                tracer.emit(SetSize(self._sizes[dim], given, 0, most))
                continue
            needed = self._sizes[dim] if isinstance(dim, str) else dim
            tracer.emit(Require(given, str(needed), may_be_unset=dim in may_be_unset))
        shape = tuple(self._sizes[dim] if isinstance(dim, str) else dim for dim in spec.shape)
        block = Block(port.role, tracer.most_bytes(shape, spec.dtype), port.number, port.name)
        return Operand(block, spec.dtype, shape)

    def _next_state(self, number: int, old: Operand, new: Operand) -> Operand:
        """Makes room for what the run leaves, though that may be more than the next one takes."""
        port, sizes = self._plan.states[number], self._tracer.sizes
        if len(old.shape) != len(new.shape):
            raise InputError(f"state '{port.name}' changes its rank")
        for before, after in zip(old.shape, new.shape, strict=True):
            if isinstance(before, int):
                sizes.require_equal(after, before)
        count = self._tracer.most_bytes(new.shape, new.dtype) // new.itemsize
        self._plan.states[number] = replace(port, count=max(port.count, count))
        return replace(old, shape=new.shape)

    def _grow_in_place(self, number: int, cache: Cache) -> None:
        """New tokens go after the old ones, where a run that fails leaves them unseen."""
        port, block = self._plan.states[number], cache.present.block
        batch, heads, stored, width = port.max_shape
        pitch = max(stored, int(self._tracer.sizes.range_of(cache.present.shape[TOKEN_AXIS]).high))
        cache.set_pitches(pitch, pitch)
        block.kind, block.index = "state", number
        self._plan.states[number] = replace(port, count=batch * heads * pitch * width, pitch=pitch)
        self._plan.steps.remove(cache.copying)
        cache.appending.is_last = True

    def _output(self, role: Literal["output", "state"], name: str, result: Operand) -> None:
        tracer = self._tracer
        ports = self._plan.outputs if role == "output" else self._plan.states
        size = tracer.most_bytes(result.shape, result.dtype)
        highs = (tracer.sizes.range_of(each).high for each in result.shape)
        port = Port(
            role,
            len(ports),
            name,
            result.dtype,
            max_shape=tuple(int(min(high, dims.LARGEST_DIM)) for high in highs),
            count=size // result.itemsize,
            varies=not dims.is_static(*result.shape),
            output_name=name,
        )
        ports.append(port)
        tracer.emit(Copy(result, replace(result, block=Block(role, size, port.number, name))))
        self._tell_shape(port, result.shape)

    def _tell_shape(self, port: Port, shape: Sequence[Size]) -> None:
        for axis, size in enumerate(shape if port.varies else ()):
            self._tracer.emit(TellSize(_shape_entry(port, axis), size))


def _shape_entry(port: Port, axis: int) -> str:
    owner = "state->" if port.role == "state" else ""
    return f"{owner}{port.identifier}_shape[{axis}]"


def _weight(index: int, var: tvm.ir.Var) -> Operand:
    shape = tuple(map(int, var.ty.shape.values))
    return Operand(Block("weight", 0, index), str(var.ty.dtype.dtype), shape)
