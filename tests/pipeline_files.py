"""Writes pipeline files, and runs them."""

from contextlib import contextmanager

import numpy as np
import yaml

from deploykit.device.selection import DeviceRequest, reached
from deploykit.profile.lookup import load_profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of


def write_pipeline(path, model, inputs=None, outputs=None):
    sections = {"model": str(model), "inputs": inputs, "outputs": outputs}
    text = yaml.safe_dump({key: each for key, each in sections.items() if each}, sort_keys=False)
    path.write_text(f"version: 1\n{text}")
    return path


def image_input(kind, width, height, **others):
    return {"image": {"format": kind, "width": width, "height": height}, **others}


def random_frame(settings, seed=0):
    kind, width, height = settings["image"].values()
    depth = {"rgb": [3], "bgr": [3], "yuyv": [2]}.get(kind, [])
    rows = height * 3 // 2 if kind in ("nv12", "nv21", "i420") else height
    return np.random.default_rng(seed).integers(0, 256, (rows, width, *depth), np.uint8)


@contextmanager
def loaded(path, profile, inputs, aot=False):
    """Yields the model on its device, with three threads, and its compilation."""
    target = load_profile(profile)
    with (
        temporary_bundle(path, target, {}, inputs, aot=aot) as compiled,
        reached(target, DeviceRequest(aot=aot)) as device,
        device.open() as session,
    ):
        session.use_threads(3)
        yield session.load(program_of(compiled.bundle)), compiled
