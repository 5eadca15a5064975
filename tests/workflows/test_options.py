"""--params, --const, --opt-level and --disable-pass."""

import json
import os
import signal

import numpy as np
import pytest
import safetensors.numpy
from helpers import model_of, normal, saved
from tvm import relax

import deploykit
from deploykit.compiler import driver
from deploykit.package.bundle import folder

X = {"x": normal(1, 32, 12, 12)}
BODY = "c = Conv<pads=[1, 1, 1, 1]>(x, w) n = BatchNormalization(c, g, b, m, v) y = Tanh(n)"


def weights(seed):
    vectors = {name: abs(normal(32, seed=seed + i)) + 0.5 for i, name in enumerate("gbmv")}
    return {"w": normal(32, 32, 3, 3, seed=seed) / 17, **vectors}


@pytest.fixture
def model(tmp_path):
    return saved(model_of(BODY, X, **weights(0)), tmp_path / "net.onnx")


def test_a_bundle_takes_new_weights_without_the_compiler(cli, tmp_path, model, monkeypatch):
    safetensors.numpy.save_file(weights(9), tmp_path / "new.safetensors")
    assert cli("build", "-p", "armeb", model, "-o", "old").status == 0
    assert (
        cli("build", "-p", "armeb", model, "-o", "direct", "--params", "new.safetensors").status
        == 0
    )
    with monkeypatch.context() as patch:
        patch.setattr(driver, "lower", None)
        assert cli("build", "old", "--params", "new.safetensors", "-o", "new").status == 0

    def content(bundle, name):
        return (tmp_path / bundle / name).read_bytes()

    assert content("new", "model.so") == content("old", "model.so") == content("direct", "model.so")
    assert (
        content("old", "model.params")
        != content("new", "model.params")
        == content("direct", "model.params")
    )
    assert cli("verify", "new").status == cli("verify", "direct").status == 0


def test_some_weights_of_a_bundle(tmp_path, model):
    bundle, new = (
        deploykit.build(model, profile="host", output=tmp_path / "b").bundle,
        tmp_path / "w.npz",
    )
    np.savez(new, w=weights(9)["w"].astype(">f4"))
    whole = deploykit.build(model, profile="host", output=tmp_path / "c", params=new).bundle
    changed = deploykit.run(bundle, X, params=new).outputs["y"]
    np.testing.assert_array_equal(changed, deploykit.run(whole, X).outputs["y"])
    assert not np.allclose(changed, deploykit.run(bundle, X).outputs["y"])
    np.savez(part := tmp_path / "g.npz", g=weights(9)["g"])
    assert deploykit.verify(bundle, params=part).passed
    # As a bundle of format 1 is.
    manifest = folder.open_bundle(bundle).manifest
    (bundle / folder.SOURCE_WEIGHTS).unlink()
    folder.seal(bundle, manifest)
    assert deploykit.verify(bundle, params=new).fault == "nothing compared"
    for arrays, message in [
        ({"g": weights(9)["g"]}, "'g' is packed together with v"),
        ({"W": normal(3)}, "no weight 'W'\nDid you mean 'w'"),
        ({"w": normal(3)}, r"float32 \[32, 32, 3, 3\]\), not float32 \[3\]"),
    ]:
        np.savez(new, **arrays)
        with pytest.raises(deploykit.InputError, match=message):
            deploykit.run(bundle, X, params=new)


def test_levels_and_passes_change_the_code_and_not_the_answer(cli, model):
    def schedules(*flags):
        built = json.loads(cli("build", "-p", "host", model, "-o", "b", "--json", *flags).out)
        assert cli("verify", "b").status == 0
        return [kernel["schedule"] for kernel in built["kernels"]]

    assert "winograd" in schedules()
    assert "tiled" in schedules("--disable-pass", "winograd")
    assert len(schedules("--opt-level", "1")) > len(schedules("--opt-level", "2"))
    assert set(schedules("--opt-level", "0")) == {"plain"}
    assert (
        "Did you mean 'FuseOps'?"
        in cli("build", "-p", "host", model, "--disable-pass", "FuseOp").err
    )


def test_the_report_names_what_got_a_generic_schedule(cli, tmp_path):
    model = model_of("[product] m = MatMul(x, w) [odd] y = Softmax(m)", X, w=normal(12, 5))
    lines = cli("build", "-p", "host", saved(model, tmp_path / "m.onnx")).out.splitlines()
    assert ["generic", "odd"] in [line.split() for line in lines]


@pytest.mark.parametrize(
    "fault",
    [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGSEGV)],
    ids=["raises", "crashes"],
)
def test_a_pass_that_fails_is_found_and_can_be_left_out(cli, model, monkeypatch, fault):
    monkeypatch.setattr(relax.transform, "CanonicalizeBindings", fault)
    outcome = cli("build", "-p", "host", model)
    assert (outcome.status, "the pass CanonicalizeBindings failed" in outcome.err) == (3, True)
    assert "It compiles with --disable-pass CanonicalizeBindings." in outcome.err
    assert cli("verify", "-p", "host", model, "--disable-pass", "CanonicalizeBindings").status == 0


def test_an_input_that_supplies_axes_can_be_frozen(cli, tmp_path):
    model = saved(
        model_of("y = ReduceSum(x, axes)", X | {"axes": np.array([2])}), tmp_path / "m.onnx"
    )
    refused = cli("verify", "-p", "host", model)
    assert (refused.status, "--const axes=FILE.npy" in refused.err) == (2, True)
    np.save(tmp_path / "axes.npy", [2])
    assert cli("verify", "-p", "host", model, "--const", "axes=axes.npy").status == 0
