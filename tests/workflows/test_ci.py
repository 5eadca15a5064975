"""deploykit ci, and the fixture for users' own tests."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest
from boards import tool
from helpers import DIGITS, ROOT, model_of, normal, saved, wait_until

import deploykit
from deploykit.device.destinations import read_project
from deploykit.support.processes import Command, started
from deploykit.workflows.matrix.config import read_matrix


def write(path, **fields):
    path.write_text(json.dumps(fields))
    return path


def test_goes_on_past_failures_and_reports_them_as_text(cli, tmp_path):
    saved(model_of("a = Exp(x) b = Neg(a) y = Sqrt(b)", {"x": normal(3)}), tmp_path / "nan.onnx")
    odd = "<b>&\x01"
    models = [
        {"path": "absent.onnx", "name": odd, "profiles": ["armeb"]},
        {"path": "nan.onnx", "profiles": ["host"]},
        {"path": str(DIGITS), "name": "digits", "shapes": {"image": "2x1x8x8"}},
    ]
    write(tmp_path / "deploykit-ci.yaml", models=models, profiles=["armeb", "s390x"])
    outcome = cli("ci", "--junit", "r.xml", "--html", "r.html")
    assert (outcome.status, "2 of 4 cells passed" in outcome.out) == (1, True)
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["4", "1", "1"]
    assert "absent.onnx" in suite.find("testcase/error").text
    page = (tmp_path / "r.html").read_text()
    assert ("&lt;b&gt;&amp;" in page, "<b>" in page, "http" in page) == (True, False, False)
    assert page.count('<td class="passed">') == 2


def test_instruction_counts_repeat_exactly_and_catch_a_slowdown(cli, tmp_path):
    def check(rows, *flags):
        saved(
            model_of("y = MatMul(x, w)", {"x": normal(rows, 64)}, w=normal(64, 64)),
            tmp_path / "m.onnx",
        )
        outcome = cli("ci", config, "--json", *flags)
        return outcome, json.loads(outcome.out)["cells"][0]

    config = write(tmp_path / "c.yaml", models=["m.onnx"], profiles=["armeb"], instructions=True)
    first, cell = check(60)
    assert 60 * 64 * 64 / 4 < cell["instructions"] < 60 * 64 * 64 * 2
    (tmp_path / "base.json").write_text(first.out)
    same, repeated = check(60, "--baseline", "base.json")
    assert (same.status, repeated["instructions"]) == (0, cell["instructions"])
    assert repeated["cycles"] == repeated["baseline_cycles"] == cell["cycles"] > 0
    slower, cell = check(72, "--baseline", "base.json")
    assert (slower.status, cell["status"]) == (1, "slower")


def test_a_model_is_held_to_its_accuracy_and_its_size(cli, tmp_path):
    shutil.copy(DIGITS.with_suffix(".npz"), tmp_path / "d.npz")
    goals = {"min_accuracy": 0.99, "max_flash": "1M", "max_ram": 4096}
    model = {"path": str(DIGITS), "shapes": {"image": "1x1x8x8"}, "dataset": "d.npz", **goals}
    config = write(tmp_path / "c.yaml", models=[model | {"labels": "labels"}], profiles=["host"])
    outcome = cli("ci", config, "--device", "local", "--json", "--html", "r.html")
    (cell,) = json.loads(outcome.out)["cells"]
    assert (outcome.status, cell["status"], cell["accuracy"]) == (1, "failed", 295 / 300)
    assert cell["summary"] == (
        "Its accuracy is 98.33%; the least is 99.00%. "
        f"With --aot it takes {cell['ram_bytes']:,} bytes of RAM; the limit is 4,096."
    )
    assert "accuracy 98.33%" in (tmp_path / "r.html").read_text()


def test_a_qemu_without_plugins_says_so(tmp_path):
    program = tmp_path / "qemu"
    refusal = 'case "$*" in *-plugin*) echo "unknown option" >&2; exit 1;; esac'
    program.write_text(f'#!/bin/sh\n{refusal}\nexec {tool("qemu-armeb")} "$@"\n')
    program.chmod(0o755)
    profile = write(tmp_path / "p.yaml", extends="armeb", emulator="./qemu")
    result = deploykit.verify(DIGITS, profile=profile, instructions=True)
    assert (result.passed, result.instructions) == (True, None)
    assert "no plugin support" in result.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [a.onnx]\nprofiles: [arneb]", "c.yaml:2: unknown profile 'arneb'"),
        (
            "profiles: [armeb]\nmodels:\n- path: a\n  input: b",
            "c.yaml:4: unknown key.*\n.*'inputs'",
        ),
        ("profiles: [armeb]\nmodels: [a, a]", "appears twice"),
        ("models: [a]", "no profiles"),
        ("models:\n- path: a\n  min_accuracy: 0.9", "c.yaml:3: 'min_accuracy' needs 'labels'"),
        ("models:\n- path: a\n  max_ram: lots", "c.yaml:3: max_ram: lots: not a size"),
        ("models:\n- path: a\n  max_latency: 30", "c.yaml:3: max_latency: 30: not a length"),
        ("models: [a]\nmax_latency: ''", "c.yaml:2: 'max_latency' is blank"),
        ("profiles: [armeb]\nmodels: []", "c.yaml:2: models"),
    ],
)
def test_a_faulty_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(deploykit.InputError, match=message):
        deploykit.ci(tmp_path / "c.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_example_files_load_however_they_are_saved(tmp_path, encoding):
    for name in ("big-endian.yaml", "lab.yaml"):
        text = (ROOT / "configs" / name).read_text().replace("\n", "\r\n")
        (tmp_path / name).write_bytes(text.encode(encoding))
    tasks = read_matrix(tmp_path / "big-endian.yaml").tasks
    assert {deploykit.profiles(task.profile)[0].byte_order for task in tasks} == {"big"}
    assert read_project(tmp_path / "lab.yaml").devices["router"].ssh.known_hosts == str(
        tmp_path / "lab_known_hosts"
    )


def test_the_fixture_gives_a_session_for_each_profile(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ndeploykit_profiles = host armeb\n")
    (tmp_path / "test_mine.py").write_text(
        "import numpy as np\n"
        "def test_mine(deploykit_session):\n"
        "    inputs = {'image': np.ones((1, 1, 8, 8), 'f')}\n"
        f"    outputs = deploykit_session.run({str(DIGITS)!r}, inputs)\n"
        "    assert abs(outputs['probabilities'].sum() - 1) < 1e-5\n"
        f"    assert deploykit_session.verify({str(DIGITS)!r}).passed\n"
        f"    with deploykit_session.load({str(DIGITS)!r}) as model:\n"
        "        assert (model.run(inputs)['probabilities'] == outputs['probabilities']).all()\n"
        "    assert deploykit_session.byte_order == 'big'\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-v"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "test_mine[armeb] PASSED" in run.stdout
    assert "assert 'little' == 'big'" in run.stdout


def test_each_option_of_verify_has_a_key(tmp_path):
    model = {"path": "m.onnx", "const": {"k": "k.npy"}, "disable_pass": ["FuseOps"], "threads": 2}
    model |= {"params": "w.npz", "opt_level": 1, "dump": "ir"}
    profiles = [{"profile": "armeb", "name": "left", "device": "ssh://a", "records": "r.json"}]
    (task,) = read_matrix(write(tmp_path / "c.yaml", models=[model], profiles=profiles)).tasks
    assert (task.profile, task.device) == ("left", "ssh://a")
    assert {word.replace(f"{tmp_path}/", "") for word in task.arguments} == {
        *("m.onnx", "--profile=armeb", "--const=k=k.npy", "--disable-pass=FuseOps", "--threads=2"),
        *("--params=w.npz", "--records=r.json", "--opt-level=1", "--dump=ir/left"),
    }


def test_a_cell_on_a_board_is_held_to_its_latency(cli, board, tmp_path):
    saved(model_of("y = MatMul(x, w)", {"x": normal(9, 64)}, w=normal(64, 64)), tmp_path / "m.onnx")
    profiles = [{"profile": "host", "device": board.address}]
    config = write(tmp_path / "c.yaml", models=["m.onnx"], profiles=profiles, latency=True)
    first = json.loads(cli("ci", config, "--json", *board.flags[2:]).out)
    (cell,) = first["cells"]
    assert (cell["status"], cell["device"], cell["latency_ms"] > 0) == (
        "passed",
        board.address,
        True,
    )
    # A baseline that no machine reaches, so that the verdict does not hang on a time.
    cell["bench"]["latency_ms"] = dict.fromkeys(cell["bench"]["latency_ms"], 1e-9)
    write(tmp_path / "base.json", **first)
    outcome = cli("ci", config, "--baseline=base.json", *board.flags[2:])
    assert (outcome.status, "slower" in outcome.out) == (1, True)


def test_a_pool_of_three_survives_the_loss_of_a_busy_device(tmp_path):
    for name in "ab":
        saved(model_of("y = Exp(x)", {"x": normal(3)}), tmp_path / f"{name}.onnx")
    config = write(tmp_path / "c.yaml", models=["a.onnx", "b.onnx"], profiles=["armeb"])
    agent = deploykit.build(profile="armeb").agent
    with (
        deploykit.tracker(port=0) as tracker,
        ExitStack() as stack,
        ThreadPoolExecutor() as threads,
    ):
        words = ["qemu-armeb", agent, "--tracker", tracker.address, "--key", "k"]
        pids = [stack.enter_context(started(Command("", words))).process.pid for _ in range(3)]
        wait_until(
            lambda: [d.free for d in deploykit.devices(tracker=tracker.address).devices] == [3]
        )
        running = threads.submit(deploykit.ci, config, device=f"tracker://{tracker.address}/k")

        def serving():
            return [p for p in pids if Path(f"/proc/{p}/task/{p}/children").read_text()]

        # Held still, the first session shows that the other cell does not wait for it.
        (victim, *_) = wait_until(serving, 300)
        os.killpg(victim, signal.SIGSTOP)
        wait_until(lambda: len(serving()) == 2, 300)
        os.killpg(victim, signal.SIGKILL)
        result = running.result()
    assert result.passed, result
    assert sum("lost its device" in note for cell in result.cells for note in cell.notes) == 1
