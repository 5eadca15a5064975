"""What --aot compiles is compiled once and kept, and exporting again loses nothing."""

import json
import os
import secrets
import stat
from pathlib import Path

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler import driver
from deploykit.compiler.backends import vm_library
from deploykit.compiler.backends.aot import codegen
from deploykit.package import aot, runners
from deploykit.workflows import build

X = {"x": normal(2, 4)}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """With a name of its own inside, so that nothing is kept for it yet."""
    monkeypatch.chdir(tmp_path)
    body = f"[n{secrets.token_hex(8)}] y = MatMul(x, w)"
    return saved(model_of(body, X, w=normal(4, 3)), tmp_path / "m.onnx")


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Gives the compiler's steps since it was last called. They run in forked processes."""
    log = tmp_path / "steps"
    log.touch()

    def note(module, name, describe):
        real = getattr(module, name)

        def noting(*arguments, **keywords):
            with log.open("a") as file:
                print(describe(keywords), file=file)
            return real(*arguments, **keywords)

        monkeypatch.setattr(module, name, noting)

    def taken():
        words = log.read_text().split()
        log.write_text("")
        return words

    note(driver, "lower", lambda _: "lower")
    note(driver, "write_vm_libraries", lambda given: "model.so" if given["library"] else "")
    note(aot, "write_sealed_archive", lambda _: "archive")
    note(runners, "link_runner", lambda _: "runner")
    return taken


def test_aot_lowers_a_model_once_and_links_no_library_for_the_vm(model, steps):
    assert deploykit.verify(model, profile="host", aot=True).passed
    assert steps() == ["lower", "archive", "runner"]


def test_export_copies_the_library_that_verify_ran(model, steps, monkeypatch):
    monkeypatch.setattr(build, "build_agent", None)
    bundle = deploykit.build(model, profile="host", output="bundle").bundle
    assert steps() == ["lower", "model.so"]
    assert deploykit.verify(bundle, aot=True).passed
    assert steps() == ["lower", "archive", "runner"]
    deploykit.export(bundle, output="out", aot=True)
    before = deploykit.run(bundle, X, aot=True).outputs["y"]
    assert steps() == []
    deploykit.export(bundle, output="named", aot=True, name="other")
    assert steps() == ["archive"]
    np.savez("doubled.npz", w=2 * normal(4, 3))
    after = deploykit.run(bundle, X, aot=True, params="doubled.npz").outputs["y"]
    assert steps() == ["archive", "runner"]
    np.testing.assert_array_equal(after, 2 * before)


def test_code_is_generated_again_only_for_other_kernels(tmp_path, monkeypatch):
    def verifies(slope, weights):
        model = model_of(f"h = MatMul(x, w) y = LeakyRelu<alpha={slope}>(h)", X, w=weights)
        return deploykit.verify(saved(model, tmp_path / "m.onnx"), profile="armeb").passed

    def refuse(*_, **__):
        raise deploykit.InputError("it generated code")

    slope = np.float32(0.25 + secrets.randbelow(10**6) / 10**7)
    assert verifies(slope, normal(4, 3))
    monkeypatch.setattr(codegen, "_module_of", refuse)
    monkeypatch.setattr(vm_library, "link_library", refuse)
    assert verifies(slope, normal(4, 3, seed=1))
    with pytest.raises(deploykit.InputError, match="it generated code"):
        verifies(-slope, normal(4, 3))


def test_exporting_again_discards_no_edit(host_bundle, tmp_path, monkeypatch):
    def export(rows):
        return deploykit.export(
            host_bundle, output=".", aot=True, max_shapes={"image": (rows, 1, 8, 8)}
        )

    tmp_path.chmod(0o750)
    monkeypatch.chdir(tmp_path)
    header = export(1).header
    edited = [Path("example/example.c"), Path("toolchain.cmake")]
    for path in edited:
        path.write_text("mine")
    first = header.read_text()
    for _ in range(2):
        assert "example/example.c, toolchain.cmake" in export(2).notes[0]
        assert [path.read_text() for path in edited] == ["mine", "mine"]
    assert header.read_text() != first
    assert (Path.cwd(), stat.S_IMODE(tmp_path.stat().st_mode)) == (tmp_path, 0o750)

    header.write_text("mine")
    library = Path("lib/libdigits_model.a").read_bytes()
    with pytest.raises(deploykit.InputError, match="your changes to 'include/digits_model"):
        export(1)
    assert (header.read_text(), Path("lib/libdigits_model.a").read_bytes()) == ("mine", library)

    # An export of 2eec8de lists only names.
    listing = Path(".deploykit-export")
    listing.write_text(json.dumps(list(json.loads(listing.read_text()))))
    os.utime(header, (0, listing.stat().st_mtime + 1))
    with pytest.raises(deploykit.InputError, match="your changes"):
        export(1)
    os.utime(header, (0, 0))
    export(1), export(1)
    assert (header.read_text(), edited[0].read_text()) == (first, "mine")
    (kept,) = Path(".deploykit-replaced").glob("*/include/digits_model.h")
    assert kept.read_text() == "mine"
