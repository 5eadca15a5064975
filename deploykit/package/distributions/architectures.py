"""What each installer calls a profile's architecture."""

from deploykit.errors import InputError
from deploykit.profile.cpus import enabled_features
from deploykit.profile.schema import Profile

# pip goes by `uname -m`, which may be that of a newer CPU or of a 64-bit kernel.
_MACHINES = {
    "arm": "armv4tl armv5tel armv5tejl armv6l armv7l armv8l",
    "armeb": "armv5teb armv5tejb armv6b armv7b armv8b",
    "mips": "mips mips64",
    "mipsel": "mips mips64",
    "powerpc": "ppc ppc64",
    "powerpc64": "ppc64",
    "powerpc64le": "ppc64le",
}
_DEBIAN = {
    "x86_64": "amd64",
    "i686": "i386",
    "aarch64": "arm64",
    "powerpc64le": "ppc64el",
    **{name: name for name in ("mips", "mipsel", "powerpc", "riscv64", "s390x")},
}
# OpenWrt names a CPU too. These are the ones of which it has only one build.
_OPENWRT = {
    ("x86_64", None): "x86_64",
    ("i686", None): "i386_pentium4",
    ("aarch64", "cortex-a53"): "aarch64_cortex-a53",
    ("aarch64", "cortex-a72"): "aarch64_cortex-a72",
    ("aarch64", "cortex-a76"): "aarch64_cortex-a76",
    ("aarch64", "cortex-a55"): "aarch64_generic",
    ("arm", "arm926ej-s"): "arm_arm926ej-s",
    ("arm", "arm1176jzf-s"): "arm_arm1176jzf-s_vfp",
    ("arm", "cortex-a7"): "arm_cortex-a7_neon-vfpv4",
    ("arm", "cortex-a9"): "arm_cortex-a9_neon",
    ("armeb", "xscale"): "armeb_xscale",
    ("mips", "mips32r2"): "mips_24kc",
    ("mipsel", "mips32r2"): "mipsel_24kc",
}


def wheel_platforms(profile: Profile) -> list[str]:
    name = profile.architecture.name
    machines = _MACHINES.get(name, name).split()
    if name in ("arm", "armeb"):
        versions = {"v4t", "v5te", "v6", "v7"} & enabled_features(profile)
        oldest = max((int(version[1]) for version in versions), default=4)
        machines = [machine for machine in machines if int(machine[4]) >= oldest]
    return [f"linux_{machine}" for machine in machines]


def debian_architecture(profile: Profile) -> str:
    name = profile.architecture.name
    if name == "arm":
        return "armhf" if profile.hard_float_abi else "armel"
    if name not in _DEBIAN or not profile.hard_float_abi:
        raise _unknown("Debian has no port", profile, "dpkg --print-architecture")
    return _DEBIAN[name]


def opkg_architecture(profile: Profile) -> str:
    name = profile.architecture.name
    found = _OPENWRT.get((name, profile.cpu)) or _OPENWRT.get((name, None))
    # OpenWrt's MIPS has soft floats.
    if not found or (name.startswith("mips") and profile.hard_float_abi):
        raise _unknown("OpenWrt has no one name", profile, "opkg print-architecture")
    return found


def _unknown(cause: str, profile: Profile, command: str) -> InputError:
    return InputError(
        f"{cause} for {profile.describe_target()}",
        f"Give --architecture, as '{command}' prints it on the board.",
    )
