"""The devices that measure: one, or every free one of a pool. They may leave and join."""

import queue
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from deploykit.compiler.tuning.records import Metric
from deploykit.data.tensors import Tensors
from deploykit.device.counting import counting_session
from deploykit.device.emulation.plugins import why_plugins_fail
from deploykit.device.emulation.qemu import find_emulator
from deploykit.device.estimating import Estimate, estimate_run
from deploykit.device.link import LinkError
from deploykit.device.rpc import CrashError, RemoteError
from deploykit.device.session import Session
from deploykit.device.transports.base import Device
from deploykit.errors import DeviceError, ToolError
from deploykit.estimate.cores import find_core
from deploykit.profile.schema import Profile
from deploykit.workflows.tuning.builds import Build

Result = TypeVar("Result")
# A job that has taken down so many sessions is at fault itself.
_MOST_TRIES = 3


@dataclass(frozen=True)
class Estimator:
    """Cycles depend on addresses, so each build gets a fresh session in this machine's QEMU."""

    profile: Profile
    timeout: float
    _known: dict[tuple[Build, bool], Estimate] = field(default_factory=dict)

    def estimate(self, build: Build, inputs: Tensors, per_kernel: bool = False) -> Estimate:
        """A build always comes with the same inputs."""
        if (build, per_kernel) not in self._known:
            run = self.profile, build.program, inputs, self.timeout
            self._known[build, per_kernel] = estimate_run(*run, per_kernel=per_kernel)
        return self._known[build, per_kernel]


def _can_estimate(profile: Profile) -> bool:
    with suppress(ToolError):
        return bool(find_core(profile)) and not why_plugins_fail(find_emulator(profile))
    return False


@dataclass(frozen=True, eq=False)
class Lease:
    """An open session on one of the devices."""

    session: Session
    meter: Session
    """Where costs are measured: for an emulator that cannot count, this machine's QEMU."""
    stack: ExitStack
    estimator: Estimator | None
    """If there is one, costs are its cycles, and not the meter's."""


class Farm:
    def __init__(
        self, device: Device, profile: Profile, threads: int | None, may_estimate: bool = True
    ) -> None:
        self._profile = profile
        self._device = device
        self._wanted_threads = threads
        self._leases = list[Lease]()
        self.lost_sessions = 0
        self.most_at_once = 0
        self._may_estimate = may_estimate
        self._estimator: Estimator | None = None
        self.counting: bool | None = None
        """Whether costs are cycles or instructions, with no noise. The first device decides."""
        self._add()

    @property
    def metric(self) -> Metric:
        if self._estimator:
            return "cycles"
        return "instructions" if self.counting else "seconds"

    def __len__(self) -> int:
        return max(1, len(self._leases))

    def close(self) -> None:
        for lease in list(self._leases):
            self._drop(lease)

    def run(self, job: Callable[[Lease], Result]) -> Result:
        (result,) = self.run_all([job])
        if isinstance(result, DeviceError):
            raise result
        return result

    def run_all(self, jobs: Sequence[Callable[[Lease], Result]]) -> list[Result | DeviceError]:
        """Shares the jobs among the devices. One whose session ends is tried again on another."""
        results: dict[int, Result | DeviceError] = {}
        waiting = queue.SimpleQueue[int]()
        tries = [0] * len(jobs)
        for index in range(len(jobs)):
            waiting.put(index)

        def serve(lease: Lease) -> bool:
            """Runs jobs until none is waiting. False if the session ended first."""
            while True:
                try:
                    index = waiting.get_nowait()
                except queue.Empty:
                    return True
                try:
                    results[index] = jobs[index](lease)
                except (LinkError, CrashError) as error:
                    tries[index] += 1
                    if tries[index] < _MOST_TRIES:
                        waiting.put(index)
                    else:
                        results[index] = error
                    return False
                except RemoteError as error:
                    results[index] = error

        while not waiting.empty():
            self._top_up()
            leases = list(self._leases)
            with ThreadPoolExecutor(len(leases)) as threads:
                try:
                    alive = list(threads.map(serve, leases))
                except BaseException:
                    # On Ctrl-C, so that no thread waits on for its device.
                    for lease in leases:
                        with suppress(OSError, EOFError):
                            lease.session.link.stream.shutdown(socket.SHUT_RDWR)
                    raise
            for lease, is_alive in zip(leases, alive, strict=True):
                if not is_alive:
                    self.lost_sessions += 1
                    self._drop(lease)
        return [results[index] for index in range(len(jobs))]

    def _top_up(self) -> None:
        if not self._leases:
            self._add()
        with suppress(DeviceError):
            for peer in self._device.free_peers():
                self._add(peer)

    def _add(self, device: Device | None = None) -> None:
        with ExitStack() as stack:
            session = stack.enter_context((device or self._device).open())
            meter = session
            timeout = session.link.timeout
            is_estimated = session.emulated and self._may_estimate and _can_estimate(self._profile)
            if session.emulated and not is_estimated:
                if session.can_count:
                    session.start_counting()
                else:
                    with suppress(ToolError):
                        meter = stack.enter_context(counting_session(self._profile, timeout))
            counts = is_estimated or meter.counting
            if self.counting is None:
                self.counting = counts
                self.emulated = session.emulated
                self._estimator = Estimator(self._profile, timeout) if is_estimated else None
            if (counts, session.emulated) != (self.counting, self.emulated):
                raise DeviceError(f"{session.device} mixes real and emulated devices")
            self.threads = session.use_threads(1 if counts else self._wanted_threads)
            self._leases.append(Lease(session, meter, stack.pop_all(), self._estimator))
        self.most_at_once = max(self.most_at_once, len(self._leases))

    def _drop(self, lease: Lease) -> None:
        self._leases.remove(lease)
        with suppress(DeviceError):
            lease.stack.close()
