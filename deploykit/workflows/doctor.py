"""The doctor verb."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from importlib.metadata import requires, version
from pathlib import Path
from typing import Unpack

import numpy as np

from deploykit.compiler.backends.cuda.compilers import find_compiler
from deploykit.device.emulation.plugins import why_alignment_is_unchecked, why_plugins_fail
from deploykit.device.emulation.qemu import find_emulator
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.transports.gpu.cuda import choose_dl_device
from deploykit.device.transports.table import transport_of
from deploykit.errors import DeviceError, ToolError
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.runtime.agent import agent_path
from deploykit.runtime.patches import PATCHES
from deploykit.runtime.sources import stage_sources
from deploykit.support.cache import cache_root
from deploykit.support.files import PathLike
from deploykit.support.processes import Command, run_commands
from deploykit.toolchain.selection import select_toolchain
from deploykit.toolchain.zig import zig_program
from deploykit.workflows.options import DeviceOptions
from deploykit.workflows.probe import probe
from deploykit.workflows.results.machines import Check, DoctorResult

_LEAST_FREE_BYTES = 2**30


def doctor(*, profile: PathLike | None = None, **options: Unpack[DeviceOptions]) -> DoctorResult:
    """Checks the tools and the cache, and a profile's toolchain, emulator and agent.

    By default the profiles are armeb and host. An agent that is not built yet is built only if a
    device is given. A remote device with no profile is only reached.
    """
    request = DeviceRequest(**options)
    checks = [_check("cache", _cache), _check("packages", _packages)]
    checks += [_check("TVM sources", _sources), _check("zig", _zig)]
    chosen = profile or request.default_profile
    traits = request.traits
    names: list[PathLike]
    if chosen:
        names = [chosen]
    elif traits is None or traits.is_emulator:
        names = ["armeb", "host"]
    elif traits.is_remote:
        names = []
        checks.append(_check("device", lambda: _remote(options)))
    else:
        names = ["host"]
    # Profiles are looked up through the cache.
    for target in map(load_profile, names if checks[0].passed else []):
        checks.append(_check(f"{target.name}: toolchain", functools.partial(_toolchain, target)))
        if not target.has_own_runtime:
            check = functools.partial(_accelerator, target, request)
            checks.append(_check(f"{target.name}: GPU", check))
            continue
        if transport_of(request.destination_for(target)).TRAITS.is_emulator:
            checks.append(_check(f"{target.name}: QEMU", functools.partial(_emulator, target)))
        checks.append(_check(f"{target.name}: agent", functools.partial(_agent, target, request)))
    return DoctorResult(all(check.passed for check in checks), tuple(checks))


def _check(name: str, probe: Callable[[], str]) -> Check:
    try:
        return Check(name, True, probe())
    except (ToolError, DeviceError) as error:
        return Check(name, False, error.message, error.hint)


def _cache() -> str:
    root, hint = cache_root(), "Set DEPLOYKIT_CACHE to a writable folder with 1 GB free."
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise ToolError(f"cannot write to {root}: {error.strerror}", hint) from error
    free = shutil.disk_usage(root).free
    if free < _LEAST_FREE_BYTES:
        raise ToolError(f"{root} has only {free // 2**20} MB free", hint)
    return f"{root}, {free // 2**30} GB free"


def _packages() -> str:
    needs = [need.split("==") for need in requires("deploykit") or [] if ";" not in need]
    pins = {need[0].partition("[")[0]: need[1] for need in needs if len(need) == 2}
    for package, pinned in pins.items():
        if version(package) != pinned:
            raise ToolError(
                f"{package} is {version(package)}, but deploykit needs {pinned}",
                f"Run: pip install {package}=={pinned}",
            )
    return ", ".join(f"{name} {version(name)}" for name in (*pins, "onnx", "onnxruntime"))


def _sources() -> str:
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        stage_sources(Path(scratch), PATCHES)
    return f"present, and all {len(PATCHES)} fixes apply"


def _zig() -> str:
    run_commands([Command("running zig", [zig_program(), "version"])])
    return str(zig_program())


def _emulator(profile: Profile) -> str:
    emulator = find_emulator(profile)
    found = f"{emulator.version()}, as {emulator.cpu}"
    if obstacle := why_plugins_fail(emulator):
        lost = "instructions are not counted, and unaligned accesses are not looked for"
        return f"{found}; {lost}: {obstacle}"
    if obstacle := why_alignment_is_unchecked(emulator, select_toolchain(profile)):
        return f"{found}; unaligned accesses are not looked for: {obstacle}"
    return found


def _toolchain(profile: Profile) -> str:
    return select_toolchain(profile).description


def _remote(options: DeviceOptions) -> str:
    found = probe(**options)
    return f"{found.device} is {found.architecture}, with Linux {found.kernel}"


def _accelerator(profile: Profile, request: DeviceRequest) -> str:
    assert profile.gpu is not None
    compiling = f"kernels are compiled by {find_compiler(profile.gpu.arch).description}"
    if not request.device:
        return compiling
    with reached(profile, request) as device, device.open() as session:
        choose_dl_device(session.client, profile, session.device)
        return f"{session.device} has one that fits; {compiling}"


def _agent(profile: Profile, request: DeviceRequest) -> str:
    if not request.device and not agent_path(select_toolchain(profile)).is_file():
        return f"not built yet; 'deploykit build --profile {profile.name}' builds it"
    pattern = np.arange(0x01020304, 0x01020404, dtype=np.int32)
    with reached(profile, request) as device, device.open() as session:
        if not np.array_equal(session.client.get(session.client.put(pattern)), pattern):
            raise DeviceError(f"an array came back changed from {session.device}")
        return f"answers on {session.device}, with {session.use_threads(None)} threads"
