"""Both kinds of export, built as a user would build them, and run under QEMU."""

import os
import random
import re
import shutil
import struct
import subprocess
import sysconfig

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from helpers import CMAKE_SKIPPING_CXX, DIGITS, model_of, normal, saved, sh

import deploykit
from deploykit.device.emulation.qemu import find_emulator
from deploykit.device.selection import DeviceRequest, reached
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import open_bundle
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference
from deploykit.runtime.linking import link_executable
from deploykit.toolchain.selection import select_toolchain

IMAGE = {"image": (np.arange(64, dtype=np.float32) % 17 / 16).reshape(1, 1, 8, 8)}

GCC = "s390x-linux-gnu-gcc"


def printed(text):
    return [np.array(line.rpartition(":")[2].split(), float) for line in text.splitlines()]


def assert_digits(text, times=1):
    expected = Reference(DIGITS, ["probabilities"]).run(IMAGE)["probabilities"]
    np.testing.assert_allclose(printed(text), [expected[0]] * times, 1e-4, 1e-7)


def symbols(archive, tmp_path):
    """The names that it defines for others, and those that it needs."""
    sh("ar", "x", archive, cwd=tmp_path)
    with next(tmp_path.glob("*.merged.o")).open("rb") as file:
        table = ELFFile(file).get_section_by_name(".symtab")
        found = [s for s in table.iter_symbols() if s["st_info"]["bind"] != "STB_LOCAL"]
    return [
        {s.name for s in found if (s["st_shndx"] != "SHN_UNDEF") == defined}
        for defined in (True, False)
    ]


def cmake(export, build, program="example"):
    options = ["--toolchain", export / "toolchain.cmake"]
    if program == "example":
        options += CMAKE_SKIPPING_CXX
    sh("cmake", "-S", export / "example", "-B", build, *options)
    sh("cmake", "--build", build, "--target", program)
    return build


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    made = {}

    def export(profile, aot):
        if (profile, aot) not in made:
            place = tmp_path_factory.mktemp("export") / "my sdk é"
            shapes = {"image": (1, 1, 8, 8)} if aot else None
            bundle = deploykit.build(
                DIGITS, profile=profile, shapes=shapes, output=place / "b"
            ).bundle
            made[profile, aot] = deploykit.export(bundle, output=place / "out", aot=aot)
        return made[profile, aot]

    return export


# zig takes a minute to build each target's libc. The exports for s390x are linked by GCC, below.
@pytest.mark.parametrize("aot", [False, True], ids=["sdk", "aot"])
@pytest.mark.parametrize("target", os.environ.get("DEPLOYKIT_TEST_PROFILES", "armeb").split())
def test_the_example_builds_with_cmake_and_matches_the_host(exported, target, aot, tmp_path):
    result = exported(target, aot)
    build = cmake(result.folder, tmp_path / "build")
    with reached(load_profile(target), DeviceRequest()) as device:
        launcher = device.launcher
    assert_digits(sh(*launcher, build / "example", cwd=result.folder))
    defined, needed = symbols(result.library, tmp_path)
    defined = {
        name for name in defined if ".private." not in name and not name.startswith("__sync_")
    }
    assert (result.folder / "licences/deploykit-LICENSE").exists()
    if aot:
        assert defined == {"digits_model_run", "digits_model_run_with"}
        assert not {name for name in needed if "TVM" in name or "alloc" in name or "_Z" in name}
    else:
        assert {name.partition("_")[0] for name in defined} == {"deploykit"}
        assert len(defined) == 16
    # One target is enough, since zig takes a minute to build the C++ library for each.
    if not aot and target == "armeb":
        build = cmake(result.folder, tmp_path / "build_cxx", "example_cxx")
        assert_digits(sh(*launcher, build / "example_cxx", cwd=result.folder), times=2)


@pytest.mark.parametrize("aot", [False, True], ids=["sdk", "aot"])
@pytest.mark.parametrize("target", ["s390x", "s390x-linux-gnu"])
def test_it_links_with_debian_s_gcc(exported, target, aot, tmp_path):
    result, program = exported(target, aot), tmp_path / "program"
    emulator = ["qemu-s390x", "-L", select_toolchain(load_profile("s390x-linux-gnu")).sysroot]
    root = shutil.copytree(result.folder, tmp_path / "moved")
    environment = os.environ | {"PKG_CONFIG_PATH": str(root / "lib/pkgconfig")}
    flags = sh("pkg-config", "--cflags", "--libs", result.name, env=environment).split()
    strict = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-o", program]
    sh(GCC, "-std=c89", *strict, root / "example/example.c", *flags)
    assert_digits(sh(*emulator, program, cwd=root))
    if not aot:
        # With libstdc++ beside the library's own C++ library, each throwing its own exceptions.
        sh("s390x-linux-gnu-g++", "-std=c++11", *strict, root / "example/example.cc", *flags)
        assert_digits(sh(*emulator, program, cwd=root), times=2)
        failed = subprocess.run([*emulator, program, "nowhere"], capture_output=True)
        assert (failed.returncode, b"nowhere/manifest.json" in failed.stderr) == (2, True)


def test_a_32_bit_sdk_needs_nothing_that_glibc_lacks_or_misreads(exported, tmp_path):
    _, needed = symbols(exported("armeb", False).library, tmp_path)
    # These take a time_t or an off_t, which have other sizes there.
    with_offsets = {"lseek", "mmap", "pread", "fseeko", "ftello", "fstat", "stat", "ftruncate"}
    assert "malloc" in needed
    assert not {name for name in needed if name.endswith("64") or name in with_offsets}


@pytest.mark.skipif(
    "armhf" not in os.environ.get("DEPLOYKIT_TEST_PROFILES", ""), reason="it builds another runtime"
)
def test_the_sdk_of_a_default_profile_runs_with_32_bit_glibc(exported, tmp_path):
    root, program = exported("armhf", False).folder, tmp_path / "program"
    emulator = ["qemu-arm", "-L", select_toolchain(load_profile("arm-linux-gnueabihf")).sysroot]
    shared = [f"-L{root}/lib/shared", f"-Wl,-rpath,{root}/lib/shared", "-ldeploykit"]
    for library in ([root / "lib/libdeploykit.a"], shared):
        sources = [f"-I{root}/include", root / "example/example.cc", *library]
        sh("arm-linux-gnueabihf-g++", *sources, "-pthread", "-lm", "-ldl", "-o", program)
        assert_digits(sh(*emulator, program, cwd=root), times=2)
        failed = subprocess.run([*emulator, program, "nowhere"], capture_output=True)
        assert (failed.returncode, b"nowhere/manifest.json" in failed.stderr) == (2, True)


def test_a_stripped_export_still_runs(exported, tmp_path):
    root = shutil.copytree(exported("armeb", False).folder, tmp_path / "sdk")
    library, archive = root / "bundle/model.so", root / "lib/libdeploykit.a"
    whole = library.read_bytes()
    sh("arm-linux-gnueabihf-strip", "--strip-unneeded", "-R", ".comment", library, archive)
    assert library.read_bytes() != whole
    sources = ["-Iinclude", "example/example.c", archive]
    sh(root / "bin/cc", *sources, "-o", "program", cwd=root)
    assert_digits(sh("qemu-armeb", "program", cwd=root))
    assert deploykit.verify(root / "bundle").passed


def test_the_compilers_are_found_on_another_machine(exported, tmp_path):
    """Where the paths of this one lead nowhere."""
    script = (exported("host", False).folder / "bin/cc").read_text()
    (tmp_path / "cc").write_text(re.sub(r"^(program|cache)=.*", r"\1=/nowhere", script, flags=re.M))
    command = ["/bin/sh", tmp_path / "cc", "--version"]
    assert "clang" in sh(*command, env=os.environ | {"PATH": sysconfig.get_path("scripts")})
    failed = subprocess.run(command, capture_output=True, text=True, env={"PATH": "/nowhere"})
    assert (failed.returncode, "pip install ziglang==" in failed.stderr) == (127, True)


@pytest.mark.parametrize("target", ["powerpc", "mips"])
def test_merging_objects_keeps_calls_right_where_they_go_through_tables(exported, target, tmp_path):
    export, profile = exported(target, True), load_profile(target)
    root, code, program = export.folder, tmp_path / "example.o", tmp_path / "example"
    sh(root / "bin/cc", "-I", root / "include", "-c", root / "example/example.c", "-o", code)
    # With only the parts of libc that it needs, since zig takes a minute to build it whole.
    link_executable(select_toolchain(profile), [code, export.library], program, is_c=True)
    assert_digits(sh(find_emulator(profile).program, program))


def test_two_models_link_into_one_program(exported, tmp_path):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w) b = Softmax<axis=1>(a) c = ArgMax<axis=1>(b)
        y_top = Add(c, i) y_same = Identity(x) y_row = Gather(w, i)
        f = Reshape(b, s) y_state = GRU<hidden_size=3>(f, g, r)
    """
    inputs = {
        "x": (np.arange(32 * 144, dtype=np.float32) % 17 / 16).reshape(1, 32, 12, 12),
        "i": np.array([0]),
    }
    weights = {"w": normal(32, 32, 3, 3) / 9, "g": normal(1, 9, 144), "r": normal(1, 9, 3)}
    path = saved(model_of(body, inputs, s=[32, 1, 144], **weights), tmp_path / '2 "odd??.onnx')
    bundle = deploykit.build(path, profile="armeb", output=tmp_path / "b").bundle
    first, second = (
        exported("armeb", True),
        deploykit.export(bundle, output=tmp_path / "second", aot=True),
    )
    (tmp_path / "both.c").write_text(
        "int one(void), two(void); int main(void) { return one() + two(); }"
    )
    compiler = first.folder / "bin/cc"
    for name, result in (("one", first), ("two", second)):
        source = result.folder / "example/example.c"
        sh(
            compiler,
            "-c",
            f"-Dmain={name}",
            "-I",
            result.folder / "include",
            source,
            "-o",
            tmp_path / f"{name}.o",
        )
    sh(
        compiler,
        "both.c",
        "one.o",
        "two.o",
        first.library,
        second.library,
        "-o",
        "both",
        cwd=tmp_path,
    )
    digits, *lines = sh("qemu-armeb", tmp_path / "both").splitlines()
    assert_digits(digits)
    expected = Reference(path, ["y_top", "y_same", "y_row", "y_state"]).run(inputs)
    for actual, wanted in zip(printed("\n".join(lines)), expected.values(), strict=True):
        np.testing.assert_allclose(actual, wanted.ravel(), 1e-4, 1e-5)


def test_a_static_model_keeps_its_checks_but_not_their_text(tmp_path):
    model = model_of("y = Gather(w, i)", {"i": np.array([0])}, w=normal(5, 4))
    bundle = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="host", output=tmp_path / "b"
    )
    result = deploykit.export(bundle.bundle, output=tmp_path / "out", aot=True, name="pick")
    (tmp_path / "main.c").write_text("""
        #include <pick.h>
        static char workspace[PICK_WORKSPACE_BYTES];
        int main(void) {
          const int64_t last = 4, beyond = 5;
          float row[4];
          return pick_run(&last, row, workspace) || !pick_run(&beyond, row, workspace);
        }
    """)
    include = result.folder / "include"
    sh(
        result.folder / "bin/cc",
        "-I",
        include,
        "main.c",
        result.library,
        "-o",
        "main",
        cwd=tmp_path,
    )
    sh(tmp_path / "main")
    assert b"is out of range" in (bundle.bundle / folder.LIBRARY).read_bytes()
    assert b"is out of range" not in result.library.read_bytes()


def test_a_size_with_no_bound_is_refused_with_the_flag_for_it(cli, digits_bundle, tmp_path):
    outcome = cli("export", digits_bundle, "-o", "out", "--aot")
    assert (outcome.status, "--max-shape image=Nx1x8x8" in outcome.err) == (2, True)
    model = model_of("y = ConstantOfShape(s)", {"s": np.array([2, 3])})
    bundle = deploykit.build(saved(model, tmp_path / "m.onnx"), profile="host", output="b").bundle
    outcome = cli("export", bundle, "-o", "out", "--aot")
    assert (outcome.status, "--max-shape y=NxN" in outcome.err) == (2, True)
    assert not (tmp_path / "out").exists()


def test_only_an_earlier_export_is_replaced(cli, host_bundle, tmp_path):
    assert [cli("export", host_bundle, "-o", "out").status for _ in range(2)] == [0, 0]
    (tmp_path / "out/example/mine.c").write_text("")
    assert "would delete 'example/mine.c'" in cli("export", host_bundle, "-o", "out").err


@pytest.fixture(scope="module")
def opener(exported, tmp_path_factory):
    """Runs the host's example on a bundle, and gives its status and its error."""
    result = exported("host", False)
    program = tmp_path_factory.mktemp("opener") / "example"
    flags = ["-I", result.folder / "include", result.folder / "example/example.c", result.library]
    sh(result.folder / "bin/cc", *flags, "-o", program)

    def run(bundle):
        done = subprocess.run([program, bundle], capture_output=True, timeout=20)
        return done.returncode, done.stderr.decode(errors="replace")

    run.program = program
    return run


def test_a_foreign_bundle_is_an_error(opener, digits_bundle):
    status, error = opener(digits_bundle)
    assert (status, "armeb-unknown-linux" in error) == (4, True)


def loaded_places(library):
    """Of its bytes that are not zero, those that are loaded. The first tell its machine."""
    with library.open("rb") as file:
        sections = [s for s in ELFFile(file).iter_sections() if s["sh_addr"]]
        stored = [(s["sh_offset"], s.data()) for s in sections if s["sh_type"] != "SHT_NOBITS"]
    return [*range(20), *(at + i for at, data in stored for i, byte in enumerate(data) if byte)]


def test_damage_to_a_library_s_headers_is_an_error_if_it_matters(opener, host_bundle, tmp_path):
    bundle = shutil.copytree(host_bundle, tmp_path / "b")
    whole, statuses = (bundle / "model.so").read_bytes(), []
    for place in range(0, 64 + 56 * 6, 2):
        (bundle / "model.so").write_bytes(whole[:place] + b"\x55" + whole[place + 1 :])
        statuses.append(opener(bundle)[0])
        if statuses[-1] == 0:
            assert_digits(sh(opener.program, bundle))
    assert set(statuses) == {0, 3}
    (bundle / "model.so").write_bytes(whole[: loaded_places(host_bundle / "model.so")[-1]])
    with pytest.raises(deploykit.InputError, match="damaged"):
        open_bundle(bundle)


def test_any_damage_is_an_error_and_line_endings_are_none(opener, host_bundle, tmp_path):
    bundle, chance = shutil.copytree(host_bundle, tmp_path / "b"), random.Random(0)
    for name in ("model.params", "model.so", "manifest.json"):
        whole = (bundle / name).read_bytes()
        solid = [i for i, byte in enumerate(whole) if byte not in b" \n"]
        if name == "model.so":
            solid = loaded_places(bundle / name)
        for place in (*chance.sample(solid[:300], 15), *chance.sample(solid, 15)):
            for content in (
                whole[:place],
                whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :],
            ):
                (bundle / name).write_bytes(content)
                assert opener(bundle)[0] in (3, 4), (name, place)
        (bundle / name).write_bytes(whole)
    (bundle / "manifest.json").write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert opener(bundle)[0] == 0
    (bundle / "manifest.json").write_text("[" * 10**6)
    assert opener(bundle)[0] == 3


def test_absurd_headers_are_refused_though_their_hashes_are_right(opener, host_bundle, tmp_path):
    bundle = shutil.copytree(host_bundle, tmp_path / "b")
    manifest, whole = open_bundle(bundle).manifest, (bundle / "model.params").read_bytes()
    tensor = whole.index(struct.pack("<Q", 0xDD5E40F096B4A13F))
    for place in (16, 24, tensor - 8, tensor + 24, tensor + 32):
        for number in (2**31 - 1, 2**40, 2**63, 2**64 - 1):
            (bundle / "model.params").write_bytes(
                whole[:place] + struct.pack("<Q", number) + whole[place + 8 :]
            )
            folder.seal(bundle, manifest)
            assert opener(bundle)[0] == 3, (place, number)


def test_misuse_gives_codes_and_messages(exported, tmp_path):
    inputs = {"ids é😀": np.zeros(3, np.int64)}
    model = model_of("j = Add(i, i) y = Gather(w, j)", {"i": inputs["ids é😀"]}, w=normal(4, 2))
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].input[1] = (
        "ids é😀"
    )
    bundle = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="armeb", output=tmp_path / "b"
    ).bundle
    (tmp_path / "misuse.cc").write_text(r"""
        #include <cstdio>
        #include <deploykit.hpp>
        #define TRY(action) try { action; puts("0"); } \
            catch (const deploykit::Error& e) { printf("%d %s\n", e.code, e.what()); }
        int main(int, char** words) {
          deploykit::Model m(words[1]);
          TRY(m.Run());
          TRY(m.Set<int64_t>("other", {{3}, {0, 1, 1}}));
          TRY(m.Set<int32_t>("ids é😀", {{3}, {0, 1, 1}}));
          TRY(m.Set<int64_t>("ids é😀", {{2}, {0, 1}}));
          TRY(m.Set<int64_t>("ids é😀", {{3}, {0, 1}}));
          TRY(m.Set<int64_t>("ids é😀", {{3}, {0, 1, 1}}); m.Run(); m.Get<float>("y"));
          TRY(m.Get<double>("y"));
          TRY(m.Set<int64_t>("ids é😀", {{3}, {0, 1, 2}}); m.Run());
          TRY(m.Get<float>("y"));
        }
    """)
    sdk = exported("armeb", False)
    sh(
        sdk.folder / "bin/c++",
        "-I",
        sdk.folder / "include",
        "misuse.cc",
        sdk.library,
        "-o",
        "misuse",
        cwd=tmp_path,
    )
    lines = sh("qemu-armeb", tmp_path / "misuse", bundle).splitlines()
    assert [int(line[0]) for line in lines] == [1, 1, 1, 1, 1, 0, 1, 6, 1]
    assert "out of range" in lines[7]
