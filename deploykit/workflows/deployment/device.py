"""One device's part in a deploy, in steps between which the others can catch up."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from deploykit.device.files import RemoteFiles
from deploykit.device.link import LinkError
from deploykit.device.selection import DeviceRequest, reached
from deploykit.errors import DeploykitError
from deploykit.profile.schema import Profile
from deploykit.workflows.bundles.other_releases import check_if_of_another_release
from deploykit.workflows.deployment import switching
from deploykit.workflows.deployment.contents import Contents
from deploykit.workflows.deployment.releases import UNTOUCHED, Releases
from deploykit.workflows.deployment.switching import Outcome
from deploykit.workflows.results.shipping import DeployResult


@dataclass(frozen=True)
class Order:
    """What is asked of every device. With no `contents`, it is a rollback."""

    root: PurePosixPath
    contents: Contents | None = None
    release: str | None = None
    keep: int | None = None
    """None keeps all."""
    change_interface: bool = False
    command: str | None = None


class Deployment:
    """Its steps come in the order of its methods. One that fails ends the session."""

    def __init__(self, request: DeviceRequest, profile: Profile, order: Order) -> None:
        self.request, self._profile, self._order = request, profile, order
        self.result: DeployResult | None = None
        """Once no step is left but `close`."""
        self.candidate: switching.Candidate | None = None
        self._stack = ExitStack()
        self._releases: Releases | None = None
        self._before: str | None = None
        self._sources: dict[str, Path] = {}

    @property
    def state(self) -> str:
        if self.result:
            return self.result.summary
        return self._releases.state if self._releases else UNTOUCHED

    def reach(self) -> None:
        self._device = self._stack.enter_context(reached(self._profile, self.request))
        self._toolchain = self._device.toolchain_for(self._profile)

    def build(self, scratch: Path) -> None:
        """For the main thread, since compiling forks."""
        if contents := self._order.contents:
            check_if_of_another_release(contents.bundle, self.request, contents.tolerance)
            self._release, self._sources = contents.built_with(self._toolchain, scratch)

    def describe(self) -> None:
        """It changes nothing, and takes no lock."""
        with self._session() as releases:
            current = self._before = releases.current
            summary = f"{current} is current." if current else "No release is current."
            self._conclude(releases, Outcome(True, summary))

    def stage(self) -> None:
        order = self._order
        with self._session() as releases:
            releases.lock(self.request.timeout)
            self._before = releases.current
            self.candidate = (
                switching.stage(releases, self._sources, self._release, order.change_interface)
                if order.contents
                else switching.find_earlier(releases, order.release, order.change_interface)
            )
            if not self.candidate.outcome.passed:
                releases.discard_draft()
                self._conclude(releases, self.candidate.outcome)

    def hold_back(self, reason: str) -> None:
        with self._session() as releases:
            releases.discard_draft()
            self._conclude(releases, Outcome(False, f"{reason} {releases.state}"), is_held=True)

    def switch(self) -> None:
        assert self.candidate
        with self._session() as releases:
            outcome = switching.switch(releases, self.candidate, self._order.command)
            if outcome.passed and self._order.keep is not None:
                releases.prune(self._order.keep)
            self._conclude(releases, outcome)

    def close(self) -> None:
        with suppress(DeploykitError):
            self._stack.close()

    def stop_by(self, error: DeploykitError) -> None:
        self.result = DeployResult(
            passed=False,
            summary=str(error) if self.state in str(error) else f"{error}\n{self.state}",
            device=str(self.request.device),
            folder=str(self._order.root),
            current=self._releases.last_known if self._releases else None,
            before=self._before,
            releases=(),
            sent=(),
            sent_bytes=0,
            error_status=error.exit_status,
        )

    def _conclude(self, releases: Releases, outcome: Outcome, is_held: bool = False) -> None:
        sent = self.candidate.sent if self.candidate else ()
        details = releases.summaries()
        self.result = DeployResult(
            outcome.passed,
            outcome.summary,
            self._device.name,
            str(self._order.root),
            releases.current,
            self._before,
            tuple(each.name for each in details),
            sent,
            sum(self._sources[name].stat().st_size for name in sent),
            details=details,
            is_held_back=is_held,
        )

    @contextmanager
    def _session(self) -> Iterator[Releases]:
        """If the link fails or the user interrupts, it says what state the releases are left in."""
        try:
            # An error unwinds the session, which adds what its server printed.
            with self._stack:
                if self._releases is None:
                    session = self._stack.enter_context(self._device.open())
                    launcher = self._device.launcher or session.facts.emulator.split()
                    self._releases = Releases(RemoteFiles(session), self._order.root, launcher)
                yield self._releases
                self._stack = self._stack.pop_all()
        except (LinkError, KeyboardInterrupt) as error:
            if self._releases is None:
                raise
            state = f"{self._releases.state} The next deploy clears what this one left."
            if isinstance(error, LinkError):
                raise type(error)(error.message, f"{error.hint or ''} {state}".strip()) from error
            error.add_note(state)
            raise
