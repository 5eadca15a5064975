"""The step before a model that takes an image: a frame is fitted to it, and normalised."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deploykit.data.quantization import Quantization
from deploykit.data.tensors import Array, TensorSpec, format_shape, is_float
from deploykit.errors import InputError
from deploykit.frontend import frame_reading, own_operators
from deploykit.frontend.frame_reading import FrameReading
from deploykit.frontend.pipeline.schema import ImageInput, Layout
from deploykit.frontend.tflite.builder import Builder, Value
from deploykit.frontend.translated import EXACT

_LEVELS = np.arange(256)
_SIZE_STEP = 32
"""The stride of most detectors' coarsest layer."""


def sized(spec: TensorSpec, settings: ImageInput) -> TensorSpec:
    """The model's input with no free size. It settles the layout and the channels."""
    shape = list(spec.shape)
    settings.layout = settings.layout or _layout_of(spec)
    channel_axis, sides = (1, slice(2, 4)) if settings.layout == "nchw" else (3, slice(1, 3))
    if len(shape) != 4 or not all(isinstance(size, str) or size == 1 for size in shape[:1]):
        raise InputError(f"the model takes {format_shape(shape)}, which is not one image")
    settings.channels = settings.channels or ("gray" if shape[channel_axis] == 1 else "rgb")
    count = 1 if settings.channels == "gray" else 3
    if isinstance(shape[channel_axis], int) and shape[channel_axis] != count:
        message = f"the model takes {format_shape(shape)}, and {settings.channels} has {count}"
        raise InputError(f"{message} channel{'s' * (count > 1)}")
    size = settings.size or settings.image
    wanted = [size.height, size.width]
    if not settings.size:
        wanted = [-(-side // _SIZE_STEP) * _SIZE_STEP for side in wanted]
    chosen = [n if isinstance(d, str) else d for d, n in zip(shape[sides], wanted, strict=True)]
    if settings.size and chosen != wanted:
        raise InputError(f"'size' differs from the {format_shape(shape)} that the model takes")
    shape[0], shape[channel_axis], shape[sides] = 1, count, chosen
    return replace(spec, shape=tuple(shape))


def _layout_of(spec: TensorSpec) -> Layout:
    first, last = (len(spec.shape) == 4 and spec.shape[axis] in (1, 3) for axis in (1, 3))
    if len(spec.shape) == 4 and first == last:
        message = f"the model's shape {format_shape(spec.shape)} does not tell its channels' place"
        raise InputError(message, "Add 'layout: nchw' or 'layout: nhwc'.")
    return "nchw" if first else "nhwc"


def reading_for(spec: TensorSpec, settings: ImageInput) -> FrameReading:
    """`spec` is `sized`. A letterbox and a crop are both in the middle."""
    is_first = settings.layout == "nchw"
    frame = np.array([settings.image.height, settings.image.width])
    image = np.array(spec.shape[2:] if is_first else spec.shape[1:3])
    window, picture = frame, image
    if settings.fit == "letterbox":
        picture = np.rint(frame * (image / frame).min()).astype(int).clip(1)
    elif settings.fit == "crop":
        window = np.rint(image * (frame / image).min()).astype(int).clip(1)

    def pair(values: Array) -> tuple[int, int]:
        return int(values[0]), int(values[1])

    return FrameReading(
        format=settings.image.format,
        frame_size=pair(frame),
        window_start=pair((frame - window) // 2),
        window_size=pair(window),
        picture_start=pair((image - picture) // 2),
        picture_size=pair(picture),
        image_size=pair(image),
        fill=settings.fill,
        channels=str(settings.channels),
        channels_first=int(is_first),
    )


def read_frame(
    builder: Builder,
    frame: Value,
    spec: TensorSpec,
    settings: ImageInput,
    quantization: Sequence[Quantization],
) -> Value:
    image = builder.unknown(spec.dtype, tuple(map(int, spec.shape)))
    table = _table(spec.dtype, settings, quantization)
    attributes = reading_for(spec, settings).attributes(table)
    node = builder.append(
        frame_reading.OPERATOR, [frame], [image], attributes, own_operators.DOMAIN
    )
    node.metadata[EXACT] = ""
    return image


def _table(dtype: str, settings: ImageInput, quantization: Sequence[Quantization]) -> Array:
    """For each channel, what the model takes for each level of a pixel."""
    count = 1 if settings.channels == "gray" else 3
    if dtype in ("uint8", "int8") and not (settings.mean or settings.std):
        return np.tile(_LEVELS + np.iinfo(dtype).min, (count, 1)).astype(dtype)
    numbers = {"mean": settings.mean or [0.0], "std": settings.std or [1.0]}
    for key, listed in numbers.items():
        if len(listed) not in (1, count):
            raise InputError(f"'{key}' has {len(listed)} numbers, for {count} channels")
    mean, std = (
        np.resize(np.array(listed, np.float32), count)[:, None] for listed in numbers.values()
    )
    if max(std.max(), np.abs(mean).max()) < 1 and is_float(dtype):
        raise InputError(
            "'mean' and 'std' look like those for pixels from 0 to 1, and these go to 255",
            "Multiply both by 255.",
        )
    real = (_LEVELS.astype(np.float32) - mean) / std
    if is_float(dtype):
        return np.asarray(real, dtype)
    if np.dtype(dtype).kind not in "iu" or len(quantization) > 1:
        raise InputError(f"the model takes {dtype} that no one scale makes of an image")
    plain = Quantization((1.0,), (0,), dtype)
    scaled = quantization[0] if quantization and quantization[0].scales else plain
    # One with a scale for each channel has them along the table's first axis.
    table = replace(scaled, axis=0).quantized(real)
    limits = np.iinfo(dtype)
    if np.isin(table, (limits.min, limits.max)).mean() > 0.5 or np.ptp(table.astype(int)) < 16:
        ends = replace(scaled, axis=0).dequantized(np.tile([limits.min, limits.max], (count, 1)))
        raise InputError(
            f"'mean' and 'std' give values from {real.min():.3g} to {real.max():.3g}, and the "
            f"model's {dtype} input holds {ends.min():.3g} to {ends.max():.3g}",
            "Correct them, or leave both out to have the pixels fill that range.",
        )
    return table
