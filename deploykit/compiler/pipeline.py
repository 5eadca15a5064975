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
from deploykit.compiler.ordering import in_fixed_order, sizes_before_uses
from deploykit.compiler.schedules.kernel import names_instructions, schedule_kernel
from deploykit.compiler.target import Cpu, llvm_target
from deploykit.model.preparation import Graph
from deploykit.model.tensors import TensorSpec
from deploykit.profile.schema import Profile

_TO_KERNELS = ("DecomposeOpsForInference", "LegalizeOps")
_GROUP = ("CanonicalizeBindings", "DeadCodeElimination", "AnnotateTIROpPattern", "FuseOps")
_MERGE = ("FuseTIR", "RewriteDataflowReshape", "DeadCodeElimination")
_TO_VM = (
    *("ToNonDataflow", "RemovePurityChecking", "CallTIRRewrite", "StaticPlanBlockMemory"),
    *("LowerAllocTensor", "KillAfterLastUse", "LowerRuntimeBuiltin", "ComputePrimValue"),
    *("VMShapeLower", "AttachGlobalSymbol"),
)
# Bounds the size of one kernel's expression, and with it the time to compile a long chain.
_FUSION = {"relax.FuseOps.max_depth": 48}


@dataclass(frozen=True)
class Description:
    """What the rest of deploykit needs to know of a compiled graph."""

    transform: onnx.ModelProto
    outputs: list[TensorSpec]
    max_sizes: dict[str, int]
    kernels: list[KernelCall]
    origins: list[provenance.Origin]
    """One for each of `kernels`."""


@dataclass(frozen=True)
class Lowered:
    module: tvm.IRModule
    description: Description
    portable_bodies: dict[str, Any]

    @property
    def portable_module(self) -> tvm.IRModule:
        """The same, with arithmetic in place of the instructions that only the target has."""
        module = self.module.clone()
        for name, body in self.portable_bodies.items():
            module[name] = module[name].with_body(body)
        return module


def lower(graph: Graph, profile: Profile, disabled: frozenset[str] = frozenset()) -> Lowered:
    def run(module: tvm.IRModule, names: tuple[str, ...]) -> tvm.IRModule:
        for name in (name for name in names if name not in disabled):
            with compiler_step(f"the pass {name}"):
                module = getattr(relax.transform, name)()(module)
        return module

    cpu = Cpu.of(profile, disabled)
    with llvm_target(profile), tvm.transform.PassContext(opt_level=3, config=_FUSION):
        with compiler_step("importing the graph"):
            imported = import_graph(graph, cpu)
            module = relax.backend.DispatchSortScan()(imported.module)
        marked = run(module, _TO_KERNELS)
        module = run(marked, _GROUP)
        with compiler_step("the pass FuseOps"):
            module = sizes_before_uses(module)
        calls = list(provenance.kernel_calls(marked, module, imported.marks))
        module = run(module, _MERGE)
        views = provenance.views(module, calls)
        schedules, portable = {}, {}
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                schedules[name.name_hint] = "plain"
            if isinstance(function, tirx.PrimFunc) and "Schedule" not in disabled:
                with compiler_step(f"the pass Schedule, on {name.name_hint},"):
                    module[name], schedules[name.name_hint] = schedule_kernel(function, cpu)
                    if names_instructions(function):
                        plain = schedule_kernel(function, replace(cpu, portable=True))[0]
                        portable[name.name_hint] = plain.body
        module = in_fixed_order(run(module, _TO_VM))
    kernels = [
        KernelCall(
            name=c.kernel, nodes=c.nodes, schedule="view" if is_view else schedules[c.kernel]
        )
        for c, is_view in zip(calls, views, strict=True)
    ]
    description = Description(
        imported.transform, imported.outputs, imported.max_sizes, kernels, calls
    )
    return Lowered(module, description, portable)
