"""How to log in to a board. Apart from the code that does it, which is slow to import."""

from dataclasses import dataclass, fields
from typing import Any

from deploykit.support.files import PathLike


@dataclass(frozen=True)
class SshOptions:
    identity: PathLike | None = None
    """A private key, tried before ssh-agent's and the default ones."""
    known_hosts: PathLike | None = None
    accept_new_host_key: bool = False
    config: PathLike | None = None
    """An ssh_config file to read in place of the user's and the system's."""
    system_ssh: bool = False
    """Use the `ssh` program, for servers that are too old for paramiko."""
    folder: str | None = None
    """Where the agent and its cache go on the board. By default, the first usable place."""

    def given(self) -> dict[str, Any]:
        """Those that were set, by their names."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value}
