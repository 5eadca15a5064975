"""Several devices switch together or not at all, and the report says what each one has."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import model_of, normal, processes_marked, saved

import deploykit
from deploykit.device.rpc import RpcClient


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """The first two differ only inside."""
    place, x = tmp_path_factory.mktemp("bundles"), {"x": normal(1, 4)}
    models = {op: model_of(f"y = {op}(x)", x) for op in ("Neg", "Abs")}
    models["wider"] = model_of("y = Neg(x)", {"x": normal(1, 5)})
    return [
        deploykit.build(
            saved(m, place / f"{name}.onnx"), profile="host", output=place / name
        ).bundle
        for name, m in models.items()
    ]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The devices a and b, each a shell in a folder of that name, and a group of both."""
    devices = {}
    for name in "ab":
        (home := tmp_path / name).mkdir()
        shell = f"exec:env -C {home} HOME={home} MARK={home} TMPDIR={tmp_path} sh"
        devices[name] = {"address": shell, "profile": "host"}
    project = {"devices": devices, "groups": {"Lab": ["a", "b"]}}
    (tmp_path / "deploykit.yaml").write_text(json.dumps(project))
    monkeypatch.chdir(tmp_path)
    return lambda: [(tmp_path / name / "app/current").readlink().name for name in "ab"]


def currents(table):
    return [result.current for result in table.results]


def test_none_switches_unless_all_can(cli, bundles, lab, tmp_path):
    both = ["--to=app", "--device=lab"]
    assert cli("deploy", bundles[0], *both).status == 0
    first = lab()[0]
    assert lab() == [first, first]
    wider = deploykit.deploy(bundles[2], to="app", device="a", change_interface=True).current
    outcome = cli("deploy", bundles[1], "--device=exec:false", *both, "--json")
    lost, refused, ready = results = json.loads(outcome.out)["results"]
    assert (outcome.status, [r["error_status"] for r in results]) == (3, [3, 2, None])
    assert "Nothing was changed" in lost["summary"]
    assert [r["is_held_back"] for r in results] == [False, False, True]
    assert [refused["current"], ready["current"]] == lab() == [wider, first]
    assert [path.name for path in (tmp_path / "b/app/releases").iterdir()] == [first]
    outcome = cli("deploy", "--rollback", "--change-interface", *both)
    assert (outcome.status, "No device was switched" in outcome.out) == (2, True)
    assert lab() == [wider, first]
    assert "is a group" in cli("bench", bundles[0], "--device=lab").err


def test_status_labels_and_a_rollback_that_can_be_repeated(cli, bundles, lab):
    def deploy(bundle=None, **options):
        return deploykit.deploy(bundle, to="app", devices=["lab", "a"], **options)

    assert currents(deploy(status=True)) == [None, None]
    deploykit.deploy(bundles[1], to="app", device="b")
    old = currents(deploy(bundles[0], label="v1 <'é'>"))
    new = currents(deploy(bundles[1], label="v2"))
    assert old[0] != old[1]
    details = deploy(status=True).results[0].details
    assert [(d.model, d.label) for d in details] == [("Neg.onnx", "v1 <'é'>"), ("Abs.onnx", "v2")]
    assert details[0].date.startswith(time.strftime("%Y-", time.gmtime()))
    assert (
        f"{new[1]} (current)  Abs.onnx" in cli("deploy", "--status", "--to=app", "--device=b").out
    )
    for wanted in ("v1 <'é'>", "v1 <'é'>", old[0].partition("-")[2]):
        assert currents(deploy(rollback=True, release=wanted)) == old == lab()
    # Only one of them has that number.
    assert "no release" in deploy(rollback=True, release=new[0]).results[1].summary
    assert lab() == old
    assert currents(deploy(rollback=True, release="v2")) == new


def test_a_program_ships_and_is_restarted_or_the_switch_is_undone(bundles, board, tmp_path):
    root, program = tmp_path / "my app; $(x)", tmp_path / "app"

    def deploy(bundle, text, mode=0o755):
        program.write_text(f"#!/bin/sh\n{text}\n")
        program.chmod(mode)
        reaching = {"device": board.address, "ssh": board.ssh}
        return deploykit.deploy(
            bundle, to=root, with_files=[program], then="current/app", **reaching
        )

    serve = "(while [ ! -e stop ]; do sleep 0.1; done; : > stopped) & echo good >> started"
    first = deploy(bundles[0], serve)
    assert (first.passed, "app" in first.sent) == (True, True)
    # It has outlived the session.
    (root / "stop").touch()
    subprocess.run(["sh", "-c", "until [ -e stopped ]; do sleep 0.1; done"], cwd=root, timeout=60)
    for text, mode, said in (("echo no; exit 7", 0o755, "7: no"), (serve, 0o644, "status 126")):
        failed = deploy(bundles[1], text, mode)
        assert (failed.passed, failed.current) == (False, first.current)
        assert said in failed.summary
    assert (root / "started").read_text() == "good\n" * 3


def test_what_cannot_be_shipped_is_refused(bundles, digits_bundle, cli, tmp_path):
    (tmp_path / "run").write_text("x")
    for words, said in (
        ([bundles[0], "--with=run"], "has a 'run' already"),
        ([bundles[0], "--with=."], "not a regular file"),
        ([digits_bundle, "--with", sys.executable], "built for x86-64"),
        ([bundles[0], "--label=two\nlines"], "one line"),
        ([bundles[0], "--release=x"], "goes with --rollback"),
        (["--status", "--then=reboot"], "changes nothing"),
    ):
        outcome = cli("deploy", *words, "--to=app", "--device=qemu")
        assert (outcome.status, said in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "app").exists()


def test_one_device_is_cut_off_at_each_step(bundles, lab, tmp_path, monkeypatch):
    def deploy(bundle):
        command = "readlink current > restarted"
        return deploykit.deploy(bundle, to="app", devices=["lab"], aot=True, keep=0, then=command)

    old, real, seen = currents(deploy(bundles[0]))[0], RpcClient._send, set()
    start = shutil.copytree(tmp_path / "a/app", tmp_path / "start", symlinks=True)
    for step in itertools.count(step=int(os.environ.get("DEPLOYKIT_TEST_STRIDE", 7))):
        for name in "ab":
            shutil.rmtree(tmp_path / name / "app")
            shutil.copytree(start, tmp_path / name / "app", symlinks=True)
        numbers = itertools.count()

        def send(self, code, body, *rest, numbers=numbers, step=step):
            if self._link.peer == "b" and b"app" in body and next(numbers) == step:
                for pid in processes_marked(str(tmp_path / "b")):
                    os.kill(pid, signal.SIGKILL)
            real(self, code, body, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(RpcClient, "_send", send)
            table = deploy(bundles[1])
        if table.passed:
            break
        seen.add(tuple(name != old for name in lab()))
        for name, result, current in zip("ab", table.results, lab(), strict=True):
            subprocess.run([tmp_path / name / "app/current/run", "test"], check=True)
            assert result.current in (None, current)
            assert current in result.summary or "Nothing was changed" in result.summary
        assert deploy(bundles[1]).passed
        assert lab()[0] == (tmp_path / "a/app/restarted").read_text().split("/")[1].strip() != old
        assert lab()[1] == (tmp_path / "b/app/restarted").read_text().split("/")[1].strip() != old
    assert {(False, False), (True, True)} <= seen <= {(False, False), (True, False), (True, True)}
