"""Whom to log in as, and where."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from deploykit.errors import InputError

OLD_SERVER_SETTINGS = (
    "'HostKeyAlgorithms +ssh-rsa', 'PubkeyAcceptedKeyTypes +ssh-rsa' and "
    "'KexAlgorithms +diffie-hellman-group14-sha1' under its Host in ~/.ssh/config"
)
"""What the ssh program needs for a server that knows only SHA-1, such as an old Dropbear."""
PASSWORD_VARIABLE = "DEPLOYKIT_SSH_PASSWORD"


@dataclass(frozen=True)
class Login:
    host: str
    user: str | None = None
    port: int | None = None


def parse_login(text: str) -> Login:
    """Reads `[user@]host[:port]`."""
    user, _, place = text.rstrip("/").rpartition("@")
    if ":" in user:
        raise InputError(
            "a password in an address would show in logs and in the list of processes",
            f"Leave it out and type it at the prompt, or set {PASSWORD_VARIABLE}.",
        )
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|(\w[\w.+-]*))(?::(\d{1,5}))?", place)
    if not parts or not 0 < int(parts[3] or 22) < 2**16 or unquote(user).startswith("-"):
        raise InputError(f"'{text}' is not an SSH address", "Write ssh://[USER@]HOST[:PORT].")
    bracketed_host, host, port = parts.groups()
    return Login(bracketed_host or host, unquote(user) or None, int(port) if port else None)
