"""Whether code for a profile can run on a device. A misfit names both sides."""

import shlex

from deploykit.errors import InputError
from deploykit.profile.architectures import Architecture
from deploykit.profile.cpus import enabled_features, has_fpu
from deploykit.profile.hardware import Facts
from deploykit.profile.limits import check_supported, mips_has_fpu, traps_on_lwsync
from deploykit.profile.schema import Profile
from deploykit.toolchain.elf import ARM_BE8, uses_be8


def check_device_fits(profile: Profile, facts: Facts, device: str) -> None:
    """Before the agent is placed. A static agent does not care about the device's libc or ABI."""
    if not _can_execute(facts, profile.architecture):
        raise misfit(profile, device, f"it is {_describe(facts)}")
    check_supported(facts, device)
    _check_cpu(profile, facts, device)
    if facts.kernel_version and facts.kernel_version < profile.architecture.oldest_kernel:
        oldest = ".".join(map(str, profile.architecture.oldest_kernel))
        raise InputError(
            f"{device} runs Linux {facts.kernel}, and the agent needs {oldest} or later"
        )


def check_agent_fits(profile: Profile, facts: Facts, device: str) -> None:
    """For an agent that somebody else started. `facts` are the agent's own."""
    if not facts.elf_header:
        return
    arch = profile.architecture
    flag = arch.hard_float.elf_flag
    if facts.architecture is not arch:
        raise misfit(profile, device, f"its agent is {_describe(facts)}")
    if flag and bool(facts.elf_flags & flag) != profile.hard_float_abi:
        abi = "soft" if profile.hard_float_abi else "hard"
        raise misfit(profile, device, f"its agent uses the {abi}-float ABI")
    _check_cpu(profile, facts, device)


def probe_hint(device: str) -> str:
    command = f"deploykit probe --device {shlex.quote(device)} -o board.yaml"
    return f"'{command}' writes a profile that fits."


def _can_execute(facts: Facts, wanted: Architecture) -> bool:
    programs = facts.architecture
    kernel = facts.kernel_architecture
    if programs is None:
        return kernel is wanted
    natives = {programs.name, programs.also_runs, kernel.name if kernel else None}
    return wanted.name in natives and wanted.byte_order == programs.byte_order


def _check_cpu(profile: Profile, facts: Facts, device: str) -> None:
    arch = profile.architecture
    needed = enabled_features(profile)
    if arch.fpu_feature and not has_fpu(profile):
        needed &= arch.machine_flags.keys()
    if absent := facts.absent(arch, frozenset(needed)):
        raise misfit(profile, device, f"its CPU ({facts.machine}) lacks {', '.join(absent)}")
    if has_fpu(profile) and mips_has_fpu(facts) is False:
        raise misfit(profile, device, "its CPU has no FPU")
    if traps_on_lwsync(facts, arch) and "msync" not in enabled_features(profile):
        raise misfit(profile, device, "its CPU lacks lwsync, which the feature +msync avoids")
    same_order = bool(facts.elf_flags & ARM_BE8) == uses_be8(profile)
    if arch.be8_feature and facts.architecture is arch and facts.elf_header and not same_order:
        kinds = ("BE32", "BE8") if uses_be8(profile) else ("BE8", "BE32")
        raise misfit(profile, device, f"it runs {kinds[0]} code, not {kinds[1]}")


def _describe(facts: Facts) -> str:
    arch = facts.architecture
    return f"{arch.name}, {arch.bits}-bit {arch.byte_order}-endian" if arch else facts.machine


def misfit(profile: Profile, device: str, cause: str) -> InputError:
    return InputError(
        f"code for {profile.describe_target()} cannot run on {device}: {cause}",
        probe_hint(device),
    )
