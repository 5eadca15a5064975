"""A static plan with its kernels compiled. Reading one takes neither TVM nor ONNX."""

from dataclasses import dataclass

from deploykit.compiler.backends.aot.plan import Plan
from deploykit.compiler.calls import KernelCall
from deploykit.data.tensors import Tensors


@dataclass(frozen=True)
class CompiledPlan:
    """It holds no weights and no public names, so libraries with any can be linked from it."""

    plan: Plan
    object_code: bytes
    kernels: tuple[KernelCall, ...]
    transform: bytes
    """The ONNX model that packs the weights as these kernels read them."""
    output_names: tuple[str, ...]
    variables: Tensors
    """Their initial values."""
