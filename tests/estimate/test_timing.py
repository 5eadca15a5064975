"""Loops in assembly take the cycles that the rules in their core's file give by hand."""

import itertools
import subprocess

import pytest
from assembly import assembled, profile_from

from deploykit.device.emulation.estimator import with_estimator
from deploykit.device.emulation.qemu import find_emulator

ROUNDS = 2000
READING, TASK = 0x7FFFD0D0, 0x7FFFD0D1
DIGITS = 18

# For each instruction set: a call of close with two arguments, a loop, and the exit.
AARCH64 = (
    "ldr x0, ={0}; mov x1, #{1}; mov x8, #57; svc 0",
    "ldr x9, ={rounds}; ldr x10, =big; 1: {body}; subs x9, x9, #1; b.ne 1b",
    "mov x0, #0; mov x8, #93; svc 0",
)
ARM = (
    "ldr r0, ={0}; mov r1, #{1}; mov r7, #6; svc 0",
    "ldr r6, ={rounds}; ldr r5, =big; 1: {body}; subs r6, r6, #1; bne 1b",
    "mov r0, #0; mov r7, #1; svc 0",
)
MIPS = (
    "li $4, {0}; li $5, {1}; li $2, 4006; syscall",
    ".set noreorder; li $16, {rounds}; 1: {body}; addiu $16, $16, -1; bnez $16, 1b; nop",
    "li $4, 0; li $2, 4001; syscall",
)
POWERPC = (
    "lis 3, {0}@h; ori 3, 3, {0}@l; li 4, {1}; li 0, 6; sc",
    "li 9, {rounds}; mtctr 9; 1: {body}; bdnz 1b",
    "li 3, 0; li 0, 1; sc",
)
RISCV = (
    "li a0, {0}; li a1, {1}; li a7, 57; ecall",
    "li s1, {rounds}; 1: {body}; addi s1, s1, -1; bnez s1, 1b",
    "li a0, 0; li a7, 93; ecall",
)
TO_THUMB = "adr r0, 2f + 1; bx r0; .thumb; 2: "


def cycles_of(folder, profile, syntax, parts, start=""):
    """Of each part of a program, which runs once."""
    profile, (call, _, leave) = profile_from(profile, folder), syntax
    reading = call.format(READING, 1)
    text = "; ".join([start + reading, *(f"{part}; {reading}" for part in parts), leave])
    program = assembled(profile, folder, f"{text}\n.bss\n.balign 4096\nbig: .zero 1 << 24\n.text")
    command = with_estimator(find_emulator(profile), profile).command([str(program)])
    printed = subprocess.check_output(command.arguments, timeout=120)
    readings = [int(printed[i : i + DIGITS]) for i in range(0, len(printed), DIGITS)]
    return [end - start for start, end in itertools.pairwise(readings)]


def loop(syntax, body, rounds=ROUNDS):
    return syntax[1].format(body=body, rounds=rounds)


def each(instruction, numbers):
    return "; ".join(instruction.format(number) for number in numbers)


FMLA = each("fmla v{}.4s, v30.4s, v31.4s", range(8))
A53 = {
    # The count pairs with the last, and the branch has a cycle of its own.
    FMLA: 9,
    each("fmla v{}.2s, v30.2s, v31.2s", range(16)): 9,
    each("fmla v0.4s, v30.4s, v31.4s", range(8)): 32,
    each("fmla v{}.4s, v30.4s, v31.4s; ldr x2, [x10]", range(8)): 9,
    each("fmla v{}.4s, v30.4s, v31.4s; ldr d20, [x10]", range(8)): 17,
    each("fmla v{}.4s, v30.4s, v31.4s; ldr q20, [x10]", range(8)): 24,
    each("sadalp v{}.4s, v30.8h", range(8)): 16,
}
A9 = {
    each("vmlal.s16 q{}, d30, d31", range(8)): 9,
    each("vadd.f32 q{}, q14, q15", range(8)): 16,
    each("mla r0, r0, r1, r2", range(8)): 32,
}
ARMV5 = {
    each("mla r{}, r8, r9, r10", range(4)): 8 + 1 + 3,
    "ldr r0, [r5]; add r0, r0, r0": 3 + 1 + 3,
}
MIPS_24K = {each("madd $8, $9", range(8)): 11, each("mul $8, $8, $9", range(4)): 20}
LOOPS = {
    "A53": ("aarch64", AARCH64, "", A53),
    "A53, big-endian": ("aarch64_be", AARCH64, "", A53),
    "A55": (
        "rk3566",
        AARCH64,
        "",
        {each("fmla v{}.4s, v30.4s, v31.4s; ldr d20, [x10]", range(8)): 9},
    ),
    # Out of order, a chain does not hold up the work after it.
    "A76": ("pi-5", AARCH64, "", {each("fadd s9, s9, s9", range(4)) + f"; {FMLA}; {FMLA}": 10}),
    "A9": ("armhf", ARM, "", A9),
    "A9, Thumb": ("armhf", ARM, TO_THUMB, A9),
    "ARM926": ("armel", ARM, "", ARMV5),
    "ARM926, big-endian": ("{extends: armeb-v5, cpu: arm926ej-s}", ARM, "", ARMV5),
    "24K": ("mips", MIPS, "", MIPS_24K),
    "24K, little-endian": ("mipsel", MIPS, "", MIPS_24K),
    "e500": ("powerpc-e500", POWERPC, "", {each("mullw 5, 5, 6", range(4)): 16}),
    "U74": (
        "{extends: visionfive-2, emulator: {cpu: rv64}}",
        RISCV,
        ".option arch, +zba; ",
        {
            each("fadd.s f0, f0, f1", range(4)): 20,
            each("mul t0, t0, t1; sh1add t0, t0, t1", range(4)): 16,
        },
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_rules_of_issue(name, tmp_path):
    profile, syntax, start, expected = LOOPS[name]
    cycles = cycles_of(tmp_path, profile, syntax, [loop(syntax, body) for body in expected], start)
    assert [round(total / ROUNDS) for total in cycles] == list(expected.values())


BOARD = (
    "{extends: aarch64, clock_mhz: 1000, caches: {l1_kb: 32, l2_kb: 512}, "
    "memory: {latency_ns: 200, bandwidth_mb_s: %d}}"
)


def walk(step, count, extra=""):
    return loop(AARCH64, f"{extra}ldr x2, [x10]; add x10, x10, #{step}", count)


def test_caches_prefetching_and_bandwidth(tmp_path):
    # The prefetcher does not follow so long a stride.
    scattered, small = walk(1088, 10_000, f"{FMLA}; "), walk(1088, 1000, f"{FMLA}; ")
    parts = [
        scattered,
        small,
        small,
        walk(64, 100_000),
        walk(1088, 10_000, "prfm pldl1keep, [x10, #8704]; "),
    ]
    missing, _, in_l2, streaming, prefetched = cycles_of(tmp_path, BOARD % 1000, AARCH64, parts)
    working = 10
    assert missing / 10_000 - working == pytest.approx(200, abs=4)
    assert in_l2 / 1000 - working == pytest.approx(13, abs=4)
    # A line of 64 bytes holds the bus for 64 ns.
    assert streaming / 100_000 == pytest.approx(64, rel=0.05)
    assert prefetched / 10_000 == pytest.approx(64, rel=0.05)


def test_a_parallel_step_takes_its_longest_task_or_the_time_of_the_bus(tmp_path):
    def step(*tasks):
        started = [f"{AARCH64[0].format(TASK, 1)}; {task}" for task in tasks]
        return "; ".join([*started, AARCH64[0].format(TASK, 0)])

    working = step(*(loop(AARCH64, FMLA, rounds) for rounds in (10_000, 30_000, 20_000)))
    reading = step(*[walk(64, 50_000)] * 3)
    longest, bound = cycles_of(tmp_path, BOARD % 1000, AARCH64, [working, reading])
    assert longest == pytest.approx(9 * 30_000, rel=0.01)
    assert bound == pytest.approx(3 * 50_000 * 64, rel=0.01)
