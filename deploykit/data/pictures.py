"""Reads a picture as a viewer shows it, and fits it into a model's input."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deploykit.data.frames import packed
from deploykit.data.steps import Frame
from deploykit.data.tensors import Array, TensorSpec
from deploykit.errors import InputError, ToolError
from deploykit.support.files import check_readable

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
MAX_PIXELS = 80_000_000

# By content, whatever the suffix. Some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_ORIENTATION_TAG, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


@dataclass(frozen=True)
class Placement:
    """Where a picture lies in a frame, in the frame's pixels. A crop reaches past the edges."""

    size: tuple[int, int]
    """The picture's own width and height."""
    left: int
    top: int
    width: int
    height: int

    @classmethod
    def of(cls, size: tuple[int, int], frame: Frame) -> "Placement":
        width, height = frame.width, frame.height
        if frame.fit != "stretch":
            choose = min if frame.fit == "letterbox" else max
            scale = choose(width / size[0], height / size[1])
            width, height = (max(1, round(side * scale)) for side in size)
        return cls(size, (frame.width - width) // 2, (frame.height - height) // 2, width, height)

    def mask_in_picture(self, mask: Array, outside: int) -> Array:
        """A mask of the frame's pixels, for the picture's own."""
        width, height = self.size
        rows = self.top + ((np.arange(height) + 0.5) * self.height / height).astype(int)
        columns = self.left + ((np.arange(width) + 0.5) * self.width / width).astype(int)
        framed = np.pad(mask.astype(np.int32), 1, constant_values=outside)
        places = rows.clip(-1, mask.shape[0]) + 1, columns.clip(-1, mask.shape[1]) + 1
        return np.asarray(framed[np.ix_(*places)])

    def in_picture(self, corners: Array) -> Array:
        """Boxes in the frame's pixels, in the picture's own and within its edges."""
        shares = (corners - [self.left, self.top] * 2) / ([self.width, self.height] * 2)
        return np.asarray(shares.clip(0, 1) * (self.size * 2))


def picture_size(path: Path) -> tuple[int, int]:
    """Its width and height when it is upright."""
    with _opened(path) as image:
        is_turned = image.getexif().get(_ORIENTATION_TAG) in _QUARTER_TURNS
        return (image.height, image.width) if is_turned else image.size


def read_indices(path: Path) -> Array:
    """The number that each pixel stores, and not the colour that a palette gives it."""
    with _opened(path) as image:
        pixels = np.asarray(image)
    is_grey = pixels.ndim == 3 and (pixels[..., :3] == pixels[..., :1]).all()
    return pixels[..., 0] if is_grey else pixels


def check_picture(path: Path) -> None:
    """By its header alone."""
    with _opened(path):
        pass


def read_picture(path: Path) -> "Image":
    """Upright, in sRGB, and over white where it is transparent."""
    with _opened(path) as stored:
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            # Pillow's own conversion clips 16 bits, and does not scale them.
            image = Image.fromarray(((np.asarray(image, np.uint32) + 128) // 257).astype(np.uint8))
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        colours = _in_srgb(image)
        if alpha is None:
            return colours
        return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)


def picture_input(path: Path, spec: TensorSpec, frame: Frame | None) -> Array:
    """A pipeline's frame. Without a pipeline, RGB or grey bytes, stretched to the model's size."""
    if frame:
        return packed(_placed(read_picture(path), frame), frame.format).reshape(frame.shape)
    axis = _channel_axis(spec, path)
    image = read_picture(path)
    sides = [size for i, size in enumerate(spec.shape[-3:], -3) if i != axis]
    height, width = (
        side if isinstance(side, int) else own
        for side, own in zip(sides, image.size[::-1], strict=True)
    )
    frame = Frame("rgb" if spec.shape[axis] == 3 else "gray", width, height, "stretch")
    pixels = packed(_placed(image, frame), frame.format).reshape(height, width, -1)
    return np.moveaxis(pixels, -1, axis)


def thumbnail(path: Path, longest_side: int) -> bytes:
    """As a JPEG file."""
    image, file = read_picture(path), io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.info.clear()
    image.save(file, "JPEG", quality=80)
    return file.getvalue()


def _channel_axis(spec: TensorSpec, path: Path) -> int:
    axes = [axis for axis in (-1, -3) if len(spec.shape) in (3, 4) and spec.shape[axis] in (1, 3)]
    if spec.dtype != "uint8" or len(axes) != 1:
        raise InputError(
            f"{path}: the model does not say how a picture becomes input {spec}",
            "Give a pipeline file in the model's place. It states the mean and the deviation of "
            "the pixels, and the order of the channels.",
        )
    return axes[0]


def _placed(image: "Image", frame: Frame) -> Array:
    from PIL import Image

    size, place = (frame.width, frame.height), Placement.of(image.size, frame)
    if frame.fit == "crop":
        left, top, right, bottom = place.in_picture(np.array([0, 0, *size])).tolist()
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom)))
    canvas = Image.new("RGB", size)
    resized = image.resize((place.width, place.height), Image.Resampling.BILINEAR)
    canvas.paste(resized, (place.left, place.top))
    return np.asarray(canvas)


def _in_srgb(image: "Image") -> "Image":
    """A phone's photographs are often in Display P3."""
    from PIL import ImageCms

    content = image.info.get("icc_profile")
    if image.mode != "CMYK":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB").convert("RGB")
    if not content:
        return image.convert("RGB")
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        if "sRGB" not in ImageCms.getProfileDescription(profile):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        # Viewers pass over a profile that is broken, or meant for other channels.
        pass
    return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError as error:
        raise ToolError(
            "reading pictures needs Pillow, which is not installed",
            "Run: pip install pillow\nOr, in deploykit's folder: pip install '.[pictures]'",
        ) from error
    check_readable(path, "picture")
    too_large = InputError(f"{path}: it has more than {MAX_PIXELS:,} pixels", "Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not a JPEG, PNG, BMP or WebP picture") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path}: not a readable picture: {error}") from error
