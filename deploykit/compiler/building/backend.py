"""What the rest of the compiler asks of a back end."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import tvm
from tvm import tirx

from deploykit.compiler.calls import Term
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tuning.choices import Choices

WHOLE = 0
"""The width of a panel that is all of its group's columns, for the back end to divide."""


@dataclass(frozen=True)
class Scheduled:
    function: tirx.PrimFunc
    kind: str = "plain"
    """The schedule's name in manifests."""
    tuned: bool = False
    needs_target: bool = False
    """Whether it names instructions or threads that other machines lack."""
    work: tuple[Term, ...] = ()
    multiplies: str | None = None


class Backend(Protocol):
    microkernels: list[MicroKernel]
    """For products of bytes, best first. Empty if there are no kernels for those."""
    cpu: Cpu
    is_integer_only: bool
    """Whether quantized operators are requantized in integers."""
    uses_winograd: bool
    fuses_attention: bool
    maximum_keeps_nan: bool
    tunable: Mapping[str, tuple[str, ...]]
    """For each schedule that has parameters, their stored names."""

    def panel_width(self, dtype: str, rows: dims.Dim, columns: dims.Dim, choices: Choices) -> int:
        """`nr` for a GEMM, by which its weights are packed, or WHOLE."""

    def routine_lanes(self, dtype: str) -> int:
        """How wide the vectors of a kernel that writes its own loops may be."""

    def finish_routine(self, body: loops.Stmt) -> loops.Stmt:
        """Such a kernel is not scheduled, so it gets the back end's vector functions here."""

    def schedule(self, function: tirx.PrimFunc) -> Scheduled:
        """Writes the loops of a fused kernel."""

    def schedule_for_twin(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """The same for any CPU, where the result of `schedule` needs the target."""

    def write_library(self, module: tvm.IRModule, path: Path, scratch: Path) -> None:
        """Compiles and links a module that has been lowered for the VM."""
