"""A lowered model: scheduled kernels, and a main function that only calls them.

Both the VM's library and the static plan of `--aot` are made from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx
import tvm
from tvm import tirx

from deploykit.compiler.building.backend import Backend
from deploykit.compiler.building.size_limits import SizeLimits
from deploykit.compiler.calls import KernelCall
from deploykit.compiler.lowering.provenance import Origin
from deploykit.compiler.lowering.sites import Site
from deploykit.data.tensors import TensorSpec
from deploykit.frontend.pieces import Cutter, Piece
from deploykit.frontend.preparation import Graph


@dataclass(frozen=True)
class Description:
    """What the rest of deploykit needs to know of a compiled graph."""

    transform: onnx.ModelProto
    outputs: list[TensorSpec]
    max_sizes: dict[str, int]
    likely_sizes: tuple[dict[str, int], ...]
    kernels: list[KernelCall]
    origins: list[Origin]
    """One for each of `kernels`."""
    sites: dict[str, Site]
    tunable: Mapping[str, tuple[str, ...]]
    """For each schedule that has parameters, their stored names."""
    notes: tuple[str, ...]
    is_integer_only: bool

    @property
    def running(self) -> list[tuple[KernelCall, Origin]]:
        """The calls that are not mere views: main's in order, then each branch's and loop's."""
        pairs = zip(self.kernels, self.origins, strict=True)
        return [(kernel, origin) for kernel, origin in pairs if kernel.schedule != "view"]

    def pieces(self, graph: Graph) -> list[Piece | None]:
        """For each running kernel that makes new ONNX values, the graph that leads to those."""
        cutter, known, pieces = Cutter(graph), {spec.name for spec in graph.inputs}, []
        for _, origin in self.running:
            fresh = [v.spec.name for v in origin.results if v and v.spec.name not in known]
            pieces.append(cutter.cut(fresh, known) if fresh else None)
            known.update(fresh)
        return pieces


@dataclass(frozen=True)
class LoweredProgram:
    module: tvm.IRModule
    description: Description
    backend: Backend
    unportable: dict[str, tirx.PrimFunc]
    """Before scheduling, the kernels whose schedules only the target can run."""
    size_limits: SizeLimits

    def for_twin(self, module: tvm.IRModule) -> tvm.IRModule:
        """`module`, which was made from this program, with those scheduled for any CPU."""
        module = module.clone()
        for name, function in self.unportable.items():
            module[name] = module[name].with_body(self.backend.schedule_for_twin(function).body)
        return module
