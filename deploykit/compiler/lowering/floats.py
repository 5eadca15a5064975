"""Finds the nodes that use floats. Those are slow between quantized layers, and with no FPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
import tvm
from tvm import relax

from deploykit.compiler.calls import KernelCall
from deploykit.compiler.graph.passes import is_quantized
from deploykit.compiler.lowering.provenance import Mark, Nodes, with_nodes
from deploykit.compiler.relax_passes import is_call_of, straight_functions
from deploykit.frontend.graphs import all_nodes
from deploykit.frontend.traits import movers
from deploykit.profile.cpus import has_fpu
from deploykit.profile.schema import Profile
from deploykit.support.terminal import one_line

_QUANTIZED_TYPES = {"int8", "uint8", "int16", "uint16"}
_LAYER_SCHEDULES = ("tiled", "window", "winograd")
_EXACT_IN_FLOATS = movers("rearranges") | {"DequantizeLinear", "QuantizeLinear"}
_MOST_NAMES = 8


@dataclass(frozen=True)
class UseOfFloats:
    notes: Sequence[str] = ()
    are_only_converted: bool = False
    """To a quantized model's integers and back, which every CPU does alike."""


@dataclass(frozen=True)
class _Step:
    result: relax.Var
    operands: Sequence[relax.Var]
    is_kernel: bool
    nodes: Nodes

    @property
    def uses_floats(self) -> bool:
        return self.is_kernel and any("float" in _type_of(v) for v in (self.result, *self.operands))


def use_of_floats(
    marked: tvm.IRModule,
    marks: Sequence[Mark],
    calls: Sequence[KernelCall],
    model: onnx.ModelProto,
    profile: Profile,
) -> UseOfFloats:
    """`marked` is from before fusion, when each value still has its own binding."""
    quantized = is_quantized(model)
    if not quantized and has_fpu(profile):
        return UseOfFloats()
    functions = [_steps_of(marked[name], marks) for name in straight_functions(marked)]
    in_floats = set(_float_nodes(step for steps in functions for step in steps))
    exact = {node.name for node in all_nodes(model) if node.op_type in _EXACT_IN_FLOATS}
    notes = []
    between = _float_nodes(step for steps in functions for step in _between_integers(steps))
    if quantized and between:
        named = [name for name in between if name not in exact] or between
        notes.append(f"The quantized model falls back to floats in {_listed(named)}.")
    layers = (name for call in calls if call.schedule in _LAYER_SCHEDULES for name in call.nodes)
    slow = [name for name in dict.fromkeys(layers) if name in in_floats and name not in exact]
    if slow and not has_fpu(profile):
        notes.append(
            f"Profile {profile.name} has no FPU, so the floats in {_listed(slow)} are computed "
            "in software, many times slower than the int8 that 'deploykit quantize' gives."
        )
    return UseOfFloats(notes, quantized and in_floats <= exact)


def _steps_of(function: relax.Function, marks: Sequence[Mark]) -> list[_Step]:
    return [
        _Step(
            binding.var,
            relax.analysis.free_vars(binding.value),
            is_call_of(binding.value, "relax.call_tir"),
            nodes,
        )
        for binding, nodes in with_nodes(function, marks)
    ]


def _float_nodes(steps: Iterable[_Step]) -> list[str]:
    return list(dict.fromkeys(name for step in steps if step.uses_floats for name in step.nodes))


def _between_integers(steps: Sequence[_Step]) -> list[_Step]:
    """Those on a path from one quantized tensor that the model computes to another."""
    quantized = {s.result for s in steps if s.is_kernel and _type_of(s.result) in _QUANTIZED_TYPES}
    after: set[relax.Var] = set()
    for step in steps:
        if any(operand in after or operand in quantized for operand in step.operands):
            after.add(step.result)
    before = set(quantized)
    for step in reversed(steps):
        if step.result in before:
            before.update(step.operands)
    return [step for step in steps if step.result in after and step.result in before]


def _type_of(var: relax.Var) -> str:
    return str(var.ty.dtype.dtype) if isinstance(var.ty, relax.TensorType) and var.ty.dtype else ""


def _listed(nodes: Sequence[str]) -> str:
    names = ", ".join(f"'{name}'" for name in nodes[:_MOST_NAMES])
    more = f" and {len(nodes) - _MOST_NAMES} more" if len(nodes) > _MOST_NAMES else ""
    return one_line(f"node{'s' * (len(nodes) > 1)} {names}{more}")
