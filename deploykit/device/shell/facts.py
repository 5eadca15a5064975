"""Collects raw facts about a board with nothing but a shell and BusyBox's commonest applets."""

import re

from deploykit.device.shell.base import Shell
from deploykit.profile import sysfs
from deploykit.profile.hardware import Facts

_SCRIPT = f"""
    exec 2>/dev/null
    s() {{ echo; echo "@@fact $1"; }}
    s machine; uname -m
    s kernel; uname -r
    s cpuinfo; cat /proc/cpuinfo
    s meminfo; cat /proc/meminfo
    s mounts; cat /proc/mounts
    s elf_header; dd if=/proc/self/exe bs=64 count=1 || dd if=/bin/sh bs=64 count=1
    s auxv; cat /proc/self/auxv
    s libc; ls /lib/ld* /lib64/ld*; ldd --version 2>&1
    s cpu_files; (cd {sysfs.FOLDER} && grep . /dev/null {" ".join(sysfs.FILES)})
    s end
"""


def collect_facts(shell: Shell) -> Facts:
    _, *parts = re.split(rb"\n@@fact (\w+)\n", shell.run(_SCRIPT).output)
    names = [name.decode() for name in parts[::2]]
    return Facts.from_raw(dict(zip(names, parts[1::2], strict=True)))
