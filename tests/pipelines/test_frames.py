"""The step before a model gives OpenCV's pixels, to the bit."""

import numpy as np
import pytest
from helpers import model_of, saved
from pipeline_files import image_input, loaded, random_frame, write_pipeline
from published_steps import fitted, normalised

from deploykit.compiler.pipeline import lower
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
# The settings, and the model's input: its width and height, type and layout.
CASES = [
    (image_input("nv12", 64, 48, channels="bgr"), (32, 32), "float32", "nchw"),
    (image_input("nv21", 70, 50, fit="stretch", **IMAGENET), (21, 35), "float32", "nchw"),
    (image_input("i420", 20, 30, fill=0), (20, 40), "int8", "nhwc"),
    (image_input("yuyv", 54, 37, fit="crop", channels="gray"), (12, 12), "uint8", "nhwc"),
    (image_input("yuyv", 72, 40, fit="crop"), (10, 10), "uint8", "nhwc"),
    (image_input("rgb", 33, 21, fit="stretch", std=255), (11, 7), "float32", "nhwc"),
    (image_input("bgr", 13, 27, **IMAGENET), (45, 37), "float32", "nchw"),
    (image_input("gray", 101, 67), (5, 6), "uint8", "nchw"),
    (image_input("nv12", 1800, 60, std=255), (1500, 50), "float32", "nhwc"),
]


def expected_image(frame, settings, size, dtype, layout):
    image = normalised(fitted(frame, settings, size)[0], settings)
    image = (image - 128 if dtype == "int8" else image).astype(dtype)
    return image.transpose(0, 3, 1, 2) if layout == "nchw" else image


@pytest.mark.parametrize(("profile", "aot"), [("armeb", False), ("mips", True)])
def test_every_format_and_fit(profile, aot, tmp_path):
    """With vectors and without. Threads share the last image, whose rows fit no stack."""
    frames = {f"x{n}": random_frame(case[0], n) for n, case in enumerate(CASES)}
    images = {x: expected_image(frames[x], *case) for x, case in zip(frames, CASES, strict=True)}
    model = model_of("\n".join(f"y{x} = Identity({x})" for x in images), images, opset=11)
    inputs = {x: case[0] for x, case in zip(frames, CASES, strict=True)}
    path = write_pipeline(tmp_path / "p.yaml", saved(model, tmp_path / "m.onnx"), inputs)
    with loaded(path, profile, frames, aot) as (model, compiled):
        on_device = model.run(frames)
    for name, image in images.items():
        np.testing.assert_array_equal(compiled.cases[0].reference[f"y{name}"], image, strict=True)
        np.testing.assert_array_equal(on_device[f"y{name}"], image, name, strict=True)


def test_a_quantized_model_gets_its_integers_with_no_floats(tmp_path):
    settings = image_input("nv12", 40, 30, **IMAGENET)
    frame = random_frame(settings)
    image = expected_image(frame, settings, (16, 16), "float32", "nchw")
    numbers = {"half": np.float32(0.5), "scale": np.float32(0.01), "zero": np.int8(-14)}
    model = model_of("h = Mul(x, half) y = QuantizeLinear(h, scale, zero)", {"x": image}, **numbers)
    bare = saved(model, tmp_path / "m.onnx")
    path = write_pipeline(tmp_path / "p.yaml", bare, {"x": settings})
    description = lower(prepare_model(path, {}).graph, load_profile("mips")).description
    assert description.is_integer_only
    with loaded(path, "host", {"x": frame}) as (model, _):
        found = model.run({"x": frame})
    np.testing.assert_array_equal(found["y"], Reference(bare, ["y"]).run({"x": image})["y"])
