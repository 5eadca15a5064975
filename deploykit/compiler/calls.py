"""The calls of kernels that a compiled model makes, as its manifest records them."""

import pydantic

OBSERVED_MAIN = "observed_main"
"""Beside `main`, in a library that runs a static plan. It shows each kernel to an observer."""
STREAMED_MAIN = "streamed_main"
"""In a library whose key-value caches can grow in place, as native/plan/cache.h describes."""


class Term(pydantic.BaseModel, frozen=True):
    """So many operations, times each of `sizes`, which are axes of a kernel's tensor arguments."""

    factor: int
    sizes: tuple[tuple[int, int], ...] = ()


class KernelCall(pydantic.BaseModel, frozen=True):
    name: str
    """The kernel's symbol in model.so. Layers of one shape share a kernel."""
    nodes: tuple[str, ...]
    """The ONNX nodes that this call computes."""
    schedule: str
    tuned: bool = False
    work: tuple[Term, ...] = ()
    multiplies: str | None = None
    """The dtype of its operands, if most of its work is multiply-adds."""
