"""A board on which a shell places the agent, and starts it on its standard input and output."""

import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from deploykit.device.crashes import crash_of
from deploykit.device.emulation.qemu import EMULATOR_VARIABLE
from deploykit.device.fit import check_agent_fits, check_device_fits
from deploykit.device.link import Link, LinkError, SilenceError
from deploykit.device.rpc.client import RpcClient
from deploykit.device.rpc.handshake import greet
from deploykit.device.session import Session
from deploykit.device.shell.base import LOGIN_SECONDS, RemoteProcess, Shell
from deploykit.device.shell.facts import collect_facts
from deploykit.device.shell.placement import place_agent
from deploykit.device.shell.self_test import run_self_test
from deploykit.device.transports.base import Destination, Device, Starter
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.runtime.agent import build_agent
from deploykit.toolchain.selection import select_toolchain

_LEAST_IDLE_SECONDS = 600


class Board(Device):
    def __init__(
        self,
        destination: Destination,
        profile: Profile | None,
        timeout: float,
        log_in: Callable[[], Shell],
    ) -> None:
        """Without a profile it can only tell its facts."""
        self.name = destination.name
        self.launcher = destination.launcher
        self._destination = destination
        self._profile = profile
        self._timeout = timeout
        self._log_in = log_in
        self._shell: Shell | None = None
        self._agent: str | None = None
        self._passed_self_test = False

    def shell(self) -> Shell:
        """Logs in, the first time and after a broken link."""
        if self._shell is None:
            self._shell = self._log_in()
        return self._shell

    def facts(self) -> Facts:
        return collect_facts(self.shell())

    def check_fit(self) -> None:
        facts = self.facts()
        # Behind a launcher, such as an emulator, only the agent knows what it runs on.
        if self._profile and not self.launcher:
            check_device_fits(self._profile, facts, self.name)

    def connect(self) -> AbstractContextManager[Link]:
        return self._started(self._start_agent)

    @contextmanager
    def starting(self) -> Iterator[Starter]:
        yield lambda program, kind: self._started(partial(self._start_runner, program, kind))

    @contextmanager
    def _started(self, start: Callable[[ExitStack], Link]) -> Iterator[Link]:
        with ExitStack() as stack:
            was_in_use = self._shell is not None
            try:
                link = start(stack)
            except LinkError as error:
                # The board may have rebooted, or dropped a login that sat idle.
                self.close()
                if not was_in_use or isinstance(error, SilenceError):
                    raise
                link = start(stack)
            yield link

    def check_session(self, session: Session) -> None:
        if self._profile and self.launcher:
            check_agent_fits(self._profile, session.facts, self.name)

    def close(self) -> None:
        if self._shell:
            self._shell.close()
        self._shell = self._agent = None

    def _start_agent(self, stack: ExitStack) -> Link:
        assert self._profile is not None
        if self._agent is None:
            self._test_once()
            agent = build_agent(select_toolchain(self._profile))
            folder = self._destination.ssh.folder
            self._agent = place_agent(self.shell(), agent, folder, self.launcher)
        flags = ["--stdio", "--timeout", max(_LEAST_IDLE_SECONDS, math.ceil(self._timeout))]
        flags += ["--cache", posixpath.dirname(self._agent), *self._destination.cache_flags]
        return self._start('exec "$@"', [self._agent, *flags], greet, stack).link

    def _start_runner(self, program: Path, kind: str, stack: ExitStack) -> Link:
        self._test_once()
        folder = self._destination.ssh.folder
        path = place_agent(self.shell(), program, folder, self.launcher, kind)
        # It has no supervisor, so the shell stays to give the signal that ends it as a status.
        process = self._start('"$@"; exit $?', [path, "--stdio"], RpcClient, stack)
        loss, runner = process.link.loss, f"the runner on {self.name}"
        process.link.loss = lambda: loss() or crash_of(runner, process.wait() - 128)
        return process.link

    def _test_once(self) -> None:
        assert self._profile is not None
        if not self._passed_self_test:
            run_self_test(self.shell(), self._profile, self._destination.ssh.folder, self.launcher)
            self._passed_self_test = True

    def _start(
        self,
        script: str,
        words: Sequence[object],
        await_answer: Callable[[Link], object],
        stack: ExitStack,
    ) -> RemoteProcess:
        if any("qemu" in word for word in self.launcher):
            script = f"export {EMULATOR_VARIABLE}=qemu; {script}"
        with ExitStack() as attempt:
            process = attempt.enter_context(self.shell().start(script, *self.launcher, *words))
            with process.link.hurried(LOGIN_SECONDS):
                await_answer(process.link)
            stack.push(attempt.pop_all())
        return process


def read_board_facts(board: Board) -> Facts | None:
    """Logs in, asks what the board is, and logs out. Behind a launcher only an agent can tell."""
    with closing(board):
        return None if board.launcher else board.facts()
