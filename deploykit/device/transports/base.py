"""What every transport offers, and the devices that it gives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from deploykit.device.link import Link
from deploykit.device.session import Session
from deploykit.errors import InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.support.ssh_options import SshOptions
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.selection import select_toolchain

Starter = Callable[[Path, str], AbstractContextManager[Link]]
"""Takes a program that serves on --stdio, and the kind of program that it is, for its file name."""


@dataclass(frozen=True)
class Destination:
    """A device as the user described it."""

    name: str
    address: str
    ssh: SshOptions = field(default_factory=SshOptions)
    profile: str | None = None
    """The one to use if the command names none."""
    launcher: tuple[str, ...] = ()
    cache_mb: int | None = None
    project_folder: Path | None = None
    """Where the project file that names it is."""

    @property
    def kind(self) -> str:
        """The scheme of its address, which is its key in the table of transports."""
        return self.address.partition(":")[0].lower()

    @property
    def cache_flags(self) -> list[str]:
        return [] if self.cache_mb is None else ["--cache-limit", str(self.cache_mb)]


@dataclass(frozen=True)
class Usage:
    """How a command means to use a device."""

    timeout: float
    tracker: str | None = None
    """Where an emulator registers. Without one, a tracker is embedded."""
    shared: bool = False
    """It is served to others, so one on this machine keeps weights, and needs no tracker."""
    counted: bool = False
    """An emulator counts instructions."""


@dataclass(frozen=True)
class Traits:
    """What the rest of deploykit may ask about a transport, in place of its scheme."""

    prefix: str
    """What its addresses start with."""
    location: str = ""
    """What follows that, as help shows it. Empty if nothing may."""
    is_emulator: bool = False
    is_remote: bool = False
    is_served: bool = False
    """Somebody else has started its server."""
    is_pooled: bool = False
    """Each session may be on another board."""
    ssh_options: tuple[str, ...] = ()
    """The fields of `SshOptions` that it reads."""

    def location_of(self, destination: Destination) -> str:
        return destination.address[len(self.prefix) :]


class Device:
    """A place where an agent can run."""

    name: str
    notes: tuple[str, ...] = ()
    """What a report should say about how code runs here."""

    launcher: tuple[str, ...] = ()
    """What must come before a program's name to run it here."""

    def toolchain_for(self, profile: Profile) -> Toolchain:
        """The one whose programs run here."""
        return select_toolchain(profile)

    def check_fit(self) -> None:
        """Raises InputError if, with no agent built, it can tell that the profile does not fit."""

    def connect(self) -> AbstractContextManager[Link]:
        """A link to a new session, ready for RPC. The session ends with the block."""
        raise NotImplementedError

    @contextmanager
    def open(self) -> Iterator[Session]:
        with self.connect() as link:
            session = Session(link, self.name)
            self.check_session(session)
            yield session

    def check_session(self, session: Session) -> None:
        """Raises InputError if what runs there shows that the profile does not fit."""

    def starting(self) -> AbstractContextManager[Starter]:
        """For as long as the block lasts, a way to start the runners of --aot here."""
        raise InputError(f"{self.name} cannot run a model with --aot")

    def free_peers(self) -> Sequence["Device"]:
        """Devices like this one that could each open a session at once. Only a pool has any."""
        return ()

    def close(self) -> None:
        """Lets go of whatever was kept between sessions."""


class Transport(Protocol):
    """A module that reaches devices by one scheme."""

    TRAITS: Traits

    def make_device(self, destination: Destination, profile: Profile, usage: Usage) -> Device:
        """Checks the address and this machine's tools. It builds no agent, and opens nothing."""

    def read_facts(self, destination: Destination, timeout: float) -> Facts | None:
        """What the device is. None if only an agent that is started there can tell."""
