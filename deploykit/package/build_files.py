"""The files around an exported library: CMake, pkg-config, compilers, examples and licences."""

import functools
import shlex
import shutil
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import jinja2

from deploykit.support.cache import cache_root
from deploykit.support.packages import package_folder
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.zig import Zig, zig_program

_ZIG_LICENCES = {"libc++": "lib/libcxx/LICENSE.TXT", "libc++abi": "lib/libcxxabi/LICENSE.TXT"}
_ZIG_LICENCES |= {"libunwind": "lib/libunwind/LICENSE.TXT"}
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
_C_TYPES |= dict.fromkeys(("float16", "bfloat16"), "uint16_t")
_GCC_NOTICE = (
    "Parts of GCC's libstdc++ are linked in. They are under the GNU GPL, version 3, with the GCC "
    "Runtime\n"
    "Library Exception, version 3.1, whose texts come with your compiler.\n"
)


def render(template: str, path: Path, **values: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(rendered(template, **values), encoding="utf-8")


def rendered(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.jinja").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    environment.filters["c_string"] = _c_string
    environment.filters["c_type"] = lambda dtype: _C_TYPES.get(dtype, f"{dtype}_t")
    return environment


def write_build_files(
    folder: Path, name: str, toolchain: Toolchain, link_flags: list[str], has_runtime: bool
) -> None:
    values = {
        "name": name,
        "link_flags": link_flags,
        "version": version("deploykit"),
        "has_runtime": has_runtime,
    }
    render("config.cmake", folder / f"lib/cmake/{name}/{name}Config.cmake", **values)
    render("package.pc", folder / f"lib/pkgconfig/{name}.pc", **values)
    render("CMakeLists.txt", folder / "example/CMakeLists.txt", **values)
    render(
        "toolchain.cmake", folder / "toolchain.cmake", processor=toolchain.profile.architecture.name
    )
    (folder / "bin").mkdir()
    for tool, words in toolchain.tools.items():
        render("tool.sh", folder / "bin" / tool, **_script_values(words, toolchain))
        (folder / "bin" / tool).chmod(0o755)
    _write_licences(folder / "licences", toolchain, has_runtime)


def _script_values(words: list[str], toolchain: Toolchain) -> dict[str, object]:
    program = str(zig_program()) if isinstance(toolchain, Zig) else words[0]
    name, cache = Path(program).name, None
    names, remedy = [name], f"put {name} on the PATH"
    if isinstance(toolchain, Zig):
        names, cache = ["python-zig", name], _shell_path(cache_root() / "zig")
        remedy += f", as by: pip install ziglang=={version('ziglang')}"
    return {
        "program": _shell_path(Path(program)),
        "names": map(shlex.quote, names),
        "remedy": shlex.quote(remedy),
        "cache": cache,
        "command": " ".join('"$program"' if w == program else shlex.quote(w) for w in words),
    }


def _shell_path(path: Path) -> str:
    """Without the user's name, where it is in their home."""
    if path.is_relative_to(Path.home()):
        return f"~/{shlex.quote(str(path.relative_to(Path.home())))}"
    return shlex.quote(str(path))


def model_licences() -> dict[str, bytes]:
    """Of what the shared library of a model holds, by file name."""
    helpers = (package_folder("ziglang") / "LICENSE").read_bytes()
    return {**_licences_of("deploykit"), "zig-compiler-rt-LICENSE": helpers}


def _licences_of(package: str) -> dict[str, bytes]:
    return {
        f"{package}-{file.name}": file.read_binary()
        for file in distribution(package).files or []
        if "licenses" in file.parts and file.parts[0].endswith(".dist-info")
    }


def _write_licences(folder: Path, toolchain: Toolchain, has_runtime: bool) -> None:
    folder.mkdir()
    texts = model_licences()
    if has_runtime:
        texts |= _licences_of("apache-tvm") | _licences_of("apache-tvm-ffi")
    for title, text in texts.items():
        (folder / title).write_bytes(text)
    if has_runtime and isinstance(toolchain, Zig):
        for part, path in _ZIG_LICENCES.items():
            shutil.copyfile(package_folder("ziglang") / path, folder / f"{part}-LICENSE")
    elif has_runtime:
        (folder / "libstdc++-NOTICE").write_text(_GCC_NOTICE)
    if isinstance(toolchain, Zig) and toolchain.is_static:
        # Not in the library, but in every program that these compilers link.
        shutil.copyfile(
            package_folder("ziglang") / "lib/libc/musl/COPYRIGHT", folder / "musl-COPYRIGHT"
        )


def _c_string(text: str) -> str:
    """A literal that is safe in a comment too."""
    plain = set(b" _.,:-+[]()")
    return (
        '"'
        + "".join(
            chr(b) if b in plain or bytes([b]).isalnum() else f"\\{b:03o}" for b in text.encode()
        )
        + '"'
    )
