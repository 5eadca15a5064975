"""The probe verb."""

from pathlib import Path
from typing import Unpack

from deploykit.device.fit import check_device_fits
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.transports.table import transport_of
from deploykit.errors import DeviceError, InputError
from deploykit.profile.cpus import enabled_features
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.profile.sysfs import has_other_cores
from deploykit.profile.writing import profile_from_facts, profile_yaml
from deploykit.support.files import PathLike, replacing
from deploykit.workflows.bundles.subjects import profile_for
from deploykit.workflows.options import DeviceOptions, refuse_unused
from deploykit.workflows.results.machines import ProbeResult


def probe(
    *,
    output: PathLike | None = None,
    profile: PathLike | None = None,
    **options: Unpack[DeviceOptions],
) -> ProbeResult:
    """Reads what a device is, and writes a profile for it to `output`.

    `profile` is needed only to start an emulator. Nothing is placed on an SSH board.
    """
    request = DeviceRequest(**options)
    if request.destination is None:
        raise InputError("probe needs --device")
    name = request.destination.name
    saved_to = None if output is None else Path(output).absolute()
    facts = _collect(request, profile)
    if not facts.machine and not facts.elf_header:
        hint = "A stock TVM server does not; probe the board by ssh:// instead."
        raise DeviceError(f"{name} says nothing about itself", hint)
    found = profile_from_facts(facts, saved_to.stem if saved_to else "board", name)
    notes = []
    if not facts.cpuinfo:
        notes.append(f"{name} has no /proc, so the profile assumes the least that its kind has.")
    if found.architecture.name == "arm" and "v8" in enabled_features(found):
        notes.append(_aarch64_note(found, facts))
    if has_other_cores(facts, found.cpu):
        notes.append(f"Its cores are of several kinds. The figures are of its {found.cpu} ones.")
    try:
        check_device_fits(found, facts, name)
    except InputError as error:
        notes.append(error.message)
    if saved_to:
        with replacing(saved_to) as draft:
            draft.write_text(profile_yaml(found), encoding="utf-8")
    return ProbeResult(
        device=name,
        architecture=found.architecture.name,
        bits=found.architecture.bits,
        byte_order=found.architecture.byte_order,
        float_abi="hard" if found.hard_float_abi else "soft",
        cpu=found.cpu,
        features=tuple(sorted(facts.flags(found.architecture) or ())),
        cores=facts.cores,
        memory_bytes=facts.memory_bytes,
        libc=facts.libc_name,
        kernel=facts.kernel,
        emulated=facts.emulated,
        profile=profile_yaml(found),
        saved_to=saved_to,
        notes=tuple(notes),
        left_out=_left_out(found),
    )


def _left_out(found: Profile) -> tuple[str, ...]:
    """The memory's speed always is: it would have to be measured."""
    figures = {
        "clock_mhz": found.clock_mhz,
        "cores": found.cores,
        "caches": found.caches.model_dump(exclude_none=True),
        "memory": found.memory.model_dump(exclude_none=True),
    }
    return tuple(key for key, value in figures.items() if not value)


def _aarch64_note(found: Profile, facts: Facts) -> str:
    """For 64-bit cores under a 32-bit system."""
    shipped = "aarch64-dotprod" if "dotprod" in enabled_features(found) else "aarch64"
    code = f"the faster AArch64 code of --profile {shipped}, which is static and needs no library"
    kernel = facts.kernel_architecture
    if kernel and kernel.bits == 64:
        return f"Its programs are 32-bit, but its 64-bit kernel runs {code}."
    return (
        f"Its cores are ARMv8. Under the same 32-bit system, a 64-bit kernel would run {code}. "
        "On a Raspberry Pi, set arm_64bit=1 in config.txt."
    )


def _collect(request: DeviceRequest, profile: PathLike | None) -> Facts:
    destination = request.destination
    assert destination is not None
    facts = transport_of(destination).read_facts(destination, request.timeout)
    if facts is not None:
        refuse_unused(f"starts an emulator, and {destination.name} is not one", profile=profile)
        return facts
    with reached(profile_for(profile, request), request) as device, device.open() as session:
        return session.full_facts()
