"""Writes profiles as YAML: a resolved one, or one for a machine that was probed."""

import re
from typing import Any

import yaml

from deploykit.errors import InputError
from deploykit.profile import cpus
from deploykit.profile.architectures import Architecture
from deploykit.profile.hardware import Facts
from deploykit.profile.limits import check_supported, has_nan2008_programs, mips_has_fpu
from deploykit.profile.schema import (
    FORMAT_VERSION,
    SOFT_FLOAT,
    EmulatorSection,
    Profile,
    ToolchainSection,
)
from deploykit.profile.sysfs import board_figures

# Their code is that of a generic CPU, so estimates know them by the emulated one.
# Each has its sign in the cpuinfo, and the CPU that its features alone would ask for.
_CORES_ONLY_QEMU_NAMES = (
    ("24Kf", r"MIPS (24|34|1004)K", None),
    ("34Kf", r"MIPS (24|34|1004)K", "74Kf"),
    ("e500v2", r"cpu\s*: e500v2", None),
    ("e6500", r"cpu\s*: e6500", "power9"),
)


def profile_yaml(profile: Profile) -> str:
    fields = profile.model_dump(mode="json", exclude={"name"})
    for section in ("toolchain", "emulator", "caches", "memory"):
        fields[section] = _stated(fields[section])
    fields = {"version": FORMAT_VERSION, **_stated(fields)}
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1000)


def _stated(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that are not empty, with 1400.0 as 1400."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in fields.items()
        if value
    }


def profile_from_facts(facts: Facts, name: str, device: str) -> Profile:
    """The agent is static, so the profile may use an FPU that the device's own programs ignore."""
    if (arch := facts.architecture) is None:
        raise InputError(f"{device} is '{facts.machine}', which deploykit does not support")
    check_supported(facts, device)
    flag = arch.hard_float.elf_flag
    ending = "" if "" in arch.triple_endings else "eabihf" if facts.elf_flags & flag else "eabi"
    triple = f"{arch.name}-unknown-linux-musl{ending}"
    cpu, features = facts.cpu_and_features(arch, triple)
    if "+msa" in features:
        features += ["+fp64", "+nan2008"] if has_nan2008_programs(facts) else ["+fp64"]
    if facts.absent(arch, cpus.features_of(triple, cpu, tuple(features))):
        raise InputError(f"deploykit does not support {device}: its CPU is older than the {cpu}")
    if arch.soft_float and not flag and not _has_fpu(facts, arch, triple, cpu, features):
        if arch.fpu_feature:
            # Among these is the e500, which lacks `lwsync`. All have `msync`.
            features = [f"-{arch.fpu_feature}", "+msync"]
            triple += "eabi"
        else:
            features = [*features, SOFT_FLOAT]
    if (requested := arch.on_request.get(cpu)) and _has_fpu(facts, arch, triple, cpu, features):
        features.append(f"+{requested}")
    return Profile(
        name=name,
        description=f"{facts.machine}, Linux {facts.kernel}, {facts.cores} core(s)",
        triple=triple,
        cpu=cpu,
        features=tuple(features),
        toolchain=ToolchainSection(),
        emulator=EmulatorSection(cpu=_emulated_cpu(facts, arch, features)),
        **board_figures(facts, cpu),
    )


def _emulated_cpu(facts: Facts, arch: Architecture, features: list[str]) -> str | None:
    asked = arch.qemu_cpu_for(features)
    for cpu, sign, in_place_of in _CORES_ONLY_QEMU_NAMES:
        if asked == in_place_of and re.search(sign, facts.own_cpuinfo):
            return cpu
    return asked


def _has_fpu(facts: Facts, arch: Architecture, triple: str, cpu: str, features: list[str]) -> bool:
    if arch.fpu_feature:
        return arch.fpu_feature in cpus.features_of(triple, cpu, tuple(features))
    return bool(mips_has_fpu(facts))
