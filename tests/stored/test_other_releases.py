"""A bundle of another release is checked before it runs or ships, and can be upgraded."""

import json
import secrets
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import model_of, normal, saved
from tflite_files import Subgraph

import deploykit
from deploykit.data.params import read_params, write_params
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import open_bundle
from deploykit.package.release import is_of_this_release
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows.bundles import replaying
from deploykit.workflows.profile_session import profile_session

X = {"x": normal(3, 4)}
MODEL = model_of("m = MatMul(x, w)  y = Tanh(m)", X, w=normal(4, 5))
WRONG = r"another release of deploykit built it, and it computes 'y' wrongly.*\n.*--params"


def resealed(path, manifest=None, **changes):
    """With a digest that no release has, so that no earlier test's pass is remembered for it."""
    manifest = manifest or open_bundle(path).manifest
    folder.seal(path, manifest.model_copy(update={"source_digest": secrets.token_hex(), **changes}))
    return path


def spoiled(path, file, name=None):
    """Changes one tensor of a bundle's file, as a fault in its release would have."""
    manifest = open_bundle(path).manifest
    tensors = {key: np.array(array) for key, array in read_params(path / file).items()}
    tensors[name or next(iter(tensors))] += 1
    write_params(path / file, tensors)
    return resealed(path, manifest)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    place = tmp_path_factory.mktemp("built")
    return deploykit.build(
        saved(MODEL, place / "m.onnx"), profile="host", output=place / "b"
    ).bundle


@pytest.fixture
def bundle(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(MODEL, tmp_path / "m.onnx")
    np.savez("w.npz", w=normal(4, 5, seed=1))
    np.savez("samples.npz", x=normal(2, 3, 4))
    return resealed(Path(shutil.copytree(built, "old")))


def assert_right(bundle, **options):
    outputs = deploykit.run(bundle, X, **options).outputs
    np.testing.assert_allclose(outputs["y"], Reference(MODEL, ["y"]).run(X)["y"], atol=1e-5)


def test_every_verb_refuses_a_bundle_that_fails_its_recorded_case(bundle):
    def load(**options):
        with deploykit.load(bundle, **options):
            pass

    def in_fixture():
        with profile_session("host", None) as session:
            session.run(bundle, X)

    spoiled(bundle, folder.TEST_OUTPUTS)
    verbs = [
        lambda **options: deploykit.run(bundle, X, **options),
        lambda **options: deploykit.run(bundle, X, params="w.npz", **options),
        lambda **options: deploykit.bench(bundle, **options),
        lambda **options: deploykit.evaluate(
            bundle, dataset="samples.npz", against="m.onnx", **options
        ),
        lambda **options: deploykit.export(bundle, output="out", **options),
        lambda **options: deploykit.deploy(bundle, device="local", to="out", **options),
        load,
    ]
    for verb in verbs:
        for aot in (False, True):
            with pytest.raises(deploykit.InputError, match=WRONG):
                verb(aot=aot)
    for verb in (in_fixture, lambda: deploykit.build(bundle, params="w.npz", output="out")):
        with pytest.raises(deploykit.InputError, match=WRONG):
            verb()
    assert not Path("out").exists()
    # A wide tolerance passes that one command.
    assert deploykit.verify(bundle, atol=2).passed
    with pytest.raises(deploykit.InputError, match=WRONG):
        deploykit.run(bundle, X)


def test_the_remedy_upgrades_it_and_the_sources_stand_in_for_its_packed_weights(bundle):
    spoiled(bundle, folder.PARAMS)
    with pytest.raises(deploykit.InputError, match=WRONG):
        deploykit.run(bundle, X)
    assert_right(bundle, aot=True)
    new = deploykit.build(bundle, params="m.onnx", output="new").bundle
    assert is_of_this_release(open_bundle(new).manifest)
    assert_right(new)
    deploykit.build(new, params="w.npz", inputs=X, output="given")
    assert np.array_equal(read_params(Path("given", folder.TEST_INPUTS))["x"], X["x"])


def test_a_pass_is_remembered_by_content(bundle, monkeypatch):
    assert_right(bundle)
    monkeypatch.setattr(replaying, "reached", None)
    assert_right(shutil.copytree(bundle, "copy"))
    with pytest.raises(TypeError):
        deploykit.run(resealed(bundle), X)


def test_without_recorded_outputs_the_twin_answers_or_it_is_refused(bundle):
    assert_right(resealed(bundle, reference=None))
    with pytest.raises(deploykit.InputError, match=WRONG):
        deploykit.run(spoiled(bundle, folder.PARAMS), X)
    shutil.rmtree(bundle / "host")
    with pytest.raises(deploykit.InputError, match="records no outputs to check it by"):
        deploykit.export(bundle, output="out")


def test_without_qemu_it_is_exported_only_after_it_has_passed_somewhere(old, monkeypatch):
    path = resealed(old / "bundle")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(old))
        with pytest.raises(deploykit.ToolError, match=r"(?s)first be checked.*QEMU.*--device"):
            deploykit.export(path, output="out")
    assert deploykit.verify(path).passed
    monkeypatch.setattr(replaying, "reached", None)
    assert deploykit.export(path, output="out").library.exists()


def test_a_bundle_of_2eec8de_does_every_job(old):
    path, x = old / "bundle-2eec8de", {"x": normal(1, 6)}
    inputs = {**x, "h": np.zeros((1, 5), np.float32), "axes": np.array([0])}
    expected = Reference(old / "cell.onnx", ["y"]).run(inputs)["y"]
    # The recorded cases have more rows than this bound.
    for options in ({}, {"aot": True, "max_shapes": {"x": (1, 6)}}, {"params": "cell.onnx"}):
        outputs = deploykit.run(path, x, **options).outputs
        np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)
    assert deploykit.verify(path).passed
    assert deploykit.bench(path).instructions
    assert deploykit.deploy(path, device="qemu", to=old / "board").passed
    assert (deploykit.export(path, output="sdk").folder / "bundle/state.params").exists()


def test_a_wrong_stream_is_refused_and_the_upgrade_keeps_the_options(old):
    path = spoiled(old / "bundle-2eec8de", folder.STREAM_OUTPUTS, "5/y")
    with pytest.raises(deploykit.InputError, match="wrongly on case 'step 5'"):
        deploykit.export(path, output="sdk")
    with pytest.raises(deploykit.InputError, match="no input 'axes'"):
        deploykit.build(path, params="model.onnx", output="new")
    new = deploykit.build(path, params="cell.onnx", output="new").bundle
    before, after = open_bundle(path).manifest, open_bundle(new).manifest
    assert (after.format_version, is_of_this_release(after)) == (2, True)
    for kept in ("options", "profile", "frozen_inputs", "inputs", "outputs"):
        assert getattr(after, kept) == getattr(before, kept)


def test_weights_that_are_packed_otherwise_never_meet_new_kernels(old):
    """This CPU has since gained a micro-kernel."""
    with pytest.raises(deploykit.InputError, match=r"packed weights otherwise.*\n.*--params"):
        deploykit.export("bundle-a76", output="out", aot=True)
    new = deploykit.build("bundle-a76", params="bytes.onnx", output="new").bundle
    assert json.loads((new / "manifest.json").read_text())["profile"]["cpu"] == "cortex-a76"
    assert deploykit.export(new, output="out", aot=True).workspace_bytes


def test_quantized_state_of_version_0_1_is_refused_and_a_tflite_file_upgrades_it(tmp_path):
    graph = Subgraph()
    x, h = (graph.input("int8", (1, 4), 0.05, -20) for _ in range(2))
    mixed = graph.add("ADD", [x, h], ("int8", 0.1, 5), "Add")
    y = graph.add(
        "FULLY_CONNECTED",
        [mixed, graph.weights("int8", (4, 4), 0.003), None],
        ("int8", 0.1, 5),
        "FullyConnected",
    )
    graph.returns(y)
    graph.sign("step", {"x": x, "h": h}, {"y": y})
    path = graph.save(tmp_path / "m.tflite")
    built = deploykit.build(path, profile="host", state={"h": "y"}, output=tmp_path / "old").bundle
    inputs = {"x": np.arange(4, dtype=np.int8).reshape(1, 4)}
    expected = deploykit.run(built, inputs).outputs["y"]
    # A later release packs the source weights afresh.
    spoiled(built, folder.PARAMS)
    assert np.array_equal(deploykit.run(built, inputs, aot=True).outputs["y"], expected)

    resealed(built, source_digest="")
    for verb in (lambda: deploykit.run(built, inputs), lambda: deploykit.verify(built)):
        with pytest.raises(deploykit.InputError, match=r"state 'h' without regard.*\n.*--params"):
            verb()
    new = deploykit.build(built, params=path, output=tmp_path / "new").bundle
    assert open_bundle(new).manifest.options.state == {"h": "y"}
    assert np.array_equal(deploykit.run(new, inputs).outputs["y"], expected)
