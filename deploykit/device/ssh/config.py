"""Reads ssh_config. Paramiko parses it, but ignores Include."""

import glob
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import paramiko

from deploykit.errors import InputError
from deploykit.support.files import PathLike

MAX_INCLUDE_DEPTH = 16
_SYSTEM_FILE = Path("/etc/ssh/ssh_config")


def read_ssh_config(path: PathLike | None) -> paramiko.SSHConfig:
    home = Path.home() / ".ssh"
    sources = [(home / "config", home), (_SYSTEM_FILE, _SYSTEM_FILE.parent)]
    sources = [(Path(path), home)] if path else [s for s in sources if s[0].is_file()]
    try:
        lines = [line for source in sources for line in ("Host *", *_lines(*source, ["Host *"]))]
        return paramiko.SSHConfig.from_text("\n".join(lines))
    except (OSError, ValueError, paramiko.ConfigParseError) as error:
        raise InputError(
            f"cannot read the SSH configuration {sources[0][0]}: {error}",
            "--system-ssh lets the ssh program read it.",
        ) from error


def _lines(path: Path, folder: Path, blocks: list[str]) -> Iterator[str]:
    """`blocks` holds the Host or Match line in force in each file that led here."""
    if len(blocks) > MAX_INCLUDE_DEPTH:
        raise ValueError(f"Include is nested more than {MAX_INCLUDE_DEPTH} deep in {path}")
    block = blocks[-1]
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        parts = re.fullmatch(r"\s*(\w+)[\s=]+(.*)", line)
        keyword = parts[1].lower() if parts else ""
        if not parts or keyword != "include":
            block = line if keyword in ("host", "match") else block
            yield line
            continue
        for pattern in shlex.split(parts[2], comments=True):
            for name in sorted(glob.glob(str(Path(pattern).expanduser()), root_dir=folder)):  # noqa: PTH207
                if (folder / name).is_file():
                    yield from _lines(folder / name, folder, [*blocks, block])
                    yield block
