"""Features are those of the libraries whose conventions they follow."""

import kaldi_native_fbank as kaldi
import numpy as np
import pytest
from pymicro_features import MicroFrontend
from sounds import RATE, chirp, heard, identity, listener, rough_sound


def by_pymicro(samples):
    front_end = MicroFrontend()
    found = [front_end.process_samples(hop.tobytes()).features for hop in samples.reshape(-1, 160)]
    return np.array([frame or [0] * 40 for frame in found], np.float32)


@pytest.mark.parametrize(("profile", "frames"), [(None, 1), ("armeb", 3)])
def test_micros_features_are_equal_to_the_bit(profile, frames, tmp_path):
    samples = rough_sound(480 * 100)
    path = listener(tmp_path, identity(1, frames, 40), features="micro")
    expected = by_pymicro(samples)
    assert len(np.unique(expected)) > 200
    np.testing.assert_array_equal(heard(path, samples, profile).reshape(-1, 40), expected)


def test_micros_bytes_are_those_of_its_examples(tmp_path):
    samples = rough_sound(160 * 30)
    path = listener(tmp_path, identity(40, dtype="int8"), features="micro")
    levels = np.rint(by_pymicro(samples) * 25.6).astype(int)
    expected = np.minimum((levels * 256 + 333) // 666 - 128, 127)
    np.testing.assert_array_equal(heard(path, samples), expected)


@pytest.mark.parametrize(
    ("profile", "settings"),
    [
        ("armeb", {"bands": 80}),
        ("host", {"coefficients": 13}),
        (None, {"coefficients": 13, "energy": False, "taper": "hamming", "high": -400}),
        (None, {"bands": 23, "window": 320, "hop": 400, "preemphasis": 0, "taper": "none"}),
    ],
)
def test_kaldis_features(profile, settings, tmp_path):
    is_mfcc = "coefficients" in settings
    options = kaldi.MfccOptions() if is_mfcc else kaldi.FbankOptions()
    frame, hop = options.frame_opts, settings.get("hop", 160)
    frame.dither, frame.preemph_coeff = 0, settings.get("preemphasis", 0.97)
    frame.frame_length_ms, frame.frame_shift_ms = settings.get("window", 400) / 16, hop / 16
    frame.window_type = settings.get("taper", "povey").replace("none", "rectangular")
    options.mel_opts.num_bins = settings.get("bands", 23)
    options.mel_opts.high_freq = settings.get("high", 0)
    options.use_energy = settings.get("energy", is_mfcc)
    samples = np.concatenate([chirp(), np.zeros(800, np.int16)])
    theirs = (kaldi.OnlineMfcc if is_mfcc else kaldi.OnlineFbank)(options)
    theirs.accept_waveform(RATE, samples.tolist())
    expected = np.array([theirs.get_frame(k) for k in range(theirs.num_frames_ready)])
    width = expected.shape[1]
    path = listener(tmp_path, identity(1, width, 2), features={"convention": "kaldi", **settings})
    ours = heard(path, samples, profile)[:, 0].transpose(0, 2, 1).reshape(-1, width)
    atol = 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(ours[2 if hop == 160 else 0 :], expected, 1e-4, atol)


LIBROSA = {"convention": "librosa", "bands": 8, "window": 400, "hop": 160}
TENSORFLOW = {"convention": "tensorflow", "bands": 8}
# What librosa's and tf.signal's functions give for `chirp`, by the number of the frame.
RECORDED = [
    (LIBROSA | {"fft": 512}, 0, "-9.6018 -25.9383 -26.3957 -28.2439 -31.7902 -34.833 -37.1652"),
    (LIBROSA | {"fft": 512}, 9, "-7.3218 3.8917 2.2047 -31.4039 -31.7223 -31.6147 -32.0747"),
    (LIBROSA | {"fft": 512, "coefficients": 4}, 9, "-54.8407 34.0634 13.5075 -11.9707"),
    (LIBROSA | {"mel_scale": "htk", "low": 60, "high": 3800}, 9, "-5.5441 -30.9082 3.4297 1.985"),
    (TENSORFLOW, 0, "2.5299 -0.6206 -0.2966 0.154 0.7034 1.1555 1.5896 1.9607"),
    (TENSORFLOW | {"coefficients": 4}, 9, "5.8871 0.7258 -1.8676 -2.5582"),
]


@pytest.mark.parametrize(("settings", "frame", "numbers"), RECORDED)
def test_librosas_and_tensorflows_features(settings, frame, numbers, tmp_path):
    path = listener(tmp_path, identity(settings.get("coefficients", 8)), features=settings)
    delay, expected = 1 if settings["convention"] == "librosa" else 2, np.float64(numbers.split())
    ours = heard(path, chirp())[frame + delay]
    np.testing.assert_allclose(ours[: len(expected)], expected, atol=2e-4)
