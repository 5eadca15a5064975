"""A session in which each model runs ahead of time, in a runner of its own, with no agent."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from deploykit.device.runners.base import LoadedModel, Program
from deploykit.device.runners.static import RunnerModel
from deploykit.device.session import Session
from deploykit.device.transports.base import Device, Starter
from deploykit.errors import InputError
from deploykit.package.runners import runner_of
from deploykit.profile.schema import Profile
from deploykit.runtime.static_runner import build_bare_runner
from deploykit.toolchain.base import Toolchain


class StaticSession(Session):
    """Its own link is to the bare runner, which tells facts and handles files."""

    def __init__(self, device: str, toolchain: Toolchain, start: Starter, stack: ExitStack) -> None:
        """Whatever it starts ends with `stack`, at the latest."""
        super().__init__(stack.enter_context(start(build_bare_runner(toolchain), "runner")), device)
        self._toolchain, self._start, self._stack = toolchain, start, stack
        self._threads = 1

    @property
    def can_pause(self) -> bool:
        return True

    def use_threads(self, count: int | None) -> int:
        """One by default, as for a program that passes no `parallel_for`."""
        self._threads = count or 1
        return self._threads

    def load(self, program: Program) -> LoadedModel:
        if not program.static_library:
            raise InputError("this command cannot run its models with --aot")
        runner = runner_of(program.static_library, self._toolchain)
        lifetime = self._stack.enter_context(ExitStack())
        began = time.perf_counter()
        session = Session(lifetime.enter_context(self._start(runner.path, "model")), self.device)
        sending_seconds = time.perf_counter() - began
        if self.counting:
            session.count_instructions()
        return RunnerModel(session, program, runner, self._threads, sending_seconds, lifetime.close)


@dataclass
class StaticDevice(Device):
    """A device whose sessions are static ones."""

    device: Device
    profile: Profile

    def __post_init__(self) -> None:
        self.name = self.device.name
        self.notes = self.device.notes
        self.launcher = self.device.launcher

    def toolchain_for(self, profile: Profile) -> Toolchain:
        return self.device.toolchain_for(profile)

    @contextmanager
    def open(self) -> Iterator[Session]:
        with self.device.starting() as start, ExitStack() as stack:
            session = StaticSession(self.name, self.toolchain_for(self.profile), start, stack)
            self.device.check_session(session)
            yield session
