"""What every kind of device offers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from deploykit.device.link import Link
from deploykit.device.session import Session
from deploykit.profile.schema import Profile
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.selection import select_toolchain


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

    def connect(self) -> AbstractContextManager[Link]:
        """A greeted link to a new session, which ends with the block."""
        raise NotImplementedError

    @contextmanager
    def open(self) -> Iterator[Session]:
        with self.connect() as link:
            yield Session(link, self.name)

    def close(self) -> None:
        """Lets go of whatever was kept between sessions."""
