"""The name of an exported model, which is also that of its header and its library."""

import re
import unicodedata
from pathlib import Path

from deploykit.errors import InputError
from deploykit.support.packages import package_folder

_LIBRARIES = "c m dl rt pthread util crypt resolv anl nsl gcc gcc_s atomic unwind z deploykit"
_HEADER_FOLDERS = ("include", "libc/include/generic-musl", "libc/include/generic-glibc")


def default_name(title: str) -> str:
    """With an ending, so that a model called 'm' or 'time' does not hide libm or time.h."""
    plain = unicodedata.normalize("NFKD", Path(title).stem).encode("ascii", "ignore")
    words = re.findall(r"[a-z0-9]+", plain.decode().lower().lstrip("0123456789_- "))
    if words[-1:] != ["model"]:
        words.append("model")
    name = "_".join(words)
    return name if name[0].isalpha() else f"the_{name}"


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError("--name must be a C identifier that starts with a letter")
    headers = (package_folder("ziglang") / "lib" / each / f"{name}.h" for each in _HEADER_FOLDERS)
    hidden = f"<{name}.h>" if any(path.is_file() for path in headers) else None
    if name in _LIBRARIES.split():
        hidden = f"lib{name}"
    if hidden:
        raise InputError(f"--name {name} would hide the system's {hidden}", f"Try {name}_model.")
