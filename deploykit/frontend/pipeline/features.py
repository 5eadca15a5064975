"""Log-mel features and MFCCs of frames of sound, by each library's conventions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.frontend.pipeline.schema import Features
from deploykit.frontend.signal import micro
from deploykit.frontend.tflite.builder import Value

DFT_OPSET = 17

_MOST_HOPS_IN_WINDOW = 64
_LEAST_MICRO_FFT = 64
_KALDI_LIFTER = 22
_EPSILON = float(np.finfo(np.float32).eps)
_MICRO_KEYS = {"convention", "bands", "window", "hop", "low", "high"}
_PER_NEPER = {"ln": 1.0, "log10": 1 / math.log(10), "db": 10 / math.log(10)}


@dataclass(frozen=True)
class Recipe:
    """The keys of `Features`, with each convention's defaults."""

    convention: str
    rate: int
    bands: int
    window: int
    hop: int
    low: float
    high: float
    fft: int = 0
    coefficients: int = 0
    taper: str = "hann"
    preemphasis: float = 0
    power: int = 2
    mel_scale: str = "htk"
    log: str = "ln"
    floor: float = 0
    offset: float = 0
    energy: bool = False

    @property
    def width(self) -> int:
        """Of a frame's features."""
        return self.coefficients or self.bands

    @property
    def lead(self) -> int:
        """How far the library's first frame starts before the first sample."""
        return self.fft // 2 - (self.fft - self.window) // 2 if self.convention == "librosa" else 0

    @property
    def delay(self) -> int:
        """The number of hops that end before the library's first frame does."""
        return max(-(-(self.window - self.lead) // self.hop) - 1, 0)


def recipe_for(settings: Features, rate: int) -> Recipe:
    given = settings.model_dump(exclude_none=True)
    name, usual, hop = settings.convention, rate * 25 // 1000, rate // 100
    if name == "micro" and (others := sorted(given.keys() - _MICRO_KEYS)):
        raise InputError(f"'convention: micro' takes no '{others[0]}'")
    defaults = {
        "micro": Recipe(name, rate, 40, rate * 30 // 1000, hop, 125, 7500),
        "kaldi": Recipe(
            *(name, rate, 23, usual, hop, 20, rate / 2),
            taper="povey",
            preemphasis=0.97,
            floor=_EPSILON,
            energy=True,
        ),
        "librosa": Recipe(
            *(name, rate, 128, settings.fft or 2048, 512, 0, rate / 2),
            fft=settings.window or 2048,
            mel_scale="slaney",
            log="db",
            floor=1e-10,
        ),
        "tensorflow": Recipe(name, rate, 20, usual, hop, 125, 3800, power=1, offset=1e-6),
    }
    recipe = replace(defaults[name], **given)
    recipe = replace(recipe, fft=recipe.fft or 1 << (recipe.window - 1).bit_length())
    if recipe.high <= 0:
        recipe = replace(recipe, high=rate / 2 + recipe.high)
    _check(recipe, settings)
    return recipe


def _check(recipe: Recipe, settings: Features) -> None:
    if not recipe.low < recipe.high <= recipe.rate / 2:
        raise InputError(
            f"the bands go from {recipe.low:g} to {recipe.high:g} Hz, and a rate of "
            f"{recipe.rate:,} holds 0 to {recipe.rate / 2:g}",
            "Set 'low' and 'high'.",
        )
    if recipe.window > recipe.fft:
        raise InputError(f"a window of {recipe.window:,} is longer than an FFT of {recipe.fft:,}")
    if recipe.window > _MOST_HOPS_IN_WINDOW * recipe.hop:
        raise InputError(f"a window may be at most {_MOST_HOPS_IN_WINDOW} hops long")
    if recipe.convention == "micro" and recipe.fft < _LEAST_MICRO_FFT:
        raise InputError(f"a window of {recipe.window} is too short", "It counts samples, not ms.")
    if recipe.coefficients > recipe.bands:
        raise InputError(f"{recipe.bands} bands give no {recipe.coefficients} coefficients")
    if settings.energy and not recipe.coefficients:
        raise InputError("'energy' replaces the first of the 'coefficients', and there are none")
    if settings.mel_scale and recipe.convention != "librosa":
        raise InputError("only 'convention: librosa' takes a 'mel_scale'")
    if recipe.bands > recipe.fft // 2 or mel_weights(recipe).any(axis=1).mean() < 0.5:
        raise InputError(
            f"an FFT of {recipe.fft} is too short for {recipe.bands} bands",
            "'window', 'hop' and 'fft' count samples, not milliseconds.",
        )


def real_features(frames: Value, recipe: Recipe) -> Value:
    """From a row of float32 for each frame."""
    count, length = frames.fixed(0), recipe.window
    if recipe.convention == "kaldi":
        frames = frames - frames.reduce("Sum", [1]) / length
    shaped = frames
    if recipe.preemphasis:
        before = frames.builder.concat([frames.cut(1, 0, 1), frames.cut(1, 0, length - 1)], 1)
        shaped = frames - before * recipe.preemphasis
    shaped = (shaped * _taper(recipe)).pad([(0, 0), (0, recipe.fft - length)])
    bins = shaped.reshape(count, recipe.fft, 1).apply("DFT", onesided=1)
    real, imag = (bins.take(part, axis=2) for part in (0, 1))
    power = real * real + imag * imag
    bands = (power if recipe.power == 2 else power.apply("Sqrt")) @ mel_weights(recipe).T
    if recipe.log != "none":
        bands = _logarithm(bands + recipe.offset if recipe.offset else bands, recipe)
    if not recipe.coefficients:
        return bands
    cepstrum = bands @ _dct(recipe).T
    if not recipe.energy:
        return cepstrum
    energy = _logarithm((frames * frames).reduce("Sum", [1]), recipe)
    return frames.builder.concat([energy, cepstrum.cut(1, 1, recipe.coefficients)], 1)


def _logarithm(x: Value, recipe: Recipe) -> Value:
    natural = (x.apply("Max", recipe.floor) if recipe.floor else x).apply("Log")
    return natural if recipe.log in ("ln", "none") else natural * _PER_NEPER[recipe.log]


def _taper(recipe: Recipe) -> Array:
    """Kaldi's are symmetric, and the others' periodic."""
    period = recipe.window - (recipe.convention == "kaldi")
    cosine = np.cos(2 * np.pi * np.arange(recipe.window) / period)
    hann = 0.5 - 0.5 * cosine
    tapers = {"hann": hann, "povey": hann**0.85, "hamming": 0.54 - 0.46 * cosine}
    return np.asarray(tapers.get(recipe.taper, np.ones(recipe.window)))


def _htk_mel(hertz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))


def _htk_hertz(mels: Array) -> Array:
    return np.asarray(700 * np.expm1(mels / 1127))


def _slaney_mel(hertz: Array) -> Array:
    """Linear up to 1 kHz, which is 15. Then 27 more make 6.4 times the frequency."""
    return np.where(hertz < 1000, hertz * 0.015, 15 + 27 * np.emath.logn(6.4, hertz.clip(1) / 1000))


def _slaney_hertz(mels: Array) -> Array:
    return np.where(mels < 15, mels / 0.015, 1000 * 6.4 ** ((mels - 15) / 27))


_MEL_SCALES: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "htk": (_htk_mel, _htk_hertz),
    "slaney": (_slaney_mel, _slaney_hertz),
}


def mel_weights(recipe: Recipe) -> Array:
    """A row for each band. librosa's triangles are straight in hertz, and have an area of 1."""
    if recipe.convention == "micro":
        return micro.mel_weights(recipe.rate, recipe.fft, recipe.bands, recipe.low, recipe.high)
    to_mel, to_hertz = _MEL_SCALES[recipe.mel_scale]
    lowest, highest = to_mel(np.array([recipe.low, recipe.high]))
    corners = np.linspace(lowest, highest, recipe.bands + 2)
    bins: Array = np.fft.rfftfreq(recipe.fft, 1 / recipe.rate)
    if recipe.convention == "librosa":
        corners = to_hertz(corners)
        heights = 2 / (corners[2:] - corners[:-2])
    else:
        bins, heights = to_mel(bins), np.ones(recipe.bands)
    return np.array([np.interp(bins, corners[k : k + 3], [0, h, 0]) for k, h in enumerate(heights)])


def _dct(recipe: Recipe) -> Array:
    """Of type II. It is orthonormal, but for TensorFlow's first row and Kaldi's lifter."""
    orders = np.arange(recipe.coefficients)[:, None]
    angles = np.pi * orders * (np.arange(recipe.bands) + 0.5) / recipe.bands
    matrix: Array = math.sqrt(2 / recipe.bands) * np.cos(angles)
    if recipe.convention != "tensorflow":
        matrix[0] /= math.sqrt(2)
    if recipe.convention == "kaldi":
        matrix *= 1 + _KALDI_LIFTER / 2 * np.sin(np.pi * orders / _KALDI_LIFTER)
    return matrix
