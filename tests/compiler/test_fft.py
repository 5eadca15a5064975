"""DFT and STFT, against NumPy's in float64."""

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from helpers import model_of, normal, outputs_of

from deploykit.profile.lookup import load_profile

# Samples given, their parts, the length, whether it is onesided, and whether it is inverse.
CASES = [
    (400, 1, 512, 1, 0),
    (257, 2, 512, 1, 1),
    (90, 1, 90, 1, 0),
    (30, 2, 36, 1, 1),
    (100, 2, 77, 0, 0),
    (26, 1, 26, 0, 1),
    (45, 1, 45, 1, 0),
    (11, 2, 21, 1, 1),
    (67, 2, 67, 0, 1),
    (20, 1, 17, 1, 0),
]


def expected(x, length, onesided, inverse):
    signal = x.astype(np.float64) @ np.array([1, 1j][: x.shape[-1]])
    if onesided and inverse:
        return np.fft.irfft(signal, length)[..., None]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, length)
    spectrum = spectrum[..., : length // 2 + 1] if onesided else spectrum
    return np.stack([spectrum.real, spectrum.imag], -1)


def transforms(cases, dtype=np.float32):
    """The nodes, their inputs, their lengths, and the right outputs."""
    body, inputs, lengths, wanted = "", {}, {}, {}
    for i, (samples, parts, length, onesided, inverse) in enumerate(cases):
        body += f"y{i} = DFT<onesided={onesided}, inverse={inverse}>(x{i}, n{i})\n"
        inputs[f"x{i}"], lengths[f"n{i}"] = normal(3, samples, parts, dtype=dtype), length
        wanted[f"y{i}"] = expected(inputs[f"x{i}"], length, onesided, inverse)
    return body, inputs, lengths, wanted


def assert_close(actual, wanted, tolerance=5e-7):
    for name, array in wanted.items():
        assert actual[name].shape == array.shape
        assert np.abs(actual[name] - array).max() < tolerance * np.abs(array).max(), name


def test_every_kind_of_length_on_a_big_endian_cpu():
    body, inputs, lengths, wanted = transforms(CASES)
    assert_close(outputs_of("armeb", body, inputs, 20, **lengths), wanted)


def test_doubles_with_a_free_batch():
    body, inputs, lengths, wanted = transforms(CASES[2:4], np.float64)
    actual = outputs_of("host", body, inputs, 20, [("x0", 0, "batch")], **lengths)
    assert_close(actual, wanted, 1e-14)


def test_a_long_signal_ahead_of_time():
    body, inputs, lengths, wanted = transforms([(48_000, 1, 48_000, 1, 0)])
    model = model_of(body, inputs, 20, **lengths)
    assert_close(outputs_ahead_of_time(load_profile("host"), model, inputs, False), wanted)


@pytest.mark.parametrize("parts", [1, 2])
def test_the_frames_of_a_signal_of_any_length(parts):
    x, window = normal(2, 1000, parts), np.hanning(400).astype(np.float32)
    body = f"y = STFT<onesided={int(parts == 1)}>(x, step, window)"
    actual = outputs_of("host", body, {"x": x}, 17, [("x", 1, "n")], step=160, window=window)
    frames = np.stack([x[:, start : start + 400] for start in range(0, 601, 160)], 1)
    assert_close(actual, {"y": expected(frames * window[:, None], 400, parts == 1, 0)})
