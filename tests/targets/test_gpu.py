"""CUDA profiles. Only the last test needs a GPU."""

import json
import re
import shutil
import struct
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi
from elftools.elf.elffile import ELFFile
from helpers import DIGITS, model_of, normal, open_session, saved
from tvm import tirx

import deploykit
from deploykit.compiler.backends import cpu
from deploykit.compiler.backends.cuda import compilers, imports
from deploykit.compiler.backends.vm import lower_for_vm
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.pipeline import lower
from deploykit.compiler.tuning.choices import EVERY_SITE
from deploykit.data.params import write_params
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.session import Program
from deploykit.device.transports.gpu import stock_server
from deploykit.device.transports.gpu.cuda import Gpu, check_gpu_fits
from deploykit.frontend.preparation import prepare_model
from deploykit.frontend.transform import apply_transform
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference
from deploykit.support.packages import package_folder
from deploykit.toolchain.elf import read_identity
from deploykit.workflows.bundles.subjects import open_bundle_for
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.tuning.builds import Builder
from deploykit.workflows.tuning.tasks import make_tasks

BODY = """
    a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) c = Conv<group=2>(b, g) d = Conv<group=8>(c, e)
    p = MaxPool<kernel_shape=[2,2]>(d) f = Reshape(p, s) h = Gather<axis=1>(f, i) m = MatMul(h, v)
    n = LayerNormalization(m, scale) t = Transpose<perm=[0,2,1]>(n) u = MatMul(n, t) y = Softmax(u)
"""
INPUTS = {"x": normal(2, 3, 8, 8), "i": np.array([7, 0, -2, 3, 3])}
WEIGHTS = {"w": normal(6, 3, 3, 3), "g": normal(8, 3, 1, 1), "e": normal(8, 1, 3, 3)}
WEIGHTS |= {"v": normal(25, 70), "scale": normal(70) / 8, "s": np.array([0, 8, 25])}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "model.onnx"
    return saved(model_of(BODY, INPUTS, symbolic=[("x", 0, "n")], **WEIGHTS), path)


def cubin_of(bundle):
    library = (bundle / "model.so").read_bytes()
    start = library.index(b"\x7fELF", library.index(b"cubin"))
    return library[start : start + struct.unpack_from("<Q", library, start - 8)[0]]


def resources(cubin, tmp_path):
    """The architecture, each kernel's bound on threads, and each one's shared memory."""
    (tmp_path / "kernels.cubin").write_bytes(cubin)
    with (tmp_path / "kernels.cubin").open("rb") as file:
        elf = ELFFile(file)
        sections = {s.name: s for s in elf.iter_sections()}
        notes = [s.data() for name, s in sections.items() if name.startswith(".nv.info.")]
        # A kernel for one thread states no bound.
        starts = [(note, note.find(b"\x04\x05\x0c\x00")) for note in notes]
        bounds = [struct.unpack_from("<3I", note, at + 4) for note, at in starts if at >= 0]
        shared = [s["sh_size"] for name, s in sections.items() if name.startswith(".nv.shared.")]
        return elf["e_flags"] & 0xFF, [int(np.prod(bound)) for bound in bounds], shared


@pytest.mark.parametrize(
    ("text", "arch", "threads", "shared_kb"),
    [
        ("extends: jetson-orin", 87, 1024, 48),
        ("extends: x86-64-cuda\ngpu: {arch: SM_53, threads_per_block: 64}", 53, 64, 48),
        ("extends: x86-64-cuda\ngpu: {shared_memory_kb: 2}", 80, 1024, 2),
    ],
)
def test_kernels_are_for_the_profile_s_gpu_and_within_its_limits(
    model, tmp_path, text, arch, threads, shared_kb
):
    (tmp_path / "board.yaml").write_text(text)
    built = deploykit.build(model, profile=tmp_path / "board.yaml", output=tmp_path / "b")
    found, bounds, shared = resources(cubin_of(built.bundle), tmp_path)
    assert (found, max(bounds), built.agent) == (arch, threads, None)
    assert max(shared, default=0) <= 1024 * shared_kb
    assert read_identity(built.bundle / "model.so").machine == (
        "aarch64" if arch == 87 else "x86_64"
    )
    assert ("gpu-matmul" in {kernel.schedule for kernel in built.kernels}) == (arch == 87)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Bytes, sizes that are computed, a kernel for one thread, and a size named as no C name is."""
    body = """
        q = QuantizeLinear(x, scale, zero)
        m = QLinearMatMul(q, scale, zero, w, scale, zero, scale, zero)
        y1 = BitwiseNot(m) c = Concat<axis=0>(x, x) p = Pad(c, pads) y2 = ReduceMax(p, axis)
        t, y3 = TopK(c, k)
    """
    weights = {"scale": np.float32(0.05), "zero": np.int8(-3), "k": np.array([3])}
    weights |= {"pads": np.array([1, 0, 2, 0]), "axis": np.array([1])}
    weights["w"] = (normal(16, 8) * 4).astype(np.int8)
    model = model_of(body, {"x": normal(3, 16)}, symbolic=[("x", 0, "x[0]; #error")], **weights)
    return saved(model, tmp_path_factory.mktemp("gpu") / "awkward.onnx")


def test_bytes_and_computed_sizes_compile(awkward, tmp_path):
    built = deploykit.build(awkward, profile="x86-64-cuda", output=tmp_path / "b")
    assert resources(cubin_of(built.bundle), tmp_path)[0] == 80
    assert {"generic", "plain"} <= {kernel.schedule for kernel in built.kernels}


def test_a_narrow_integer_is_cut_to_its_width_in_the_source(tmp_path, monkeypatch):
    """In C the complement of a byte is a negative `int`."""
    inputs = {"x": np.arange(5, dtype=np.uint8)}
    path = saved(model_of("n = BitwiseNot(x) y = Cast<to=1>(n)", inputs), tmp_path / "m.onnx")
    monkeypatch.setattr(imports, "_compiled", lambda module, _: module)
    as_source = deploykit.build(path, profile="x86-64-cuda", output=tmp_path / "s").bundle
    library = (as_source / "model.so").read_bytes()
    assert library.count(b"(~") == library.count(b"((uchar)((int)(~") > 0


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setattr(compilers, "_PACKAGES", ("absent",))


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    """What fast math would approximate."""
    body = "a = Exp(x) b = Log(a) c = Sin(b) d = Tan(c) e = Pow(d, x) f = Sqrt(e) y = Div(f, x)"
    return saved(model_of(body, {"x": normal(5)}), tmp_path_factory.mktemp("gpu") / "m.onnx")


def test_without_a_compiler_nothing_is_built(functions, no_extra, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = cli("build", functions, "--profile=jetson-orin", "-o", tmp_path / "b")
    assert (outcome.status, "'cuda' extra" in outcome.err) == (3, True)
    assert not (tmp_path / "b").exists()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs a CUDA toolkit")
def test_without_the_extra_nvcc_compiles_and_takes_no_fast_math(no_extra, monkeypatch):
    source = b'extern "C" __global__ void f(float* x) { x[0] = sinf(x[1]) / x[2]; }'
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math")
    # Exact division has a slow path, which fast math leaves out.
    assert b"slowpath" in compilers.find_compiler("sm_87").cubin(source, "sm_87")


def test_no_kernel_uses_fast_math(functions, bundle, tmp_path, monkeypatch):
    assert re.search(rb"div_rn\w*_slowpath", cubin_of(bundle))
    monkeypatch.setattr(imports, "_compiled", lambda module, _: module)
    as_source = deploykit.build(functions, profile="x86-64-cuda", output=tmp_path / "s").bundle
    called = set(re.findall(rb"\b(\w+f)\(", (as_source / "model.so").read_bytes()))
    assert {b"expf", b"logf", b"sinf", b"tanf", b"powf"} <= called
    assert not [name for name in called if name.startswith(b"__")]
    with pytest.raises(deploykit.InputError, match="--use_fast_math"):
        deploykit.run(as_source, {"x": normal(5)})


def test_an_unknown_gpu_is_refused():
    with pytest.raises(deploykit.InputError, match=r"knows the GPU sm_99: .* sm_87"):
        compilers.find_compiler("sm_99")


def test_the_errors_name_what_the_wheel_s_runtime_needs(bundle, cli, monkeypatch):
    with (package_folder("tvm") / "lib/libtvm_runtime_cuda.so").open("rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        needed = [tag.needed for tag in tags if "cuda" in tag.needed]
    assert needed == ["libcudart.so.13", "libcuda.so.1"]
    stock_server.load_cuda_library()
    assert "nvidia/cu13/lib/libcudart.so.13" in Path("/proc/self/maps").read_text()
    if not find_library("cuda"):
        assert "libcuda.so.1: cannot open shared object file" in cli("bench", bundle).err


def outputs_on_host(module, lowered, path, tmp_path):
    model, library, params = prepare_model(path, {}), tmp_path / "m.so", tmp_path / "m.params"
    host, optimisations = load_profile("host"), Optimisations()
    module = lower_for_vm(module, host, optimisations)
    cpu.CpuBackend(host, optimisations).write_library(module, library, tmp_path)
    write_params(params, apply_transform(lowered.description.transform, model.weights))
    with open_session("host") as session:
        return session.load(Program(library, params, None, list(INPUTS), ["y"])).run(INPUTS)["y"]


@pytest.fixture(scope="module")
def lowered(model):
    return lower(prepare_model(model, {}).graph, load_profile("jetson-orin"))


def test_the_host_twin_is_right(model, lowered, tmp_path):
    actual = outputs_on_host(lowered.for_twin(lowered.module), lowered, model, tmp_path)
    np.testing.assert_allclose(actual, Reference(model, ["y"]).run(INPUTS)["y"], 1e-4, 1e-6)


def test_the_gpu_s_schedules_are_right_with_their_threads_run_in_turn(
    model, lowered, tmp_path, monkeypatch
):
    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    def without_trap(statement):
        return tirx.Evaluate(0) if "__trap" in str(statement.value) else statement

    module = lowered.module.clone()
    for name in lowered.unportable:
        body = tvm_ffi.structural_map(module[name].body, (tirx.For, serial))
        module[name] = module[name].with_body(
            tvm_ffi.structural_map(body, (tirx.Evaluate, without_trap))
        )
    monkeypatch.setattr(cpu, "_DISABLED_PASSES", ["s_tir.ThreadSync"])
    actual = outputs_on_host(module, lowered, model, tmp_path)
    np.testing.assert_allclose(actual, Reference(model, ["y"]).run(INPUTS)["y"], 1e-4, 1e-6)


def test_tuning_candidates_come_from_the_profile_alone(model, tmp_path):
    prepared, profile = prepare_model(model, {}), load_profile("jetson-orin")
    builder = Builder(profile, frozenset(), tmp_path)
    choices = {"threads_x": 32, "threads_y": 8, "tile_k": 4}
    default, other = builder.build_all([(prepared, {}), (prepared, {EVERY_SITE: choices})])
    costs = [1.0] * len(default.description.running)
    assert "threads_x" in make_tasks(prepared, default.description, costs, INPUTS)[0].knobs
    bounds = [resources(cubin_of(b.program.library.parent), tmp_path)[1] for b in (default, other)]
    assert (bounds[0].count(128) > 2, bounds[1].count(256) > 2, 128 in bounds[1]) == (
        True,
        True,
        False,
    )


@pytest.fixture(scope="module")
def bundle(functions, tmp_path_factory):
    return deploykit.build(
        functions, profile="x86-64-cuda", output=tmp_path_factory.mktemp("gpu") / "b"
    ).bundle


def test_a_device_with_no_gpu_is_a_clear_error(bundle, cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with deploykit.serve(profile="host", port=0) as served:
        for device in ("local", served.device):
            outcome = cli("verify", bundle, "--device", device)
            assert (outcome.status, "for a CUDA GPU (sm_80)" in outcome.err) == (2, True)
    assert "QEMU has no GPU" in cli("bench", bundle, "--device=qemu").err
    assert "has no CUDA" in cli("export", bundle, "-o", "sdk").err


def test_a_stock_server_is_started_over_ssh(bundle, host_bundle, board, cli, tmp_path):
    assert "there is no python3" in cli("bench", bundle, *board.flags).err
    project = {"devices": {"gpu": {"address": board.address, "launcher": [sys.executable]}}}
    (tmp_path / "deploykit.yaml").write_text(json.dumps(project))
    inputs, request = {"image": normal(2, 1, 8, 8)}, DeviceRequest("gpu", ssh=board.ssh)
    with reached(load_profile("x86-64-cuda"), request) as device, device.open() as session:
        outputs = session.load(program_of(open_bundle_for(host_bundle, None))).run(inputs)
    expected = deploykit.run(host_bundle, inputs).outputs
    np.testing.assert_allclose(outputs["probabilities"], expected["probabilities"], 1e-4, 1e-7)
    outcome = cli("verify", DIGITS, "--profile=jetson-orin", *board.flags)
    assert (outcome.status, "it is x86_64" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    "found", [((9, 0), 1024, 49152), ((8, 6), 1024, 49152), ((8, 7), 512, 49152)]
)
def test_another_gpu_is_named(found):
    wanted = load_profile("jetson-orin").gpu
    check_gpu_fits(wanted, Gpu((8, 9), 1024, 49152), "board")
    with pytest.raises(deploykit.InputError, match=f"which is sm_{found[0][0]}{found[0][1]}"):
        check_gpu_fits(wanted, Gpu(*found), "board")


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="it needs a GPU")
def test_on_a_real_gpu(model, tmp_path):
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    arch = subprocess.check_output(query, text=True).split()[0].replace(".", "")
    (profile := tmp_path / "here.yaml").write_text(f"extends: x86-64-cuda\ngpu: sm_{arch}")
    assert deploykit.verify(model, profile=profile).passed
    assert deploykit.tune(model, profile=profile, budget=30, records=tmp_path / "r").trials
    assert deploykit.bench(model, profile=profile, records=tmp_path / "r").latency_ms.median > 0
