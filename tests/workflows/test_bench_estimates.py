"""What bench and ci make of an estimate. The model of the core has tests of its own."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from boards import tool
from helpers import model_of, normal, saved

import deploykit
from deploykit.report.timings import bench_text
from deploykit.support.durations import parse_milliseconds
from deploykit.workflows.timing import limits, sampling

BODY = """
    [conv] a = Conv<pads=[3,3,3,3]>(x, w)
    [pool] b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
    c = Flatten(b) [dense] y = MatMul(c, v)
"""
MULTIPLY_ADDS = {"conv": 32 * 32 * 32 * 3 * 7 * 7, "dense": 8192 * 48}


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(sampling, "SECONDS_TO_SPEND", 0.1)
    monkeypatch.setattr(sampling, "_ROUND_SECONDS", 0.01)
    monkeypatch.setattr("deploykit.workflows.timing.measuring._TRACING_SECONDS", 0.01)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Its dense layer's weights are three times a Pi 3's caches."""
    folder = tmp_path_factory.mktemp("estimates")
    model = model_of(BODY, {"x": normal(1, 3, 32, 32)}, w=normal(32, 3, 7, 7), v=normal(8192, 48))
    path = saved(model, folder / "m.onnx")
    return deploykit.build(path, profile="aarch64", output=folder / "bundle").bundle


@pytest.fixture(scope="module")
def on_pi_3(bundle):
    return deploykit.bench(bundle, profile="pi-3")


def profile(folder, name, **keys):
    (folder / f"{name}.yaml").write_text(json.dumps(keys))
    return folder / f"{name}.yaml"


def test_the_estimate_leads_and_says_what_holds_each_kernel_up(on_pi_3):
    estimate = on_pi_3.estimate
    assert (on_pi_3.profile, estimate.core, estimate.threads) == ("pi-3", "cortex-a53", 1)
    assert estimate.ms == pytest.approx(estimate.cycles / 1400e3)
    assert sum(k.cycles for k in on_pi_3.kernels) == pytest.approx(estimate.cycles, rel=0.05)
    ranked = sorted(on_pi_3.kernels, key=lambda kernel: kernel.cycles)
    kernels = {node: kernel for kernel in ranked for node in kernel.nodes}
    for name, count in MULTIPLY_ADDS.items():
        kernel = kernels[name]
        assert kernel.multiply_adds_per_cycle * kernel.cycles == pytest.approx(count)
        assert kernel.multiply_adds_per_cycle < kernel.peak_multiply_adds_per_cycle
    assert kernels["pool"].multiply_adds_per_cycle is None
    lines = bench_text(on_pi_3).splitlines()
    assert f"{estimate.ms:.3g} ms ± {estimate.median_error:.0%}" in lines[1]
    waits = {line.split()[-1]: " yes (" in line for line in reversed(lines) if line}
    assert (waits["conv"], waits["dense"]) == (False, True)
    assert not any(word in line for line in lines for word in ("first run", "p90", "load"))


@pytest.mark.parametrize("aot", [False, True])
def test_threads_share_the_work_but_no_more_than_there_are_cores(bundle, aot):
    table = deploykit.bench(bundle, profile="pi-3", threads=[1, 16], aot=aot)
    one, four = (result.estimate for result in table.results)
    assert one.cycles == four.cycles == one.elapsed_cycles
    assert one.ms / 4 < four.ms < 0.9 * one.ms
    assert four.threads == 4
    assert 0 < table.results[0].peak_memory_bytes - table.results[0].weight_bytes < 3_000_000
    assert "pi-3 has 4 core(s)" in table.results[1].warnings[0]
    alone, shared = (
        max(kernel.cycles for kernel in result.kernels if "conv" in kernel.nodes)
        for result in table.results
    )
    assert 2 < alone / shared < 4.5


def test_boards_side_by_side_against_a_limit(cli, bundle, on_pi_3, tmp_path):
    crawling = profile(tmp_path, "crawling", extends="pi-zero-2", clock_mhz=50)
    boards = ["-p", "pi-3", "-p", crawling, "-p", "pi-zero-2"]
    limit = f"--max-latency={2 * on_pi_3.estimate.ms:.3f}ms"
    outcome = cli("bench", bundle, *boards, limit, "--json", "--html=r.html")
    table = json.loads(outcome.out)
    assert (outcome.status, [r["passed"] for r in table["results"]]) == (1, [True, False, True])
    assert [each["profile"] for each in table["least_fast_enough"]] == ["pi-zero-2"]
    assert table["results"][0]["estimate"] == asdict(on_pi_3.estimate)
    page = Path("r.html").read_text()
    assert "is pi-zero-2, with 1 thread(s)" in page
    assert page.count("stroke-dasharray") == 3
    assert "given twice for 'pi-3'" in cli("bench", bundle, "-p", "pi-3", "-p", "PI-3").err


def test_the_slowest_board_is_chosen_with_the_fewest_threads_that_do(on_pi_3):
    def row(name, threads, ms):
        estimate = replace(on_pi_3.estimate, ms=ms)
        return limits.held_to(
            replace(on_pi_3, profile=name, threads=threads, estimate=estimate), 10
        )

    rows = [row("fast", 1, 9.9), row("fast", 2, 5), row("fast", 4, 3)]
    rows += [row("slow", 1, 15), row("slow", 2, 8), row("slow", 4, 5)]
    (least,) = limits.least_fast_enough(rows)
    assert (least.profile, least.threads) == ("slow", 2)
    assert "None of these runs" in bench_text(deploykit.BenchTable((rows[3],) * 2, False))
    warned = tuple(replace(each, warnings=("of all", each.profile)) for each in rows[2:4])
    text = bench_text(deploykit.BenchTable(warned, False))
    assert [text.count(f"Warning: {words}") for words in ("of all", "fast", "slow")] == [1, 1, 1]
    assert "Fast enough: 9.9 ms estimated" in bench_text(rows[0])
    assert "check it on a board" in bench_text(rows[0])
    assert "TOO SLOW" in bench_text(rows[3])


def test_a_limit_that_cannot_be_judged_is_an_error(bundle, digits_bundle, tmp_path):
    def refusal(source, **options):
        with pytest.raises(deploykit.DeploykitError, match="cannot be held to a limit") as caught:
            deploykit.bench(source, max_latency="1000s", **options)
        return str(caught.value)

    assert "no 'clock_mhz'" in refusal(digits_bundle)
    body = "n = Abs(count) times = Concat<axis = 0>(n, one) y = Tile(x, times)"
    inputs = {"x": normal(1, 4), "count": np.array([3])}
    model = saved(model_of(body, inputs, one=np.array([1])), tmp_path / "m.onnx")
    mainframe = profile(tmp_path, "z", extends="s390x", clock_mhz=5200)
    assert "no model of the CPU" in refusal(model, profile=mainframe)
    assert "depends on the data" in refusal(model, profile="host")
    qemu = tmp_path / "qemu"
    unknown = 'case "$*" in *-plugin*) echo "unknown option" >&2; exit 1;; esac'
    qemu.write_text(f'#!/bin/sh\n{unknown}\nexec {tool("qemu-aarch64")} "$@"\n')
    qemu.chmod(0o755)
    static = profile(tmp_path, "static", extends="pi-3", emulator="./qemu")
    assert "no plugin support" in refusal(model, profile=static, inputs=inputs)


def test_a_limit_on_a_real_device_judges_its_median(host_bundle):
    result = deploykit.bench(host_bundle, max_latency="0.001us")
    assert (result.passed, result.estimate) == (False, None)
    assert f"TOO SLOW: {result.latency_ms.median:.4g} ms measured" in bench_text(result)
    assert "the limit was judged only for image [" in bench_text(result)
    assert "Note: There is no model of the CPU" in bench_text(result)
    assert limits.held_to(replace(result, passed=True), result.latency_ms.median).passed


def test_latencies_as_people_write_them():
    written = ["30ms", " 30 MS ", "0.03s", ".03 s", "30000us", "30000µs"]
    assert [parse_milliseconds(text, "it") for text in written] == pytest.approx([30] * 6)
    for text in (30, "30", "0ms", "-1ms", "1,5ms", "30fps", "1m", "nan ms"):
        with pytest.raises(deploykit.InputError, match="not a length of time"):
            parse_milliseconds(text, "it")


def test_a_baseline_compares_cycles_or_else_the_instructions_that_it_has(bundle, on_pi_3, tmp_path):
    def check(**changes):
        (tmp_path / "b.json").write_text(json.dumps(asdict(on_pi_3) | changes))
        found = deploykit.bench(bundle, profile="pi-3", baseline=tmp_path / "b.json").baseline
        return found.unit, found.slower

    fewer = asdict(on_pi_3.estimate) | {"elapsed_cycles": int(0.97 * on_pi_3.estimate.cycles)}
    assert check(estimate=fewer, instructions=10**12) == ("cycles", True)
    # As an earlier release wrote it on a machine with 12 cores.
    assert check(estimate=None, threads=12, instructions=1) == ("instructions", True)


def test_a_real_board_gets_the_estimate_for_its_own_clock(digits_bundle, tmp_path, monkeypatch):
    """QEMU shows its guest the files under a prefix, and so passes for a board."""
    files = {
        "proc/cpuinfo": "processor : 0\nFeatures : vfp neon vfpv3\nCPU part : 0xc09",
        "sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq": "667000",
        "sys/devices/system/cpu/cpu0/cache/index0/level": "1",
        "sys/devices/system/cpu/cpu0/cache/index0/type": "Data",
        "sys/devices/system/cpu/cpu0/cache/index0/size": "16K",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    hidden = ["-L", str(tmp_path), "-U", "DEPLOYKIT_EMULATOR"]
    device = {"address": "exec:sh", "launcher": [tool("qemu-armeb"), "-cpu", "cortex-a9", *hidden]}
    (tmp_path / "project.yaml").write_text(json.dumps({"devices": {"lab": device}}))
    monkeypatch.setenv("DEPLOYKIT_PROJECT", str(tmp_path / "project.yaml"))
    result = deploykit.bench(digits_bundle, device="lab")
    assert (result.emulated, result.instructions) == (False, None)
    assert (result.estimate.clock_mhz, result.estimate.threads) == (667, 1)
    assert "for the Cortex-A9 at 667 MHz, which is -" in bench_text(result)
    probed = deploykit.probe(device="lab", profile="armeb")
    assert "clock_mhz: 667\ncores: 1\ncaches:\n  l1_kb: 16\n" in probed.profile


def test_ci_holds_a_cell_to_its_limit(cli, bundle, on_pi_3, tmp_path):
    models = [{"path": str(bundle), "max_latency": f"{0.9 * on_pi_3.estimate.ms:.4f}ms"}]
    config = {"models": models, "profiles": ["pi-3"], "instructions": True, "max_latency": "1s"}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    outcome = cli("ci", "c.yaml", "--json")
    (cell,) = json.loads(outcome.out)["cells"]
    assert (outcome.status, cell["status"], cell["bench"]) == (1, "failed", None)
    assert (cell["cycles"], cell["estimated_ms"]) == (on_pi_3.estimate.cycles, on_pi_3.estimate.ms)
    assert "; the limit is " in cell["summary"]
