"""Vendors' GNU toolchains, tried with Debian's cross compilers."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from boards import tool
from helpers import DIGITS, assert_matches, model_of, normal

import deploykit
from deploykit import InputError, ToolError
from deploykit.profile.lookup import load_profile
from deploykit.support.processes import output_of
from deploykit.toolchain.checks import check_artefact, needed_versions
from deploykit.toolchain.selection import select_toolchain
from deploykit.toolchain.zig import Zig, zig_command, zig_program

S390X = "s390x-linux-gnu"
# An agent takes a minute to build, so by default only the one that other tests share.
ASKED_FOR = {"arm-linux-gnueabihf"} & set(os.environ.get("DEPLOYKIT_TEST_PROFILES", "").split())


def profile_with(folder, toolchain, base="s390x"):
    path = folder / "vendor.yaml"
    path.write_text(json.dumps({"extends": base, "toolchain": toolchain}))
    return path


def wrapper(path, lines=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{lines}\nexec {tool(f"{S390X}-g++")} "$@"\n')
    path.chmod(0o755)


@pytest.mark.parametrize("name", [S390X, *ASKED_FOR])
def test_a_dynamic_agent_runs_models_on_that_system_s_glibc(name):
    result = deploykit.verify(DIGITS, profile=name)
    assert (result.passed, result.notes) == (True, ())
    assert {"libc.so.6", "libstdc++.so.6"} <= needed_versions(
        deploykit.build(profile=name).agent
    ).keys()
    inputs = {"x": normal(70, 40), "d": normal(9, dtype="float64")}
    model = model_of("y = MatMul(x, w) s = Sin(d) y2 = Cast<to=10>(s)", inputs, w=normal(40, 30))
    assert_matches(name, model, inputs, threads=2)


@pytest.mark.skipif(shutil.which("armeb-linux-gnueabi-g++"), reason="zig does not stand in here")
def test_armeb_linux_gnueabi_works_with_no_compiler_and_no_sysroot():
    result = deploykit.verify(DIGITS, profile="armeb-linux-gnueabi")
    assert result.passed
    assert "static agent of the same ABI" in result.notes[0]


@pytest.mark.parametrize("kind", ["yocto", "buildroot"])
def test_an_sdk(tmp_path, kind):
    sdk = tmp_path / "my sdk"
    wrapper(sdk / "bin/s390x-vendor-linux-g++")
    if kind == "yocto":
        script = f'export PATH="{sdk}/bin:$PATH"\nexport CXX="s390x-vendor-linux-g++ -march=z196"\n'
        (sdk / "environment-setup-s390x-vendor-linux").write_text(script)
    toolchain = select_toolchain(load_profile(profile_with(tmp_path, {"sdk": "my sdk"})))
    flags = ("-march=z196",) * (kind == "yocto")
    assert toolchain.compiler == (str(sdk / "bin/s390x-vendor-linux-g++"), *flags)
    assert (toolchain.sysroot / "lib/libc.so.6").exists()


def test_zig_finds_its_libc_by_the_same_path_from_any_folder(monkeypatch):
    monkeypatch.chdir(zig_program().parent.parent)
    assert f'"{zig_program().parent.resolve()}/lib"' in output_of(zig_command("asking", ["env"]))


def test_a_wrong_compiler_is_caught_before_the_build(tmp_path, monkeypatch):
    wrapper(tmp_path / "old-g++", '[ "$1" = -dumpfullversion ] && echo 4.8.5 && exit')
    for toolchain, base, kind, message in [
        ({"prefix": "./old-"}, "s390x", ToolError, r"is GCC 4\.8\.5, and TVM's runtime needs 9"),
        (
            {"prefix": S390X},
            "armhf",
            InputError,
            "for 64-bit big-endian s390x, but .* little-endian arm",
        ),
        ({"prefix": "nonesuch-"}, "s390x", ToolError, r"needs 'nonesuch-g\+\+'"),
        ({"sdk": "."}, "s390x", InputError, "not an SDK"),
        ({"kind": "gnu"}, "s390x", InputError, r"vendor\.yaml:1: a GNU toolchain needs"),
        ({"glibc": 2.3}, "s390x", InputError, "in quotes"),
    ]:
        with pytest.raises(kind, match=message):
            deploykit.build(profile=profile_with(tmp_path, toolchain, base))


def test_artefacts_are_checked_against_the_sysroot(tmp_path):
    agent, toolchain = deploykit.build(profile=S390X).agent, select_toolchain(load_profile(S390X))
    shutil.copytree(
        toolchain.sysroot / "lib", tmp_path / "lib", ignore=shutil.ignore_patterns("*.a")
    )
    older = replace(toolchain, sysroot=tmp_path)
    check_artefact(agent, older)
    for name, family in (("libstdc++.so.6", "GLIBCXX"), ("libc.so.6", "GLIBC")):
        library = tmp_path / "lib" / name
        version = max(v for v in needed_versions(agent)[name] if v.startswith(f"{family}_"))
        library.write_bytes(
            library.read_bytes().replace(version.encode(), version.lower().encode())
        )
        with pytest.raises(ToolError, match=f"it needs .*{version}"):
            check_artefact(agent, older)
    (tmp_path / "lib/libm.so.6").unlink()
    with pytest.raises(ToolError, match=r"it needs libm\.so\.6"):
        check_artefact(agent, older)


@pytest.mark.parametrize("other", ["armeb-v5", "armhf", "aarch64_be", "mips"])
def test_an_artefact_for_another_target_is_caught(digits_bundle, other):
    with pytest.raises(
        ToolError, match=f"for 32-bit big-endian arm BE8 soft-float ABI, but {other} is"
    ):
        check_artefact(Path(digits_bundle) / "model.so", Zig(load_profile(other)))
