"""Turns a request for a device into one that is ready, or fails before anything long is built."""

from collections.abc import Iterator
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
        if self.device is None and ssh != SshOptions():
            # Else a check that was meant for a board would pass under QEMU.
            raise InputError("the SSH options need a board", "Add --device ssh://USER@HOST.")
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
