"""Bad input exits 2, names the file or name and the cause, and leaves nothing half-written."""

import json
import shutil

import numpy as np
import onnx
import pytest
from helpers import DIGITS, model_of, normal, saved

import deploykit

IMAGE = normal(1, 1, 8, 8)


def assert_refused(outcome, *phrases, status=2):
    assert outcome.status == status, outcome.err
    for phrase in phrases:
        assert str(phrase) in outcome.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DIGITS.read_bytes()[:5000], "truncated"),
        (DIGITS.read_bytes()[:-6], "truncated"),
        (b"", "empty"),
        (b"<!DOCTYPE html><html>Sign in</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
    ids=["cut", "cut between fields", "empty", "web page", "LFS pointer"],
)
def test_a_file_that_is_not_a_model(cli, tmp_path, content, cause):
    (tmp_path / "net.onnx").write_bytes(content)
    assert_refused(cli("build", "-p", "armeb", "net.onnx", "-o", "out"), "net.onnx", cause)
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]


def test_missing_and_truncated_external_data(cli, tmp_path):
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    onnx.save(onnx.load(DIGITS), tmp_path / "net.onnx", **options)
    assert cli("verify", "net.onnx", "-p", "host").status == 0
    (tmp_path / "net.data").write_bytes(bytes(100))
    assert_refused(cli("verify", "net.onnx", "-p", "host"), "net.data", "truncated")
    (tmp_path / "net.data").unlink()
    assert_refused(cli("verify", "net.onnx", "-p", "host"), "net.data", "missing")


def test_unsupported_operators_are_all_listed(cli, tmp_path):
    body = "[first] a = vendor.Relu(x) b = ImageDecoder(a) c = vendor.Twist(b) y = vendor.Twist(c)"
    saved(model_of(body, {"x": normal(2, 2)}), tmp_path / "net.onnx")
    outcome = cli("build", "-p", "host", "net.onnx")
    assert_refused(
        outcome, "vendor.Relu: node 'first'", "ImageDecoder", "vendor.Twist", "and 1 more"
    )


def test_a_node_that_cannot_compile_is_named(cli, tmp_path):
    model = model_of("[bad] y = MatMul(x, w)", {"x": normal(2, 3)}, w=normal(4, 5))
    outcome = cli("build", "-p", "host", saved(model, tmp_path / "net.onnx"))
    assert_refused(outcome, "node 'bad' (MatMul)")
    assert "Warning" not in outcome.err


@pytest.mark.parametrize(
    ("arrays", "phrases"),
    [
        ({"imgae": IMAGE}, ["no input 'imgae'", "Did you mean 'image'?"]),
        ({"image": IMAGE[0]}, ["'image' has shape [1, 8, 8]", "[batch, 1, 8, 8]"]),
        ({"image": IMAGE.astype(np.float64)}, ["dtype float64", "takes float32"]),
        ({"image": np.array([{}], object)}, ["not plain arrays"]),
        ({}, ["no value for input 'image'"]),
    ],
)
def test_wrong_inputs(cli, tmp_path, digits_bundle, arrays, phrases):
    np.savez(tmp_path / "in.npz", **arrays)
    outcome = cli("run", digits_bundle, "--inputs", "in.npz", "--outputs", "out.npz")
    assert_refused(outcome, "in.npz", *phrases)
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--profile", "arneb"], "Did you mean 'armeb'?"),
        (["--profile", "host", "--device", "qmeu"], "Did you mean 'qemu'?"),
        (["--profile", "armeb", "--device", "local"], "cannot run on device local"),
        (["--profile", "host", "--shape", "img=1x1x8x8"], "Did you mean 'image'?"),
        (["--profile", "host", "--shape", "image=1x1x9x8"], "takes [batch, 1, 8, 8]"),
        (["--profile", "host", "--shape", "image"], "not a shape"),
        (["--profile", "host", "--atol", "nan"], "--atol"),
        (["--profile", "host", "--threads", "0"], "--threads"),
        (["--profile", "host", "--timeout", "-1"], "--timeout"),
        (["--profile", "armeb", "--tracker", "nowhere"], "HOST:PORT"),
        ([], "--profile"),
    ],
)
def test_wrong_options(cli, arguments, phrase):
    assert_refused(cli("verify", DIGITS, *arguments), phrase)


@pytest.mark.parametrize(
    "name", ["manifest.json", "model.so", "model.params", "test/outputs.params", "host/graph.onnx"]
)
@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted"])
def test_a_damaged_bundle(cli, tmp_path, digits_bundle, name, damage):
    path = shutil.copytree(digits_bundle, tmp_path / "copy") / name
    content = bytearray(path.read_bytes())
    # The end of a library is not loaded, and so may be stripped.
    marks = {"manifest.json": b"batch", "model.so": b"main"}
    content[content.rindex(marks[name]) if name in marks else -9] ^= 1
    path.write_bytes(content if damage == "flipped" else content[: len(content) // 2])
    if damage == "deleted":
        path.unlink()
    assert_refused(cli("verify", "copy"), name)


def test_a_bundle_for_another_target(cli, tmp_path, digits_bundle):
    assert_refused(cli("verify", digits_bundle, "-p", "host"), "bundle is for armeb", "not host")
    other = deploykit.build(DIGITS, profile="host", output=tmp_path / "other").bundle
    shutil.copy(digits_bundle / "model.so", other)
    assert_refused(cli("verify", other), "32-bit big-endian arm", "the bundle is for host")


def test_a_bundle_from_a_later_release(cli, tmp_path, digits_bundle):
    manifest = shutil.copytree(digits_bundle, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    assert_refused(cli("verify", "copy"), "format 99", "Upgrade deploykit")


def test_build_replaces_a_bundle_but_nobody_s_files(cli, tmp_path):
    for _ in range(2):
        assert cli("build", "-p", "host", DIGITS, "-o", "out").status == 0
    (tmp_path / "out/notes.txt").write_text("mine")
    assert_refused(cli("build", "-p", "host", DIGITS, "-o", "out"), "would delete 'notes.txt'")
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def test_a_missing_qemu_says_how_to_install_it(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = cli("verify", DIGITS, "-p", "armeb", "--json")
    assert_refused(outcome, "qemu-armeb", "apt-get install qemu-user", status=3)
    assert json.loads(outcome.out)["status"] == 3
    assert cli("doctor", "-p", "armeb").status == 3
