"""Turns what the user wrote after --device into a device."""

import math

from deploykit.device.base import Device
from deploykit.device.emulator import find_emulator
from deploykit.device.local import LocalDevice
from deploykit.device.qemu import QemuDevice
from deploykit.device.tracker import parse_address
from deploykit.errors import InputError, suggest
from deploykit.profile.host import why_host_cannot_run
from deploykit.profile.schema import Profile


def select_device(
    profile: Profile, device: str | None, tracker: str | None, timeout: float
) -> Device:
    """Fails here, before any long build, if the device cannot serve the profile."""
    if not 0 < timeout < 1e9 or math.isnan(timeout):
        raise InputError(f"--timeout must be a positive number of seconds, not {timeout}")
    obstacle = why_host_cannot_run(profile)
    name = (device or ("qemu" if obstacle or tracker else "local")).lower()
    if name == "qemu":
        address = parse_address(tracker) if tracker else None
        return QemuDevice(profile, find_emulator(profile), address, timeout)
    if name != "local":
        raise InputError(f"unknown device '{device}'", suggest(name, ("qemu", "local")))
    if tracker:
        raise InputError("--tracker applies to --device qemu, not to local")
    if obstacle:
        raise InputError(
            f"code for {profile.describe_target()} cannot run on device local: {obstacle}",
            "Use --device qemu, or build with --profile host.",
        )
    return LocalDevice(profile, timeout)
