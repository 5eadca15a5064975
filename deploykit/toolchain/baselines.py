"""Which CPU the runtime and its libc are compiled for, so that CPUs of one ABI share them.

Kernels are always compiled for the profile's own CPU.
"""

from dataclasses import dataclass

from deploykit.profile.cpus import code_features, enabled_features
from deploykit.profile.schema import Profile


@dataclass(frozen=True)
class Baseline:
    cpu: str
    """As zig spells it."""
    needs: str
    """LLVM's names of the features that a CPU must have to run its code."""
    excludes: str = ""
    """Those of CPUs that dropped some of its instructions."""


_ARMV7 = "aclass v5te v6 v7"
_VFP3 = "vfp2sp vfp3d16sp vfp3d16"
# By ELF machine and width, best first. Architectures with an `agent_cpu` need none.
_BASELINES = {
    (40, 32): (
        Baseline("generic+v7a+neon", f"{_ARMV7} {_VFP3} d32 neon"),
        Baseline("generic+v7a+vfp3d16", f"{_ARMV7} {_VFP3}"),
        Baseline("generic+v7a", _ARMV7, excludes="vfp2sp"),
        # ARMv6 and later have another byte order for code, and need not have the kernel's atomics.
        Baseline("generic+v5te", "v5te", excludes="v6 vfp2sp"),
    ),
    (8, 32): (Baseline("mips32r2", "mips32r2", excludes="mips32r6"),),
    (8, 64): (Baseline("mips64r2", "mips64r2", excludes="mips64r6"),),
    (20, 32): (Baseline("603e", "hard-float fres frsqrte", excludes="booke spe"),),
    (21, 64): (Baseline("e5500", "booke isel 64bit"),),
    (22, 64): (Baseline("z196", "interlocked-access1"),),
}


def runtime_cpu(profile: Profile) -> str:
    """zig's -mcpu for the runtime: a baseline if one suits, else the profile's own CPU."""
    baseline = _baseline(profile)
    if baseline is None:
        return own_cpu(profile)
    # What is not an optional instruction may be a limit or another ABI, as soft float is.
    architecture = profile.architecture
    optional = {*architecture.kernel_flags, *architecture.on_request.values()} - {"hard-float"}
    kept = [feature for feature in code_features(profile) if feature[1:] not in optional]
    return baseline.cpu + _spelt_features(kept)


def program_cpu(profile: Profile) -> str:
    """For a user's programs: the runtime's, whose libc is built, unless that loses instructions."""
    baseline = _baseline(profile)
    optional = enabled_features(profile) & profile.architecture.kernel_flags.keys()
    if baseline and optional <= set(baseline.needs.split()):
        return runtime_cpu(profile)
    return own_cpu(profile)


def own_cpu(profile: Profile) -> str:
    shared = profile.architecture.agent_cpu
    return shared or _spelt(profile.cpu) + _spelt_features(code_features(profile))


def _baseline(profile: Profile) -> Baseline | None:
    architecture = profile.architecture
    for baseline in _BASELINES.get((architecture.elf_machine, architecture.bits), ()):
        enabled = enabled_features(profile)
        if enabled.issuperset(baseline.needs.split()) and enabled.isdisjoint(
            baseline.excludes.split()
        ):
            return baseline
    return None


def _spelt_features(features: list[str]) -> str:
    return "".join(feature[0] + _spelt(feature[1:]) for feature in features)


def _spelt(llvm_name: str) -> str:
    return llvm_name.replace("-", "_").replace(".", "_")
