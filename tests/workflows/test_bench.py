"""bench. No test here depends on how long anything takes: they count cycles and instructions."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler.calls import KernelCall
from deploykit.device.tracing import Span, Trace
from deploykit.report.timings import bench_text
from deploykit.workflows.timing import baselines, noise, sampling
from deploykit.workflows.timing.kernels import kernel_times


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(sampling, "SECONDS_TO_SPEND", 0.1)
    monkeypatch.setattr("deploykit.workflows.timing.measuring._TRACING_SECONDS", 0.05)


def layers(path, count):
    body = " ".join(f"[m{i}] a{i} = MatMul(x{i}, w) x{i + 1} = Relu(a{i})" for i in range(count))
    inputs, symbolic = {"x0": normal(1, 16, 96)}, [("x0", 1, "n")]
    return saved(
        model_of(f"{body} [soft] y = Softmax(x{count})", inputs, 18, symbolic, w=normal(96, 96)),
        path,
    )


def test_kernels_add_up_though_each_run_is_held_up_in_another():
    runs = [[4 if kernel == late else 1 for kernel in range(8)] for late in range(8)] + [[900] * 8]
    traces = [Trace(sum(run), [Span("k", 0, length, []) for length in run]) for run in runs]
    times = kernel_times(traces, [KernelCall(name="k", nodes=(), schedule="plain")] * 8, None)
    assert sum(kernel.ms for kernel in times) == pytest.approx(11_000)


def test_emulated_kernels_add_up_and_are_labelled(cli, tmp_path):
    model = layers(tmp_path / "m <b>.onnx", 4)
    flags = ["--profile=armeb", "--per-op", "--trace=t.json", "--html=r.html"]
    result = json.loads(cli("bench", model, *flags, "--json").out)
    kernels = result["kernels"]
    assert [k["nodes"][0] for k in kernels] == ["m0", "m1", "m2", "m3", "soft"]
    assert [k["origin"] for k in kernels] == ["default"] * 4 + ["generic"]
    assert 0.9 < sum(k["instructions"] for k in kernels) / result["instructions"] < 1.1
    assert kernels[0]["gflops"] * kernels[0]["ms"] * 1e6 == pytest.approx(16 * 96 * (2 * 96 + 1))
    assert result["emulated"]
    # QEMU itself takes several times as much.
    assert 500_000 < result["peak_memory_bytes"] < 4_000_000
    spans = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))
    assert "m &lt;b&gt;.onnx" in Path("r.html").read_text()
    text = cli("bench", model, *flags).out
    assert f"{result['instructions']:,} a run" in text
    assert f"{result['estimate']['cycles']:,} a run" in text
    assert "has no 'clock_mhz'" in text


def test_an_emulated_table_compares_cycles_and_gives_memory(digits_bundle):
    small = deploykit.bench(digits_bundle)
    large = deploykit.bench(digits_bundle, inputs={"image": normal(200, 1, 8, 8)})
    assert large.peak_memory_bytes - small.peak_memory_bytes > 200 * 64 * 4
    text = bench_text(deploykit.BenchTable((small, large), True))
    assert f" {large.estimate.cycles / small.estimate.cycles:.3g}x " in text
    assert "spread" not in text
    counted = tuple(replace(result, estimate=None) for result in (small, large))
    ratio = large.instructions / small.instructions
    assert f" {ratio:.3g}x " in bench_text(deploykit.BenchTable(counted, True))


def test_a_baseline_passes_the_same_and_fails_more_work(cli, tmp_path):
    usual, slower = layers(tmp_path / "a.onnx", 5), layers(tmp_path / "b.onnx", 6)
    Path("base.json").write_text(cli("bench", usual, "--profile=armeb", "--json").out, "utf-16")
    flags = ["--profile=armeb", "--baseline=base.json"]
    assert cli("bench", usual, *flags).status == 0
    outcome = cli("bench", slower, *flags, "--json")
    check = json.loads(outcome.out)["baseline"]
    assert (outcome.status, check["unit"]) == (1, "cycles")
    assert (check["kernels"][0]["nodes"][0], check["kernels"][0]["before"]) == ("m5", None)
    assert cli("bench", slower, *flags, "--threshold=30").status == 0
    assert "has no result for" in cli("bench", usual, *flags, "--shape=x0=1x4x96").err


def test_times_fail_only_beyond_both_noise_and_threshold(host_bundle):
    result, random = deploykit.bench(host_bundle), np.random.default_rng(0)

    def slower(times):
        before, after = (
            replace(result, latency_ms=sampling.summary(list(t))) for t in (usual, times)
        )
        return baselines.compared(after, before, None).slower

    usual = 10 + random.exponential(0.5, 300)
    assert not slower(10 + random.exponential(5, 300))
    assert not slower(usual * 1.05)
    assert slower(usual * 1.2)
    assert not slower(usual * np.repeat([1.2, 1.6] * 3, 50))


def test_bundles_devices_and_threads_side_by_side(cli, host_bundle, board):
    flags = ["--device=local", *board.flags, "--threads=1,2", "--html=r.html"]
    results = json.loads(cli("bench", host_bundle, *flags, "--json").out)["results"]
    assert [(r["device"] == "local", r["threads"]) for r in results] == [
        (True, 1),
        (True, 2),
        (False, 1),
        (False, 2),
    ]
    for r in results:
        t = r["latency_ms"]
        assert 0 < t["min"] <= t["quiet"] <= t["median"] <= t["p90"] <= t["p99"] <= t["max"]
        assert min(r["load_ms"], r["first_run_ms"], r["peak_memory_bytes"], len(r["kernels"])) > 0
    assert "to first" in cli("bench", host_bundle, host_bundle).out


def test_signs_of_noise():
    calm = dict.fromkeys(("frequency", "top_frequency", "temperature", "throttles", "governor"), "")

    def state(user, idle, own, **others):
        stat = f"cpu  {user} 0 0 {idle} 0 0 0 0 0 0\ncpu0 1\ncpu1 1"
        return calm | {"stat": stat, "own_stat": f"7 (a b) R{' 0' * 10} {own} 0"} | others

    start = state(0, 0, 0)
    assert noise.disturbances(start, state(100, 100, 100)) == []
    assert "1.0 of its 2 cores" in noise.disturbances(start, state(200, 0, 100))[0]
    signs = {"governor": "ondemand", "throttles": "3", "temperature": "91000"}
    for name, value in signs.items():
        assert len(noise.disturbances(start, state(100, 100, 100, **{name: value}))) == 1


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format_version": 2}', "[" * 10**5])
def test_a_bad_baseline_is_refused(cli, host_bundle, content):
    Path("base.json").write_text(content)
    assert cli("bench", host_bundle, "--baseline=base.json").status == 2
