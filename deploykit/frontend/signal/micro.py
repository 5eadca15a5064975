"""TFLite Micro's `microfrontend`, with the settings of its examples.

It makes its tables in float32 with the C library's functions, whose last bits show in a few
weights. So these are made in the same way.
"""

import ctypes

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.signal import formulas, steps
from deploykit.frontend.tflite.builder import Value

UNIT = 10 / 256
"""What models are trained to take for a feature of 1."""
LARGEST = 1420
"""Of a feature: 64 times the logarithm of a uint32."""

_WEIGHT_BITS = 12
_GAIN_BITS, _GAIN_OFFSET, _GAIN_STRENGTH = 21, 80, 0.95
_LOG_SCALE = 64
_NOISE = steps.NoiseReduction(
    smoothing=(409, 983), keeping=(15975, 15401), remaining=819, smoothing_bits=10, bits=14
)


def features(
    frames: Value, noise: Value, muting: Value | None, size: int, weights: Array
) -> tuple[Value, Value]:
    """Those of each frame, and the estimate of the noise after each.

    A frame whose `muting` is 31 counts as silence. For the others it is 0.
    """
    coefficients = frames.like(_hann(frames.fixed(1))[None])
    scaled, bits = steps.scale_up(
        steps.window(frames, coefficients, _WEIGHT_BITS), is_operator=False
    )
    used = np.flatnonzero(weights.any(axis=0))
    start, end = int(used[0]), int(used[-1]) + 1
    energies = steps.energy(steps.spectrum(scaled, size), start, end)
    bands = steps.filter_bank(energies, weights[:, start:end])
    bands = steps.square_root(bands, bits if muting is None else bits.apply("Max", muting))
    bands, noise = _NOISE.apply(bands, noise)
    correction = size.bit_length() - 1 - _WEIGHT_BITS // 2
    table = _gains(_NOISE.smoothing_bits - correction)
    bands = steps.pcan(bands, noise, table, _GAIN_BITS - correction - formulas.SNR_BITS)
    return steps.logarithm(bands, correction, _LOG_SCALE), noise


def as_bytes(levels: Array) -> Array:
    """How TFLite Micro's examples and ESPHome make int8 of features, from 0 to 26."""
    return np.asarray(((levels * 256 + 333) // 666 - 128).clip(-128, 127), np.int8)


def mel_weights(rate: int, size: int, bands: int, low: float, high: float) -> Array:
    """A row for each band."""

    def mel(hertz: Array | float) -> Array:
        return 1127 * _libm("log1pf", np.asarray(hertz, np.float32) / 700)

    spacing = (mel(high) - mel(low)) / np.float32(bands + 1)
    peaks = mel(low) + spacing * np.arange(bands + 2, dtype=np.float32)
    bin_width = np.float32(rate) / np.float32(size)
    bins = np.arange(int(1.5 + np.float32(low) / bin_width), size // 2 + 1)
    mels = mel(bins.astype(np.float32) * bin_width)
    bins, mels = bins[mels <= peaks[-1]], mels[mels <= peaks[-1]]
    above = np.searchsorted(peaks, mels).clip(1)
    falling = (peaks[above] - mels) / (peaks[above] - peaks[above - 1])
    weights = np.zeros((bands + 2, size // 2 + 1), np.int32)
    weights[above - 1, bins], weights[above, bins] = _fixed(falling), _fixed(1 - falling)
    return weights[1:-1]


def _libm(name: str, *operands: Array | float) -> Array:
    prototype = ctypes.CFUNCTYPE(ctypes.c_float, *[ctypes.c_float] * len(operands))
    function = prototype((name, ctypes.CDLL(None)))
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), np.float32)


def _fixed(shares: Array) -> Array:
    return np.asarray(np.floor(shares * 2**_WEIGHT_BITS + 0.5), np.int16)


def _hann(length: int) -> Array:
    angles = (
        np.float32(2 * np.pi) / np.float32(length) * (np.arange(length, dtype=np.float32) + 0.5)
    )
    return _fixed(0.5 - 0.5 * _libm("cosf", angles))


def _gains(input_bits: int) -> list[int]:
    def gain(noise: int) -> int:
        level = np.array(noise / 2**input_bits, np.float32) + np.float32(_GAIN_OFFSET)
        real = 2**_GAIN_BITS * _libm("powf", level, -_GAIN_STRENGTH)
        return min(int(real + 0.5), 2**15 - 1)

    table = [gain(0), gain(1)]
    for octave in range(1, 32):
        start, middle, end = (gain(halves << (octave - 1)) for halves in (2, 3, 4))
        slope = 4 * (middle - start) - (end - start)
        table += [start, slope, end - start - slope, 0]
    return table[: steps.GAIN_TABLE_SIZE]
