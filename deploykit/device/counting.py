"""Counts the instructions that a model executes under QEMU. Unlike a time, that never varies."""

import tempfile
from dataclasses import replace
from pathlib import Path

from deploykit.device.destinations import Destination
from deploykit.device.local import LocalDevice
from deploykit.device.selection import local_device
from deploykit.device.session import Program
from deploykit.errors import ToolError
from deploykit.model.tensors import Tensors
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_counter
from deploykit.support import progress
from deploykit.support.processes import output_of

# QEMU takes only a range of versions of its plugin interface, and says which only by refusing.
_API_VERSIONS = (1, 2, 3, 4, 5)


class NoPlugins(ToolError):
    """This QEMU cannot count."""


def count_instructions(profile: Profile, program: Program, inputs: Tensors, timeout: float) -> int:
    """For one run on one thread, after a first that fills the memory pools."""
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        counts = Path(scratch) / "counts"
        device = _with_counter(local_device(Destination("qemu", "qemu"), profile, timeout), counts)
        with device.open() as session:
            session.use_threads(1)
            model, client = session.load(program), session.client
            model.set_inputs(inputs)
            with progress.step("Counting instructions"):
                model.invoke()
                invoke = client.lookup(model.machine, "invoke_stateful")
                client.call("deploykit.marked_call", invoke, "main")
        *_, before, after = map(int, counts.read_text().split())
    return after - before


def _with_counter(device: LocalDevice, counts: Path) -> LocalDevice:
    assert device.emulator is not None
    for api_version in _API_VERSIONS:
        flags = ("-plugin", "file=" + str(build_counter(api_version)).replace(",", ",,"))
        emulator = replace(
            device.emulator, flags=flags, environment={"DEPLOYKIT_COUNTS": str(counts)}
        )
        counting = replace(device, emulator=emulator)
        try:
            output_of(counting.agent_command("--help"))
        except ToolError as error:
            if "API version" in error.message:
                continue
            break
        return counting
    raise NoPlugins(
        f"{device.emulator.program} has no plugin support, so instructions are not counted"
    )
