"""The default way to log in, on fabric and paramiko."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fabric
import paramiko

from deploykit.device.link import Link, LinkError, board_gone
from deploykit.device.shell.base import LOGIN_SECONDS, RemoteProcess, Shell
from deploykit.device.ssh.authentication import Authenticator
from deploykit.device.ssh.config import HostSettings, resolve_host
from deploykit.device.ssh.host_keys import HostKeyCheck
from deploykit.device.ssh.login import OLD_SERVER_SETTINGS, Login, parse_login
from deploykit.device.ssh.watched import WatchedTransport
from deploykit.errors import DeviceError, InputError
from deploykit.support.ssh_options import SshOptions

_MAX_JUMPS = 8
_CLOSING_SECONDS = 0.2
# One pass in OpenSSL, where the others take a cipher and then a MAC.
_FASTEST_CIPHER = "aes128-gcm@openssh.com"

# Without a handler, logging prints paramiko's tracebacks.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class FabricShell(Shell):
    def __init__(
        self, name: str, login: Login, options: SshOptions, timeout: float, secrets: dict[str, str]
    ) -> None:
        self.name = name
        self._options = options
        self._timeout = timeout
        self._secrets = secrets
        self._patience = min(timeout, LOGIN_SECONDS)
        # Lazy, or fabric would run the Python in any fabric.py that it finds. Its ssh_config is
        # empty, because each connection is given all its settings.
        self._config = fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)
        self._connections: list[Any] = []
        try:
            self._transport: WatchedTransport = self._open(login, None, 0).transport
        except BaseException:
            self.close()
            raise
        self._transport.start_watching()

    def close(self) -> None:
        while self._connections:
            self._connections.pop().client.close()

    @contextmanager
    def _start(self, command: str) -> Iterator[RemoteProcess]:
        try:
            channel = self._transport.open_session(timeout=self._patience)
        except (paramiko.SSHException, OSError, EOFError) as error:
            if not self._transport.is_active():
                # Not as a silence: that may be long past, and a new login is worth a try.
                raise board_gone(self.name, fell_silent=False) from error
            raise LinkError(f"cannot run a command on {self.name}: {error}") from error
        try:
            # Unlike exec_command, this does not wait without a deadline for the server's consent.
            request = paramiko.Message()
            request.add_byte(paramiko.common.cMSG_CHANNEL_REQUEST)
            request.add(channel.remote_chanid, "exec", False, command)
            with suppress(OSError, EOFError):
                self._transport._send_user_message(request)  # type: ignore[attr-defined]
            stream = _ChannelStream(channel, self._timeout)
            link = Link(stream, self.name, self._timeout)
            link.loss = self._loss
            yield RemoteProcess(link, stream.errors, stream.wait)
        finally:
            with suppress(OSError, EOFError):
                channel.close()

    def _loss(self) -> LinkError | None:
        # Paramiko closes the channels first.
        self._transport.join(_CLOSING_SECONDS)
        if self._transport.is_active():
            return None
        return board_gone(self.name, self._transport.fell_silent)

    def _open(self, login: Login, gateway: Any, depth: int) -> Any:
        """Logs in, through any jump hosts. Fabric could follow those, but checks no key there."""
        settings = resolve_host(login, self._options.config)
        if gateway is None and settings.jumps:
            if depth > _MAX_JUMPS:
                raise InputError(f"ProxyJump for {login.host} goes round in a circle")
            for hop in settings.jumps:
                gateway = self._open(parse_login(hop), gateway, depth + 1)
        connection = fabric.Connection(
            settings.hostname,
            settings.user,
            settings.port,
            self._config,
            gateway=gateway or False,
            forward_agent=False,
            connect_timeout=self._patience,
        )
        # Fabric rounds it down, and zero would mean no limit.
        connection.connect_timeout = self._patience
        self._connections.append(connection)
        self._prepare(connection, settings)
        place = f"{connection.host}:{connection.port}"
        try:
            if gateway is None and settings.proxy_command:
                # Given as the gateway, it would have its tokens replaced a second time.
                connection.connect_kwargs["sock"] = paramiko.ProxyCommand(settings.proxy_command)
            connection.open()
        except paramiko.ssh_exception.IncompatiblePeer as error:
            raise DeviceError(
                f"cannot agree on algorithms with {place}: {error}",
                "Its SSH server probably knows only SHA-1, as Dropbear before 2020.79 does with an "
                f"RSA host key. Pass --system-ssh, and put {OLD_SERVER_SETTINGS}.",
            ) from error
        except (paramiko.SSHException, OSError, EOFError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "it closed the connection"
            hint = "If the ssh program can log in there, pass --system-ssh."
            raise LinkError(f"cannot connect to {place} by SSH: {cause}", hint) from error
        return connection

    def _prepare(self, connection: Any, settings: HostSettings) -> None:
        check = self._host_key_check(settings)
        connection.client.set_missing_host_key_policy(check)

        def make_transport(stream: Any, **keywords: Any) -> paramiko.Transport:
            if isinstance(stream, socket.socket):
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # Paramiko retries a write for ever, so the kernel must give up on a dead link.
                patience = int(min(1000 * self._timeout, 2**31 - 1))
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
            transport = WatchedTransport(stream, **keywords)
            security = transport.get_security_options()
            security.key_types = check.preferred(security.key_types)
            security.ciphers = sorted(security.ciphers, key=lambda name: name != _FASTEST_CIPHER)
            return transport

        keys = list(settings.identity_files)
        if self._options.identity:
            keys.insert(0, Path(self._options.identity).expanduser())
        authenticator = Authenticator(
            settings.user, settings.hostname, keys, settings.identities_only, self._secrets
        )
        connection.connect_kwargs = {
            "auth_strategy": authenticator,
            "transport_factory": make_transport,
            **dict.fromkeys(("banner_timeout", "auth_timeout", "channel_timeout"), self._patience),
        }

    def _host_key_check(self, settings: HostSettings) -> HostKeyCheck:
        name = settings.hostname
        if settings.port != 22:
            name = f"[{name}]:{settings.port}"
        if self._options.known_hosts:
            files = [Path(self._options.known_hosts).expanduser()]
        else:
            # A new key goes into the first, which must not be the system's.
            files = [*(settings.known_hosts or [Path(os.devnull)]), *settings.system_known_hosts]
        accept_new = self._options.accept_new_host_key or settings.accepts_new_host_key
        return HostKeyCheck((settings.host_key_alias or name).lower(), files, accept_new)


class _ChannelStream:
    def __init__(self, channel: paramiko.Channel, timeout: float) -> None:
        self._channel = channel
        self._timeout = timeout
        self._errors = b""
        self.settimeout = channel.settimeout
        self.shutdown = channel.shutdown

    def send(self, data: memoryview) -> int:
        return self._channel.send(bytes(data[: self._channel.out_max_packet_size]))

    def recv_into(self, buffer: memoryview) -> int:
        data = self._channel.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def errors(self) -> str:
        self._channel.status_event.wait(0.2)
        while self._channel.recv_stderr_ready():
            self._errors += self._channel.recv_stderr(2**16)
        return self._errors[-4000:].decode(errors="replace").strip()

    def wait(self) -> int:
        self._channel.status_event.wait(self._timeout)
        return self._channel.exit_status
