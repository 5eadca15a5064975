"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from deploykit.errors import InputError

_PROFILE = typer.Option("--profile", "-p", metavar="P", help="A shipped profile, or a YAML file.")
_INPUTS = typer.Option(metavar="IN", help=".npz, .npy, .safetensors or a test_data_set folder.")

Source = Annotated[Path, typer.Argument(metavar="MODEL.onnx|BUNDLE", help="What to run.")]
Profile = Annotated[str, _PROFILE]
OptionalProfile = Annotated[str | None, _PROFILE]
Inputs = Annotated[Path | None, _INPUTS]
RequiredInputs = Annotated[Path, _INPUTS]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="Fix an input's shape. Repeatable."),
]
Device = Annotated[
    str | None,
    typer.Option(metavar="D", help="qemu or local. Default: local if it can run the code."),
]
Tracker = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Register QEMU here, not with an embedded tracker."),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Default: the device's cores.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="Longest wait for the device.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback on error.")]


def parse_shapes(options: list[str] | None) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for option in options or []:
        name, _, sizes = option.rpartition("=")
        if not name or not re.fullmatch(r"\d{1,18}([xX,]\d{1,18})*", sizes.replace(" ", "")):
            raise InputError(f"--shape {option}: not a shape", "Write it as NAME=1x3x224x224.")
        if name in shapes:
            raise InputError(f"--shape is given twice for '{name}'")
        shapes[name] = tuple(map(int, re.split("[xX,]", sizes.replace(" ", ""))))
    return shapes
