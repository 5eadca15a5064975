"""The agent as a plain process on this machine. It opens no port."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from deploykit.device.rpc import RpcClient
from deploykit.device.servers import talking_to
from deploykit.device.session import Session
from deploykit.profile.schema import Profile
from deploykit.runtime.agent import build_agent
from deploykit.support.processes import Command


@dataclass(frozen=True)
class LocalDevice:
    profile: Profile
    timeout: float
    name: str = "local"

    @contextmanager
    def open(self) -> Iterator[Session]:
        command = Command("starting the agent", [build_agent(self.profile), "--stdio"])
        with talking_to(command, "the local agent", self.timeout) as link:
            yield Session(RpcClient(link), self.name, emulated=False)
