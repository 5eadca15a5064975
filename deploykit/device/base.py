"""What every kind of device offers."""

from contextlib import AbstractContextManager
from typing import Protocol

from deploykit.device.session import Session


class Device(Protocol):
    """Describes a place where an agent can run. Nothing is started until it is opened."""

    @property
    def name(self) -> str: ...

    def open(self) -> AbstractContextManager[Session]: ...
