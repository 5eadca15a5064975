"""The only place that looks at this machine's hardware."""

import functools
import platform
import re
from pathlib import Path

from deploykit.profile import cpus
from deploykit.profile.architectures import parse_triple
from deploykit.profile.schema import Profile

# LLVM's name and the kernel's, for the optional instructions that kernels may come to use.
_KERNEL_FLAGS = {
    "x86_64": {
        **{name: name for name in ("ssse3", "sse4a", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
        **{f"avx512{part}": f"avx512{part}" for part in ("f", "bw", "cd", "dq", "vl", "vbmi")},
        **{f"avx512{part}": f"avx512_{part}" for part in ("vnni", "bf16", "fp16", "vbmi2")},
        **{"sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "bmi2": "bmi2"},
        **{"avxvnni": "avx_vnni", "gfni": "gfni", "movbe": "movbe"},
    },
    "aarch64": {"dotprod": "asimddp", "fullfp16": "asimdhp", "sve": "sve", "sve2": "sve2"},
}


def native_triple() -> str:
    return str(parse_triple(f"{platform.machine()}-linux-musl"))


def native_cpu() -> tuple[str, tuple[str, ...]]:
    """This CPU's name, and the features to switch off because a hypervisor hides them."""
    identity = re.findall(r"^(?:vendor_id|cpu family|model|CPU part)\s*:.*", _cpuinfo(), re.M)
    cpu = cpus.host_cpu(repr((sorted(set(identity)), sorted(_kernel_flags()))))
    hidden = _absent(cpus.features_of(native_triple(), cpu))
    return cpu, tuple(f"-{name}" for name in hidden)


def why_host_cannot_run(profile: Profile) -> str | None:
    machine = platform.machine()
    if not re.fullmatch(profile.architecture.spellings, machine):
        return f"this machine is {machine}"
    absent = _absent(cpus.enabled_features(profile))
    return f"this machine's CPU lacks {', '.join(absent)}" if absent else None


def _absent(features: frozenset[str]) -> list[str]:
    flags = _KERNEL_FLAGS.get(platform.machine(), {})
    return sorted(name for name in features & flags.keys() if flags[name] not in _kernel_flags())


@functools.cache
def _cpuinfo() -> str:
    return Path("/proc/cpuinfo").read_text()


def _kernel_flags() -> set[str]:
    line = re.search(r"^(?:flags|Features)\s*:(.*)", _cpuinfo(), re.M)
    return set(line[1].split()) if line else set()
