"""Turns a request for a device into one that is ready, or fails before anything long is built."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from deploykit.device.destinations import resolve_destination
from deploykit.device.static_session import StaticDevice
from deploykit.device.transports.base import Destination, Device, Traits, Usage
from deploykit.device.transports.table import default_destination, make_device, transport_of
from deploykit.errors import InputError
from deploykit.profile.schema import Profile
from deploykit.support.defaults import DEFAULT_TIMEOUT
from deploykit.support.ssh_options import SshOptions

_SSH_FLAGS = {"config": "ssh-config", "folder": "remote-folder"}


@dataclass(frozen=True)
class DeviceRequest:
    device: str | None = None
    tracker: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    ssh: SshOptions | None = None
    aot: bool = False
    """Models run as the library of `export --aot`, in a runner of their own."""
    destination: Destination | None = field(init=False)

    def __post_init__(self) -> None:
        check_timeout(self.timeout)
        ssh = self.ssh or SshOptions()
        share_ssh_options([self.device], ssh)
        found = None if self.device is None else resolve_destination(self.device, ssh)
        object.__setattr__(self, "destination", found)

    @property
    def default_profile(self) -> str | None:
        return self.destination.profile if self.destination else None

    @property
    def traits(self) -> Traits | None:
        """Those of the device's transport. None if no device was named."""
        return transport_of(self.destination).TRAITS if self.destination else None

    def destination_for(self, profile: Profile) -> Destination:
        return self.destination or default_destination(profile, self.tracker)


def share_ssh_options(
    devices: Sequence[str | None], ssh: SshOptions | None
) -> dict[str | None, SshOptions]:
    """The options that each device reads. One that none of them reads is refused."""
    if not ssh or not ssh.given():
        return dict.fromkeys(devices, SshOptions())
    if not any(devices):
        # Else a check that was meant for a board would pass under QEMU.
        raise InputError("the SSH options need a board", "Add --device ssh://USER@HOST.")
    shares, kinds = dict.fromkeys(devices, SshOptions()), set()
    for device in filter(None, shares):
        destination = resolve_destination(device, ssh)
        read = transport_of(destination).TRAITS.ssh_options
        shares[device] = SshOptions(**{k: v for k, v in ssh.given().items() if k in read})
        kinds.add(f"'{destination.kind}'")
    for name in ssh.given():
        if not any(name in share.given() for share in shares.values()):
            raise InputError(
                f"--{_SSH_FLAGS.get(name, name.replace('_', '-'))} has no effect on a device of "
                f"the kind {' or '.join(sorted(kinds))}",
                "Leave it out, or give --device ssh://USER@HOST.",
            )
    return shares


def check_timeout(timeout: float) -> None:
    if not 0 < timeout < 1e8:
        raise InputError(f"--timeout must be a positive number of seconds, not {timeout}")


@contextmanager
def reached(
    profile: Profile, request: DeviceRequest, shared: bool = False, counted: bool = False
) -> Iterator[Device]:
    """The device that was asked for, checked against the profile. See `Usage` for the flags."""
    if request.aot:
        profile.require_own_runtime("--aot")
        if request.tracker:
            raise InputError("--tracker registers an agent, and --aot starts none")
    usage = Usage(request.timeout, request.tracker, shared, counted)
    with closing(make_device(request.destination_for(profile), profile, usage)) as device:
        device.check_fit()
        yield StaticDevice(device, profile) if request.aot else device
