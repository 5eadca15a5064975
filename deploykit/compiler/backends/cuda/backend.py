"""Kernels are defined plainly, scheduled by TVM's own rules, and compiled here."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.backends.cuda.c_semantics import mending_c_semantics
from deploykit.compiler.backends.cuda.compilers import find_compiler
from deploykit.compiler.backends.cuda.imports import write_imports
from deploykit.compiler.backends.cuda.schedules import MATMUL, MatmulParameters, schedule_for_gpu
from deploykit.compiler.backends.library import link_library
from deploykit.compiler.building.backend import WHOLE, Scheduled
from deploykit.compiler.kernels.scheduling import schedule_kernel
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.target import Cpu, llvm_target
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tuning.choices import Choices
from deploykit.profile.schema import GpuSection, Profile

_LOCAL_CUDA = "ffi.Module.create.cuda"


class CudaBackend:
    def __init__(self, profile: Profile, gpu: GpuSection, optimisations: Optimisations) -> None:
        self._profile, self._gpu = profile, gpu
        self._uses_rules = optimisations.runs("Schedule")
        self.microkernels: list[MicroKernel] = []
        self.cpu = Cpu.of(profile)
        self.is_integer_only = optimisations.is_integer_only
        self.uses_winograd = False
        self.fuses_attention = False
        self.maximum_keeps_nan = False
        self.tunable: Mapping[str, tuple[str, ...]] = {MATMUL: MatmulParameters.stored_names()}

    def panel_width(self, dtype: str, rows: dims.Dim, columns: dims.Dim, choices: Choices) -> int:
        return WHOLE

    def routine_lanes(self, dtype: str) -> int:
        return 1

    def finish_routine(self, body: loops.Stmt) -> loops.Stmt:
        return body

    def schedule(self, function: tirx.PrimFunc) -> Scheduled:
        return schedule_for_gpu(function, self._gpu, self._target(), self._uses_rules)

    def schedule_for_twin(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return schedule_kernel(function, Cpu.of(self._profile), approximates=False).function

    def write_library(self, module: tvm.IRModule, path: Path, scratch: Path) -> None:
        to_cubin = functools.partial(find_compiler(self._gpu.arch).cubin, arch=self._gpu.arch)

        def pack_imports(library: Any, *_: object) -> str:
            packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(library)
            return str(write_imports(packed.numpy().tobytes(), to_cubin, self._profile, scratch))

        if tvm.get_global_func(_LOCAL_CUDA, allow_missing=True):
            # On a machine that has a GPU, TVM would compile the kernels for that one.
            tvm_ffi.remove_global_func(_LOCAL_CUDA)
        module = module.clone()
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                module[name] = _with_numbered_sizes(function)
        # CUDA's vector types have no operators, and TVM spells out only some of them.
        passes = tvm.transform.PassContext(opt_level=3, config={"tirx.disable_vectorize": True})
        with passes, mending_c_semantics():
            link_library(module, self._profile, self._target(), path, scratch, pack_imports)

    def _target(self) -> tvm.target.Target:
        """Every attribute that TVM would otherwise read from this machine's GPU is given."""
        options = {
            "kind": "cuda",
            "arch": self._gpu.arch,
            "max_num_threads": self._gpu.threads_per_block,
            "max_threads_per_block": self._gpu.threads_per_block,
            "max_shared_memory_per_block": 1024 * self._gpu.shared_memory_kb,
            "thread_warp_size": self._gpu.warp_size,
        }
        return tvm.target.Target(options, llvm_target(self._profile))


def _with_numbered_sizes(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """A size's name is the model's own text, and TVM would write it into the CUDA source."""
    sizes = [param for param in kernel.params if isinstance(param.ty, tvm.ir.PrimType)]
    for param in kernel.params:
        sizes += [size for size in getattr(param.ty, "shape", ()) if isinstance(size, tirx.Var)]
    numbered = {size: tirx.Var(f"size{index}", size.ty) for index, size in enumerate(sizes)}
    return tvm_ffi.structural_map(kernel, (tvm.ir.Var, lambda var: numbered.get(var, var)))
