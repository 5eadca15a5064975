"""Interpreting stored descriptions of boards. They are written in their kernels' formats."""

import struct

import pytest

from deploykit.device.fit import check_device_fits
from deploykit.errors import InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.lookup import load_profile
from deploykit.profile.writing import profile_from_facts, profile_yaml


def header(bits, order, machine, flags=0):
    start = b"\x7fELF" + bytes([bits // 32, 2 if order == ">" else 1]) + bytes(12)
    middle = struct.pack(f"{order}H", machine) + bytes(16 if bits == 32 else 28)
    return (start + middle + struct.pack(f"{order}I", flags)).ljust(64, b"\0")


HARD_ARM, AARCH64 = header(32, "<", 40, 0x05000400), header(64, "<", 183)
PI_4 = "Features\t: half thumb vfp edsp neon vfpv3 tls vfpv4 idiva idivt\nCPU part\t: 0xd08"
BOARDS = {
    "pi zero": Facts(
        "armv6l",
        "6.1.21+",
        "Features\t: half thumb vfp edsp java tls\nCPU architecture: 7\nCPU part\t: 0xb76",
        elf_header=HARD_ARM,
    ),
    "pi 4, 32-bit programs": Facts(
        "aarch64", "6.6.31", PI_4, elf_header=HARD_ARM, auxv=struct.pack("<II", 16, 0x3FB0D6)
    ),
    "pi 5": Facts(
        "aarch64",
        "6.6.31",
        "Features\t: fp asimd asimdhp asimddp\nCPU part\t: 0xd0b",
        elf_header=AARCH64,
    ),
    "tegra 2": Facts(
        "armv7l",
        "3.1.10",
        "Features\t: swp half thumb vfp edsp vfpv3 vfpv3d16\nCPU part\t: 0xc09",
        elf_header=HARD_ARM,
    ),
    "bcm4708": Facts(
        "armv7l",
        "4.14.1",
        "Features\t: half thumb fastmult edsp tls\nCPU part\t: 0xc09",
        elf_header=header(32, "<", 40, 0x05000200),
    ),
    "ixp425": Facts(
        "armv5teb",
        "3.10.49",
        "Processor\t: XScale-IXP42x Family rev 1 (v5b)\nFeatures\t: swp half thumb fastmult edsp",
        elf_header=header(32, ">", 40, 0x05000200),
    ),
    "ath79": Facts(
        "mips",
        "5.15.1",
        "cpu model\t\t: MIPS 74Kc V5.0\nisa\t\t\t: mips1 mips2 mips32r1 mips32r2",
        elf_header=header(32, ">", 8),
    ),
    "mt7621": Facts(
        "mips", "5.15.1", "cpu model\t\t: MIPS 1004Kc V2.15", elf_header=header(32, "<", 8)
    ),
    "bcm63xx": Facts(
        "mips",
        "2.6.30",
        "cpu model\t\t: Broadcom BMIPS4350 V7.5\nisa\t\t\t: mips1 mips2 mips32r1",
        elf_header=header(32, ">", 8),
    ),
    "p1010": Facts(
        "ppc",
        "5.10.1",
        "cpu\t\t: e500v2",
        elf_header=header(32, ">", 20),
        auxv=struct.pack(">II", 16, 0x84E08000),
    ),
    "atom": Facts(
        "x86_64",
        "5.10.0",
        "flags\t\t: sse2 ssse3 sse4_1 sse4_2 movbe popcnt",
        elf_header=header(64, "<", 62),
    ),
}


@pytest.mark.parametrize(
    ("board", "triple", "cpu", "features"),
    [
        ("pi zero", "arm-unknown-linux-musleabihf", "arm1176jzf-s", ""),
        ("pi 4, 32-bit programs", "arm-unknown-linux-musleabihf", "cortex-a7", ""),
        ("pi 5", "aarch64-unknown-linux-musl", "cortex-a76", ""),
        ("tegra 2", "arm-unknown-linux-musleabihf", "cortex-a9", "-d32 -neon"),
        ("bcm4708", "arm-unknown-linux-musleabi", "cortex-a9", "-d32 -neon -vfp2sp -vfp3d16sp"),
        ("ixp425", "armeb-unknown-linux-musleabi", "xscale", ""),
        ("ath79", "mips-unknown-linux-musl", "mips32r2", "+soft-float"),
        ("mt7621", "mipsel-unknown-linux-musl", "mips32r2", "+soft-float"),
        ("p1010", "powerpc-unknown-linux-musleabi", "ppc", "-hard-float"),
        ("atom", "x86_64-unknown-linux-musl", "x86-64-v2", "+movbe"),
    ],
)
def test_the_written_profile_loads_and_fits(tmp_path, board, triple, cpu, features):
    (tmp_path / "b.yaml").write_text(profile_yaml(profile_from_facts(BOARDS[board], "b", board)))
    profile = load_profile(tmp_path / "b.yaml")
    assert (profile.triple, profile.cpu, " ".join(profile.features)) == (triple, cpu, features)
    check_device_fits(profile, BOARDS[board], board)


@pytest.mark.parametrize(
    ("board", "profile", "cause"),
    [
        ("pi zero", "armhf", r"armhf \(.*cortex-a9\) cannot run on pi zero: .*lacks d32, neon, v7"),
        ("tegra 2", "armhf", "lacks d32, neon"),
        ("pi 5", "armeb", "it is aarch64, 64-bit little-endian"),
        ("ixp425", "armeb", "lacks"),
        ("mt7621", "mips", "it is mipsel, 32-bit little-endian"),
        ("ath79", "mips64", "it is mips, 32-bit big-endian"),
        ("bcm63xx", "mips", "lacks mips32r2"),
        ("p1010", "powerpc", "lacks hard-float"),
        ("atom", "x86-64-v3", "lacks avx, avx2"),
    ],
)
def test_a_misfit_names_both_sides(board, profile, cause):
    with pytest.raises(InputError, match=cause):
        check_device_fits(load_profile(profile), BOARDS[board], board)


@pytest.mark.parametrize(
    ("board", "profile"),
    [("pi 5", "armhf"), ("pi 4, 32-bit programs", "aarch64"), ("tegra 2", "armv6")],
)
def test_a_kernel_runs_more_than_its_programs_show(board, profile):
    assert check_device_fits(load_profile(profile), BOARDS[board], board) is None


def test_a_kernel_that_is_too_old():
    profile = profile_from_facts(BOARDS["bcm63xx"], "b", "modem")
    with pytest.raises(InputError, match=r"Linux 2\.6\.30, and the agent needs 2\.6\.39"):
        check_device_fits(profile, BOARDS["bcm63xx"], "modem")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("/lib/ld-linux-armhf.so.3\nldd (Debian GLIBC 2.36-9+rpt2) 2.36", "glibc 2.36"),
        ("/lib/ld-musl-mips-sf.so.1\nmusl libc (mips-sf)\nVersion 1.2.4", "musl 1.2.4"),
        ("/lib/ld-uClibc-0.9.33.2.so\nsh: ldd: not found", "uClibc"),
        ("", "unknown"),
    ],
)
def test_libc(text, name):
    assert Facts(libc=text).libc_name == name


def test_cores_and_memory():
    facts = Facts(
        cpuinfo="Processor\t: ARMv7\nprocessor\t: 0\nprocessor\t: 1", meminfo="MemTotal:  60 kB"
    )
    assert (facts.cores, facts.memory_bytes) == (2, 61440)
