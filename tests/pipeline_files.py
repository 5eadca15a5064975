"""Writes pipeline files, and runs them."""

from contextlib import contextmanager

import numpy as np
import yaml
from helpers import model_of, normal, saved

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


def tiny_detector(path, is_quantized=False, bias=-1.0):
    """It takes 32x32 pixels from 0 to 1, and gives YOLOv8's table for two classes."""
    centres = np.stack(np.meshgrid(np.arange(2, 32, 4), np.arange(2, 32, 4))).reshape(2, 64)
    numbers = {
        "w": normal(6, 3, 4, 4) / 2,
        "b": np.float32([0, 0, 0, 0, bias, bias]),
        "flat": np.array([1, 6, 64]),
        "gains": np.float32([4, 4, 12, 12, 1, 1])[:, None],
        "grid": np.float32([*centres - 2, *np.full((2, 64), 4), *np.zeros((2, 64))]),
    }
    body = "c = Conv <strides = [4, 4]> (x, w, b)"
    if is_quantized:
        numbers |= {"w": np.rint(numbers["w"] * 64).astype(np.int8), "zero": np.int8(0)}
        numbers |= {"xs": np.float32(1 / 255), "xz": np.int8(-128)}
        numbers |= {"ws": np.float32(1 / 64), "cs": np.float32(255 / 64 / 51)}
        body = """
            xq = QuantizeLinear(x, xs, xz)   xr = DequantizeLinear(xq, xs, xz)
            wr = DequantizeLinear(w, ws, zero)   sums = Conv <strides = [4, 4]> (xr, wr, b)
            cq = QuantizeLinear(sums, cs, zero)   c = DequantizeLinear(cq, cs, zero)
        """
    body += " r = Reshape(c, flat) s = Sigmoid(r) m = Mul(s, gains) y = Add(m, grid)"
    return saved(model_of(body, {"x": normal(1, 3, 32, 32)}, 13, **numbers), path)
