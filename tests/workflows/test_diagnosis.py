"""Faults are planted, and each must be traced to its place and its cause."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi
from helpers import DIGITS, model_of, normal, saved
from tvm import relax, tirx

import deploykit
from deploykit.compiler import driver
from deploykit.compiler.backends.vm_library import write_vm_libraries
from deploykit.compiler.kernels.winograd import definition as winograd
from deploykit.compiler.tir import approximations
from deploykit.device.runners import vm

X = {"x": normal(3, 40)}
CHAIN = """
    [first] a = MatMul(x, w1) [act] b = Tanh(a) [second] c = MatMul(b, w2)
    [soft] d = Softmax(c) [third] y = MatMul(d, w3)
"""
WEIGHTS = {"w1": normal(40, 24) / 4, "w2": normal(24, 16), "w3": normal(16, 8)}


@pytest.fixture
def chain(tmp_path):
    return saved(model_of(CHAIN, X, **WEIGHTS), tmp_path / "chain.onnx")


def diagnosed(model, profile="armeb", **options):
    result = deploykit.verify(model, profile=profile, **options)
    assert not result.passed
    found = result.diagnosis
    return found, (found.side, found.cause, found.kernel and found.kernel.nodes)


def spoil_on_target(monkeypatch, kernel, spoil):
    """Changes what one kernel stores, in the code for armeb alone."""

    def write_library(program, profile, *rest):
        module = program.module.clone()
        for name, function in module.functions_items():
            if kernel in name.name_hint:

                def visit(store, result=function.params[-1]):
                    if not store.buffer.same_as(result):
                        return store
                    return tirx.BufferStore(store.buffer, spoil(store.value), store.indices)

                body = tvm_ffi.structural_map(function.body, (tirx.BufferStore, visit))
                module[name] = function.with_body(body)
        write_vm_libraries(replace(program, module=module), profile, *rest)

    replace_library(monkeypatch, write_library)


def replace_library(monkeypatch, write_library):
    """The twin stays as it should be."""

    def write_both(program, profile, optimisations, scratch, library, twin):
        if library:
            write_library(program, profile, optimisations, scratch, library)
        write_vm_libraries(program, profile, optimisations, scratch, twin=twin)

    monkeypatch.setattr(driver, "write_vm_libraries", write_both)


def test_a_correct_model_gets_no_diagnosis_and_can_be_dumped(cli):
    outcome = cli("verify", DIGITS, "--profile=armeb", "--dump=out dir", "--json")
    assert (outcome.status, json.loads(outcome.out)["diagnosis"]) == (0, None)
    *_, last = map(json.loads, Path("out dir/kernels.jsonl").read_text().splitlines())
    assert last["values"][0]["name"] == "probabilities"
    np.testing.assert_allclose(np.load(Path("out dir", last["file"]))["device_0"].sum(-1), 1, 1e-5)
    assert last["kernel"] in Path("out dir/scheduled-ir.txt").read_text()
    assert list(Path("out dir/graphs").iterdir())
    Path("out dir/mine.txt").write_text("keep")
    assert cli("verify", DIGITS, "--profile=armeb", "--dump=out dir").status == 2
    assert Path("out dir/mine.txt").exists()


def test_a_weight_that_is_swapped_on_its_way_to_the_device(chain, monkeypatch):
    real = vm.bind_weights

    def bind(client, function, weights, *rest):
        return real(client, function, [weights[0], weights[1].byteswap(), weights[2]], *rest)

    monkeypatch.setattr(vm, "bind_weights", bind)
    found, summary = diagnosed(chain)
    assert summary == ("device", "swapped bytes", ("second",))
    assert "weight 'w2'" in found.explanation


def test_a_weight_that_is_swapped_in_the_bundle(chain, monkeypatch):
    real = driver.apply_transform
    monkeypatch.setattr(
        driver, "apply_transform", lambda t, w: real(t, w | {"w3": w["w3"].byteswap()})
    )
    found, (_, cause, nodes) = diagnosed(chain, "host")
    assert (found.side, cause, nodes) == ("compiler", "swapped bytes", ("third",))


def test_a_wrong_kernel_and_its_reproducer(chain, monkeypatch, cli):
    spoil_on_target(monkeypatch, "softmax", lambda value: value * 1.01)
    outcome = cli("verify", chain, "--profile=armeb", "--dump=d", "--html=r.html")
    assert outcome.status == 1
    assert re.search(r"where +soft ", outcome.out)
    assert "wrong kernel" in outcome.out
    assert Path("r.html").read_text().count("<circle") == 4
    _, summary = diagnosed("d/reproducer/model.onnx", inputs="d/reproducer/test_data_set_0")
    assert summary == ("device", "wrong kernel", ("soft",))
    # In a process without the fault, the command runs and passes.
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["d/reproducer/run.sh"], check=True, env=os.environ | {"PATH": path})


def test_a_bundle_s_kernel_that_makes_nan(chain, tmp_path, monkeypatch):
    spoil_on_target(monkeypatch, "tanh", tirx.sqrt)
    bundle = deploykit.build(chain, profile="armeb", output=tmp_path / "b").bundle
    found, summary = diagnosed(bundle)
    assert summary == ("device", "NaN", ("first", "act"))
    assert (found.reproducer / "model.onnx").exists()


def test_a_nan_that_the_model_itself_makes_from_an_overflow(tmp_path):
    body = "[big] a = Mul(x, k) [grow] b = Exp(a) [mix] c = MatMul(b, w) [last] y = Softmax(c)"
    model = model_of(body, X, k=np.float32(1e4), w=WEIGHTS["w1"])
    found, summary = diagnosed(saved(model, tmp_path / "m.onnx"), "host", inputs=X)
    assert summary == ("model", "overflow", ("big", "grow"))
    assert "NaN in mix" in found.explanation


def test_neon_flushes_denormals(tmp_path):
    inputs = {"x": np.full((4, 16), 1e-40, np.float32)}
    path = saved(model_of("[lift] y = Mul(x, k)", inputs, k=np.float32(1e38)), tmp_path / "m.onnx")
    assert diagnosed(path, inputs=inputs)[1] == ("device", "denormals", ("lift",))


def test_a_model_that_passes_floats_otherwise_than_the_runtime(tmp_path, monkeypatch):
    def hard_calls(program, profile, optimisations, scratch, path):
        """As a toolchain would that gets the ABI wrong, and says nothing of it in the header."""
        hard = profile.model_copy(update={"triple": f"{profile.triple}hf"})
        write_vm_libraries(program, hard, optimisations, scratch, path)
        content = bytearray(path.read_bytes())
        content[38] = 0x02
        path.write_bytes(content)

    replace_library(monkeypatch, hard_calls)
    body = "[first] a = MatMul(x, w) [second] b = MatMul(a, u) [wave] c = Sin(b) y = MatMul(c, v)"
    path = saved(
        model_of(body, X, w=WEIGHTS["w1"], u=WEIGHTS["w2"], v=WEIGHTS["w3"]), tmp_path / "m.onnx"
    )
    assert diagnosed(path)[1] == ("device", "float ABI", ("second", "wave"))


def test_rounding_that_only_accumulates(tmp_path):
    layers = " ".join(f"a{i} = MatMul(x{i}, w) x{i + 1} = Tanh(a{i})" for i in range(40))
    model = model_of(f"{layers} y = Neg(x40)", {"x0": X["x"]}, w=normal(40, 40))
    found, (_, cause, nodes) = diagnosed(saved(model, tmp_path / "m.onnx"), "host")
    assert (cause, nodes) == ("rounding", None)
    assert found.layers[-1].error > 1000 * found.layers[0].error


def test_a_pass_that_miscompiles_is_found(tmp_path, monkeypatch):
    def wrong(transform, size, right=winograd.as_matrix):
        return right(transform, size) * ((1, 1, 0.9) if size == 3 else 1)

    monkeypatch.setattr(winograd, "as_matrix", wrong)
    body = "[point] a = Conv(x, p) [wide] b = Conv<pads=[1,1,1,1]>(a, w) y = Softmax(b)"
    weights = {"p": normal(32, 3, 1, 1), "w": normal(32, 32, 3, 3) / 30}
    path = saved(model_of(body, {"x": normal(1, 3, 12, 12)}, **weights), tmp_path / "m.onnx")
    found, summary = diagnosed(path, "host")
    assert summary == ("compiler", "wrong kernel", ("wide",))
    assert found.workaround == "--disable-pass Winograd"
    assert deploykit.verify(path, profile="host", disabled_passes=["Winograd"]).passed


def test_a_pass_that_miscompiles_for_every_cpu(chain, monkeypatch):
    monkeypatch.setitem(approximations._FUNCTIONS, "tanh", lambda x: x)
    found, summary = diagnosed(chain)
    assert summary == ("compiler", "wrong kernel", ("first", "act"))
    assert found.workaround == "--disable-pass Approximate"


@pytest.mark.parametrize("fail", [lambda: 1 / 0, os.abort], ids=["raises", "crashes"])
def test_a_pass_that_fails_is_named(chain, monkeypatch, cli, fail):
    monkeypatch.setattr(relax.transform, "FuseOps", fail)
    outcome = cli("verify", chain, "--profile=host")
    assert outcome.status == 3
    assert "It compiles with --disable-pass FuseOps." in outcome.err


def test_a_server_that_cannot_pause_is_diagnosed_kernel_by_kernel(chain, monkeypatch):
    monkeypatch.setattr("deploykit.workflows.diagnosis.walk.can_pause", lambda _: False)
    spoil_on_target(monkeypatch, "softmax", lambda value: value + 0.01)
    assert diagnosed(chain)[1] == ("device", "wrong kernel", ("soft",))
