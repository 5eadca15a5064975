"""RPC servers that run as child processes of this one."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from deploykit.device.link import Link, LinkError
from deploykit.device.rpc import RemoteError
from deploykit.errors import DeviceError
from deploykit.support.processes import Child, Command, started

_CRASH_HINTS = {
    "Illegal instruction": "The profile asks for instructions that this CPU does not have.",
    "Killed": "The device probably ran out of memory.",
    "Segmentation fault": "An index in the inputs may be out of range.",
    "Arithmetic exception": "The model divided an integer by zero.",
}


@contextmanager
def talking_to(command: Command, peer: str, timeout: float) -> Iterator[Link]:
    """Starts a server, linked by its standard input and output. It exits when those close."""
    ours, theirs = socket.socketpair()
    with ours, theirs, started(command, stdin=theirs, stdout=theirs) as child:
        theirs.close()
        try:
            yield Link(ours, peer, timeout)
        except (LinkError, RemoteError) as error:
            raise _explained(error, child) from error
        finally:
            ours.close()
            # Let it collect its session's process, which a kill would leave to init.
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(1)


def _explained(error: DeviceError, child: Child) -> DeviceError:
    hint = next((hint for sign, hint in _CRASH_HINTS.items() if sign in error.message), error.hint)
    output = child.output()
    return DeviceError(f"{error.message}\nIt printed: {output}" if output else error.message, hint)
