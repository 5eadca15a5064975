"""What every kind of device offers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from deploykit.device.link import Link
from deploykit.device.session import Session


class Device:
    """A place where an agent can run."""

    name: str
    notes: tuple[str, ...] = ()
    """What a report should say about how code runs here."""

    def connect(self) -> AbstractContextManager[Link]:
        """A greeted link to a new session, which ends with the block."""
        raise NotImplementedError

    @contextmanager
    def open(self) -> Iterator[Session]:
        with self.connect() as link:
            yield Session(link, self.name)

    def close(self) -> None:
        """Lets go of whatever was kept between sessions."""
