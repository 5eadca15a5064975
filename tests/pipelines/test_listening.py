"""A pipeline that listens: its chain of models, its recordings, its measures and its example."""

import io
import subprocess

import numpy as np
import pytest
import soundfile
from helpers import model_of, normal, saved
from sliding import windows_of
from sounds import RATE, chirp, heard, identity, listener
from tflite_files import Subgraph, by_litert

import deploykit
from deploykit.data.datasets import open_dataset
from deploykit.data.input_rules import InputRules
from deploykit.data.steps import Sound
from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError
from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.tflite.operators.table import BUILT_IN
from deploykit.reference.onnx_runtimes import Reference
from deploykit.report.evaluation import evaluate_text
from deploykit.report.timings import bench_text

STEP = 800
RULES = InputRules([TensorSpec("x", "int16", (STEP,))], sounds={"x": Sound(RATE, STEP)})


def write_sound(path, samples, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def on_windows(path, rows, length, axis, step, fill=0):
    run = Reference(path, ["y"]).run
    return [run({"x": window})["y"] for _, window in windows_of(rows, length, axis, step, fill)]


def test_a_chain_gives_what_its_models_give_on_each_window(tmp_path):
    body = "r = Reshape(x, s) c = Conv <strides = [20]> (r, w) y = Transpose <perm = [0, 2, 1]> (c)"
    free = [("x", 0, "n"), ("x", 1, "t")]
    numbers = {"s": np.array([1, 1, -1]), "w": normal(5, 1, 60)}
    first = saved(model_of(body, {"x": normal(1, 9)}, 11, free, **numbers), tmp_path / "a.onnx")
    body = "c = Conv(x, w) r = Relu(c) y = Conv(r, v)"
    numbers = {"w": normal(3, 1, 3, 5), "v": normal(6, 3, 9, 1)}
    second = saved(model_of(body, {"x": normal(1, 1, 11, 5)}, **numbers), tmp_path / "b.onnx")
    last = model_of("f = Flatten(x) y = MatMul(f, w)", {"x": normal(1, 3, 6)}, w=normal(18, 2))
    links = [
        {"model": "a.onnx", "shape": [1, 120], "slide": "1:80"},
        {"model": "b.onnx", "slide": "2:4", "mean": -2, "std": 4, "fill": 1},
    ]
    path, samples = listener(tmp_path, last, "1:1", through=links, fill=0), chirp(1600)
    rows = np.concatenate(on_windows(first, np.float32(samples[None] / 32768), 120, 1, 80), 1)
    rows = np.reshape(on_windows(second, (rows[None] + 2) / 4, 11, 2, 4, 1), (1, -1, 6))
    expected = on_windows(tmp_path / "m.onnx", rows, 3, 1, 1)
    np.testing.assert_allclose(heard(path, samples, "host"), expected, 1e-4, 1e-4)


def test_quantized_tflite_models_in_a_chain(tmp_path, monkeypatch):
    for name, size, scale in (("a", 4, 1 / 256), ("m", 12, 1 / 100)):
        g = Subgraph()
        x = g.input("int8", [1, size], scale, 3, name="x")
        g.add("ADD", [x, x], g.tensor("int8", [1, size], 1.5 * scale, -7, name="y"), "Add")
        g.save(tmp_path / f"{name}.tflite")
    path, samples = listener(tmp_path, tmp_path / "m.tflite", "1:4", through="a.tflite"), chirp(40)
    steps = np.int8(np.rint(samples / 128) + 3).reshape(-1, 1, 4)
    made = [each["y"] for each in by_litert(tmp_path / "a.tflite", *({"x": x} for x in steps))]
    real = (np.concatenate(made, 1).astype(np.float32) + 7) * np.float32(1.5 / 256)
    windows = windows_of(np.int8(np.rint(real / np.float32(0.01)) + 3), 12, 1, 4, 3)
    found = by_litert(tmp_path / "m.tflite", *({"x": window} for _, window in windows))
    np.testing.assert_array_equal(heard(path, samples), [each["y"] for each in found])
    assert deploykit.verify(path, profile="host").passed
    right = BUILT_IN["ADD"]
    monkeypatch.setitem(
        BUILT_IN,
        "ADD",
        lambda call: right(call).apply("Max", -7) if call[0].shape[1] == 4 else right(call),
    )
    runtime = prepare_model(path, {}).source.runtime
    answers = runtime.stream([{"x": step} for step in samples.reshape(-1, 4)], (), dict)
    assert [each["y"].tolist() for each in answers] == [each["y"].tolist() for each in found]
    assert heard(path, samples).tolist() != [each["y"].tolist() for each in found]


@pytest.mark.parametrize(("shape", "slide"), [((1, 6, 4), "1:1"), ((1, 24), "1:4")])
def test_a_window_starts_as_if_silence_had_come_before(shape, slide, tmp_path):
    body = "r = Reshape(x, s) c = Conv(r, w) y = Conv(c, v)"
    numbers = {"s": np.array([1, 1, 6, 4]), "w": normal(2, 1, 3, 4), "v": normal(1, 2, 4, 1)}
    model, features = model_of(body, {"x": normal(*shape)}, **numbers), {"coefficients": 4}
    path = listener(tmp_path, model, slide, features={"convention": "tensorflow", **features})
    built = deploykit.build(path, profile="host", output=tmp_path / "old").bundle
    np.savez(tmp_path / "new.npz", w=2 * numbers["w"])
    deploykit.build(built, params=tmp_path / "new.npz", output=tmp_path / "new")
    silence = write_sound(tmp_path / "silence.wav", np.zeros(1600))
    old, new = (deploykit.run(tmp_path / b, dataset=silence).outputs["y"] for b in ("old", "new"))
    assert abs(old[-1]) > 1
    np.testing.assert_allclose(old, old[-1].item(), 1e-5)
    np.testing.assert_allclose(new, 2 * old, 1e-5)


def test_the_key_slide_needs_no_sound(tmp_path):
    saved(
        model_of("y = Conv(x, w)", {"x": normal(1, 2, 9)}, w=normal(3, 2, 9)), tmp_path / "m.onnx"
    )
    (tmp_path / "p.yaml").write_text("model: m.onnx\nslide: {x: 2:3}\n")
    assert prepare_model(tmp_path / "p.yaml", {}).graph.inputs[0].shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((1, 40, 40), {"features": "micro"}, "does not tell which axis is time"),
        ((1, 9, 32), {"features": "micro"}, "not frames of 40 features"),
        ((1, 9, 40), {"features": "micro", "slide": "2:1"}, "time does not run along axis 2"),
        ((1, 9, 40), {}, "not one channel of samples"),
        ((1, 512), {"audio": {"rate": RATE, "step": 128}}, "which is 512 samples"),
        ((1, 40), {"features": "micro", "audio": {"rate": 8000}}, "holds 0 to 4000"),
        ((1, 23), {"features": {"convention": "kaldi", "window": 25}}, "too short for 23 bands"),
        ((1, 40), {"features": {"convention": "micro", "log": "db"}}, "takes no 'log'"),
        ((1, 40), {"features": {"convention": "micro", "band": 4}}, "inputs.x.features.band'"),
        ((1, 40), {"through": "m.onnx", "slide": "1:8"}, r"gives \[1, 40\] in each step"),
    ],
)
def test_settings_that_do_not_fit_are_refused(shape, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare_model(listener(tmp_path, identity(*shape), **settings), {})


@pytest.mark.parametrize(
    ("name", "subtype", "channels"),
    [
        ("a.wav", "PCM_16", 1),
        ("a.WAV", "PCM_24", 2),
        ("a.wav", "FLOAT", 2),
        ("a.flac", "PCM_16", 1),
    ],
)
def test_a_recording_is_read_a_step_at_a_time(name, subtype, channels, tmp_path):
    samples = chirp(3 * STEP + 5)
    sides = np.stack([samples - 100, samples + 100], 1) if channels == 2 else samples
    path = write_sound(tmp_path / name, sides / 32768, subtype=subtype)
    steps, expected = open_dataset(path).samples(RULES), np.pad(samples, (0, STEP - 5))
    np.testing.assert_array_equal(np.concatenate([step["x"] for step in steps]), expected)
    np.testing.assert_array_equal(next(steps.take([2]))["x"], samples[2 * STEP : 3 * STEP])


def test_recordings_that_do_not_fit_are_refused(tmp_path):
    path = write_sound(tmp_path / "a/a.wav", chirp(), 44100)
    with pytest.raises(InputError, match="44100 Hz, and the model takes 16000 Hz"):
        open_dataset(path.parent).samples(RULES)
    with pytest.raises(InputError, match="nothing says how input"):
        open_dataset(path).samples(InputRules(RULES.specs))
    with pytest.raises(InputError, match="also takes 'sr'"):
        specs = [*RULES.specs, TensorSpec("sr", "int64", ())]
        open_dataset(path).samples(InputRules(specs, sounds=RULES.sounds))
    write_sound(path, np.float32(chirp()), subtype="FLOAT")
    with pytest.raises(InputError, match="full scale is 1"):
        open_dataset(path).samples(RULES)
    path.write_bytes(b"RIFF")
    with pytest.raises(InputError, match="damaged"):
        open_dataset(path).samples(RULES)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Its score is the loudest sample of the last two steps."""
    folder = tmp_path_factory.mktemp("listener")
    model = model_of("y = ReduceMax(x)", {"x": normal(1, 2 * STEP)})
    path = listener(folder, model, f"1:{STEP}")
    with pytest.raises(InputError, match="takes samples of sound"):
        deploykit.build(path, profile="host", output=folder / "bundle", slide={"x": "0:8"})
    return deploykit.build(path, profile="host", output=folder / "bundle").bundle


def clicks(seconds, *times, level=0.75):
    samples = np.zeros(int(seconds * RATE))
    samples[[int(time * RATE) for time in times]] = level
    return samples


def test_misses_and_false_alarms_an_hour(bundle, tmp_path):
    write_sound(tmp_path / "a_word/loud.wav", clicks(0.5, 0.49))
    write_sound(tmp_path / "a_word/soft.flac", clicks(0.5, 0.2, level=0.4))
    write_sound(tmp_path / "other/talk.wav", clicks(3.6, 0.5, 0.9, 3))
    result = deploykit.evaluate(bundle, dataset=tmp_path, positive="a_word")
    found = result.alarms
    assert (found.missed, found.miss_rate) == (("a_word/soft.flac",), 0.5)
    assert found.first_false_alarms == ("other/talk.wav at 0.55 s", "other/talk.wav at 3.05 s")
    assert found.false_alarms_per_hour == pytest.approx(2000)
    assert "2,000.00, from 2 in 0.001 hours" in evaluate_text(result)
    found = deploykit.evaluate(bundle, dataset=tmp_path / "other/talk.wav", threshold=0.8).alarms
    assert (found.false_alarms, found.miss_rate) == (0, None)
    with pytest.raises(InputError, match="which should raise an alarm"):
        deploykit.evaluate(bundle, dataset=tmp_path)


def test_each_clip_is_classified_at_its_end(tmp_path):
    model = model_of(
        "a = ReduceMax(x) n = Neg(x) b = ReduceMax(n) y = Concat <axis = 1> (a, b)",
        {"x": normal(1, 3 * STEP)},
    )
    for name, level in (("0/a.wav", 0.9), ("1/b.wav", -0.2), ("1/c.wav", -0.1)):
        write_sound(tmp_path / "clips" / name, clicks(0.1, 0.03, level=level))
    path = listener(tmp_path, model, f"1:{STEP}")
    result = deploykit.evaluate(path, profile="host", dataset=tmp_path / "clips")
    assert (result.samples, result.accuracy) == (3, 1)


def test_quantize_calibrates_on_whole_windows_and_keeps_the_chain(tmp_path):
    saved(model_of("y = Abs(x)", {"x": normal(1, 8)}), tmp_path / "a.onnx")
    model = model_of("y = MatMul(x, w)", {"x": normal(1, 64)}, w=normal(64, 64))
    path, sound = listener(tmp_path, model, "1:8", through="a.onnx"), tmp_path / "a.wav"
    result = deploykit.quantize(
        path, dataset=write_sound(sound, chirp()), output=tmp_path / "q.onnx"
    )
    assert result.int8_layers == 1 and result.after.ram_bytes
    expected = heard(path, chirp(400))
    (tmp_path / "a.onnx").unlink()
    np.testing.assert_allclose(heard(tmp_path / "q.onnx", chirp(400)), expected, atol=0.1)


def test_bench_gives_the_share_of_a_core(bundle):
    result = deploykit.bench(bundle, threads=1)
    assert result.step_ms == 50 and result.core_share == pytest.approx(result.latency_ms.mean / 50)
    assert "% of a core, for 50 ms of sound a run" in bench_text(result)


@pytest.mark.parametrize("aot", [True, False])
def test_the_example_listens_to_standard_input(bundle, aot, tmp_path):
    export = deploykit.export(bundle, output=tmp_path / "out", aot=aot)
    folder, program = tmp_path / "out", tmp_path / "example"
    flags = ["-Wall", "-Wextra", "-Werror", "-Iinclude", "example/example.c", export.library]
    subprocess.run([folder / "bin/cc", *flags, "-lm", "-o", program], cwd=folder, check=True)
    samples = np.int16(clicks(0.16, 0.07) * 32768)

    def printed(content):
        command = [program] if aot else [program, folder / "bundle"]
        run = subprocess.run(command, input=content, capture_output=True, check=False)
        return run.returncode, (run.stdout + run.stderr).decode()

    def as_wav(rate):
        file = io.BytesIO()
        soundfile.write(file, samples, rate, format="WAV")
        return file.getvalue() + b"LIST" * 1000

    expected = "0.050 s y: 0\n0.100 s y: 0.75\n0.150 s y: 0.75\n0.200 s y: 0\n"
    assert printed(as_wav(RATE)) == printed(samples.astype("<i2").tobytes()) == (0, expected)
    status, text = printed(as_wav(8000))
    assert status == 2 and "8000 Hz" in text and "16000 Hz" in text


def test_a_bundle_with_tiny_scores_passes_every_step_that_it_records(tmp_path):
    body = "m = MatMul(x, w) s = Add(m, b) y = Sigmoid(s)"
    model = model_of(body, {"x": normal(1, 80)}, w=normal(80, 1) / 8, b=np.float32(-11))
    built = deploykit.build(listener(tmp_path, model, "1:4"), profile="host", output=tmp_path / "b")
    assert deploykit.verify(built.bundle).passed
