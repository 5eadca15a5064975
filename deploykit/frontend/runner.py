"""What a format's own runtime offers as a reference, and how it fails."""

import os
from typing import Any, Protocol

from deploykit.data.tensors import Array, Tensors


class ReferenceFailure(Exception):
    """The reference could not load the model, or not run it on these inputs."""


class Runner(Protocol):
    """Whatever gives a model's expected outputs."""

    name: str

    def run(self, inputs: Tensors) -> dict[str, Array]:
        """Raises ReferenceFailure if it cannot."""


def import_onnx_runtime() -> Any:
    # It would otherwise report usage to its makers, and leave a device identifier on disk.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
