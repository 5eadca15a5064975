"""Which files a verb's arguments stand for, so that no output takes the place of an input."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from deploykit.errors import InputError
from deploykit.support.overlaps import Named, check_apart
from deploykit.support.ssh_options import SshOptions

REPORTS = {"html": "--html", "junit": "--junit", "trace": "--trace"}
OUTPUTS = {
    "output": "-o",
    "outputs": "--outputs",
    "destination": "the destination",
    "dump": "--dump",
    **REPORTS,
}
INPUTS = {
    "model": "the model",
    "float_model": "the float model",
    "source": "the source",
    "sources": "a source",
    "bundle": "the bundle",
    "against": "the model of --against",
    "inputs": "the inputs",
    "dataset": "the dataset",
    "labels": "the labels",
    "classes": "the file of --classes",
    "params": "the weights of --params",
    "constants": "a file of --const",
    "records": "the tuning records",
    "baseline": "the baseline",
    "with_files": "a file of --with",
}
_MODELS = ("model", "float_model", "source", "sources", "against", "params")


def check_call(
    verb: Callable[..., object], positional: Sequence[object], keywords: Mapping[str, object]
) -> None:
    """Refuses, before the verb starts, a blank argument, or an output that would harm an input."""
    named = dict(zip(inspect.signature(verb).parameters, positional, strict=False)) | dict(keywords)
    for key, value in named.items():
        # As a path it would be the working folder, and otherwise it would count as not given.
        if isinstance(value, str) and not value:
            raise InputError(f"'{key}' is blank, as an unset variable leaves it")
    if verb.__name__ == "quantize":
        named["float_model"] = named.pop("model", None)
    # Other verbs only read the records.
    outputs = ["records"] if verb.__name__ == "tune" else OUTPUTS
    check_paths(named, outputs)


def check_paths(arguments: Mapping[str, Any], outputs: Collection[str] = OUTPUTS) -> None:
    """`arguments` are a verb's, by keyword, and `outputs` the keywords of what is written."""
    written = []
    for key in outputs:
        name, path = OUTPUTS.get(key, f"--{key}"), arguments.get(key)
        written += [(name, each) for each in _paths_in(path)]
    if written:
        read = {key: value for key, value in arguments.items() if key not in outputs}
        # Only a file that exists can be one that a model names, and those are slow to look for.
        is_replacing = any(os.path.lexists(path) for _, path in written)
        check_apart(written, files_read(read, with_external_data=is_replacing))


def files_read(arguments: Mapping[str, Any], with_external_data: bool = True) -> Iterator[Named]:
    """The files and folders that the arguments name, and those that these name in turn."""
    for key, name in INPUTS.items():
        for path in _paths_in(arguments.get(key)):
            yield name, path
            if with_external_data and key in _MODELS:
                yield from _files_behind(path)
    if isinstance(metric := arguments.get("metric"), str):
        yield "the file of --metric", Path(metric.rpartition(":")[0])
    profiles = arguments.get("profile")
    for profile in profiles if isinstance(profiles, list | tuple) else [profiles]:
        yield from _profile_files(profile)
    yield from _login_files(arguments.get("ssh") or SshOptions())
    devices = arguments.get("devices") or arguments.get("device") or []
    for device in [devices] if isinstance(devices, str) else devices:
        yield from _device_files(device, arguments)


def _paths_in(value: object) -> list[Path]:
    """Arrays may stand in a path's place."""
    if isinstance(value, str | os.PathLike):
        return [Path(value)]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [Path(item) for item in value if isinstance(item, str | os.PathLike)]
    return []


# What cannot be read is left for the verb to report. The imports are slow, and seldom needed.


def _files_behind(model: Path) -> Iterator[Named]:
    if not model.is_file():
        return
    from deploykit.frontend.formats import is_pipeline
    from deploykit.frontend.loading import external_files
    from deploykit.frontend.pipeline.settings import files_named_by

    named = []
    with suppress(InputError, OSError):
        named = files_named_by(model) if is_pipeline(model) else []
    yield from (("a file that the pipeline names", path) for path in named)
    for path in named or [model]:
        with suppress(InputError, OSError):
            yield from (("the model's external data", file) for file in external_files(path))


def _profile_files(profile: str | os.PathLike[str] | None) -> Iterator[Named]:
    if profile is not None:
        from deploykit.profile.lookup import profile_files

        with suppress(InputError):
            yield from (("the profile", path) for path in profile_files(profile))


def _login_files(ssh: SshOptions) -> Iterator[Named]:
    for path in _paths_in([ssh.identity, ssh.known_hosts, ssh.config]):
        yield "a file of SSH", path.expanduser()


def _device_files(device: str, arguments: Mapping[str, Any]) -> Iterator[Named]:
    from deploykit.device.destinations import find_project_file, resolve_destination

    yield from (("the project file", path) for path in _paths_in(find_project_file()))
    with suppress(InputError):
        destination = resolve_destination(device, arguments.get("ssh") or SshOptions())
        yield from _login_files(destination.ssh)
        # With no model it is `probe`, which may write a named device's profile afresh.
        if arguments.keys() & {*_MODELS, "bundle"}:
            yield from _profile_files(destination.profile)
