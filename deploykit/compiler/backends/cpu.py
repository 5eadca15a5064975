"""The back end for CPUs: deploykit's own schedules, and LLVM."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import tvm
from tvm import tirx

from deploykit.compiler.backends.library import link_library
from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.kernels.gemm.definition import Gemm
from deploykit.compiler.kernels.gemm.parameters import GemmParameters, TileParameters
from deploykit.compiler.kernels.gemm.tile_size import choose_nr
from deploykit.compiler.kernels.quantized.depthwise import DepthwiseParameters, QuantizedDepthwise
from deploykit.compiler.kernels.quantized.product import QuantizedProduct
from deploykit.compiler.kernels.quantized.tiles.choice import ProductParameters
from deploykit.compiler.kernels.scheduling import schedule_kernel
from deploykit.compiler.kernels.window import Window, WindowParameters
from deploykit.compiler.kernels.winograd.definition import Winograd
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.microkernels.table import microkernels_for
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.target import Cpu, llvm_target
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.approximations import approximated
from deploykit.compiler.tir.temporaries import without_lets
from deploykit.compiler.tuning.choices import Choices
from deploykit.frontend import half_sums
from deploykit.profile.cpus import vector_unit
from deploykit.profile.schema import Profile

# Storage rewriting would merge a register tile with the array that it is spilled to.
_PASS_CONFIG = {"tirx.disable_storage_rewrite": True}
# The schedules size their own buffers, and on a padded Winograd tile these take seconds.
_DISABLED_PASSES = ("s_tir.CompactBufferAllocation", "s_tir.PlanAndUpdateBufferAllocationLocation")


def pass_context(without: Sequence[str] = ()) -> tvm.transform.PassContext:
    """For generating code from kernels that this back end has scheduled."""
    disabled = [*_DISABLED_PASSES, *without]
    return tvm.transform.PassContext(opt_level=3, config=_PASS_CONFIG, disabled_pass=disabled)


class CpuBackend:
    def __init__(self, profile: Profile, optimisations: Optimisations) -> None:
        self._profile = profile
        halves = optimisations.runs(half_sums.PASS) and half_sums.has_half_arithmetic(profile)
        bounds_sums = optimisations.runs("NarrowSums")
        self.cpu = replace(Cpu.of(profile), computes_halves=halves, bounds_sums=bounds_sums)
        self._schedules = optimisations.runs("Schedule")
        self._approximates = bool(self.cpu.vector_bits) and optimisations.runs("Approximate")
        self.uses_winograd = self._schedules and optimisations.runs("Winograd")
        self.fuses_attention = self._schedules and optimisations.runs("Attention")
        self.is_integer_only = optimisations.is_integer_only
        unit = vector_unit(profile)
        self.maximum_keeps_nan = unit is not None and unit.maximum_keeps_nan
        self.microkernels: list[MicroKernel] = []
        if self._schedules and optimisations.runs("PackIntegers"):
            self.microkernels = microkernels_for(profile)
        self.tunable: Mapping[str, tuple[str, ...]] = {
            Gemm.name: GemmParameters.stored_names(),
            Winograd.name: TileParameters.stored_names(),
            Window.name: WindowParameters.stored_names(),
            QuantizedProduct.name: ProductParameters.stored_names(),
            QuantizedDepthwise.name: DepthwiseParameters.stored_names(),
        }

    def panel_width(self, dtype: str, rows: dims.Dim, columns: dims.Dim, choices: Choices) -> int:
        return choose_nr(self.cpu, TileParameters.read(choices), dtype, rows, columns)

    def routine_lanes(self, dtype: str) -> int:
        return self.cpu.lanes(dtype) if dtype == "float32" else 1

    def finish_routine(self, body: loops.Stmt) -> loops.Stmt:
        return without_lets(approximated(body)) if self._approximates else body

    def schedule(self, function: tirx.PrimFunc) -> Scheduled:
        if not self._schedules:
            return Scheduled(function)
        return schedule_kernel(function, self.cpu, self._approximates)

    def schedule_for_twin(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_kernel(function, self.cpu, self._approximates, portable=True).function

    def write_library(self, module: tvm.IRModule, path: Path, scratch: Path) -> None:
        with pass_context():
            link_library(module, self._profile, llvm_target(self._profile), path, scratch)
