"""tune, on armeb, where costs are estimated and not timed."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack

import pytest
from boards import tool
from helpers import COMMAND, model_of, normal, saved, service, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st

import deploykit
from deploykit.compiler.kernels.epilogue import Epilogue
from deploykit.compiler.kernels.gemm.schedule import GemmLoops
from deploykit.compiler.pipeline import lower
from deploykit.compiler.tuning.choices import VALUES
from deploykit.compiler.tuning.records import (
    SiteRecord,
    Trial,
    new_records,
    read_records,
    write_records,
)
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile
from deploykit.workflows.tuning import campaign, finals, trials
from deploykit.workflows.tuning.search import candidates
from deploykit.workflows.tuning.tasks import Task

BODY = """
    [wide] a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a)
    [deep] c = Conv<group=14, pads=[1,1,1,1]>(b, d) [point] e = Conv(c, p) y = GlobalAveragePool(e)
"""
WEIGHTS = {"w": normal(14, 16, 3, 3) / 9, "d": normal(14, 1, 3, 3), "p": normal(70, 14, 1, 1)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("tune") / "model.onnx"
    return saved(model_of(BODY, {"x": normal(1, 16, 9, 11)}, **WEIGHTS), path)


@pytest.fixture
def rounds(monkeypatch):
    """Ends the search after so many rounds, whatever the clock says. Hooks run before theirs."""
    real = trials.Trials.run_round

    def limit(count, hooks=()):
        numbers = iter(range(count))

        def run_round(self, size):
            if (number := next(numbers, None)) is None:
                return False
            dict(hooks).get(number, lambda: None)()
            return real(self, 4)

        monkeypatch.setattr(trials.Trials, "run_round", run_round)

    return limit


def tried(records):
    sites = json.loads(records.read_text())["sites"]
    return [(key, str(trial["choices"])) for key, site in sites.items() for trial in site["trials"]]


def test_tuning_lowers_the_count_and_the_build_stays_right(model, tmp_path, rounds, cli):
    rounds(5)
    records = tmp_path / "ré cords.json"
    result = deploykit.tune(model, profile="armeb", records=records)
    assert (result.unit, result.trials, result.failed_trials) == ("cycles", 20, 0)
    assert result.layers[0].nodes == ("wide",)
    assert not any("prefetch" in choices for _, choices in tried(records))
    assert result.layers[0].trials > 2 * result.layers[-1].trials
    assert "estimated cycles" in result.notes[0]
    assert result.tuned < 0.99 * result.default
    records.write_text(records.read_text(), "utf-8-sig", newline="\r\n")
    outcome = cli("build", model, "--profile=armeb", "--records", records, "-o", "tuned")
    assert "Of 3 layers that can be tuned, the records improve" in outcome.out
    verified = deploykit.verify("tuned", instructions=True)
    assert verified.passed
    assert verified.cycles == pytest.approx(result.tuned, rel=0.01)
    assert "tuned" in {kernel.origin for kernel in deploykit.bench("tuned").kernels}
    refused = cli("build", model, "--profile=s390x", "--records", records)
    assert (refused.status, "the records are for armeb" in refused.err) == (2, True)


def test_a_pool_of_two_with_one_killed_midway(model, tmp_path, rounds):
    with ExitStack() as stack:
        address = stack.enter_context(deploykit.tracker(port=0)).address
        flags = ["serve", "--profile=armeb", "--tracker", address, "--key=k"]
        servers = [stack.enter_context(service(*flags)) for _ in range(2)]
        wait_until(lambda: [d.free for d in deploykit.devices(tracker=address).devices] == [2])
        rounds(3, [(1, lambda: os.killpg(servers[0].pid, signal.SIGKILL))])
        device = f"tracker://{address}/k"
        # Records that were begun in instructions go on in those.
        write_records(tmp_path / "r", new_records(load_profile("armeb"), 1, "instructions"))
        result = deploykit.tune(model, profile="armeb", records=tmp_path / "r", device=device)
        assert (result.devices, result.trials, result.failed_trials) == (2, 12, 0)
        assert (result.unit, "1 session(s) ended midway" in result.notes[1]) == (
            "instructions",
            True,
        )
        assert deploykit.bench(model, profile="armeb", device=device).instructions


@pytest.mark.parametrize("target", ["host", "armeb"])
def test_over_ssh(model, tmp_path, rounds, board, target, monkeypatch):
    rounds(1)
    monkeypatch.setattr(campaign, "_MOST_FINAL_SECONDS", 0.2)
    launcher = [tool("qemu-armeb")] * (target == "armeb")
    project = {"devices": {"lab": {"address": board.address, "launcher": launcher}}}
    (tmp_path / "project.yaml").write_text(json.dumps(project))
    monkeypatch.setenv("DEPLOYKIT_PROJECT", str(tmp_path / "project.yaml"))
    options = {"profile": target, "device": "lab", "ssh": board.ssh}
    result = deploykit.tune(model, records=tmp_path / "r", **options)
    assert (result.trials, result.failed_trials) == (4, 0)
    assert result.tuned <= result.default
    assert result.unit == ("cycles" if launcher else "ms")
    assert deploykit.bench(model, records=tmp_path / "r", **options).emulated == bool(launcher)


def test_ctrl_c_loses_nothing_and_the_next_run_resumes(model, tmp_path, rounds):
    records = tmp_path / "r.json"
    with subprocess.Popen(
        [*COMMAND, "tune", model, "--profile=armeb", "--records", records]
    ) as run:
        wait_until(lambda: records.exists() and tried(records))
        run.send_signal(signal.SIGINT)
    before, bundle = tried(records), tmp_path / "bundle"
    assert (
        "cut short"
        in deploykit.build(model, profile="armeb", records=records, output=bundle).notes[1]
    )
    rounds(1)
    deploykit.tune(model, profile="armeb", records=records)
    after = tried(records)
    assert (run.returncode, len(set(after))) == (130, len(before) + 4)
    assert set(before) < set(after)


def test_fast_but_wrong_candidates_are_never_kept(model, tmp_path, rounds, monkeypatch):
    class Halving(Epilogue):
        def store(self, accumulator, index):
            return super().store(accumulator * 0.5, index)

    def build(self, epilogue, real=GemmLoops.build):
        is_default = self.parameters == type(self.parameters)()
        return real(self, epilogue if is_default else Halving(**vars(epilogue)))

    def without_winograd(task, history, count):
        """A change of method alone leaves the parameters, and so the planted fault, as they are."""
        return [c for c in candidates(task, history, count + 1) if "winograd" not in c]

    monkeypatch.setattr(GemmLoops, "build", build)
    monkeypatch.setattr(trials, "candidates", without_winograd)
    rounds(1)
    with pytest.raises(deploykit.DeviceError, match=r"all 4 trials failed.*other values"):
        deploykit.tune(model, profile="armeb", records=tmp_path / "r")
    assert not read_records(tmp_path / "r", load_profile("armeb")).chosen


@pytest.fixture(scope="module")
def site_keys(model):
    lowered = lower(prepare_model(model, {}).graph, load_profile("host"))
    return [site.key for site in lowered.description.sites.values()]


@settings(max_examples=6)
@given(st.fixed_dictionaries({knob: st.sampled_from(values) for knob, values in VALUES.items()}))
def test_any_choices_compute_the_same(model, site_keys, tmp_path_factory, choices):
    records, path = (
        new_records(load_profile("host"), 1, "seconds"),
        tmp_path_factory.mktemp("r") / "r",
    )
    records.sites = {key: SiteRecord(choices=choices) for key in site_keys}
    write_records(path, records)
    assert deploykit.verify(model, profile="host", records=path).passed


@pytest.mark.parametrize("content", ["x", "[]", '{"format_version": 9}', '{"format_version": 1}'])
def test_a_file_that_is_no_records_is_left_alone(model, cli, tmp_path, content):
    (tmp_path / "r").write_text(content)
    assert cli("tune", model, "--profile=host", "--records=r").status == 2
    assert (tmp_path / "r").read_text() == content


def test_a_winner_that_loses_in_the_whole_model_is_not_kept(model, tmp_path, rounds, monkeypatch):
    """Every trial is reported as a gain, and every candidate is really a loss."""
    monkeypatch.setattr(trials, "layer_ratio", lambda *_, **__: 0.5)
    monkeypatch.setattr(trials, "candidates", lambda *_: [{"height": 1, "vectors": 1}])
    rounds(1)
    result = deploykit.tune(model, profile="armeb", records=tmp_path / "r")
    assert result.tuned == result.default
    assert not read_records(tmp_path / "r", load_profile("armeb")).chosen


def test_a_long_budget_keeps_a_runner_up_and_drops_a_loser_beside_it(
    model, tmp_path, rounds, monkeypatch
):
    """Alone, each layer is reported to be fastest with what is a loss in the whole model."""
    loss, gain = {"height": 1, "vectors": 1}, {"vectors": 5}
    reported = {("wide",): [loss], ("point",): [loss, gain]}

    def confirmed_gains(self, task):
        self.history(task)
        return [Trial(choices=choices, ratio=0.5) for choices in reported.get(task.nodes, [])]

    real, evaluated = finals.ModelEvaluator.evaluate, []

    def evaluate(self, configurations):
        evaluated.append(real(self, configurations))
        return evaluated[-1]

    monkeypatch.setattr(trials.Trials, "confirmed_gains", confirmed_gains)
    monkeypatch.setattr(finals.ModelEvaluator, "evaluate", evaluate)
    rounds(0)
    result = deploykit.tune(model, profile="armeb", records=tmp_path / "r")
    assert {layer.nodes: layer.choices for layer in result.layers if layer.choices} == {
        ("point",): gain
    }
    ratios = [entry.ratio for entries in evaluated for entry in entries]
    assert len(ratios) > 1
    assert result.tuned / result.default == pytest.approx(min(ratios))
    assert result.tuned < 0.99 * result.default


def test_the_search_learns_repeats_nothing_and_ends():
    task = Task("site", (), 1, ("vectors", "unroll", "prefetch"), False, None, {})
    made = []
    while batch := candidates(task, made, 4):
        for choices in batch:
            distance = abs(choices.get("vectors", 0) - 5) + abs(choices.get("unroll", 0) - 3)
            made.append(Trial(choices=choices, ratio=(2 + distance) / 10))
    assert len({frozenset(trial.choices.items()) for trial in made}) == len(made) > 90
    assert min(trial.ratio for trial in made[:24]) == 0.2
