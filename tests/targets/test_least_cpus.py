"""Each shipped profile on the least CPU that QEMU has for it, and on one that is too little."""

import json
import os

import pytest
from helpers import DIGITS

import deploykit
from deploykit.device.emulation.qemu import find_emulator
from deploykit.device.shell.command import CommandShell
from deploykit.device.shell.self_test import run_self_test
from deploykit.errors import InputError
from deploykit.profile.lookup import load_profile, shipped_profiles
from deploykit.support.processes import Command

NO_VECTORS = "qemu,vx=off,vxeh=off,vxeh2=off"
# Where that is less than the CPU that the profile pins.
LEAST = {
    **dict.fromkeys(["armeb", "armhf", "arm-linux-gnueabihf", "armeb-linux-gnueabi"], "cortex-a8"),
    **dict.fromkeys(["mips", "mipsel"], "4KEc"),
    **dict.fromkeys(["s390x", "s390x-linux-gnu"], NO_VECTORS),
    "armeb-v5": "pxa250",
    "armel": "arm946",
    "powerpc": "603",
    "powerpc-e500": "e500v1",
    "s390x-z14": "qemu,vxeh2=off,minste3=off",
    "x86-64-v3": "Nehalem,+xsave,+avx,+avx2,+fma,+f16c,+bmi1,+bmi2,+abm,+movbe",
}
# QEMU has no GPU and no AVX-512.
EMULATED = [
    name
    for name in shipped_profiles()
    if not load_profile(name).gpu and name not in ("host", "x86-64-v4")
]
# An agent takes a minute to build, so by default only those that share one with other tests.
USUAL = "aarch64 aarch64-dotprod aarch64-i8mm armeb s390x s390x-z14 x86-64-v2 x86-64-v3"
CHOSEN = os.environ.get("DEPLOYKIT_TEST_PROFILES", USUAL).split()


def on_cpu(name, cpu, folder, features=()):
    settings = {"extends": name, "features": features} | ({"emulator": {"cpu": cpu}} if cpu else {})
    (path := folder / "least.yaml").write_text(json.dumps(settings))
    return path


def self_test(path, folder):
    profile = load_profile(path)
    emulator = find_emulator(profile)
    shell = CommandShell("the board", Command("starting a shell", ["sh"]), 60)
    run_self_test(shell, profile, str(folder), [emulator.program, "-cpu", emulator.cpu])


@pytest.mark.parametrize("name", EMULATED if CHOSEN == ["all"] else CHOSEN)
def test_the_agent_and_a_model_run_on_the_least_cpu(name, tmp_path):
    path = on_cpu(name, LEAST.get(name), tmp_path)
    self_test(path, tmp_path)
    assert deploykit.verify(DIGITS, profile=path, device="qemu").passed


@pytest.mark.parametrize("name", ["i686", "mips64-octeon"])
def test_an_abi_of_its_own_runs_ahead_of_time(name):
    assert deploykit.verify(DIGITS, profile=name, shapes={"image": (1, 1, 8, 8)}, aot=True).passed


@pytest.mark.parametrize(
    ("name", "cpu", "feature"),
    [
        ("aarch64-dotprod", "cortex-a53", "dotprod"),
        ("aarch64-i8mm", "cortex-a76", "i8mm"),
        ("mips-dsp", "24Kc", "dsp"),
        ("powerpc-altivec", "603e", "altivec"),
        ("s390x-z14", NO_VECTORS, "vector"),
        ("x86-64-v3", "Nehalem", "avx"),
        ("x86-64-v4", "max", "avx512f"),
        ("riscv64-v", "sifive-u54", "v"),
    ],
)
def test_the_self_test_names_what_a_cpu_lacks(name, cpu, feature, tmp_path):
    with pytest.raises(
        InputError, match=f"its core \\d+ cannot run the instructions of {feature}\n"
    ):
        self_test(on_cpu(name, cpu, tmp_path), tmp_path)


@pytest.mark.parametrize("feature", ["zba", "zbb"])
def test_the_self_test_tries_what_a_kernel_may_not_list(feature, tmp_path):
    self_test(on_cpu("riscv64", "rv64", tmp_path, [feature]), tmp_path)
    with pytest.raises(InputError, match=f"cannot run the instructions of {feature}\n"):
        self_test(on_cpu("riscv64", "sifive-u54", tmp_path, [feature]), tmp_path)
