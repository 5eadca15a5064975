"""The three ways in which a user runs a bundle: through the agent, by the SDK, and with --aot."""

import functools
import math
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from on_boards import PATIENCE_SECONDS
from shipping import linked

import deploykit
from deploykit.data.tensors import Tensors
from deploykit.device.emulation.estimator import with_estimator
from deploykit.device.emulation.qemu import find_emulator
from deploykit.device.estimating import estimate_run
from deploykit.device.selection import DeviceRequest, reached
from deploykit.estimate.cores import find_core
from deploykit.package.bundle.folder import Bundle
from deploykit.package.kept_libraries import with_static_library
from deploykit.profile.schema import Profile
from deploykit.workflows.shared.programs import program_of

Timer = Callable[[int], float]
"""Runs once untimed and then so many times, and returns what one took, in seconds or in cycles."""
Opened = Iterator[tuple[Tensors, Timer]]
"""The outputs of a run, and the timer of the same program."""

_SDK_TIMER = Path(__file__).with_name("sdk_timer.c")
_scratch = tempfile.TemporaryDirectory()


def is_estimated(profile: Profile) -> bool:
    return profile.architecture.name != "x86_64" and find_core(profile) is not None


@contextmanager
def _in_session(bundle: Bundle, inputs: Tensors, threads: int, aot: bool) -> Opened:
    profile = bundle.manifest.profile
    program = program_of(with_static_library(bundle) if aot else bundle)
    request = DeviceRequest(timeout=PATIENCE_SECONDS, aot=aot)
    with reached(profile, request) as device, device.open() as session:
        session.use_threads(threads)
        model = session.load(program)

        def measure(runs: int) -> float:
            if is_estimated(profile):
                return estimate_run(profile, program, inputs, PATIENCE_SECONDS, aot).cycles
            return model.time(runs, 1)[0]

        yield model.run(inputs), measure


@contextmanager
def _by_sdk(bundle: Bundle, inputs: Tensors, threads: int) -> Opened:
    manifest, profile = bundle.manifest, bundle.manifest.profile
    words = [str(_sdk_timer(bundle)), str(bundle.path), str(threads), "seconds"]
    if is_estimated(profile):
        emulator = with_estimator(find_emulator(profile), profile)
        words = emulator.command([*words[:-1], "cycles"]).arguments
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, **pipes) as child:

        def receive(dtype: str, count: int) -> np.ndarray:
            size = count * np.dtype(dtype).itemsize
            if len(data := child.stdout.read(size)) < size:
                raise RuntimeError(child.stderr.read().decode() or f"status {child.wait()}")
            return np.frombuffer(data, dtype)

        def measure(runs: int) -> float:
            child.stdin.write(struct.pack("q", runs))
            child.stdin.flush()
            return float(receive("float64", 1)[0])

        for array in (inputs[spec.name] for spec in manifest.inputs):
            child.stdin.write(np.array(array.shape, np.int64).tobytes() + array.tobytes())
        child.stdin.flush()
        outputs = {}
        for spec in manifest.outputs:
            shape = receive("int64", len(spec.shape))
            outputs[spec.name] = receive(spec.dtype, math.prod(shape)).reshape(shape)
        yield outputs, measure


def _sdk_timer(bundle: Bundle) -> Path:
    """One program serves every model of a profile."""
    folder = Path(_scratch.name, bundle.manifest.profile.name)
    if not (folder / "timer").exists():
        export = deploykit.export(bundle.path, output=folder)
        linked(export, _SDK_TIMER.read_text(), folder / "timer", "-O2")
    return folder / "timer"


WAYS = {
    "agent": functools.partial(_in_session, aot=False),
    "sdk": _by_sdk,
    "aot": functools.partial(_in_session, aot=True),
}
