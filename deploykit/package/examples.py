"""The example of an exported pipeline, which reads frames or sound and prints what it finds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deploykit.data.steps import Steps
from deploykit.package.build_files import render
from deploykit.package.bundle.manifest import Manifest


def takes_only_frames(steps: Steps, inputs: Sequence[str]) -> bool:
    """`inputs` leaves out any state."""
    return len(inputs) == 1 and inputs[0] in (*steps.frames, *steps.sounds)


def write_frame_example(
    template: str, folder: Path, manifest: Manifest, outputs: Sequence[str], **values: Any
) -> None:
    steps, classes = manifest.steps, manifest.classes
    (name,) = (*steps.frames, *steps.sounds)
    frame, sound = steps.frames.get(name), steps.sounds.get(name)
    decoded = {output for each in steps.decoded for output in each.outputs}
    values |= {
        "input_name": name,
        "frame": frame,
        "sound": sound,
        "kinds": [each.kind for each in steps.decoded],
        "mask": steps.of_kind("mask"),
        "classes": {name: names for name, names in classes.items() if name in decoded},
        "others": [output for output in outputs if output not in decoded],
    }
    render(template, folder / "example/example.c", **values)
