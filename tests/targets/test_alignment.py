"""Code for a CPU that needs alignment has it, and the emulator fails code that does not."""

import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from assembly import assembled, profile_from
from helpers import model_of, saved

import deploykit
from deploykit.device.selection import DeviceRequest, reached
from deploykit.errors import DeviceError
from deploykit.profile import cpus
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference
from deploykit.runtime.c_programs import link_c_program
from deploykit.support.processes import run_commands
from deploykit.toolchain.selection import select_toolchain
from deploykit.toolchain.zig import Zig
from deploykit.workflows.bundles.compilation import Extras, compile_model
from deploykit.workflows.shared.programs import program_of

# ARMv5's agent takes a minute to build, so by default its models run with --aot.
AOT = "armeb-v5" not in os.environ.get("DEPLOYKIT_TEST_PROFILES", "").split()

# Each puts the address of `data` in a register, runs the instructions, and exits.
ARM = "ldr r4, =data; mov r5, #1; {}; mov r0, #0; mov r7, #1; svc 0"
THUMB = (
    "ldr r4, =data; adr r0, 1f + 1; bx r0; .ltorg; .thumb; "
    "1: movs r5, #1; {}; movs r0, #0; movs r7, #1; svc 0"
)
MIPS = "lui $8, %hi(data); addiu $8, $8, %lo(data); {}; li $4, 0; li $2, 4001; syscall"
POWERPC = "lis 4, data@ha; addi 4, 4, data@l; li 5, 1; {}; li 3, 0; li 0, 1; sc"
RISCV = ".option norelax; lla a1, data; {}; li a0, 0; li a7, 93; ecall"

# The profile, the program, its legal instructions, and those that must each end it.
PLANTED = {
    "ARMv5": (
        "armeb-v5",
        ARM,
        "ldrb r0, [r4, #1]; ldrsb r0, [r4, #3]; strb r0, [r4, r5]; ldrh r0, [r4, #2]; "
        "ldr r0, [r4, #4]; ldrd r0, r1, [r4, #8]; strd r0, r1, [r4]; pld [r4, #1]; "
        "cmp r5, #1; ldrne r0, [r4, #1]; add r6, r4, #4; ldm r6, {r0, r1}",
        [
            "ldr r0, [r4, #2]",
            "str r0, [r4, r5]",
            "ldr r4, [r4, #1]",
            "ldr r0, [sp, #1]",
            "ldrh r0, [r4, #1]",
            "ldrsh r0, [r4, r5]",
            "strh r0, [r4, #3]",
            "ldrd r0, r1, [r4]; ldrd r0, r1, [r4, #4]",
            "strd r0, r1, [r4, #12]",
            "add r4, r4, #2; ldm r4, {r0, r1}",
        ],
    ),
    "Thumb": (
        "armeb-v5",
        THUMB,
        "ldrb r0, [r4, r5]; ldrsb r0, [r4, r5]; ldrh r0, [r4, #2]; str r0, [r4, #4]",
        ["ldr r0, [r4, r5]", "strh r0, [r4, r5]", "adds r4, #2; ldr r0, [r4]"],
    ),
    "little-endian ARMv5": (
        "{triple: arm-linux-musleabi, cpu: arm926ej-s, features: [-strict-align]}",
        ARM,
        "ldrb r0, [r4, #1]; ldr r0, [r4, #4]",
        ["ldr r0, [r4, #2]"],
    ),
    "ARMv6": ("armv6", ARM, "ldr r0, [r4, #1]; strh r0, [r4, #3]; ldrd r0, r1, [r4, #4]", []),
    "MIPS": (
        "mips",
        MIPS,
        "lwl $9, 1($8); lwr $9, 4($8); swl $9, 3($8); swr $9, 6($8); lh $9, 2($8)",
        ["lw $9, 2($8)", "sh $9, 1($8)"],
    ),
    "PowerPC": (
        "powerpc",
        POWERPC,
        "lwz 3, 1(4); sth 3, 3(4); lwbrx 3, 4, 5; lfd 1, 4(4); stfs 1, 8(4)",
        ["lfs 1, 2(4)", "stfd 1, 1(4)", "lfsx 1, 4, 5", "stfdux 1, 4, 5", "stfiwx 1, 4, 5"],
    ),
    "RISC-V": (
        "riscv64",
        RISCV,
        "lbu a0, 1(a1); lhu a0, 2(a1); lwu a0, 4(a1); ld a0, 8(a1); fsw fa0, 4(a1)",
        [
            "lw a0, 2(a1)",
            "sh a0, 1(a1)",
            "sd a0, 4(a1)",
            "flw fa0, 1(a1)",
            "addi a1, a1, 4; c.ld a0, 0(a1)",
            "addi a1, a1, 2; c.sw a0, 0(a1)",
        ],
    ),
}


def emulated(profile, program):
    with reached(profile, DeviceRequest("qemu")) as device:
        words = [*device.launcher, program]
    return subprocess.run(words, capture_output=True, text=True, cwd=program.parent, timeout=60)


@pytest.mark.parametrize("name", PLANTED)
def test_the_emulator_traps_exactly_what_the_cpu_cannot_do(name, tmp_path):
    text, template, legal, illegal = PLANTED[name]
    profile = profile_from(text, tmp_path)

    def status_of(instructions):
        program = assembled(profile, tmp_path, template.format(instructions))
        return emulated(profile, program).returncode

    assert status_of(legal) == 0
    assert {line: status_of(line) for line in illegal} == dict.fromkeys(illegal, -signal.SIGBUS)


@pytest.mark.parametrize("offset", [4090, 4092, 4094])
@pytest.mark.parametrize(
    ("name", "legal", "illegal"),
    [
        # Read as one long instruction, a legal pair could pass for a wider access.
        ("RISC-V", "c.lw a0, 4(a1); c.nop", "addi a1, a1, 2; c.lw a0, 4(a1)"),
        ("Thumb", "strb r0, [r4, #1]; ldrb r0, [r4, #1]", "ldr r0, [r4, r5]"),
    ],
)
def test_short_instructions_at_the_end_of_a_page(name, legal, illegal, offset, tmp_path):
    text, template, *_ = PLANTED[name]
    profile, jump = load_profile(text), "j" if name == "RISC-V" else "bl"
    for instructions, status in ((legal, 0), (illegal, -signal.SIGBUS)):
        placed = f"{jump} 2f; .balign 4096; .space {offset}; 2: {instructions}"
        program = assembled(profile, tmp_path, template.format(placed))
        assert emulated(profile, program).returncode == status


def test_an_access_is_not_held_to_the_rule_of_an_earlier_instruction(tmp_path):
    """QEMU 7 leaves on the callback of a block's last instruction, and calls it for an atomic."""
    # With shared memory mapped, QEMU's atomics are real ones.
    mmap = "li a0, 0; li a1, 4096; li a2, 3; li a3, 0x21; li a4, -1; li a5, 0; li a7, 222; ecall"
    last_in_page = "j 2f; .balign 4096; .space 4092; 2: sd a0, 256(a0)"
    text = RISCV.format(f"{mmap}; addi a1, a0, 4; {last_in_page}; amoadd.w a0, a0, (a1)")
    profile = load_profile("riscv64")
    assert emulated(profile, assembled(profile, tmp_path, text)).returncode == 0


@pytest.mark.parametrize(
    ("text", "strict"),
    [
        ("armeb-v5", True),
        ("{triple: arm-linux-musleabi, cpu: generic}", True),
        ("{triple: arm-linux-musleabi, cpu: arm920t, features: [-strict-align]}", True),
        ("{extends: arm-linux-gnueabihf, cpu: arm926ej-s, features: [+vfp2]}", True),
        ("armv6", False),
    ],
)
def test_c_code_keeps_to_the_cpu_s_rule_whatever_the_profile_says(text, strict, tmp_path):
    profile = profile_from(text, tmp_path)
    source, listing = tmp_path / "load.cc", tmp_path / "load.s"
    source.write_text("int load(char* p) { int v; __builtin_memcpy(&v, p + 1, 4); return v; }")
    toolchain = select_toolchain(profile)
    run_commands([toolchain.cxx("compiling", ["-O2", "-g0", "-S", source, "-o", listing])])
    loads_a_word = "r0, [r0, #1]" in listing.read_text() and "ldrb" not in listing.read_text()
    assert loads_a_word != strict


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    """Its rows have odd lengths, so most start at no multiple of 4."""
    random = np.random.default_rng(0)
    body = """
        wide = Pad(x, pads)
        y_pool = MaxPool<kernel_shape=[2,2]>(wide)
        y_conv = ConvInteger<pads=[1,1,1,1]>(x, w)
        y_joined = Concat<axis=3>(x, x)
    """
    # As the example of an export fills it.
    x = (np.arange(3 * 5 * 11) % 2).astype(np.uint8).reshape(1, 3, 5, 11)
    weights = random.integers(0, 256, (5, 3, 3, 3), dtype=np.uint8)
    model = model_of(body, {"x": x}, pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]), w=weights)
    return saved(model, tmp_path_factory.mktemp("bytes") / "bytes.onnx"), {"x": x}


def test_a_byte_model_is_verified_and_counted_on_armv5(byte_model):
    result = deploykit.verify(byte_model[0], profile="armeb-v5", instructions=True, aot=AOT)
    assert result.passed
    assert result.instructions > 1000
    assert not any("naligned" in note for note in result.notes)


def test_a_bundle_that_was_compiled_without_the_rule_fails(byte_model, tmp_path, monkeypatch):
    (path, inputs), profile = byte_model, load_profile("armeb-v5")
    with monkeypatch.context() as patch:
        patch.setattr(cpus, "required_alignment", lambda profile: None)
        extras = Extras(static=tmp_path if AOT else None)
        bundle = compile_model(path, profile, {}, None, tmp_path / "bundle", extras).bundle
    with (
        pytest.raises(DeviceError, match=r"unaligned access: .* needs a multiple of") as caught,
        reached(profile, DeviceRequest(aot=AOT)) as device,
        device.open() as session,
    ):
        session.load(program_of(bundle)).run(inputs)
    # --aot compiles every bundle again.
    assert AOT or "build it again" in caught.value.hint


@pytest.mark.parametrize("target", ["armeb-v5", "mips", "powerpc"])
def test_an_aot_export_is_aligned(byte_model, target, tmp_path):
    (path, inputs), profile = byte_model, load_profile(target)
    compile_model(path, profile, {}, None, tmp_path / "bundle")
    export = deploykit.export(tmp_path / "bundle", output=tmp_path / "out", aot=True)
    # With only the parts of libc that it needs, since zig would build all of it for each target.
    inputs_of_link = [export.folder / "example/example.c", export.library]
    link_c_program(Zig(profile), inputs_of_link, tmp_path / "p", [export.folder / "include"])
    done = emulated(profile, tmp_path / "p")
    assert done.returncode == 0, done.stderr
    printed = dict(line.split(":") for line in done.stdout.splitlines())
    assert list(printed) == ["y_pool", "y_conv", "y_joined"]
    for name, expected in Reference(path, list(printed)).run(inputs).items():
        np.testing.assert_array_equal(np.array(printed[name].split(), int), expected.ravel())


def test_a_qemu_without_plugins_says_that_it_checks_nothing(byte_model, tmp_path):
    program = tmp_path / "qemu"
    refusal = 'case "$*" in *-plugin*) echo "unknown option" >&2; exit 1;; esac'
    program.write_text(f'#!/bin/sh\n{refusal}\nexec {shutil.which("qemu-armeb")} "$@"\n')
    program.chmod(0o755)
    profile = tmp_path / "board.yaml"
    profile.write_text("{extends: armeb-v5, emulator: ./qemu}")
    result = deploykit.verify(byte_model[0], profile=profile, aot=AOT)
    assert result.passed
    assert any("Unaligned accesses were not looked for" in note for note in result.notes)
    checks = deploykit.doctor(profile=profile).checks
    assert any("accesses are not looked for" in check.detail for check in checks)


def test_glibc_on_risc_v_is_not_checked_and_a_note_says_so(tmp_path):
    text = '{extends: riscv64, triple: riscv64-linux-gnu, toolchain: {glibc: "2.40", sysroot: .}}'
    with reached(profile_from(text, tmp_path), DeviceRequest()) as device:
        assert "-plugin" not in device.launcher
        assert "glibc makes some" in device.notes[0]
