"""Counts the instructions that a model executes under QEMU. Unlike a time, that never varies."""

from collections.abc import Iterator
from contextlib import contextmanager

from deploykit.data.tensors import Tensors
from deploykit.device.emulation.plugins import NoPlugins, why_plugins_fail
from deploykit.device.session import Program, Session
from deploykit.device.static_session import StaticDevice
from deploykit.device.transports.qemu import emulated_device
from deploykit.profile.schema import Profile
from deploykit.support import progress


@contextmanager
def counting_session(profile: Profile, timeout: float, aot: bool = False) -> Iterator[Session]:
    device = emulated_device("qemu", profile, timeout, counted=True)
    with (StaticDevice(device, profile) if aot else device).open() as session:
        if not session.can_count:
            obstacle = device.emulator and why_plugins_fail(device.emulator)
            raise NoPlugins(obstacle or "QEMU loaded the counter, which then gave no answer")
        session.start_counting()
        yield session


def count_instructions(
    profile: Profile, program: Program, inputs: Tensors, timeout: float, aot: bool = False
) -> int:
    """Counts one run on one thread, after a first that fills the memory pools."""
    with counting_session(profile, timeout, aot) as session:
        model = session.load(program)
        model.set_inputs(inputs)
        with progress.step("Counting instructions"):
            model.invoke()
            return int(model.measure_run())
