"""Interpreting stored descriptions of boards. They are written in their kernels' formats."""

import re
import struct
from dataclasses import replace

import pytest

import deploykit
from deploykit.device.fit import check_device_fits
from deploykit.device.memory import available_bytes, is_on_ram_disk
from deploykit.device.transports import ssh
from deploykit.errors import InputError
from deploykit.profile.cpus import enabled_features, vector_unit
from deploykit.profile.hardware import Facts
from deploykit.profile.lookup import load_profile
from deploykit.profile.writing import profile_from_facts, profile_yaml


def header(bits, order, machine, flags=0):
    start = b"\x7fELF" + bytes([bits // 32, 2 if order == ">" else 1]) + bytes(12)
    middle = struct.pack(f"{order}H", machine) + bytes(16 if bits == 32 else 28)
    return (start + middle + struct.pack(f"{order}I", flags)).ljust(64, b"\0")


HARD_ARM, AARCH64 = header(32, "<", 40, 0x05000400), header(64, "<", 183)
PI_4 = "Features\t: half thumb vfp edsp neon vfpv3 tls vfpv4 idiva idivt\nCPU part\t: 0xd08"
OCTEON = "cpu model\t\t: Cavium Octeon+ V0.1\nisa\t\t\t: mips1 mips2 mips3 mips4 mips5 mips64r2"
MIPS32, MIPS64, POWER = header(32, ">", 8), header(64, ">", 8), header(64, ">", 21)
RISCV, S390X = header(64, "<", 243), header(64, ">", 22)


def arm_core(features, part, implementer="0x41", variant="0x0"):
    lines = [f"Features\t: {features}", f"CPU implementer\t: {implementer}", "CPU architecture: 8"]
    return "\n".join([*lines, f"CPU variant\t: {variant}", f"CPU part\t: {part}", "", ""])


def hwcap(layout, bits):
    return struct.pack(layout, 16, bits)


def riscv(kernel, letters, extensions="", core=""):
    bits = sum(1 << ord(letter) - ord("a") for letter in letters)
    cpuinfo = f"isa\t\t: rv64{letters}{extensions}\n{core}"
    return Facts("riscv64", kernel, cpuinfo, elf_header=RISCV, auxv=hwcap("<QQ", bits))


def power(kernel, cpu, bits):
    return Facts("ppc64", kernel, f"cpu\t\t: {cpu}", elf_header=POWER, auxv=hwcap(">QQ", bits))


A55 = "fp asimd fphp asimdhp asimddp"
X60 = "model name\t: Spacemit(R) X60"
BOARDS = {
    "edgerouter, edgeos": Facts("mips64", "3.10.107", OCTEON, elf_header=MIPS32),
    "edgerouter, openwrt": Facts("mips64", "5.15.1", OCTEON, elf_header=MIPS64),
    "malta 64": Facts(
        "mips64",
        "6.1.0",
        "cpu model\t\t: MIPS 5KE V0.0  FPU V0.0\nisa\t\t\t: mips1 mips64r2",
        elf_header=MIPS64,
    ),
    "x2000": Facts(
        "mips",
        "4.4.94",
        "cpu model\t: Ingenic XBurst@II.V2 V0.0  FPU V0.0\nisa\t: mips1 mips2 mips32r2",
        elf_header=header(32, "<", 8, 0x70001407),
    ),
    "x2000, with its extensions": Facts(
        "mips",
        "4.4.94",
        "cpu model\t: Ingenic XBurst@II.V2 V0.0  FPU V0.0\nisa\t: mips1 mips2 mips32r2\n"
        "ASEs implemented\t: msa",
        elf_header=header(32, "<", 8, 0x70001407),
    ),
    "mt7621, with its extensions": Facts(
        "mips",
        "6.6.141",
        "cpu model\t: MIPS 1004Kc V2.15\nisa\t: mips1 mips2 mips32r1 mips32r2\n"
        "ASEs implemented\t: mips16 dsp mt",
        elf_header=header(32, "<", 8),
    ),
    "ar9344, old kernel": Facts(
        "mips",
        "3.3.8",
        "cpu model\t: MIPS 74Kc V4.12\nASEs implemented\t: mips16 dsp",
        elf_header=header(32, ">", 8),
    ),
    "ar9331, old kernel": Facts(
        "mips",
        "3.3.8",
        "cpu model\t: MIPS 24Kc V7.4\nASEs implemented\t: mips16",
        elf_header=header(32, ">", 8),
    ),
    "mpc8641": Facts(
        "ppc",
        "5.10.1",
        "cpu\t\t: 7448, altivec supported",
        elf_header=header(32, ">", 20),
        auxv=struct.pack(">II", 16, 0x9C000000),
    ),
    "t2080": Facts(
        "ppc64",
        "5.10.1",
        "cpu\t\t: e6500, altivec supported",
        elf_header=header(64, ">", 21),
        auxv=struct.pack(">QQ", 16, 0xDC008000),
    ),
    "t31": Facts(
        "mips",
        "3.10.14",
        "cpu model\t: Ingenic Xburst V0.0  FPU V0.0\nisa\t: mips32r1",
        elf_header=header(32, "<", 8),
    ),
    "loongson 2k": Facts(
        "mips64",
        "4.19.0",
        "cpu model\t: Loongson-2K V0.3  FPU V0.1\nisa\t: mips32r1 mips32r2 mips64r2",
        elf_header=header(64, "<", 8),
    ),
    "i6400": Facts("mips", "5.4.0", "isa\t\t\t: mips32r1 mips32r2 mips32r6", elf_header=MIPS32),
    "lexra": Facts("mips", "3.10.90", "isa\t\t\t: mips1", elf_header=MIPS32),
    "strongarm": Facts("armv4l", "3.2.0", "Features\t: swp half", elf_header=header(32, "<", 40)),
    "s3c2440": Facts(
        "armv4tl", "3.2.0", "Features\t: swp half thumb", elf_header=header(32, "<", 40)
    ),
    "omap2420": Facts(
        "armv6l", "3.2.0", arm_core("swp half thumb vfp edsp", "0xb36"), elf_header=HARD_ARM
    ),
    "armada xp": Facts(
        "armv7l",
        "4.4.0",
        arm_core("half thumb vfp edsp vfpv3 vfpv3d16", "0x584", "0x56"),
        elf_header=HARD_ARM,
    ),
    "no proc": Facts("armv7b", "4.4.0", elf_header=header(32, ">", 40, 0x05800200)),
    "no proc, hard float": Facts("armv7l", "4.4.0", elf_header=HARD_ARM),
    "no proc, power": Facts("ppc64", "4.4.0", elf_header=POWER),
    "exynos 9810": Facts(
        "aarch64",
        "4.9.59",
        arm_core(A55, "0xd05") + arm_core(A55, "0x002", "0x53"),
        elf_header=AARCH64,
    ),
    "unlike cores": Facts(
        "aarch64",
        "4.9.0",
        arm_core(A55, "0xd05") + arm_core("fp asimd", "0x800", "0x51"),
        elf_header=AARCH64,
    ),
    "graviton 3": Facts(
        "aarch64", "6.1.0", arm_core(f"{A55} sve i8mm", "0xd40"), elf_header=AARCH64
    ),
    "p2020, old kernel": Facts(
        "ppc",
        "3.0.48",
        "cpu\t\t: e500v2",
        elf_header=header(32, ">", 20),
        auxv=hwcap(">II", 0x84E08000),
    ),
    "power6": power("4.19.0", "POWER6 (architected), altivec supported", 0xDC007600),
    "ps3": power("4.19.0", "Cell Broadband Engine, altivec supported", 0xDC010000),
    "power7, old kernel": power("3.10.0", "POWER7 (architected)", 0xDC0065C2),
    "power9": Facts(
        "ppc64le",
        "6.1.0",
        "cpu\t\t: POWER9",
        elf_header=header(64, "<", 21),
        auxv=hwcap("<QQ", 0xDC0065C2),
    ),
    "z10": Facts(
        "s390x",
        "3.10.0",
        "processor 0: version = FF,  identification = 0123,  machine = 2097",
        elf_header=S390X,
        auxv=hwcap(">QQ", 0x3FF),
    ),
    "z15": Facts("s390x", "6.1.0", "machine = 8561", elf_header=S390X, auxv=hwcap(">QQ", 0x2BFF)),
    "e51": riscv("6.1.0", "imac"),
    "d1": riscv("5.4.61", "imafdcv"),
    "k1": riscv("6.6.36", "imafdcv"),
    "k1, old kernel": riscv("6.1.15", "imafdcv", "_sstc_zicbom", X60),
    "k1, vectors switched off": riscv("6.1.15", "imafdc", core=X60),
    "sg2000": riscv("5.10.4", "imafdvcsu"),
    "d1, new kernel": riscv("6.6.0", "imafdcv", core="uarch\t\t: thead,c906"),
    "sg2042": riscv("6.6.0", "imafdcv", core="mvendorid\t: 0x5b7\nmarchid\t\t: 0x0"),
    "jh7110": riscv("6.8.0", "imafdc", "_zicsr_zba_zbb", "uarch\t\t: sifive,u74-mc"),
    "jh7110, old kernel": riscv("5.15.0", "imafdc", core="uarch\t\t: sifive,u74-mc"),
    "pi 3, 32-bit kernel": Facts(
        "armv7l", "4.1.19", PI_4.replace("d08", "d03"), elf_header=HARD_ARM
    ),
    "pi 5, 32-bit programs": Facts(
        "aarch64", "6.1.47", arm_core(A55, "0xd0b"), elf_header=HARD_ARM
    ),
    "pi 4, linux32": Facts("armv8l", "6.6.31", PI_4, elf_header=HARD_ARM),
    "geode": Facts("i586", "4.19.0", "flags\t\t: fpu cmov mmx", elf_header=header(32, "<", 3)),
    "n270": Facts("i686", "4.19.0", "flags\t\t: fpu sse2 ssse3", elf_header=header(32, "<", 3)),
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
        ("pi 4, 32-bit programs", "arm-unknown-linux-musleabihf", "cortex-a72", ""),
        ("pi 3, 32-bit kernel", "arm-unknown-linux-musleabihf", "cortex-a53", ""),
        ("pi 5, 32-bit programs", "arm-unknown-linux-musleabihf", "cortex-a76", ""),
        ("graviton 3", "aarch64-unknown-linux-musl", "generic", "+dotprod +fullfp16 +i8mm"),
        ("x2000", "mipsel-unknown-linux-musl", "mips32r2", ""),
        (
            "x2000, with its extensions",
            "mipsel-unknown-linux-musl",
            "mips32r5",
            "+msa +fp64 +nan2008",
        ),
        (
            "mt7621, with its extensions",
            "mipsel-unknown-linux-musl",
            "mips32r2",
            "+dsp +soft-float",
        ),
        ("ar9344, old kernel", "mips-unknown-linux-musl", "mips32r2", "+dsp +soft-float"),
        ("mpc8641", "powerpc-unknown-linux-musl", "7400", ""),
        ("t2080", "powerpc64-unknown-linux-musl", "e5500", "+altivec"),
        ("t31", "mipsel-unknown-linux-musl", "mips32", ""),
        ("loongson 2k", "mipsel-unknown-linux-musl", "mips32r2", ""),
        ("bcm63xx", "mips-unknown-linux-musl", "mips32", "+soft-float"),
        ("k1, old kernel", "riscv64-unknown-linux-musl", "sifive-u54", "+v +zba +zbb"),
        ("k1, vectors switched off", "riscv64-unknown-linux-musl", "sifive-u54", "+zba +zbb"),
        ("jh7110", "riscv64-unknown-linux-musl", "sifive-u74", "+zba +zbb"),
        ("sg2000", "riscv64-unknown-linux-musl", "sifive-u54", ""),
        ("d1, new kernel", "riscv64-unknown-linux-musl", "sifive-u54", ""),
        ("sg2042", "riscv64-unknown-linux-musl", "sifive-u54", ""),
        ("pi 5", "aarch64-unknown-linux-musl", "cortex-a76", ""),
        ("tegra 2", "arm-unknown-linux-musleabihf", "cortex-a9", "-d32 -neon +fp16"),
        ("bcm4708", "arm-unknown-linux-musleabi", "cortex-a9", "-d32 -neon -vfp2sp -vfp3d16sp"),
        ("ixp425", "armeb-unknown-linux-musleabi", "xscale", ""),
        ("ath79", "mips-unknown-linux-musl", "mips32r2", "+soft-float"),
        ("mt7621", "mipsel-unknown-linux-musl", "mips32r2", "+soft-float"),
        ("p1010", "powerpc-unknown-linux-musleabi", "ppc", "-hard-float +msync"),
        ("p2020, old kernel", "powerpc-unknown-linux-musleabi", "ppc", "-hard-float +msync"),
        ("edgerouter, edgeos", "mips-unknown-linux-musl", "mips32r2", "+soft-float"),
        ("edgerouter, openwrt", "mips64-unknown-linux-musl", "mips64r2", "+soft-float"),
        ("malta 64", "mips64-unknown-linux-musl", "mips64r2", ""),
        ("s3c2440", "arm-unknown-linux-musleabi", "arm920t", ""),
        ("armada xp", "arm-unknown-linux-musleabihf", "cortex-a8", "-d32 -neon"),
        ("no proc", "armeb-unknown-linux-musleabi", "cortex-a8", "-d32 -neon -vfp2sp -vfp3d16sp"),
        ("no proc, hard float", "arm-unknown-linux-musleabihf", "cortex-a8", "-d32 -neon"),
        ("no proc, power", "powerpc64-unknown-linux-musl", "ppc64", "-altivec"),
        ("exynos 9810", "aarch64-unknown-linux-musl", "generic", ""),
        ("unlike cores", "aarch64-unknown-linux-musl", "generic", ""),
        ("power6", "powerpc64-unknown-linux-musl", "ppc64", ""),
        ("ps3", "powerpc64-unknown-linux-musl", "ppc64", ""),
        ("d1", "riscv64-unknown-linux-musl", "sifive-u54", ""),
        ("n270", "i686-unknown-linux-musl", "pentium4", "+ssse3"),
        ("atom", "x86_64-unknown-linux-musl", "x86-64-v2", "+movbe"),
    ],
)
def test_the_written_profile_loads_and_fits(tmp_path, board, triple, cpu, features):
    (tmp_path / "b.yaml").write_text(profile_yaml(profile_from_facts(BOARDS[board], "b", board)))
    profile = load_profile(tmp_path / "b.yaml")
    assert (profile.triple, profile.cpu, " ".join(profile.features)) == (triple, cpu, features)
    check_device_fits(profile, BOARDS[board], board)


@pytest.mark.parametrize(
    ("board", "emulated"),
    [
        ("x2000, with its extensions", "P5600"),
        ("mt7621, with its extensions", "34Kf"),
        ("ar9344, old kernel", "74Kf"),
        ("ar9331, old kernel", "24Kf"),
        ("t2080", "e6500"),
    ],
)
def test_the_emulated_cpu_has_the_board_s_extensions(board, emulated):
    assert profile_from_facts(BOARDS[board], "b", board).emulator.cpu == emulated


@pytest.mark.parametrize(
    ("board", "profile", "cause"),
    [
        ("pi zero", "armhf", r"armhf \(.*cortex-a9\) cannot run on pi zero: .*lacks d32, neon, v7"),
        ("tegra 2", "armhf", "lacks d32, neon"),
        ("pi 5", "armeb", "it is aarch64, 64-bit little-endian"),
        ("ixp425", "armeb", "lacks"),
        ("mt7621", "mips", "it is mipsel, 32-bit little-endian"),
        ("ath79", "mips64", "it is mips, 32-bit big-endian"),
        ("ar9331, old kernel", "mips-dsp", "lacks dsp"),
        ("mt7621, with its extensions", "mipsel-msa", "lacks msa"),
        ("p1010", "powerpc-altivec", "lacks altivec"),
        ("bcm63xx", "mips", "lacks mips32r2"),
        ("p1010", "powerpc", "lacks hard-float"),
        ("atom", "x86-64-v3", "lacks avx, avx2"),
        ("edgerouter, openwrt", "mips64", "its CPU has no FPU"),
        ("s3c2440", "armel", "lacks v5te"),
        ("exynos 9810", "aarch64-dotprod", "lacks dotprod"),
        ("unlike cores", "aarch64-dotprod", "lacks dotprod"),
        ("power6", "powerpc64", "lacks isel"),
        ("ps3", "powerpc64", "lacks isel"),
        ("power7, old kernel", "powerpc64", r"Linux 3\.10\.0, and the agent needs 3\.13"),
        ("z10", "s390x", "lacks load-store-on-cond"),
        ("d1, new kernel", "riscv64-v", "lacks v"),
        ("pi 3, 32-bit kernel", "aarch64", "it is arm, 32-bit"),
        ("no proc", "armeb-v5", "runs BE8 code"),
    ],
)
def test_a_misfit_names_both_sides(board, profile, cause):
    with pytest.raises(InputError, match=cause):
        check_device_fits(load_profile(profile), BOARDS[board], board)


@pytest.mark.parametrize(
    ("board", "profile"),
    [
        ("pi 5", "armhf"),
        ("pi 4, 32-bit programs", "aarch64"),
        ("pi 4, linux32", "aarch64"),
        ("pi 5, 32-bit programs", "aarch64-dotprod"),
        ("tegra 2", "armv6"),
        ("edgerouter, edgeos", "mips"),
        ("edgerouter, openwrt", "mips64-octeon"),
        ("p2020, old kernel", "powerpc-e500"),
        ("atom", "i686"),
    ],
)
def test_a_kernel_runs_more_than_its_programs_show(board, profile):
    assert check_device_fits(load_profile(profile), BOARDS[board], board) is None


@pytest.mark.parametrize(
    ("board", "profile", "reason"),
    [
        ("i6400", "mips", "release 6"),
        ("lexra", "mips", "only mips1"),
        ("strongarm", "armel", "armv4l"),
        ("omap2420", "armv6", "ARM1136 r0"),
        ("e51", "riscv64", "lacks the extensions D, F"),
        ("geode", "i686", "lacks SSE2"),
        ("z10", "s390x", "older than the z196|lacks load-store-on-cond"),
    ],
)
def test_a_cpu_that_no_profile_suits_is_refused_with_the_reason(board, profile, reason):
    with pytest.raises(InputError, match=reason):
        profile_from_facts(BOARDS[board], "b", board)
    with pytest.raises(InputError, match=reason):
        check_device_fits(load_profile(profile), BOARDS[board], board)


def test_lwsync_is_refused_only_where_the_kernel_does_not_emulate_it():
    profile = load_profile("powerpc-e500").model_copy(update={"features": ("-hard-float",)})
    assert check_device_fits(profile, BOARDS["p1010"], "p1010") is None
    with pytest.raises(InputError, match="lacks lwsync"):
        check_device_fits(profile, BOARDS["p2020, old kernel"], "p2020")


@pytest.mark.parametrize(
    ("board", "shipped"),
    [
        ("pi 5", "aarch64-dotprod"),
        ("graviton 3", "aarch64-i8mm"),
        ("k1", "riscv64-v"),
        ("z15", "s390x-z14"),
        ("power9", "powerpc64le"),
    ],
)
def test_probe_gives_the_vector_instructions_of_the_shipped_profile(board, shipped):
    probed, profile = profile_from_facts(BOARDS[board], "b", board), load_profile(shipped)
    optional = profile.architecture.kernel_flags.keys()
    assert enabled_features(profile) & optional <= enabled_features(probed)
    assert vector_unit(probed) == vector_unit(profile) is not None


def test_available_memory_on_old_and_new_kernels():
    old = "MemFree: 10 kB\nBuffers: 1 kB\nCached: 20 kB\nShmem: 5 kB\nSwapFree: 100 kB"
    assert available_bytes(old) == 126 * 1024
    assert available_bytes(f"{old}\nMemAvailable: 7 kB") == 107 * 1024
    assert available_bytes("") is None


def test_a_path_is_on_the_nearest_mount():
    mounts = "rootfs / rootfs rw\n/dev/root / squashfs ro\nnone /my\\040tmp tmpfs rw"
    paths = ["/opt/model", "/my tmp/a/b", "/my tmp2", "model"]
    assert [is_on_ram_disk(mounts, path) for path in paths] == [False, True, False, False]


def test_a_kernel_that_is_too_old():
    profile = profile_from_facts(BOARDS["bcm63xx"], "b", "modem")
    with pytest.raises(InputError, match=r"Linux 2\.6\.26, and the agent needs 2\.6\.27"):
        check_device_fits(profile, replace(BOARDS["bcm63xx"], kernel="2.6.26"), "modem")


def test_an_extension_that_the_kernel_does_not_list_is_left_to_the_self_test():
    profile = profile_from_facts(BOARDS["jh7110"], "b", "board")
    assert check_device_fits(profile, BOARDS["jh7110, old kernel"], "board") is None


@pytest.mark.parametrize(
    ("board", "note"),
    [
        ("pi 3, 32-bit kernel", "a 64-bit kernel would run .* --profile aarch64,"),
        ("pi 4, linux32", "its 64-bit kernel runs .* --profile aarch64,"),
        ("pi 5, 32-bit programs", "its 64-bit kernel runs .* --profile aarch64-dotprod,"),
        ("pi 5", "^$"),
        ("tegra 2", "^$"),
    ],
)
def test_probe_says_where_aarch64_code_could_run(board, note, monkeypatch):
    monkeypatch.setattr(ssh, "read_facts", lambda *_: BOARDS[board])
    assert re.search(note, " ".join(deploykit.probe(device="ssh://127.0.0.1").notes))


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
