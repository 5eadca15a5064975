"""Runs a model on any CPU with `--aot`, which needs no runtime to be built."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from helpers import saved

from deploykit.device.selection import DeviceRequest, reached
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of


@contextmanager
def loaded_ahead_of_time(profile, model, inputs, emulated=True, **options):
    request = DeviceRequest("qemu" if emulated else "local", aot=True)
    with tempfile.TemporaryDirectory() as scratch:
        path = saved(model, Path(scratch, "m.onnx"))
        with (
            temporary_bundle(path, profile, options, inputs, aot=True) as compiled,
            reached(profile, request) as device,
            device.open() as session,
        ):
            yield session.load(program_of(compiled.bundle))


def outputs_ahead_of_time(profile, model, inputs, emulated=True, **options):
    with loaded_ahead_of_time(profile, model, inputs, emulated, **options) as loaded:
        return loaded.run(inputs)


def run_ahead_of_time(profile, model, x, emulated=True):
    """For a model from `x` to `y`. Gives the CPU's answer and the reference's."""
    actual = outputs_ahead_of_time(profile, model, {"x": x}, emulated)["y"]
    return actual, Reference(model, ["y"]).run({"x": x})["y"]
