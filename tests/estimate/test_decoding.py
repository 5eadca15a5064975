"""Core files, and what the decoder makes of instructions."""

import random

import pytest
from assembly import profile_from

from deploykit.estimate.accuracy import measured_error
from deploykit.estimate.cores import all_cores, find_core, why_no_core
from deploykit.estimate.decoder import Decoder, prefetch_distances
from deploykit.estimate.instructions import aarch64, arm
from deploykit.estimate.instructions.operation import KINDS


@pytest.mark.parametrize("name", all_cores())
def test_each_figure_of_a_core_has_a_source(name):
    core = all_cores()[name]
    sections = [core.peak, core.issue, core.branches, core.caches, core.misses, core.prefetcher]
    for section in [*sections, core.typical, *map(core.timing, KINDS)]:
        assert {*section.source.split()} <= {*core.sources, "guess", "fitted"}


@pytest.mark.parametrize(
    ("profile", "core"),
    [
        ("armeb", "cortex-a9"),
        ("aarch64_be", "cortex-a53"),
        ("armeb-v5", "xscale"),
        ("armv6", "arm1176"),
        ("mips", "mips-24k"),
        ("powerpc-e500", "e500"),
    ],
)
def test_a_profile_finds_its_core(profile, core, tmp_path):
    assert find_core(profile_from(profile, tmp_path)).name == core


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ("s390x", "no model of the CPU z196"),
        ("aarch64-i8mm", "does not have i8mm"),
        ("{extends: mips, emulator: {cpu: 74Kf}}", "no model of the CPU mips32r2"),
    ],
)
def test_other_cpus_get_no_estimate(profile, cause, tmp_path):
    profile = profile_from(profile, tmp_path)
    assert find_core(profile) is None
    assert cause in why_no_core(profile)


def test_a_core_with_no_published_time_is_told_apart():
    checked, unchecked = (measured_error(all_cores()[name]) for name in ("cortex-a53", "xscale"))
    assert 0 < checked.core_figures < checked.figures
    assert (unchecked.core_figures, unchecked.core_median) == (0, None)


@pytest.mark.parametrize("instruction_set", ["aarch64", "arm", "mips", "powerpc", "riscv"])
def test_any_bytes_decode(instruction_set):
    decoder, generator = Decoder(instruction_set, big_endian=False), random.Random(0)
    for _ in range(3000):
        code = generator.randbytes(generator.choice([2, 4, 4]))
        operation = decoder.operation(code, decoder.is_thumb([code], was_thumb=True))
        assert operation.kind in KINDS
        assert all(
            0 <= r < 128 for r in [*operation.reads, *operation.writes, *operation.late_reads]
        )


def test_a_block_that_could_be_thumb_is_like_the_last():
    decoder = Decoder("arm", big_endian=False)
    either, only_arm, short = map(bytes.fromhex, ("1eff2fe1", "010080e2", "7047"))
    assert [decoder.is_thumb([either], last) for last in (False, True)] == [False, True]
    assert not decoder.is_thumb([only_arm, either], was_thumb=True)
    assert decoder.is_thumb([either, short], was_thumb=False)


def test_overlapping_float_registers_depend_on_each_other():
    written = set(arm.decode("vld1.32", "{d2, d3}, [r0]!").writes)
    assert written == set(arm.decode("vadd.f32", "q0, q1, q1").reads)
    assert written > set(arm.decode("vadd.f32", "s0, s4, s7").reads)
    assert not written & set(arm.decode("vadd.f32", "s0, s3, s8").reads)


@pytest.mark.parametrize(
    ("lines", "distances"),
    [
        (["prfm pldl1keep, [x0, #0x100]", "ldr q0, [x0, #0x10]"], {1: 0xF0}),
        (["ld1 {v0.4s}, [x0], #16", "add x0, x0, #8", "prfm pldl1keep, [x0, #0x40]"], {0: 0x58}),
        (["prfm pldl1keep, [x0]", "add x0, x0, x1", "ldr q0, [x0]", "ldr q0, [x1]"], {}),
    ],
)
def test_a_prefetch_is_placed_by_an_access_with_its_base(lines, distances):
    assert prefetch_distances([aarch64.decode(*line.split(" ", 1)) for line in lines]) == distances
