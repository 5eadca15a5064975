"""Estimates the cycles that a model takes on a real core, from a run under QEMU."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from deploykit.data.tensors import Array, Tensors
from deploykit.device.emulation.estimator import with_estimator
from deploykit.device.session import Program
from deploykit.device.static_session import StaticDevice
from deploykit.device.tracing import Trace, traced_runs
from deploykit.device.transports.qemu import emulated_device
from deploykit.errors import InputError
from deploykit.estimate.cores import Core, find_core, why_no_core
from deploykit.profile.schema import Profile

_CYCLES, _WAITING, _INSTRUCTIONS = range(3)


@dataclass(frozen=True)
class Estimate:
    """Of one warm run."""

    core: Core
    cycles: int
    waiting: int
    """Of those cycles, the ones spent waiting for the outer caches and memory."""
    instructions: int
    kernels: Trace | None = None
    """In cycles. The next two have the same spans, in cycles of waiting and in instructions."""
    kernel_waiting: Trace | None = None
    kernel_instructions: Trace | None = None


def estimate_run(
    profile: Profile,
    program: Program,
    inputs: Tensors,
    timeout: float,
    aot: bool = False,
    *,
    threads: int = 1,
    per_kernel: bool = False,
) -> Estimate:
    """Raises NoPlugins if this QEMU cannot do it."""
    core = find_core(profile)
    if core is None:
        raise InputError(why_no_core(profile))
    device = emulated_device("qemu", profile, timeout, counted=False)
    assert device.emulator
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "readings")
        device = replace(device, emulator=with_estimator(device.emulator, profile, log))
        with (StaticDevice(device, profile) if aot else device).open() as session:
            session.use_threads(threads)
            # Loading is a measured call that differs between runs, so the core must not see it.
            # A runner loads nothing, and takes its meter from the session as it starts.
            if aot:
                session.count_instructions()
            model = session.load(program)
            session.count_instructions()
            model.set_inputs(inputs)
            # Only a measured run fills the simulated caches.
            model.measure_run()
            model.measure_run()
            start, end = _take_readings(log)[-2:]
            estimate = Estimate(core, *(end - start).tolist())
            if not per_kernel:
                return estimate
            (trace,) = traced_runs(model, 1)
            readings = _take_readings(log)
    return replace(
        estimate,
        kernels=trace,
        kernel_waiting=_converted(trace, readings, _WAITING),
        kernel_instructions=_converted(trace, readings, _INSTRUCTIONS),
    )


def _take_readings(log: Path) -> Array:
    readings = np.fromfile(log, np.int64).reshape(-1, 3)
    log.unlink()
    return readings


def _converted(trace: Trace, readings: Array, column: int) -> Trace:
    """The same trace, by another of the totals that the plugin noted at each reading."""
    cycles, totals = readings[:, _CYCLES], readings[:, column]

    def total_at(time: float) -> int:
        return round(float(np.interp(trace.origin + time, cycles, totals)))

    spans = []
    for span in trace.spans:
        start, end = total_at(span.start), total_at(span.start + span.length)
        spans.append(replace(span, start=start - total_at(0), length=end - start))
    return Trace(int(totals[-1] - totals[0]), spans)
