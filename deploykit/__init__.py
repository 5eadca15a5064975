"""Put an ONNX model on an odd Linux device, and prove that it computes the same there.

The names in `__all__` are the public API. The subpackages are private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from deploykit.errors import DeploykitError, DeviceError, InputError, ToolError

if TYPE_CHECKING:
    from deploykit.support.ssh_options import SshOptions
    from deploykit.workflows.bench import bench
    from deploykit.workflows.build import build
    from deploykit.workflows.cache import CacheResult, cache_clear, cache_prune, cache_show
    from deploykit.workflows.ci import ci
    from deploykit.workflows.deploy import deploy
    from deploykit.workflows.doctor import doctor
    from deploykit.workflows.evaluate import EvaluateResult, evaluate
    from deploykit.workflows.export import export
    from deploykit.workflows.inspect import inspect
    from deploykit.workflows.inspection.results import InspectResult
    from deploykit.workflows.load import LoadedModel, load
    from deploykit.workflows.params import params_convert, params_show
    from deploykit.workflows.pool import devices, serve, tracker
    from deploykit.workflows.probe import probe
    from deploykit.workflows.profiles import profiles
    from deploykit.workflows.quantize import quantize
    from deploykit.workflows.results.bench import BenchResult, BenchTable
    from deploykit.workflows.results.build import BuildResult
    from deploykit.workflows.results.ci import CiResult
    from deploykit.workflows.results.machines import (
        DoctorResult,
        PoolStatus,
        ProbeResult,
        ProfileInfo,
        Service,
    )
    from deploykit.workflows.results.quantize import QuantizeResult
    from deploykit.workflows.results.shipping import (
        DeployResult,
        DeployTable,
        ExportResult,
        ParamsResult,
    )
    from deploykit.workflows.results.tune import TuneResult
    from deploykit.workflows.results.verify import VerifyResult
    from deploykit.workflows.run import RunResult, run
    from deploykit.workflows.tune import tune
    from deploykit.workflows.verify import verify
else:
    # By default a verb is in the module of its name.
    _HOMES = {
        **dict.fromkeys(("devices", "serve", "tracker"), "workflows.pool"),
        **dict.fromkeys(("params_convert", "params_show"), "workflows.params"),
        **dict.fromkeys(("cache_clear", "cache_prune", "cache_show"), "workflows.cache"),
        **dict.fromkeys(("BenchResult", "BenchTable"), "workflows.results.bench"),
        **dict.fromkeys(
            ("DoctorResult", "PoolStatus", "ProbeResult", "ProfileInfo", "Service"),
            "workflows.results.machines",
        ),
        **dict.fromkeys(
            ("DeployResult", "DeployTable", "ExportResult", "ParamsResult"),
            "workflows.results.shipping",
        ),
        "BuildResult": "workflows.results.build",
        "CacheResult": "workflows.cache",
        "CiResult": "workflows.results.ci",
        "EvaluateResult": "workflows.evaluate",
        "InspectResult": "workflows.inspection.results",
        "LoadedModel": "workflows.load",
        "QuantizeResult": "workflows.results.quantize",
        "RunResult": "workflows.run",
        "SshOptions": "support.ssh_options",
        "TuneResult": "workflows.results.tune",
        "VerifyResult": "workflows.results.verify",
    }

    # Loaded on first use: TVM and ONNX take seconds to import, and --help must not.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'deploykit' has no attribute '{name}'")
        module = _HOMES.get(name, f"workflows.{name}")
        found = getattr(importlib.import_module(f"deploykit.{module}"), name)
        if not isinstance(found, type):
            found = importlib.import_module("deploykit.workflows.commands").as_command(found)
        globals()[name] = found
        return found

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BenchResult",
    "BenchTable",
    "BuildResult",
    "CacheResult",
    "CiResult",
    "DeployResult",
    "DeployTable",
    "DeploykitError",
    "DeviceError",
    "DoctorResult",
    "EvaluateResult",
    "ExportResult",
    "InputError",
    "InspectResult",
    "LoadedModel",
    "ParamsResult",
    "PoolStatus",
    "ProbeResult",
    "ProfileInfo",
    "QuantizeResult",
    "RunResult",
    "Service",
    "SshOptions",
    "ToolError",
    "TuneResult",
    "VerifyResult",
    "bench",
    "build",
    "cache_clear",
    "cache_prune",
    "cache_show",
    "ci",
    "deploy",
    "devices",
    "doctor",
    "evaluate",
    "export",
    "inspect",
    "load",
    "params_convert",
    "params_show",
    "probe",
    "profiles",
    "quantize",
    "run",
    "serve",
    "tracker",
    "tune",
    "verify",
]
