"""Puts RGB into a camera's pixel formats."""

import numpy as np

from deploykit.data.tensors import Array

# BT.601 in limited range, as cameras give it. The last column is an offset.
_YUV_OF_RGB = np.array(
    [
        [0.256788, 0.504129, 0.097906, 16],
        [-0.148223, -0.290993, 0.439216, 128],
        [0.439216, -0.367788, -0.071427, 128],
    ],
    np.float32,
)
_GRAY_OF_RGB = np.array([0.299, 0.587, 0.114], np.float32)


def packed(rgb: Array, pixel_format: str) -> Array:
    """The bytes of a frame in their order, from `[height, width, 3]` of RGB."""
    if pixel_format in ("rgb", "bgr"):
        return (rgb if pixel_format == "rgb" else rgb[..., ::-1]).ravel()
    if pixel_format == "gray":
        return _bytes(rgb @ _GRAY_OF_RGB).ravel()
    colours = rgb.astype(np.float32)
    y = _bytes(colours @ _YUV_OF_RGB[0, :3] + _YUV_OF_RGB[0, 3])
    shared = _halved(colours, axis=1)
    if pixel_format != "yuyv":
        shared = _halved(shared, axis=0)
    uv = _bytes(shared @ _YUV_OF_RGB[1:, :3].T + _YUV_OF_RGB[1:, 3])
    if pixel_format == "yuyv":
        return np.stack([y, uv.reshape(y.shape)], axis=-1).ravel()
    chroma = {"nv12": uv, "nv21": uv[..., ::-1], "i420": uv.transpose(2, 0, 1)}[pixel_format]
    return np.concatenate([y.ravel(), chroma.ravel()])


def _halved(colours: Array, axis: int) -> Array:
    """The mean of each pair of rows or columns."""
    lines = colours.swapaxes(0, axis)
    return np.asarray((lines[0::2] + lines[1::2]) / 2).swapaxes(0, axis)


def _bytes(values: Array) -> Array:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)
