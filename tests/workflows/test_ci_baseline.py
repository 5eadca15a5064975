"""A baseline holds every cell to every figure. Nothing passes because something is missing."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from boards import tool
from helpers import model_of, normal, saved

import deploykit
from deploykit.device.destinations import read_project
from deploykit.profile.lookup import load_profile
from deploykit.workflows.matrix.baseline import read_baseline
from deploykit.workflows.matrix.config import read_matrix
from deploykit.workflows.results.bench import BenchResult, Latency
from deploykit.workflows.results.ci import Cell
from deploykit.workflows.timing import baselines


def write(path, **fields):
    path.write_text(json.dumps(fields))
    return path


def test_a_fall_of_accuracy_and_a_model_that_is_gone(cli, tmp_path):
    x = normal(20, 1, 3)
    np.savez(tmp_path / "d.npz", x=x, labels=x[:, 0].argmax(axis=1))
    # It cannot tell positive numbers apart.
    saved(model_of("n = Neg(x) r = Relu(n) y = Neg(r)", {"x": x[0]}), tmp_path / "m.onnx")
    model = {"path": "m.onnx", "dataset": "d.npz", "labels": "labels"}
    write(tmp_path / "deploykit-ci.yaml", models=[model], profiles=["host"], baseline="b.json")
    cells = [asdict(Cell(name, "host", "passed", "", 0, accuracy=1)) for name in ("m", "gone")]
    write(tmp_path / "b.json", format_version=1, cells=cells)
    outcome = cli("ci", "--json")
    worse, gone = json.loads(outcome.out)["cells"]
    assert (outcome.status, worse["status"], gone["status"]) == (1, "failed", "missing")
    assert "the baseline's 100.00%" in worse["summary"]


@pytest.fixture
def counts(monkeypatch):
    """Stands in for running the cells, which take their counts from here by model."""

    def run_all(jobs, *_):
        found["jobs"] = jobs
        return [replace(job.cell, instructions=found[job.cell.model]) for job in jobs]

    found = {}
    monkeypatch.setattr("deploykit.workflows.ci.run_all", run_all)
    return found


def test_a_model_joins_a_baseline_only_when_asked(cli, tmp_path, counts):
    def ci(*flags, **models):
        counts.update(models)
        write(tmp_path / "c.yaml", models=list(models), profiles=["armeb"], instructions=True)
        return cli("ci", "c.yaml", "--baseline=b.json", *flags).status

    assert ci(a=100) == 2
    assert (ci("--update-baseline", a=100), ci(a=100)) == (0, 0)
    assert ci(renamed=350) == 1
    assert (ci("--update-baseline", a=200, b=5), ci(a=100, b=5)) == (1, 1)
    assert (ci("--update-baseline", a=100, b=5), ci(a=100, b=5), ci(a=100, b=6)) == (0, 0, 1)


@pytest.mark.parametrize(("flags", "passed_on"), [([], "5.0"), (["--timeout=600"], "600.0")])
def test_the_timeout_that_is_given_reaches_the_checks(cli, tmp_path, counts, flags, passed_on):
    counts["m"] = 1
    cli("ci", write(tmp_path / "c.yaml", models=["m"], profiles=["host"], timeout=5), *flags)
    assert f"--timeout={passed_on}" in counts["jobs"][0].checks[0].words


CELL = Cell("m", "armeb", "passed", "", 0, instructions=1000, accuracy=0.97)


@pytest.fixture
def against(tmp_path):
    config = write(tmp_path / "c.yaml", models=["m.onnx"], profiles=["armeb"], instructions=True)
    matrix = read_matrix(config)

    def judge(cell, *earlier, is_updated=False):
        path = write(tmp_path / "b.json", format_version=1, cells=list(map(asdict, earlier)))
        baseline = read_baseline(path, is_updated)
        return baseline, baseline.judged(cell, matrix.tasks[0], matrix)

    return judge


@pytest.mark.parametrize(
    ("now", "before", "status", "phrase"),
    [
        ({"accuracy": 0.965, "instructions": 1020}, {}, "passed", ""),
        ({"accuracy": 0.96}, {}, "failed", "a drop of 0.5 points"),
        ({"accuracy": 0.0}, {}, "failed", "Its accuracy is 0.00%"),
        ({"instructions": 1021}, {}, "slower", "2.1% more instructions"),
        ({"instructions": 3500, "accuracy": 0.66}, {}, "failed", "points. It executes 250.0% more"),
        ({"cycles": 2041}, {"cycles": 2000}, "slower", "more estimated cycles"),
        ({"cycles": 2040, "instructions": 3000}, {"cycles": 2000}, "passed", ""),
        ({"cycles": 9000}, {}, "passed", ""),
        ({"cycles": 9000, "instructions": 1021}, {}, "slower", "2.1% more instructions"),
        ({}, {"cycles": 2000}, "failed", "estimate of cycles, which was not measured"),
        ({}, {"model": "other"}, "failed", "does not have this cell"),
        ({}, {"instructions": None}, "failed", "has no instruction count"),
        ({}, {"accuracy": None}, "failed", "has no accuracy"),
        ({"bench": {"a": 1}}, {}, "failed", "has no latency"),
        ({}, {"bench": {"a": 1}}, "failed", "latency, which was not measured"),
        ({"accuracy": None}, {}, "failed", "accuracy, which was not measured"),
        ({"instructions": None}, {}, "failed", "could not be counted"),
        ({"instructions": None}, {"instructions": None}, "failed", "could not be counted"),
    ],
)
def test_a_cell_against_its_baseline(against, now, before, status, phrase):
    _, cell = against(replace(CELL, **now), replace(CELL, **before))
    assert (cell.status, phrase in cell.summary) == (status, True), cell.summary


def test_an_update_adds_and_drops_cells_and_keeps_the_figures_that_it_has(against):
    now = replace(CELL, instructions=1015)
    earlier = replace(CELL, accuracy=None), replace(CELL, model="gone")
    baseline, cell = against(now, *earlier, is_updated=True)
    assert (cell.status, baseline.missing_from([cell])) == ("passed", [])
    baseline.update([cell, replace(now, model="new")])
    cells = read_baseline(baseline.path, is_updated=False).cells.values()
    figures = [(each.model, each.instructions, each.accuracy) for each in cells]
    assert figures == [("m", 1000, 0.97), ("new", 1015, 0.97)]
    assert against(replace(CELL, accuracy=0.5), CELL, is_updated=True)[1].status == "failed"


@pytest.mark.parametrize(
    "earlier",
    [
        [],
        [CELL, CELL],
        [replace(CELL, accuracy=float("nan"))],
        [replace(CELL, instructions=0)],
        [replace(CELL, instructions=None, accuracy=None)],
    ],
)
def test_a_baseline_that_could_hold_nothing_is_refused(against, earlier):
    with pytest.raises(deploykit.InputError, match=r"b\.json"):
        against(CELL, *earlier)


RESULT = BenchResult("armeb", "qemu", True, 1, (), Latency(1, 1, 1, 1), 9, 1, instructions=100)


def test_bench_pairs_every_result_with_its_own(tmp_path):
    a, b, renamed = (replace(RESULT, source=name) for name in ("a.onnx", "./b.onnx", "c.onnx"))
    table = baselines.Baseline(tmp_path, [a, b], sources=2, devices=1)
    assert table.counterpart(replace(b, source="b.onnx")) is b
    with pytest.raises(deploykit.InputError, match=r"no result for c\.onnx"):
        table.counterpart(renamed)
    with pytest.raises(deploykit.InputError, match=r"b\.onnx.*was not measured"):
        table.check_all_measured([a])
    single = baselines.Baseline(tmp_path, [a], sources=1, devices=1)
    assert single.counterpart(renamed) is a
    for baseline, result in (
        (replace(single, sources=2), renamed),
        (replace(single, devices=2), replace(a, device="other")),
        (single, replace(a, profile="mips")),
        (replace(single, results=[replace(a, instructions=None)]), a),
    ):
        with pytest.raises(deploykit.InputError, match="it has no"):
            baseline.counterpart(result)


def test_bench_fails_where_it_cannot_count(digits_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("deploykit.workflows.timing.sampling.SECONDS_TO_SPEND", 0.1)
    baseline = write(tmp_path / "b.json", **asdict(deploykit.bench(digits_bundle)))
    refusal = 'case "$*" in *-plugin*) echo "unknown option" >&2; exit 1;; esac'
    (tmp_path / "qemu-armeb").write_text(f'#!/bin/sh\n{refusal}\nexec {tool("qemu-armeb")} "$@"\n')
    (tmp_path / "qemu-armeb").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(deploykit.ToolError, match=r"none could be taken here\n.*plugin"):
        deploykit.bench(digits_bundle, baseline=baseline)


def test_a_table_of_labels_lies_beside_the_ci_file(tmp_path):
    model = {"path": "m.onnx", "dataset": "samples", "labels": "labels.csv"}
    (task,) = read_matrix(write(tmp_path / "c.yaml", models=[model], profiles=["host"])).tasks
    assert f"--labels={tmp_path / 'labels.csv'}" in task.evaluation


CI = "profiles: [armeb]\nmodels:\n- path: m.onnx\n"


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_matrix, f"{CI}  min_accuracy:\n", "4: 'min_accuracy' is blank"),
        (read_matrix, f"{CI}  max_ram: ''\n", "4: 'max_ram' is blank"),
        (read_matrix, f"{CI}  labels: null\n", "4: 'labels' is null"),
        (read_matrix, f"{CI}  min_accuracy: off\n", "4: .*should be a number"),
        (read_matrix, f"{CI}  profiles: []\n", "4: models.0.profiles"),
        (read_matrix, f"{CI}  profiles: [{{profile: mips, device: }}]\n", "4: 'device' is blank"),
        (read_matrix, f"{CI}  const: {{a: a.npy}}\n  constants: {{b: b.npy}}\n", "4: .*'.*const'"),
        (read_matrix, f"{CI}  atol: 1\n  atol: 2\n", "5: duplicate key 'atol'"),
        (read_matrix, f"{CI}-\n", "4: item 2 of 'models' is blank"),
        (read_matrix, f"{CI}baseline: ' '\n", "4: 'baseline' is blank"),
        (read_project, "devices:\n  pi:\n    address: local\n    known_hosts:\n", "4: .* is blank"),
        (read_project, "devices:\n  pi: {address: local, profile: ~}\n", "2: 'profile' is null"),
        (read_project, "devices:\n  pi: local\n  Pi: qemu\n", "3: 'Pi' and 'pi' are one name"),
        (load_profile, "extends:\xa0armeb\ncpu: a\n", "2: .*\n.*no-break spaces"),
        (load_profile, "extends: armeb\ncpu:\n", "2: 'cpu' is blank"),
        (load_profile, "extends: jetson-orin\ngpu:\n", "2: 'gpu' is blank"),
    ],
)
def test_no_key_is_lost(tmp_path, read, text, message):
    (tmp_path / "f.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(deploykit.InputError, match=f"f.yaml:{message}"):
        read(tmp_path / "f.yaml")
