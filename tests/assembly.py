"""Tiny programs in assembly, for any profile."""

from deploykit.profile.lookup import load_profile
from deploykit.support.processes import run_commands
from deploykit.toolchain.zig import Zig, zig_command


def profile_from(text, folder):
    """A shipped profile's name, or a profile's YAML."""
    if not text.startswith("{"):
        return load_profile(text)
    (folder / "board.yaml").write_text(text)
    return load_profile(folder / "board.yaml")


def assembled(profile, folder, text):
    """A program with no libc, which zig would take a while to build."""
    source, object_file, program = folder / "p.s", folder / "p.o", folder / "p"
    source.write_text(f".globl start\nstart: {text}\n.data\n.balign 8\ndata: .zero 32\n")
    compiling = ["cc", *Zig(profile).target_flags, "-c", source, "-o", object_file]
    run_commands([zig_command("assembling", compiling)])
    run_commands([zig_command("linking", ["ld.lld", "-e", "start", object_file, "-o", program])])
    return program
