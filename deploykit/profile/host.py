"""The only place that looks at this machine's hardware."""

import functools
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from deploykit.profile import cpus, sysfs
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.profile.triples import parse_triple


def native_triple() -> str:
    return str(parse_triple(f"{platform.machine()}-linux-musl"))


def native_cpu() -> tuple[str, tuple[str, ...]]:
    """This CPU's name, and the features to switch off because a hypervisor hides them."""
    keys = "vendor_id|cpu family|model|CPU part|flags|Features"
    identity = re.findall(rf"^(?:{keys})\s*:.*", host_facts().cpuinfo, re.M)
    cpu, triple = cpus.host_cpu(repr(sorted(set(identity)))), native_triple()
    hidden = host_facts().absent(parse_triple(triple).architecture, cpus.features_of(triple, cpu))
    return cpu, tuple(f"-{name}" for name in hidden)


def why_host_cannot_run(profile: Profile) -> str | None:
    if profile.architecture is not host_facts().architecture:
        return f"this machine is {host_facts().machine}"
    absent = host_facts().absent(profile.architecture, cpus.enabled_features(profile))
    return f"this machine's CPU lacks {', '.join(absent)}" if absent else None


def host_cpu_files() -> str:
    """As `Facts.cpu_files` has them."""
    folder, lines = Path(sysfs.FOLDER), []
    for pattern in sysfs.FILES:
        for file in folder.glob(pattern):
            with suppress(OSError):
                lines.append(f"{file.relative_to(folder)}:{file.read_text().strip()}")
    return "\n".join(lines)


@functools.cache
def host_facts() -> Facts:
    cpuinfo, meminfo = (Path("/proc", name).read_text() for name in ("cpuinfo", "meminfo"))
    libc = (
        os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else "musl"
    )
    return Facts(platform.machine(), platform.release(), cpuinfo, meminfo, libc or "")
