"""From a prepared graph to scheduled IR, which any CPU's code generator can take."""

from dataclasses import dataclass, replace
from typing import Any

import onnx
import tvm
from tvm import relax, tirx

from deploykit.bundle.manifest import KernelCall
from deploykit.compiler import provenance
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.importer import import_graph
from deploykit.compiler.schedules.kernel import names_instructions, schedule_kernel
from deploykit.compiler.target import Cpu, llvm_target
from deploykit.model.preparation import Graph
from deploykit.model.tensors import TensorSpec
from deploykit.profile.schema import Profile

_passes = relax.transform
# Bounds the size of one kernel's expression, and with it the time to compile a long chain.
_FUSION = {"relax.FuseOps.max_depth": 48}


@dataclass(frozen=True)
class Lowered:
    module: tvm.IRModule
    transform: onnx.ModelProto
    outputs: list[TensorSpec]
    max_sizes: dict[str, int]
    kernels: list[KernelCall]
    portable_bodies: dict[str, Any]

    @property
    def portable_module(self) -> tvm.IRModule:
        """The same, with arithmetic in place of the instructions that only the target has."""
        module = self.module.clone()
        for name, body in self.portable_bodies.items():
            module[name] = module[name].with_body(body)
        return module


def lower(graph: Graph, profile: Profile) -> Lowered:
    cpu = Cpu.of(profile)
    with llvm_target(profile), tvm.transform.PassContext(opt_level=3, config=_FUSION):
        imported = import_graph(graph, cpu)
        marked = _run(
            imported.module,
            _passes.DecomposeOpsForInference(),
            relax.backend.DispatchSortScan(),
            _passes.LegalizeOps(),
        )
        module = _run(
            marked,
            _passes.CanonicalizeBindings(),
            _passes.DeadCodeElimination(),
            _passes.AnnotateTIROpPattern(),
            _passes.FuseOps(),
        )
        calls = list(provenance.kernel_calls(marked, module, imported.marks))
        module = _run(
            module,
            _passes.FuseTIR(),
            _passes.RewriteDataflowReshape(),
            _passes.DeadCodeElimination(),
        )
        portable = {
            name.name_hint: schedule_kernel(function, replace(cpu, portable=True))[0].body
            for name, function in module.functions_items()
            if isinstance(function, tirx.PrimFunc) and names_instructions(function)
        }
        schedules = _schedule(module, cpu)
        module = _run(
            module,
            _passes.ToNonDataflow(),
            _passes.RemovePurityChecking(),
            _passes.CallTIRRewrite(),
            _passes.StaticPlanBlockMemory(),
            _passes.LowerAllocTensor(),
            _passes.KillAfterLastUse(),
            _passes.LowerRuntimeBuiltin(),
            _passes.ComputePrimValue(),
            _passes.VMShapeLower(),
            _passes.AttachGlobalSymbol(),
        )
    kernels = [
        KernelCall(name=name, nodes=nodes, schedule=schedules.get(name, "view"))
        for name, nodes in calls
    ]
    return Lowered(
        module, imported.transform, imported.outputs, imported.max_sizes, kernels, portable
    )


def _run(module: tvm.IRModule, *passes: tvm.transform.Pass) -> tvm.IRModule:
    for step in passes:
        with compiler_step(f"the pass {step.info.name}"):
            module = step(module)
    return module


def _schedule(module: tvm.IRModule, cpu: Cpu) -> dict[str, str]:
    """Replaces each kernel in `module`. Returns which schedule each got."""
    schedules = {}
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            with compiler_step(f"scheduling {name.name_hint}"):
                module[name], schedules[name.name_hint] = schedule_kernel(function, cpu)
    return schedules
