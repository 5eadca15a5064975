"""Boards as profiles: those that are shipped, and the figures that `probe` writes."""

import pytest

import deploykit
from deploykit.device.shell.command import CommandShell
from deploykit.device.shell.facts import collect_facts
from deploykit.device.transports import ssh
from deploykit.profile.hardware import Facts
from deploykit.profile.host import host_cpu_files
from deploykit.profile.lookup import load_profile
from deploykit.profile.sysfs import board_figures, has_other_cores
from deploykit.profile.writing import profile_from_facts, profile_yaml
from deploykit.report.as_text import probe_text
from deploykit.support.processes import Command
from deploykit.toolchain.zig import Zig

AGENTS = {
    **dict.fromkeys(("pi-zero-2", "pi-3", "pi-4", "pi-5", "rk3566"), "aarch64"),
    "pi-zero": "armv6",
    "imx6ull": "armhf",
    "mt7621": "mipsel-dsp",
    "visionfive-2": "riscv64",
}


def load(folder, text):
    (folder / "board.yaml").write_text(text)
    return load_profile(folder / "board.yaml")


def files_of(cpu, khz=None, siblings=None, caches=()):
    lines = [f"cpufreq/cpuinfo_max_freq:{khz}"] if khz is not None else []
    lines.append(f"topology/thread_siblings_list:{siblings or cpu}")
    for index, values in enumerate(caches):
        named = zip(("level", "type", "size"), values, strict=False)
        lines += [f"cache/index{index}/{name}:{value}" for name, value in named]
    return "".join(f"cpu{cpu}/{line}\n" for line in lines)


def arm_cpuinfo(*parts):
    blocks = (
        f"processor\t: {n}\nFeatures\t: fp asimd\nCPU part\t: {p}\n" for n, p in enumerate(parts)
    )
    return "\n".join(blocks)


@pytest.mark.parametrize(("board", "base"), AGENTS.items())
def test_a_board_has_its_figures_and_shares_an_agent(board, base, tmp_path):
    profile = load_profile(board)
    assert None not in (profile.clock_mhz, profile.cores, profile.caches.l1_kb)
    assert Zig(profile).identity == Zig(load_profile(base)).identity
    again = load(tmp_path, profile_yaml(profile))
    assert again.model_copy(update={"name": board}) == profile


def test_figures_are_inherited_one_by_one_until_the_cpu_changes(tmp_path):
    slower = load(tmp_path, "extends: pi-3\nclock_mhz: 1200\nmemory: {latency_ns: 200}")
    assert (slower.clock_mhz, slower.cores, slower.caches.l2_kb) == (1200, 4, 512)
    assert (slower.memory.latency_ns, slower.memory.bandwidth_mb_s) == (200, 2455)
    assert slower.has_same_code_as(load_profile("aarch64"))
    other = load(tmp_path, "extends: pi-3\ncpu: cortex-a72")
    assert (other.clock_mhz, other.cores, other.memory.latency_ns) == (None, None, None)


@pytest.mark.parametrize(
    "line",
    [
        "clock_mhz: 1.4",
        "clock_mhz: 1400000",
        "clock_mhz: .nan",
        "clock_mhz: 1.4 GHz",
        "cores: 0",
        "cores: yes",
        "cores: 2.5",
        "memory: {bandwidth_mb_s: 2.4}",
    ],
)
def test_a_figure_in_another_unit_is_refused(tmp_path, line):
    with pytest.raises(deploykit.InputError, match=rf"board\.yaml:2: {line.partition(':')[0]}"):
        load(tmp_path, f"extends: pi-3\n{line}")


def test_of_unlike_cores_the_figures_are_those_of_the_profile_s_cpu():
    little = [(1, "Data", "32K"), (1, "Instruction", "16K"), (2, "Unified", "128K")]
    big = [(1, "Data", "64K"), (2, "Unified", "512K"), (3, "Unified", "3072K")]
    files = [files_of(n, 1_800_000, caches=little) for n in range(4)]
    files += [files_of(n, 2_400_000, caches=big) for n in (4, 5)]
    cpuinfo = arm_cpuinfo(*["0xd05"] * 4, *["0xd0b"] * 2)
    facts = Facts("aarch64", "6.1.0", cpuinfo, cpu_files="".join(files))
    found = profile_from_facts(facts, "board", "the board")
    assert (found.cpu, found.clock_mhz, found.cores) == ("cortex-a55", 1800, 4)
    assert found.caches.model_dump() == {"l1_kb": 32, "l2_kb": 128, "l3_kb": None}
    assert has_other_cores(facts, found.cpu)
    assert board_figures(facts, "cortex-a76") == {
        "clock_mhz": 2400,
        "cores": 2,
        "caches": {"l1_kb": 64, "l2_kb": 512, "l3_kb": 3072},
    }


def test_threads_are_not_cores_and_what_is_not_told_is_left_out():
    cpuinfo = "".join(f"processor : {n}\ncpu model : MIPS 1004Kc V2.15\n" for n in range(4))
    caches = [(1, "Data"), (2, "Unified", "0K")]
    files = [files_of(n, 0, "0-1" if n < 2 else "2-3", caches) for n in range(4)]
    facts = Facts("mipsel", "6.6.0", cpuinfo, cpu_files="".join(files))
    assert board_figures(facts, "mips32r2") == {"cores": 2}
    assert profile_from_facts(facts, "board", "the board").emulator.cpu == "24Kf"


def test_an_emulator_s_figures_are_its_host_s_and_are_left_out():
    facts = Facts("aarch64", "6.1.0", emulator="qemu-aarch64", cpu_files=files_of(0, 3_000_000))
    assert board_figures(facts, "cortex-a53") == {}


def test_a_shell_reads_the_same_files_as_python():
    shell = CommandShell("the board", Command("starting a shell", ["sh"]), 60)
    assert sorted(collect_facts(shell).cpu_files.splitlines()) == sorted(
        host_cpu_files().splitlines()
    )


def test_probe_refuses_a_profile_that_it_would_not_use():
    with pytest.raises(deploykit.InputError, match="--profile starts an emulator"):
        deploykit.probe(device="local", profile="pi-3")


def test_probe_says_what_it_leaves_out(monkeypatch):
    facts = Facts("aarch64", "6.1.0", arm_cpuinfo("0xd03"), cpu_files=files_of(0, 1_400_000))
    monkeypatch.setattr(ssh, "read_facts", lambda *_: facts)
    result = deploykit.probe(device="ssh://127.0.0.1")
    assert "clock_mhz: 1400\ncores: 1\n" in result.profile
    assert "left out: caches, memory." in probe_text(result)
