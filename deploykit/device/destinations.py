"""What the user wrote after --device, and the named devices of deploykit.yaml."""

import os
import shlex
import stat
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from deploykit.device.ssh.config_files import host_aliases
from deploykit.device.transports.base import Destination
from deploykit.device.transports.table import TRANSPORTS, address_forms, is_address, transport_of
from deploykit.errors import InputError, suggest
from deploykit.support.documents import read_document, section_or
from deploykit.support.ssh_options import SshOptions

PROJECT_FILE = "deploykit.yaml"
FORMAT_VERSION = 1


class _NamedDevice(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    address: str
    profile: str | None = None
    identity: str | None = None
    known_hosts: str | None = None
    ssh_config: str | None = None
    accept_new_host_key: bool = False
    system_ssh: bool = False
    folder: str | None = None
    launcher: Annotated[
        tuple[str, ...], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)
    ] = ()
    cache_mb: Annotated[int, Field(ge=0, le=10**9)] | None = None


class _ProjectFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    version: Literal[1] = 1
    devices: dict[str, Annotated[_NamedDevice, section_or("address")]] = {}
    groups: dict[str, Annotated[list[str], Field(min_length=1)]] = {}


class Project(NamedTuple):
    devices: dict[str, Destination]
    groups: dict[str, list[str]]
    """By their names in lower case."""


def resolve_destination(text: str, ssh: SshOptions) -> Destination:
    """Reads an address, else a name from the project file, else an alias from ssh_config."""
    if is_address(text) or "://" in text:
        name = text.lower() if text.lower() in TRANSPORTS else text
        return _checked(Destination(name, text, ssh), "--device")
    in_project, groups = _nearest_project()
    if members := groups.get(text.casefold()):
        raise InputError(
            f"'{text}' is a group, and here one device is needed",
            f"Name one of {', '.join(members)}. Only deploy's devices may be groups.",
        )
    named = {name.casefold(): device for name, device in in_project.items()}
    if destination := named.get(text.casefold()):
        _check_ssh_keys_are_read(destination)
        return replace(destination, ssh=replace(destination.ssh, **ssh.given()))
    aliases = host_aliases(ssh.config)
    if text in aliases:
        return Destination(text, f"ssh://{text}", ssh)
    built_in = [scheme for scheme in TRANSPORTS if is_address(scheme)]
    known = [*built_in, *in_project, *aliases]
    # What comes before an @ may be a password.
    shown = text.rpartition("@")[2]
    raise InputError(
        f"unknown device '{shown}'",
        f"{suggest(shown, known)} A device is {_forms()}, or a name from {PROJECT_FILE}.",
    )


def _check_ssh_keys_are_read(device: Destination) -> None:
    """As the device is used, so that the file's other devices still work."""
    for option in device.ssh.given():
        if option not in transport_of(device).TRAITS.ssh_options:
            key = "ssh_config" if option == "config" else option
            raise InputError(
                f"device '{device.name}': '{key}' has no effect on the kind '{device.kind}'",
                "Take that key out of the project file.",
            )


def members_of(text: str) -> list[str] | None:
    """None unless it names a group of the project file."""
    if is_address(text) or "://" in text:
        return None
    return _nearest_project().groups.get(text.casefold())


def _nearest_project() -> Project:
    path = find_project_file()
    return read_project(path) if path else Project({}, {})


def read_project(path: Path) -> Project:
    document = read_document(path, "project file")
    document.check_version(FORMAT_VERSION)
    document.refuse_nulls()

    def beside(name: str | None) -> Any:
        return name and document.beside(name)

    content, taken = document.validate(_ProjectFile), dict[str, str]()
    for section, names in (("devices", content.devices), ("groups", content.groups)):
        for name in names:
            if twin := taken.get(name.casefold()):
                where = document.where(section, name)
                raise InputError(
                    f"{where}: '{name}' and '{twin}' are one name, since case is ignored"
                )
            taken[name.casefold()] = name
    groups = {name.casefold(): members for name, members in content.groups.items()}
    for name, members in content.groups.items():
        if inner := next((member for member in members if member.casefold() in groups), None):
            where = document.where("groups", name)
            raise InputError(f"{where}: '{inner}' is a group, and a group holds only devices")
    devices: dict[str, Destination] = {}
    for name, entry in content.devices.items():
        ssh = SshOptions(
            identity=beside(entry.identity),
            known_hosts=beside(entry.known_hosts),
            accept_new_host_key=entry.accept_new_host_key,
            config=beside(entry.ssh_config),
            system_ssh=entry.system_ssh,
            folder=entry.folder,
        )
        profile = entry.profile and document.profile_reference(entry.profile)
        device = Destination(
            name,
            entry.address,
            ssh,
            profile,
            entry.launcher,
            entry.cache_mb,
            path.absolute().parent,
        )
        devices[name] = _checked(device, document.where("devices", name))
    return Project(devices, groups)


def find_project_file() -> Path | None:
    if chosen := os.environ.get("DEPLOYKIT_PROJECT"):
        return Path(chosen)
    candidates = (folder / PROJECT_FILE for folder in (Path.cwd(), *Path.cwd().parents))
    path = next((path for path in candidates if path.is_file()), None)
    # It can name programs to run, and anybody can leave one in /tmp.
    if path and path.parent.stat().st_mode & stat.S_IWOTH:
        owners = {path.lstat().st_uid, path.stat().st_uid}
        if not owners <= {os.geteuid(), 0}:
            raise InputError(
                f"{path} belongs to another user, in a folder that anybody may write to",
                "If you trust it, name it in DEPLOYKIT_PROJECT.",
            )
    return path


def _checked(destination: Destination, where: str) -> Destination:
    if not is_address(destination.address):
        scheme = destination.address.partition("://")[0].lower().rpartition("@")[2]
        raise InputError(f"{where}: unknown kind of device '{scheme}'", f"Write {_forms()}.")
    return destination


def _forms() -> str:
    *others, last = address_forms()
    return f"{', '.join(others)} or {last}"
