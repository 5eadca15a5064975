"""The SDK inside other people's programs: long-running ones, PIEs and plugins."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import DIGITS, model_of, normal, open_session, saved, sh

import deploykit
from deploykit.device.emulation.qemu import find_emulator
from deploykit.package.bundle.folder import open_bundle
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.bundles.compilation import compile_model
from deploykit.workflows.shared.programs import program_of

PROGRAMS = Path(__file__).with_name("programs")
ROWS = (np.arange(1000 * 256, dtype=np.float32) % 17 / 16).reshape(1000, 256)
WEIGHTS = {"v": normal(256, 512) / 16, "w": normal(512, 256) / 16}
LAST_OF_64 = (np.maximum(ROWS[63] @ WEIGHTS["v"], 0) @ WEIGHTS["w"])[-1]
LIBRARIES = ["-pthread", "-lm", "-ldl"]


def numbers(text):
    return [np.array(line.rpartition(":")[2].split(), float) for line in text.splitlines()]


def digits():
    """What the examples print."""
    image = (np.arange(64, dtype=np.float32) % 17 / 16).reshape(1, 1, 8, 8)
    return Reference(DIGITS, ["probabilities"]).run({"image": image})["probabilities"][0]


def export_digits(target, folder, aot):
    # Unlike build, this does not wait for an agent that nothing here needs.
    options = {"shapes": {"image": (1, 1, 8, 8)}}
    bundle = compile_model(DIGITS, load_profile(target), options, None, folder / "b").bundle
    return deploykit.export(bundle.path, output=folder / "export", aot=aot)


def example_of(export):
    return ["-I", export.folder / "include", export.folder / "example/example.c", export.library]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perceptron")
    body = "a = MatMul(x, v) b = Relu(a) y = MatMul(b, w)"
    model = model_of(body, {"x": ROWS[:3]}, symbolic=[("x", 0, "length")], **WEIGHTS)
    path = saved(model, folder / "m.onnx")
    return deploykit.build(path, profile="host", output=folder / "bundle").bundle


@pytest.fixture(scope="module")
def sdk(bundle):
    return deploykit.export(bundle, output=bundle.parent / "sdk")


@pytest.fixture(scope="module")
def service(sdk, bundle):
    """Runs programs/service.c, built as a PIE by this machine's own compiler."""
    program = bundle.parent / "service"
    sources = ["-I", sdk.folder / "include", PROGRAMS / "service.c", sdk.library]
    sh("gcc", "-fPIE", "-pie", *sources, *LIBRARIES, "-o", program)
    return lambda mode, *sizes: numbers(sh(program, mode, bundle, *sizes, timeout=120))[0]


def test_memory_is_bounded_when_lengths_vary(service):
    assert service("lengths", 700, 1000) < 1.5 * service("lengths", 1000, 1000)


def test_the_agent_s_memory_is_bounded_too(bundle):
    def peak(lengths):
        with open_session("host") as session:
            model = session.load(program_of(open_bundle(bundle)))
            for length in lengths:
                model.run({"x": ROWS[:length]})
            return int(re.search(rb"VmHWM:\s*(\d+)", session.read_facts("status")[0])[1])

    assert peak(range(10, 1001, 10)) < 1.5 * peak([1000] * 3)


def test_workers_sleep_between_runs(service):
    threads, yields, _ = service("idle", 64, 10)
    assert (threads, yields < 500) == (2, True)


def test_a_forked_child_runs(service):
    np.testing.assert_allclose(service("forks"), LAST_OF_64, 1e-4)


def test_it_leaves_no_variable_handler_or_thread(service):
    assert list(service("traces")) == [0, 0, 0, 1]


def test_a_bundle_opens_from_memory(service):
    np.testing.assert_allclose(service("memory"), [2, 3, LAST_OF_64], 1e-4)


def test_each_stream_has_its_own_state(sdk, tmp_path):
    inputs = dict.fromkeys(("x", "total"), normal(1, 4))
    model = model_of("y = Add(total, x)", inputs, symbolic=[(name, 0, "batch") for name in inputs])
    path = saved(model, tmp_path / "m.onnx")
    deploykit.build(path, profile="host", output=tmp_path / "b", state={"total": "y"})

    def printed(source, *arguments):
        sources = ["-I", sdk.folder / "include", source, sdk.library]
        sh("gcc", *sources, *LIBRARIES, "-o", tmp_path / "program")
        return numbers(sh(tmp_path / "program", tmp_path / "b", *arguments))

    np.testing.assert_array_equal(printed(PROGRAMS / "streams.c"), [[1, 10, 3, np.nan, 6, 4, 30]])
    steps = printed(sdk.folder / "example/example.c", 5)
    np.testing.assert_array_equal(steps, np.outer(range(1, 6), ROWS[0, :4]))


def test_the_shared_library_serves_a_program(sdk, host_bundle, tmp_path):
    shared = sdk.folder / "lib/shared"
    linking = [f"-L{shared}", f"-Wl,-rpath,{shared}", "-ldeploykit", *LIBRARIES]
    sh("gcc", *example_of(sdk)[:-1], *linking, "-o", tmp_path / "example")
    assert "[libdeploykit.so.1]" in sh("readelf", "-d", tmp_path / "example")
    np.testing.assert_allclose(numbers(sh(tmp_path / "example", host_bundle)), [digits()], 1e-4)
    defined = sh("nm", "-D", "--defined-only", "-j", shared / "libdeploykit.so").split()
    assert {name.partition("_")[0] for name in defined} == {"deploykit"}


def test_two_plugins_each_use_their_own_copy(sdk, host_bundle, tmp_path):
    """Each library refuses the other's bundle, which is for another CPU."""
    exports = [sdk, export_digits("x86-64-v2", tmp_path, aot=False)]
    arguments = []
    for number, (export, model) in enumerate(
        zip(exports, [host_bundle, tmp_path / "b"], strict=True)
    ):
        arguments += [tmp_path / f"{number}.so", model]
        plugin = ["-shared", "-fPIC", "-Dmain=start", "-Wl,-z,text", "-o", arguments[-2]]
        sh("gcc", *plugin, *example_of(export), *LIBRARIES)
    sh("gcc", PROGRAMS / "plugin_host.c", "-ldl", "-o", tmp_path / "host")
    np.testing.assert_allclose(numbers(sh(tmp_path / "host", *arguments)), [digits()] * 4, 1e-4)
    # The library's own exceptions work there too.
    failed = subprocess.run([tmp_path / "host", arguments[0], arguments[3]], capture_output=True)
    assert (failed.returncode, b"is built for" in failed.stderr) == (4, True)


@pytest.mark.parametrize("aot", [False, True], ids=["sdk", "aot"])
@pytest.mark.parametrize(
    "target", os.environ.get("DEPLOYKIT_TEST_PLUGIN_PROFILES", "s390x-linux-gnu").split()
)
def test_an_export_runs_in_a_plugin_of_a_gnu_toolchain(target, aot, tmp_path):
    export, profile = export_digits(target, tmp_path, aot), load_profile(target)
    compiler, plugin = export.folder / "bin/cc", tmp_path / "plugin.so"
    flags = ["-shared", "-fPIC", "-Dmain=start", "-Wl,-z,text"]
    sh(compiler, *flags, *example_of(export), *LIBRARIES, "-o", plugin)
    sh(compiler, PROGRAMS / "plugin_host.c", "-ldl", "-o", tmp_path / "host")
    emulator = [find_emulator(profile).program, "-L", select_toolchain(profile).sysroot]
    printed = sh(*emulator, tmp_path / "host", plugin, tmp_path / "b")
    np.testing.assert_allclose(numbers(printed), [digits()] * 2, 1e-4)


@pytest.mark.parametrize("aot", [False, True], ids=["sdk", "aot"])
@pytest.mark.parametrize("target", os.environ.get("DEPLOYKIT_TEST_PIE_PROFILES", "armeb").split())
def test_an_export_runs_in_a_static_pie(target, aot, tmp_path):
    export, program = export_digits(target, tmp_path, aot), tmp_path / "example"
    sh(export.folder / "bin/cc", "-fPIE", "-pie", *example_of(export), "-o", program)
    assert "DYN" in sh("readelf", "-h", program)
    emulator = find_emulator(load_profile(target)).program
    np.testing.assert_allclose(numbers(sh(emulator, program, tmp_path / "b")), [digits()], 1e-4)
