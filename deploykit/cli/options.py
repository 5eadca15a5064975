"""Options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from deploykit.errors import InputError
from deploykit.support.defaults import DEFAULT_TIMEOUT
from deploykit.support.ssh_options import SshOptions


def _profile_names(incomplete: str) -> list[str]:
    from deploykit.profile.lookup import shipped_profiles

    found = Path(incomplete[: incomplete.rfind("/") + 1]).glob("*.y*ml")
    return [*shipped_profiles(), *map(str, found)]


def _pass_names() -> list[str]:
    from deploykit.compiler.optimisations import LEVELS

    return list(LEVELS)


def _profile(more: str = "") -> Any:
    description = f"A shipped profile, or a YAML file.{more}"
    return typer.Option(
        "--profile", "-p", metavar="P", help=description, autocompletion=_profile_names
    )


_INPUTS = typer.Option(metavar="IN", help=".npz, .npy, .safetensors or a test_data_set folder.")

DEVICE_HELP = (
    "qemu, local, ssh://[USER@]HOST[:PORT], exec:COMMAND, rpc://HOST:PORT, "
    "tracker://HOST:PORT/KEY, or a name from deploykit.yaml. Default: local if it can run the "
    "code, else qemu."
)
Source = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL|BUNDLE", help="A model is an .onnx, a .tflite or a pipeline file."
    ),
]
Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="Made by 'deploykit build'.")]
OptionalProfile = Annotated[str | None, _profile()]
Profiles = Annotated[list[str] | None, _profile(" Repeat it to compare boards.")]
Inputs = Annotated[Path | None, _INPUTS]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Default: the device's cores.")]
Params = Annotated[
    Path | None, typer.Option(metavar="FILE", help="New weights, by the model's names.")
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")]
Rtol = Annotated[
    float | None, typer.Option(metavar="R", help="Relative tolerance. Default: by dtype.")
]
Atol = Annotated[
    float | None, typer.Option(metavar="A", help="Absolute tolerance. Default: by scale.")
]
Listen = Annotated[
    str | None,
    typer.Option(
        metavar="[ADDRESS]",
        help="Admit other users: of this machine with 127.0.0.1, else of the network. "
        "Only if you trust them.",
    ),
]


def text(metavar: str, description: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, show_default=False)


def flag(name: str, description: str) -> Any:
    return typer.Option(name, help=description)


State = Annotated[
    list[str] | None, text("INPUT=OUTPUT", "Feed an output to the next run. Takes *. Repeatable.")
]
Shape = Annotated[list[str] | None, text("NAME=1x3x224x224", "Fix an input's shape. Repeatable.")]
Const = Annotated[
    list[str] | None, text("NAME=FILE", "Freeze an input to the array in a file. Repeatable.")
]
_DATASET = text("D", "Samples in order: a folder of pictures or arrays, .csv, .npz or .npy.")
Dataset = Annotated[Path | None, _DATASET]
RequiredDataset = Annotated[Path, _DATASET]
Labels = Annotated[
    str | None,
    text("L", "Classes, boxes or masks: a file, a folder, or a column of the dataset."),
]
Classes = Annotated[Path | None, text("FILE", "The model's class names in order, one a line.")]
Metric = Annotated[
    str | None, text("FILE.py:FUNCTION", "Your own measure: FUNCTION(outputs, expected).")
]
MinMetric = Annotated[
    float | None,
    text("VALUE", "The least of --metric, or else of mAP, boxes kept or the masks' overlap."),
]
Scores = Annotated[str | None, text("OUTPUT", "What gives the class. Default: the first output.")]
Devices = Annotated[list[str] | None, text("D", f"{DEVICE_HELP} Repeatable.")]
MaxShape = Annotated[
    list[str] | None,
    text("NAME=1x16000", "The largest shape of a tensor, for --aot. Takes *. Repeatable."),
]


def shaping(shape: Shape = None, const: Const = None, state: State = None) -> dict[str, Any]:
    """The options that say what a model's inputs are."""
    return {
        "shapes": parse_shapes(shape),
        "constants": _by_name(const, "--const", "a name and a file", "NAME=FILE.npy"),
        "state": _by_name(state, "--state", "a pair", "INPUT=OUTPUT"),
    }


def compiling(
    shape: Shape = None,
    max_shape: MaxShape = None,
    state: State = None,
    slide: Annotated[
        list[str] | None,
        text("NAME=AXIS:STEP", "Take only the newest STEP rows of an input's window. Repeatable."),
    ] = None,
    const: Const = None,
    signature: Annotated[
        str | None, text("KEY", "TFLite: which signature to compile. Default: serving_default.")
    ] = None,
    params: Params = None,
    records: Annotated[Path | None, text("FILE", "Tuning records, as 'tune' writes them.")] = None,
    opt_level: Annotated[int | None, text("N", "From 0 to 3, which is the default.")] = None,
    disable_pass: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Leave a pass out. Repeatable.", autocompletion=_pass_names
        ),
    ] = None,
) -> dict[str, Any]:
    return {
        **shaping(shape, const, state),
        "max_shapes": parse_shapes(max_shape, "--max-shape"),
        "slide": _by_name(slide, "--slide", "a window", "NAME=AXIS:STEP", str.rpartition),
        "signature": signature,
        "params": params,
        "records": records,
        "opt_level": opt_level,
        "disabled_passes": disable_pass,
    }


def choosing_device(device: Annotated[str | None, text("D", DEVICE_HELP)] = None) -> dict[str, Any]:
    return {"device": device}


def one_or_several(devices: list[str] | None) -> dict[str, Any]:
    """The keyword for a repeatable --device. With `devices`, a verb returns a table."""
    if devices and len(devices) > 1:
        return {"devices": devices}
    return {"device": devices[0] if devices else None}


def connecting(
    tracker: Annotated[str | None, text("HOST:PORT", "The tracker to register with.")] = None,
    timeout: Annotated[
        float | None, text("SECONDS", f"Longest wait for the device. Default: {DEFAULT_TIMEOUT:g}.")
    ] = None,
    identity: Annotated[Path | None, text("FILE", "SSH: a private key.")] = None,
    known_hosts: Annotated[Path | None, text("FILE", "SSH: the file of host keys.")] = None,
    accept_new_host_key: Annotated[
        bool, flag("--accept-new-host-key", "SSH: trust and record an unknown host's key.")
    ] = False,
    ssh_config: Annotated[Path | None, text("FILE", "SSH: read this, not ~/.ssh/config.")] = None,
    system_ssh: Annotated[
        bool, flag("--system-ssh", "SSH: use the ssh program, as old servers need.")
    ] = False,
    remote_folder: Annotated[str | None, text("DIR", "On a board: where to put the agent.")] = None,
) -> dict[str, Any]:
    ssh = SshOptions(
        identity, known_hosts, accept_new_host_key, ssh_config, system_ssh, remote_folder
    )
    # Only one that was given may override a CI file's.
    waiting = {} if timeout is None else {"timeout": timeout}
    return {"tracker": tracker, "ssh": ssh, **waiting}


def bounding(max_shape: MaxShape = None) -> dict[str, Any]:
    """For a command that compiles a bundle only with --aot."""
    return {"max_shapes": parse_shapes(max_shape, "--max-shape")}


def choosing_runner(
    aot: Annotated[
        bool, flag("--aot", "Run the library of 'export --aot', and not the agent's VM.")
    ] = False,
) -> dict[str, Any]:
    return {"aot": aot}


executing = choosing_device, connecting


def _by_name(
    options: list[str] | None,
    flag: str,
    what: str,
    form: str,
    split: Callable[[str, str], tuple[str, str, str]] = str.partition,
) -> dict[str, str]:
    """The values of a repeatable option that is written as NAME=VALUE."""
    values: dict[str, str] = {}
    for option in options or []:
        name, _, value = (part.strip() for part in split(option, "="))
        if not name or not value:
            raise InputError(f"{flag} {option}: not {what}", f"Write it as {form}.")
        if name in values:
            raise InputError(f"{flag} is given twice for '{name}'")
        values[name] = value
    return values


def parse_shapes(options: list[str] | None, flag: str = "--shape") -> dict[str, tuple[int, ...]]:
    form, shapes = "NAME=1x3x224x224", {}
    for name, written in _by_name(options, flag, "a shape", form, str.rpartition).items():
        sizes = written.replace(" ", "")
        if not re.fullmatch(r"\d{1,18}([xX,]\d{1,18})*", sizes):
            raise InputError(f"{flag} {name}={written}: not a shape", f"Write it as {form}.")
        shapes[name] = tuple(map(int, re.split("[xX,]", sizes)))
    return shapes
