"""Folders of pictures, and arrays whose shape is not quite the model's."""

import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from deploykit.data.datasets import open_dataset
from deploykit.data.input_rules import InputRules
from deploykit.data.steps import Frame
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


def rules(pixel_format="rgb", width=8, height=6, fit="letterbox"):
    frame = Frame(pixel_format, width, height, fit)
    return InputRules([TensorSpec("x", "uint8", frame.shape)], frames={"x": frame})


def only_sample(folder, wanted):
    (sample,) = open_dataset(folder).samples(wanted)
    return sample["x"]


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)
    return RGB


def grey(path):
    Image.fromarray(RGB[..., 0]).save(path)
    return RGB[..., [0, 0, 0]]


def deep_grey(path):
    Image.fromarray(RGB[..., 0].astype(np.uint16) * 257).save(path)
    return RGB[..., [0, 0, 0]]


def transparent(path):
    alpha = np.where(RGB[..., :1] > 127, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([RGB, alpha])).save(path)
    return np.where(alpha, RGB, 255)


def palette(path):
    image = Image.frombytes("P", (8, 6), bytes(range(48)))
    image.putpalette(RGB.tobytes())
    image.save(path, transparency=0)
    return np.where(np.arange(48).reshape(6, 8, 1), RGB, 255)


def other_primaries(path):
    """A profile in which red and blue have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    Image.new("RGB", (8, 6), (255, 0, 0)).save(path, icc_profile=profile)
    return np.tile([0, 0, 255], (6, 8, 1))


@pytest.mark.parametrize("write", [turned, grey, deep_grey, transparent, palette, other_primaries])
def test_a_picture_is_what_a_viewer_shows(write, tmp_path):
    shown = write(tmp_path / "a.PNG")
    np.testing.assert_array_equal(only_sample(tmp_path, rules()), shown)
    assert open_dataset(tmp_path).samples(rules()).placement(0).size == (8, 6)


def test_frames_are_those_that_opencv_reads_back(tmp_path):
    import cv2

    blocks = (RGB // 2 + 60).repeat(2, 0).repeat(2, 1)
    Image.fromarray(blocks).save(tmp_path / "a.png")
    for name in ("nv12", "nv21", "i420", "yuyv", "bgr"):
        code = "COLOR_BGR2RGB" if name == "bgr" else f"COLOR_YUV2RGB_{name.upper()}"
        back = cv2.cvtColor(only_sample(tmp_path, rules(name, 16, 12)), getattr(cv2, code))
        np.testing.assert_allclose(back.astype(int), blocks, atol=2, err_msg=name)
    found = only_sample(tmp_path, rules("gray", 16, 12)).astype(int)
    np.testing.assert_allclose(found, cv2.cvtColor(blocks, cv2.COLOR_RGB2GRAY), atol=1)


@pytest.mark.parametrize("fit", ["letterbox", "stretch", "crop"])
def test_a_box_in_the_frame_leads_back_to_the_picture(fit, tmp_path):
    picture = np.zeros((200, 100), np.uint8)
    picture[80:120, 20:60] = 255
    Image.fromarray(picture).save(tmp_path / "a.png")
    samples = open_dataset(tmp_path).samples(rules("gray", 200, 100, fit))
    bright = next(iter(samples))["x"] > 127
    rows, columns = np.nonzero(bright)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    np.testing.assert_allclose(samples.placement(0).in_picture(box), [20, 80, 60, 120])
    np.testing.assert_array_equal(samples.placement(0).mask_in_picture(bright, 0), picture > 0)


def test_without_a_pipeline_only_bytes_are_given(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    first = only_sample(tmp_path, InputRules([TensorSpec("x", "uint8", ("n", 3, 6, 8))]))
    np.testing.assert_array_equal(first, RGB.transpose(2, 0, 1)[None])
    with pytest.raises(InputError, match=r"does not say how(.|\n)*pipeline file"):
        only_sample(tmp_path, InputRules([TensorSpec("x", "float32", (1, 6, 8, 3))]))


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_huge_picture_is_refused_by_its_header(side, tmp_path):
    for name in "ab":
        grey(tmp_path / f"{name}.png")
    content = bytearray((tmp_path / "b.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "b.png").write_bytes(content)
    with pytest.raises(InputError, match=r"b\.png: it has more than 80,000,000 pixels"):
        open_dataset(tmp_path).samples(rules())


def test_a_broken_picture_is_named(tmp_path):
    Image.fromarray(RGB.repeat(20, 0)).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"a\.jpg: not a readable picture"):
        open_dataset(tmp_path).samples(rules())
    (tmp_path / "a.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"a\.jpg: not a JPEG"):
        open_dataset(tmp_path).samples(rules())


def test_pictures_are_held_one_at_a_time(tmp_path):
    for number in range(40):
        grey(tmp_path / f"{number}.png")
    samples = open_dataset(tmp_path).samples(rules("rgb", 320, 240))
    tracemalloc.start()
    sizes = [sample["x"].nbytes for sample in samples]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(sizes) / 8


@pytest.mark.parametrize(
    ("stored", "taken", "message"),
    [
        ((8, 8), (1, 1, 8, 8), None),
        ((64,), (1, 1, 8, 8), None),
        ((8, 8, 1), ("batch", 1, 8, 8), None),
        ((8, 8), (1, 64), None),
        ((8, 8, 3), (1, 3, 8, 8), "its channels are last, and the model's first"),
        ((3, 8, 6), (1, 8, 6, 3), "its channels are first, and the model's last"),
        ((192,), (1, 3, 8, 8), "whether channels are first or last"),
        ((3, 64), (1, 192), "whether channels are first or last"),
        ((4, 16), (1, 1, 8, 8), "but the model takes"),
    ],
)
def test_an_array_is_reshaped_where_there_is_one_way(stored, taken, message):
    array = np.arange(np.prod(stored), dtype=np.float64).reshape(1, *stored)
    dataset, wanted = open_dataset({"any": array}), InputRules([TensorSpec("x", "float32", taken)])
    if message:
        with pytest.raises(InputError, match=message):
            dataset.samples(wanted)
    else:
        (sample,) = dataset.samples(wanted)
        expected = array.astype(np.float32).reshape(1, *taken[1:])
        np.testing.assert_array_equal(sample["x"], expected, strict=True)
