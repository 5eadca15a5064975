"""Adds the steps to a graph. Each takes and gives matrices, with a row for each frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs, own_operators
from deploykit.frontend.signal import formulas
from deploykit.frontend.tflite.builder import Value

GAIN_TABLE_SIZE = 125


def _step(kind: str, operands: Sequence[Value], dtype: str, width: int = 0, **more: Any) -> Value:
    first = operands[0]
    shape = first.fixed(0), width or first.fixed(1)
    result = first.builder.unknown(dtype, shape)
    attributes = {"to": graphs.element_type(dtype), "shape": shape, **more}
    first.builder.append(kind, operands, [result], attributes, own_operators.DOMAIN)
    return result


def window(frames: Value, coefficients: Value, shift: int) -> Value:
    return _step("SignalWindow", [frames, coefficients], "int16", shift=shift)


def scale_up(frames: Value, is_operator: bool) -> tuple[Value, Value]:
    """Each frame shifted as far left as its peak allows, and by how many bits.

    TFLite Micro negates -32768 in 16 bits. Its front end then passes over that sample, and its
    operator restarts the search for the peak there.
    """
    settings = {"length": frames.fixed(1), "is_operator": int(is_operator)}
    bits = _step(formulas.HEADROOM, [frames], "int32", 1, **settings)
    return _step("SignalScaleUp", [frames, bits], "int16"), bits


def spectrum(frames: Value, size: int) -> Value:
    """The real and the imaginary part of each bin, over `size`, which is a power of two."""
    return _step(formulas.FFT, [frames], "int16", size + 2, length=frames.fixed(1))


def energy(bins: Value, start: int, end: int) -> Value:
    """Of those bins."""
    parts = [bins.cut(1, 2 * start + part, 2 * end, 2) for part in (0, 1)]
    return _step("SignalEnergy", parts, "uint32")


def filter_bank(energies: Value, weights: Array) -> Value:
    """`weights` has a row for each band."""
    stored = onnx.numpy_helper.from_array(weights.astype(np.int32))
    return _step(formulas.FILTER_BANK, [energies], "uint64", len(weights), weights=stored)


def square_root(bands: Value, bits: Value) -> Value:
    """Shifted right by those bits."""
    return _step("SignalSquareRoot", [bands, bits], "uint32")


@dataclass(frozen=True)
class NoiseReduction:
    """Each pair is for the even bands and the odd ones. Shares are in units of 2**-bits."""

    smoothing: tuple[int, int]
    keeping: tuple[int, int]
    remaining: int
    smoothing_bits: int
    bits: int
    clamps: bool = False

    def apply(self, bands: Value, noise: Value) -> tuple[Value, Value]:
        """From the estimate before the first frame: the bands, and the estimate after each."""
        parities = np.arange(bands.fixed(1))[None] % 2
        shares = [bands.like(np.take(pair, parities)) for pair in (self.smoothing, self.keeping)]
        bits: dict[str, Any] = {"smoothing_bits": self.smoothing_bits, "bits": self.bits}
        operands = [bands, noise, *shares]
        noise = _step(formulas.NOISE, operands, "uint32", clamps=int(self.clamps), **bits)
        bits["remaining"] = self.remaining
        return _step("SignalSubtractNoise", [bands, noise], "uint32", **bits), noise


def pcan(bands: Value, noise: Value, table: Sequence[int], snr_shift: int) -> Value:
    return _step("SignalPcan", [bands, noise], "uint32", table=table, snr_shift=snr_shift)


def logarithm(bands: Value, correction_bits: int, scale: int) -> Value:
    settings = {"table": formulas.log_table(), "correction_bits": correction_bits, "scale": scale}
    return _step("SignalLog", [bands], "int16", 0, **settings)
