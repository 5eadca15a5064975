"""Keyword arguments that several verbs share. Each is the command-line option of that name."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, cast

from deploykit.data.slides import Slides
from deploykit.errors import InputError
from deploykit.support.files import PathLike
from deploykit.support.ssh_options import SshOptions

_FLAGS = {"max_shapes": "max-shape", "disabled_passes": "disable-pass", "with_files": "with"}


class CompileOptions(TypedDict, total=False):
    shapes: Mapping[str, Sequence[int]] | None
    max_shapes: Mapping[str, Sequence[int]] | None
    constants: Mapping[str, PathLike] | None
    state: Mapping[str, str] | None
    slide: Slides | None
    signature: str | None
    params: PathLike | None
    opt_level: int | None
    records: PathLike | None
    disabled_passes: Sequence[str] | None


class DeviceOptions(TypedDict, total=False):
    device: str | None
    tracker: str | None
    timeout: float
    ssh: SshOptions | None
    aot: bool


class Options(CompileOptions, DeviceOptions, total=False):
    pass


def split_options(options: Mapping[str, object]) -> tuple[CompileOptions, DeviceOptions]:
    """Those that were given for compiling, and those for the device."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    for_device = {k: v for k, v in options.items() if k in DeviceOptions.__annotations__}
    given = {k: v for k, v in options.items() if v is not None and v not in ({}, [], ())}
    for_compiler = {k: v for k, v in given.items() if k not in for_device}
    return cast(CompileOptions, for_compiler), cast(DeviceOptions, for_device)


def named_devices(device: str | None, devices: Sequence[str] | None) -> Sequence[str | None]:
    """For a verb that takes one `device`, or several `devices`."""
    if devices is None:
        return [device]
    if device is not None:
        raise InputError("give 'device' or 'devices', and not both")
    if isinstance(devices, str) or not devices:
        raise InputError("'devices' must be a list of one or more devices")
    return devices


def refuse_unused(why: str, hint: str | None = None, **options: object) -> None:
    """Refuses the first of `options` that was given. `why` continues its name."""
    for name, value in options.items():
        if value is not None and value is not False and value not in ({}, [], ()):
            flag = _FLAGS.get(name, name.replace("_", "-"))
            raise InputError(f"--{flag} {why}", hint)
