"""Examples for models that read frames or sound, and for decoders, which generate tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploykit.compiler.backends.aot.plan import Plan, Port
from deploykit.data.generation import is_mask
from deploykit.data.steps import Steps
from deploykit.package.build_files import render
from deploykit.package.bundle.manifest import Manifest


@dataclass(frozen=True)
class Decoder:
    """The ports of a language model, besides its cache. Each input is [batch, token]."""

    tokens: Port
    mask: Port | None
    positions: Port | None
    logits: Port


def decoder_of(plan: Plan, manifest: Manifest) -> Decoder | None:
    """None unless the model can take one token after another, and needs nothing else."""
    specs, roles = {spec.name: spec for spec in manifest.inputs}, dict[str, Port]()
    for port in plan.inputs:
        spec = specs[port.name]
        takes_one = len(spec.shape) == 2 and all(isinstance(d, str) or d == 1 for d in spec.shape)
        role = "mask" if is_mask(spec) else "positions" if "pos" in spec.name.lower() else "tokens"
        if not takes_one or role in roles or not (role == "mask" or "int" in spec.dtype):
            return None
        roles[role] = port
    logits = next((port for port in plan.outputs if "logit" in port.name.lower()), None)
    if logits is None or logits.dtype != "float32" or len(logits.max_shape) not in (2, 3):
        return None
    if "tokens" not in roles or not any(state.grows for state in manifest.state):
        return None
    return Decoder(roles["tokens"], roles.get("mask"), roles.get("positions"), logits)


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
