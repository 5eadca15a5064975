"""TFLite Micro's Signal operators give its bits, for any input."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from helpers import open_session
from tflite_files import Subgraph, assert_same
from tflite_micro.python.tflite_micro import runtime

import deploykit
from deploykit.errors import InputError
from deploykit.frontend.pipeline.running import Part
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

COUNT = 600
SHARES = {"smoothing": 409, "one_minus_smoothing": 15975, "min_signal_remaining": 819}
SHARES |= {"alternate_smoothing": 983, "alternate_one_minus_smoothing": 15401}


def add(g, kind, inputs, *results, **options):
    tensors = [g.tensor(dtype, shape) for dtype, *shape in results]
    custom = np.frombuffer(bytes(flexbuffers.Dumps(options)), np.uint8)
    return g.add(f"Signal{kind}", inputs, tensors, extra={"customOptions": custom})


def every_operator():
    g = Subgraph()
    frames, short = g.input("int16", [2, 61]), g.input("int16", [6])
    bands, wide = g.input("uint32", [COUNT]), g.input("uint64", [COUNT])
    add(g, "Window", [frames, g.weights("int16", [61])], ("int16", 2, 61), shift=14)
    _, bits = add(g, "FftAutoScale", [short], ("int16", 6), ("int32",))
    add(g, "Rfft", [frames], ("int16", 2, 130), T=7, fft_length=128)
    add(g, "Rfft", [frames], ("int16", 2, 66), T=7, fft_length=64)
    add(g, "Energy", [g.input("int16", [40])], ("uint32", 20), start_index=0, end_index=20)
    tables = [*g.random.integers(0, 4097, (2, 20)), [0, 5, 3, 90], [0, 4, 8, 12], [4, 4, 0, 8]]
    constants = [g.constant(table, "int16") for table in tables]
    add(g, "FilterBank", [bands, *constants], ("uint64", 3), num_channels=3)
    row = "uint32", COUNT
    add(g, "FilterBankSquareRoot", [wide, bits], row)
    for clamping in (True, False):
        options = {"smoothing_bits": 10, "spectral_subtraction_bits": 14, "num_channels": COUNT}
        options |= SHARES | {"clamping": clamping}
        rest, _ = add(g, "FilterBankSpectralSubtraction", [bands], row, row, **options)
    add(g, "PCAN", [rest, bands, g.weights("int16", [125], bound=9000)], row, snr_shift=6)
    add(g, "FilterBankLog", [bands], ("int16", COUNT), input_correction_bits=3, output_scale=1600)
    return g


def steps_for(g, count):
    """Numbers of every size, with the limits of their types among them."""
    for step in range(count):
        feeds = {}
        for name, like in g.feeds.items():
            limits, bits = np.iinfo(like.dtype), 8 * like.itemsize
            full = g.random.integers(limits.min, limits.max, like.shape, like.dtype, True)
            values = full >> g.random.integers(0, bits, like.shape).astype(like.dtype)
            ends = g.random.choice(np.array([limits.min, limits.max], like.dtype), like.shape)
            share = (0, 0.15, 1)[step % 3] if like.size > 6 else 0.2
            feeds[name] = np.where(g.random.random(like.shape) < share, ends, values)
        yield feeds


def test_every_operator_on_the_host_and_on_a_device(tmp_path):
    g = every_operator()
    path, steps = g.save(tmp_path / "signal.tflite"), list(steps_for(g, 90))
    model = prepare_model(path, {})
    interpreter = runtime.Interpreter.from_file(path, arena_size=2**20)
    with (
        temporary_bundle(path, load_profile("armeb"), {}, steps[0]) as compiled,
        open_session("armeb") as session,
    ):
        device = session.load(program_of(compiled.bundle))
        assert compiled.bundle.manifest.reference == "TFLite Micro"
        for feeds, on_host in Part(model.source.model).stream(steps):
            for position, array in enumerate(feeds.values()):
                interpreter.set_input(array, position)
            interpreter.invoke()
            names = enumerate(model.graph.output_names)
            expected = {name: interpreter.get_output(position) for position, name in names}
            assert_same(on_host, expected)
            assert_same(device.step(feeds), expected)


def test_an_fft_that_is_no_power_of_two_is_refused(tmp_path):
    g = Subgraph()
    add(g, "Rfft", [g.input("int16", [60])], ("int16", 62), T=7, fft_length=60)
    with pytest.raises(InputError, match="60 is no power of two"):
        deploykit.build(g.save(tmp_path / "m.tflite"), profile="host", output=tmp_path / "out")
