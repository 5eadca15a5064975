"""Kernels that the self-test decides on. A seccomp filter takes this one's newer calls away."""

import json
import platform
import shlex
import struct
import sys

import pytest
from boards import tool
from helpers import normal

import deploykit
from deploykit.device.shell import self_test
from deploykit.device.shell.command import CommandShell
from deploykit.profile.hardware import Facts
from deploykit.profile.lookup import load_profile
from deploykit.support.processes import Command

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it has x86's call numbers")

# Runs a command, for which the calls after LAST, and the call MISSING, fail with ENOSYS.
WITHOUT_CALLS = """
import ctypes, os, struct, sys
last, missing = map(int, sys.argv[1:3])
LOAD, IF_ABOVE, IF_EQUAL, RETURN, ALLOW, ENOSYS = 0x20, 0x25, 0x15, 6, 0x7FFF0000, 0x50026
steps = [(LOAD, 0, 0, 0), (IF_ABOVE, 2, 0, last), (IF_EQUAL, 1, 0, missing)]
steps += [(RETURN, 0, 0, ALLOW), (RETURN, 0, 0, ENOSYS)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, NO_NEW_PRIVS, SECCOMP = ctypes.CDLL(None).prctl, 38, 22
assert prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[3], sys.argv[3:])
"""
LAST_OF_2_6_27 = 294


@pytest.fixture
def old_board(tmp_path, monkeypatch):
    """Gives the options for a board that says it runs Linux 2.6.27, and lacks one call more."""
    (tmp_path / "bin").mkdir()
    (uname := tmp_path / "bin/uname").write_text('[ "$1" = -r ] && echo 2.6.27 || echo x86_64\n')
    uname.chmod(0o755)
    (tmp_path / "filter.py").write_text(WITHOUT_CALLS)

    def options(missing=LAST_OF_2_6_27 + 1):
        launcher = [
            sys.executable,
            "-S",
            f"{tmp_path}/filter.py",
            str(LAST_OF_2_6_27),
            str(missing),
        ]
        shell = ["env", f"PATH={uname.parent}:/usr/bin:/bin", f"TMPDIR={tmp_path}", "sh"]
        project = {
            "devices": {"old": {"address": f"exec:{shlex.join(shell)}", "launcher": launcher}}
        }
        (tmp_path / "project.yaml").write_text(json.dumps(project))
        monkeypatch.setenv("DEPLOYKIT_PROJECT", str(tmp_path / "project.yaml"))
        return {"device": "old"}

    return options


def test_the_calls_of_linux_2_6_27_are_enough(host_bundle, old_board):
    assert deploykit.verify(host_bundle, **old_board()).passed


@pytest.mark.parametrize(
    ("call", "need"), [(202, "futexes"), (56, "threads"), (160, "pipes"), (73, "file locks")]
)
def test_the_self_test_names_what_a_kernel_lacks(host_bundle, old_board, call, need):
    with pytest.raises(deploykit.InputError, match=rf"Linux 2\.6\.27, .* self-test of {need}"):
        deploykit.run(host_bundle, {"image": normal(1, 1, 8, 8)}, **old_board(call))


def test_a_mips_kernel_that_refuses_our_kind_of_nan(tmp_path, monkeypatch):
    header = struct.pack(">4sBB12xH16xI12x", b"\x7fELF", 1, 2, 8, 0x70001407)
    monkeypatch.setattr(self_test, "collect_facts", lambda _: Facts("mips", elf_header=header))
    shell, profile = (
        CommandShell("x2000", Command("starting a shell", ["sh"]), 60),
        load_profile("mips"),
    )
    self_test.run_self_test(shell, profile, str(tmp_path), [tool("qemu-mips"), "-cpu", "24Kc"])
    with pytest.raises(deploykit.DeviceError, match="ieee754=relaxed"):
        self_test.run_self_test(shell, profile, str(tmp_path), [tool("qemu-mips"), "-cpu", "P5600"])
