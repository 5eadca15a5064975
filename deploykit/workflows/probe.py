"""The probe verb."""

from pathlib import Path
from typing import Unpack

from deploykit.device.fit import check_device_fits
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.transports.table import transport_of
from deploykit.errors import DeviceError, InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.writing import profile_from_facts, profile_yaml
from deploykit.support.files import PathLike, replacing
from deploykit.workflows.options import DeviceOptions
from deploykit.workflows.results.machines import ProbeResult
from deploykit.workflows.shared.subjects import profile_for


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
    )


def _collect(request: DeviceRequest, profile: PathLike | None) -> Facts:
    destination = request.destination
    assert destination is not None
    facts = transport_of(destination).read_facts(destination, request.timeout)
    if facts is not None:
        return facts
    with reached(profile_for(profile, request), request) as device, device.open() as session:
        return session.facts
