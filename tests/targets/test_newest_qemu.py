"""The newest QEMU that Debian has, which `need_newest_qemu` of scripts/setup.sh unpacks.

Its user-mode emulators are static, and take no plugins. So those are tried in its system emulator.
"""

import shlex
import signal
import subprocess

import pytest
from assembly import assembled, profile_from
from helpers import DIGITS, ROOT

import deploykit
from deploykit.device.emulation import plugins
from deploykit.device.emulation.qemu import Emulator, find_emulator
from deploykit.device.transports.qemu import emulated_device
from deploykit.profile.lookup import load_profile
from deploykit.runtime.units import NATIVE

NEWEST = ROOT / ".tools/newest-qemu/usr"
needs_newest = pytest.mark.skipif(not NEWEST.is_dir(), reason="scripts/test fetches this QEMU")
ARMV5 = "{triple: arm-linux-musleabi, cpu: arm926ej-s}"
# It leaves by semihosting.
BARE_METAL = "ldr r4, =data; mov r5, #1; {}; mov r0, #0x18; ldr r1, =0x20026; svc 0x123456"
# Without a mapping, memory is a device's, and QEMU itself refuses what is unaligned.
MAP_FIRST_MEGABYTE = (
    "mov r0, #0x4000; ldr r1, =0xc0e; str r1, [r0]; mcr p15, 0, r0, c2, c0, 0; "
    "mov r1, #3; mcr p15, 0, r1, c3, c0, 0; "
    "mrc p15, 0, r1, c1, c0, 0; orr r1, r1, #1; mcr p15, 0, r1, c1, c0, 0; "
)
# With no system calls, the counter is asked as QEMU ends.
COUNT_AT_EXIT = """
#include "qemu/count.c"
__attribute__((destructor)) static void print_total(void) { printf("%llu", total); }
"""


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def system_emulator(tmp_path):
    """It takes the arguments of qemu-arm: a CPU, one plugin and a program."""
    (libraries,) = NEWEST.glob("lib/*-linux-gnu")
    (loader,) = libraries.glob("ld-linux*")
    words = [loader, "--library-path", libraries, NEWEST / "bin/qemu-system-arm"]
    words += shlex.split("-M none -m 16M -nodefaults -display none -semihosting")
    start = shlex.join(map(str, words))
    text = f'exec {start} "$1" "$2" "$3" "$4" -device "loader,cpu-num=0,file=$5"'
    return Emulator(script(tmp_path / "qemu", text), "arm926")


def run(emulator, folder, instructions):
    profile = profile_from(ARMV5, folder)
    program = assembled(profile, folder, BARE_METAL.format(instructions))
    words = emulator.command([str(program)]).arguments
    return subprocess.run(words, capture_output=True, text=True, timeout=20)


@needs_newest
def test_it_traps_unaligned_accesses(system_emulator, tmp_path):
    assert plugins.api_version(system_emulator) == plugins.NEWEST_API_VERSION
    profile = profile_from(ARMV5, tmp_path)
    emulator = plugins.with_alignment_check(system_emulator, profile)
    legal = "ldrb r0, [r4, #1]; ldrh r0, [r4, #2]; ldrd r0, r1, [r4, #8]; ldr r0, [r4, #4]"
    assert run(emulator, tmp_path, MAP_FIRST_MEGABYTE + legal).returncode == 0
    for illegal in ("ldr r0, [r4, #2]", "strh r0, [r4, #3]", "ldrd r0, r1, [r4, #4]"):
        ended = run(emulator, tmp_path, MAP_FIRST_MEGABYTE + illegal)
        assert (ended.returncode, "unaligned access" in ended.stderr) == (-signal.SIGBUS, True)


@needs_newest
def test_it_counts(system_emulator, tmp_path):
    flags = [f"-DAPI_VERSION={plugins.api_version(system_emulator)}", f"-I{NATIVE}"]
    building = ["gcc", *flags, "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "count.so"]
    subprocess.run(building, input=COUNT_AT_EXIT, text=True, check=True)
    emulator = Emulator(system_emulator.program, "arm926", (tmp_path / "count.so",))
    loop = "mov r6, #100; 1: subs r6, r6, #1; bne 1b"
    assert run(emulator, tmp_path, loop).stdout == str(2 + 1 + 2 * 100 + 3)


@needs_newest
def test_its_static_emulator_verifies_and_says_what_it_could_not_do(tmp_path):
    profile = tmp_path / "p.yaml"
    profile.write_text(f"{{extends: armeb, emulator: '{NEWEST}/bin/qemu-armeb'}}")
    result = deploykit.verify(DIGITS, profile=profile, instructions=True)
    assert (result.passed, result.instructions) == (True, None)
    assert any("--enable-plugins" in note for note in result.notes)
    profile.write_text(f"{{extends: armeb-v5, emulator: {{program: '{NEWEST}/bin/qemu-armeb'}}}}")
    assert find_emulator(load_profile(profile)).cpu == "arm926"


@pytest.mark.parametrize(
    ("printed", "reason"),
    [
        ("Could not load plugin x: this QEMU supports only up to version 99", "wants version 99"),
        ("Could not load plugin x: failed to map segment", "failed to map segment"),
        ("qemu: unknown option 'plugin'", "--enable-plugins"),
    ],
)
def test_each_reason_for_a_lost_check_is_named(tmp_path, printed, reason):
    real = find_emulator(load_profile("armeb")).program
    refusal = f'case "$*" in *-plugin*) echo "{printed}" >&2; exit 1;; esac'
    program = script(tmp_path / "qemu", f'{refusal}\nexec {real} "$@"')
    profile = profile_from(f"{{extends: armeb-v5, emulator: '{program}'}}", tmp_path)
    (note,) = emulated_device("qemu", profile, 60, counted=True).notes
    assert note.startswith("Unaligned accesses were not looked for") and reason in note
