"""Logs in: with nothing, as a passwordless root allows, then with keys, then with a password."""

import getpass
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import paramiko
from cryptography.hazmat.primitives.hashes import SHA1

from deploykit.device.ssh.login import PASSWORD_VARIABLE
from deploykit.errors import DeviceError, InputError
from deploykit.support.terminal import ASKING

_DEFAULT_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")
_PASSWORD_TRIES = 3
_HINT = f"Name a key with --identity, load one into ssh-agent, or set {PASSWORD_VARIABLE}."
_OLD_DROPBEAR_HINT = (
    "Its Dropbear is older than 2020.79, and takes no ed25519 key. Make a key with 'ssh-keygen -t "
    "ecdsa' or 'ssh-keygen -t rsa', add it to the board's authorized_keys, and name it with "
    f"--identity. Or set {PASSWORD_VARIABLE}."
)


class Authenticator:
    """Stands in for paramiko's AuthStrategy, which hides why a login failed."""

    def __init__(
        self, user: str, host: str, keys: Sequence[Path], only_those: bool, secrets: dict[str, str]
    ) -> None:
        """`secrets` keeps what the user typed, in memory, for logging in again after a cut."""
        self._user = user
        self._who = f"{user}@{host}"
        self._secrets = secrets
        self._keys = keys
        self._only_those = only_those
        self._skipped: list[str] = []

    def authenticate(self, transport: paramiko.Transport) -> None:
        allowed = ["publickey", "password"]
        try:
            transport.auth_none(self._user)
        except paramiko.BadAuthenticationType as refusal:
            allowed = list(refusal.allowed_types)
        except paramiko.AuthenticationException:
            pass
        if "publickey" in allowed and not transport.is_authenticated():
            with closing(paramiko.Agent()) as agent:
                self._try_each(transport, self._key_attempts(transport, agent.get_keys()))
        if {"password", "keyboard-interactive"} & set(allowed) and not transport.is_authenticated():
            self._try_each(transport, self._password_attempts(transport))
        if not transport.is_authenticated():
            raise DeviceError(
                f"cannot log in as {self._who}: the server, which takes {', '.join(allowed)}, "
                f"refused{''.join(f'; {reason}' for reason in self._skipped)}",
                _OLD_DROPBEAR_HINT if _is_old_dropbear(transport) else _HINT,
            )

    @staticmethod
    def _try_each(transport: paramiko.Transport, attempts: Iterator[Callable[[], object]]) -> None:
        while transport.is_active() and not transport.is_authenticated():
            if (attempt := next(attempts, None)) is None:
                return
            with suppress(paramiko.SSHException):
                attempt()

    def _key_attempts(
        self, transport: paramiko.Transport, held: Sequence[paramiko.PKey]
    ) -> Iterator[Callable[[], object]]:
        def attempts(key: paramiko.PKey) -> Iterator[Callable[[], object]]:
            yield lambda: transport.auth_publickey(self._user, key)
            if key.get_name() == "ssh-rsa" and _predates_rsa_sha2(transport):
                yield lambda: _authenticate_with_sha1(transport, self._user, key)

        defaults = [] if self._keys else [Path.home() / ".ssh" / name for name in _DEFAULT_KEYS]
        paths = [path for path in (*self._keys, *defaults) if path.is_file()]
        locked = []
        for path in paths:
            if key := self._read_key(path, None):
                yield from attempts(key)
            else:
                locked.append(path)
        # ssh-agent may hold a locked key, unlocked.
        if locked or not self._only_those:
            for key in held:
                yield from attempts(key)
        for path in locked:
            phrase = self._secret(f"Passphrase for {path}: ")
            if phrase and (key := self._read_key(path, phrase)):
                yield from attempts(key)
            else:
                self._secrets.pop(f"Passphrase for {path}: ", None)
                self._skipped.append(f"{path} is locked, or not a key that paramiko reads")

    def _password_attempts(self, transport: paramiko.Transport) -> Iterator[Callable[[], object]]:
        def attempt(password: str) -> Callable[[], object]:
            return lambda: transport.auth_password(self._user, password)

        if PASSWORD_VARIABLE in os.environ:
            yield attempt(os.environ[PASSWORD_VARIABLE])
            return
        prompt = f"Password for {self._who}: "
        for _ in range(_PASSWORD_TRIES):
            if (password := self._secret(prompt)) is None:
                return
            yield attempt(password)
            del self._secrets[prompt]

    def _secret(self, prompt: str) -> str | None:
        if prompt not in self._secrets and sys.stdin and sys.stdin.isatty():
            with suppress(EOFError), ASKING:
                self._secrets[prompt] = getpass.getpass(prompt)
        return self._secrets.get(prompt)

    @staticmethod
    def _read_key(path: Path, phrase: str | None) -> paramiko.PKey | None:
        try:
            return paramiko.PKey.from_path(path, phrase and phrase.encode())  # type: ignore[arg-type]
        except OSError as error:
            raise InputError(f"{path}: cannot read the key: {error.strerror}") from error
        except Exception:  # Each kind of key, and a wrong passphrase, fails in its own way.
            return None


def _predates_rsa_sha2(transport: paramiko.Transport) -> bool:
    """Servers began to list their signatures when they gained those: Dropbear did in 2020.79."""
    return "server-sig-algs" not in getattr(transport, "server_extensions", {})


def _is_old_dropbear(transport: paramiko.Transport) -> bool:
    # Some builds leave the version out of their banner.
    return "dropbear" in transport.remote_version and _predates_rsa_sha2(transport)


def _authenticate_with_sha1(transport: Any, user: str, key: Any) -> None:
    """Paramiko has dropped this signature. Here it is safe, as it would not be for a host's key.

    The server has proved who it is, and cannot choose what is signed, as a collision would need.
    """
    usual = transport._preferred_pubkeys
    transport._preferred_pubkeys = ("ssh-rsa",)
    # A key in ssh-agent needs no such table.
    key.HASHES = {**paramiko.RSAKey.HASHES, "ssh-rsa": SHA1}
    try:
        transport.auth_publickey(user, key)
    finally:
        transport._preferred_pubkeys = usual
