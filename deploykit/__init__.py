"""Put an ONNX model on an odd Linux device, and prove that it computes the same there.

The names in `__all__` are the public API. The subpackages are private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from deploykit.errors import DeploykitError, DeviceError, InputError, ToolError

if TYPE_CHECKING:
    from deploykit.workflows.bench import bench
    from deploykit.workflows.build import build
    from deploykit.workflows.doctor import doctor
    from deploykit.workflows.profiles import profiles
    from deploykit.workflows.results import (
        BenchResult,
        BuildResult,
        DoctorResult,
        ProfileInfo,
        VerifyResult,
    )
    from deploykit.workflows.run import RunResult, run
    from deploykit.workflows.verify import verify
else:
    # Loaded on first use: TVM and ONNX take seconds to import, and --help must not.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'deploykit' has no attribute '{name}'")
        module = name if name.islower() else "run" if name == "RunResult" else "results"
        return getattr(importlib.import_module(f"deploykit.workflows.{module}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BenchResult",
    "BuildResult",
    "DeploykitError",
    "DeviceError",
    "DoctorResult",
    "InputError",
    "ProfileInfo",
    "RunResult",
    "ToolError",
    "VerifyResult",
    "bench",
    "build",
    "doctor",
    "profiles",
    "run",
    "verify",
]
