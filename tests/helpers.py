"""Small models, and ways to run them, that many tests share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
from differential.runner import Runner

from deploykit.compiler.pipeline import lower
from deploykit.device.selection import DeviceRequest, reached
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference
from deploykit.support.processes import Command, run_commands, started
from deploykit.toolchain.zig import Zig
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples/digits.onnx"
COMMAND = [sys.executable, "-m", "deploykit"]
# CMake would link a C++ program to try the compiler, for which zig builds its C++ library.
CMAKE_SKIPPING_CXX = ["-DCMAKE_CXX_COMPILER_ID_RUN=ON", "-DCMAKE_CXX_COMPILER_FORCED=ON"]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def parse_model(text, opset=18, **initializers):
    """A model in ONNX's text syntax, from its signature on."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "vendor": 1]>'
    model = onnx.parser.parse_model(f"{header} test {text}")
    if not any(node.domain for node in model.graph.node):
        del model.opset_import[1]
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def model_of(body, inputs, opset=18, symbolic=(), **initializers):
    """A model of the nodes in `body`. Its outputs are the values whose names start with 'y'.

    `symbolic` lists (input, axis, name) for the dimensions that are not to be fixed.
    """
    model = parse_model(f"() => () {{ {body} }}", opset, **initializers)
    names = {(value, axis): name for value, axis, name in symbolic}
    for name, array in inputs.items():
        shape = [names.get((name, axis), size) for axis, size in enumerate(array.shape)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    made = [name for node in model.graph.node for name in node.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in made if n.startswith("y"))
    return model


def saved(model, path):
    path.write_bytes(model.SerializeToString())
    return path


@contextmanager
def open_session(profile, device=None, timeout=120, ssh=None):
    request = DeviceRequest(device, timeout=timeout, ssh=ssh)
    with reached(load_profile(profile), request) as found, found.open() as session:
        yield session


def run_model(profile, model, *input_sets, threads=None):
    """The device's outputs and the reference's, for each set of inputs."""
    with tempfile.TemporaryDirectory() as folder:
        path = saved(model, Path(folder) / "model.onnx")
        with (
            temporary_bundle(path, load_profile(profile), {}, input_sets[0]) as compiled,
            open_session(profile) as session,
        ):
            session.use_threads(threads)
            loaded = session.load(program_of(compiled.bundle))
            reference = Reference(path, compiled.bundle.manifest.output_names)
            return [(loaded.run(inputs), reference.run(inputs)) for inputs in input_sets]


def assert_matches(profile, model, *input_sets, tolerance=2e-5, threads=None):
    for actual, expected in run_model(profile, model, *input_sets, threads=threads):
        assert expected
        for name, wanted in expected.items():
            if "float" not in wanted.dtype.name:
                np.testing.assert_array_equal(actual[name], wanted, name, strict=True)
                continue
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(
                actual[name], wanted, tolerance, tolerance * scale, err_msg=name, strict=True
            )


def assert_computes(profile, body, inputs, opset=18, symbolic=(), tolerance=2e-5, **initializers):
    model = model_of(body, inputs, opset, symbolic, **initializers)
    assert_matches(profile, model, inputs, tolerance=tolerance)


def sh(*words, cwd=ROOT / "tests", **options):
    """Not from the checkout's root: in a folder above its own, zig would build each libc again."""
    command = list(map(str, words))
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def processes_marked(marker):
    """Command lines, by id, of live processes with `marker` in their environment."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / "environ").read_bytes():
                found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        except OSError:
            continue
    found.pop(os.getpid(), None)
    return found


def compile_library(profile, folder, source, *link_flags):
    zig, code = Zig(load_profile(profile)), folder / "library.cc"
    code.write_text(source)
    flags = ["-Os", "-fPIC", "-fno-exceptions", "-c", code, "-o", folder / "library.o"]
    run_commands([zig.cxx("compiling", flags)])
    run_commands([zig.link_library([folder / "library.o", *link_flags], folder / "library.so")])
    return (folder / "library.so").read_bytes()


def listening_addresses(pids):
    """Where those processes listen, as /proc/net/tcp spells addresses."""
    inodes = set()
    for descriptor in (d for pid in pids for d in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            inodes.add(str(descriptor.readlink()))
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return [r[1].partition(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in inodes]


@contextmanager
def service(*arguments):
    """Runs `tracker` or `serve`. Yields its process, with what it announced as `info`."""
    command = Command("starting a service", [*COMMAND, *map(str, arguments), "--json"])
    with started(command, stdout=subprocess.PIPE) as child:
        lines = []
        while lines[-1:] != [b"}\n"]:
            lines.append(child.process.stdout.readline())
            assert lines[-1], child.output()
        child.process.info, child.process.printed = json.loads(b"".join(lines)), child.output
        yield child.process


def schedules_of(model, profile):
    with tempfile.TemporaryDirectory() as folder:
        graph = prepare_model(saved(model, Path(folder) / "model.onnx"), {}).graph
    return [kernel.schedule for kernel in lower(graph, load_profile(profile)).description.kernels]


def outputs_of(profile, body, inputs, opset=18, symbolic=(), **initializers):
    """What the device gives, for a test that knows the right values itself."""
    with Runner(profile) as runner:
        return runner.outputs(model_of(body, inputs, opset, symbolic, **initializers), inputs)
