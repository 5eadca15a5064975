"""The C that describes a plan to native/plan/vm_entry.c."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from deploykit.compiler.backends.aot.for_vm import Bytes, VmPlan, bytes_of
from deploykit.compiler.backends.aot.frame import Frame
from deploykit.compiler.backends.aot.plan import Operand, Size, Variable
from deploykit.compiler.backends.aot.sizes import factored, saturating_product
from deploykit.compiler.backends.aot.source import c_array, c_struct, steps_of, tables_of
from deploykit.compiler.building.emitter import MAX_TENSOR_BYTES
from deploykit.data.tensors import dlpack_type

_RANK_OF_A_SIZE = -1


def vm_source(made: VmPlan) -> str:
    plan = made.plan
    frame, calls = Frame(plan, (), ()), plan.calls
    operands = _OperandTable(frame)
    for tensor in plan.tensors:
        operands.add(tensor)
    kernels, kernel_ids = list[str](), list[int]()
    for use, group in itertools.groupby(calls, lambda call: call.kernel):
        stages = list(group)
        numbers = len(kernel_ids), len(kernel_ids) + len(stages) - 1
        counts = len(operands.rows), len(use.arguments), use.result_count
        kernel_ids += [len(kernels)] * len(stages)
        # The name is that of a function, and so needs no escapes.
        kernels.append(c_struct(f'"{use.name}"', *numbers, *counts))
        overwritten = stages[-1].overwritten_inputs
        for position, argument in enumerate(use.arguments):
            operands.add(argument, position in overwritten)
    caches = []
    for cache in made.caches:
        words = (frame.place(v)[0] for v in (cache.past_pitch, cache.pitch, cache.is_in_place))
        caches.append(c_struct(cache.input, cache.output, *words))
    model = {
        "lay_out": "lay_out",
        "steps": "steps",
        "stages": "kStages",
        "kernel_ids": "kKernelIds",
        "calls": "kCalls",
        "places": "kPlaces",
        "dims": "kDims",
        "kernels": "kKernels",
        "operands": "kOperands",
        "caches": "kCaches",
        "cache_count": len(caches),
        "kernel_count": len(kernels),
        "input_count": made.input_count,
        "input_dim_count": sum(len(tensor.shape) for tensor in plan.tensors[: made.input_count]),
        "first_output": len(plan.tensors) - len(made.outputs),
        "tensor_count": len(plan.tensors),
        "first_buffer": frame.first_buffer,
        "first_size": frame.first_size,
        "frame_length": frame.length,
        "alignment": plan.alignment,
    }
    layout = steps_of(frame, made.sizing, list(_layout(made, frame)))
    parts = [
        '#include "plan/vm_entry.h"',
        tables_of(frame),
        c_array("Stage* const kStages", [call.symbol for call in calls]),
        c_array("const uint32_t kKernelIds", kernel_ids),
        c_array("const Kernel kKernels", kernels),
        c_array("const Operand kOperands", operands.rows),
        c_array("const Cache kCaches", caches),
        c_array("const Place kDims", operands.dims),
        f"static int lay_out(Run* run, const int64_t* dims) {{\n  (void)dims;\n{layout}\n}}",
        f"static int steps(Run* run) {{\n{steps_of(frame, plan.steps)}\n}}",
        f"const Model deploykit_model = {c_struct(*(f'.{k} = {v}' for k, v in model.items()))};\n",
    ]
    return "\n".join(parts)


def _layout(made: VmPlan, frame: Frame) -> Iterator[str]:
    plan, mask = made.plan, made.plan.alignment - 1
    for output in made.outputs:
        yield from _most_of([bytes_of(output)])
    yield f"run->workspace_bytes = {plan.arena_bytes};"
    yield f"run->thread_bytes = {plan.thread_bytes};"
    for index, needs in enumerate(made.buffers):
        yield from _most_of(needs)
        yield f"value = (value + {mask}) & ~{mask};"
        yield f"run->frame[{frame.first_buffer + index}] = run->workspace_bytes;"
        yield "run->workspace_bytes += value;"
        if index >= len(made.buffers) - made.private_count:
            yield "run->thread_bytes += value;"


def _most_of(needs: Sequence[Bytes]) -> Iterator[str]:
    """Leaves it in `value`."""
    largest: dict[tuple[Variable, ...], int] = {}
    for constant, variables in map(factored, needs):
        largest[variables] = max(constant, largest.get(variables, 0))
    yield "value = 0;"
    for variables, constant in largest.items():
        yield f"value = larger(value, {saturating_product([constant, *variables])});"
    yield f"if (value > {MAX_TENSOR_BYTES}) return too_large();"


class _OperandTable:
    def __init__(self, frame: Frame) -> None:
        self.rows: list[str] = []
        self.dims: list[str] = []
        self._frame = frame
        self._first_dims: dict[tuple[Size, ...], int] = {}

    def add(self, argument: Operand | Size, is_overwritten: bool = False) -> None:
        place = c_struct(*self._frame.place(argument))
        if not isinstance(argument, Operand):
            self.rows.append(c_struct(place, 0, _RANK_OF_A_SIZE, 0, 0, 0))
            return
        if (shape := argument.shape) not in self._first_dims:
            self._first_dims[shape] = len(self.dims)
            self.dims += [c_struct(*self._frame.place(size)) for size in shape]
        code, bits, _ = dlpack_type(np.dtype(argument.dtype))
        self.rows.append(
            c_struct(place, self._first_dims[shape], len(shape), code, bits, int(is_overwritten))
        )
