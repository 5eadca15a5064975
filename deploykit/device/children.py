"""Servers that run as child processes of this one."""

import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from deploykit.device.link import Link, LinkError
from deploykit.support.processes import Child, Command, started


@contextmanager
def linked_child(command: Command, peer: str, timeout: float) -> Iterator[tuple[Link, Child]]:
    """Starts a process, linked by its standard input and output. It should exit when they close."""
    ours, theirs = socket.socketpair()
    with ours, theirs, started(command, stdin=theirs, stdout=theirs) as child:
        theirs.close()
        try:
            yield Link(ours, peer, timeout), child
        finally:
            ours.close()
            # Let it collect its session's process, which a kill would leave to init.
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(1)


@contextmanager
def talking_to(command: Command, peer: str, timeout: float) -> Iterator[Link]:
    with linked_child(command, peer, timeout) as (link, child), explained_by(child.output):
        yield link


@contextmanager
def explained_by(printed: Callable[[], str]) -> Iterator[None]:
    """Adds what the server printed to an error about the link to it."""
    try:
        yield
    except LinkError as error:
        if not (output := printed()):
            raise
        raise type(error)(f"{error.message}\nIt printed: {output}", error.hint) from error
