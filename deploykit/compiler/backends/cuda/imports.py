"""Puts machine code in place of the CUDA source that TVM packs into a library."""

import io
import struct
from collections.abc import Callable
from pathlib import Path

from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import compile_c

_SYMBOL = "__tvm_ffi__library_bin"


def write_imports(
    packed: bytes, to_cubin: Callable[[bytes], bytes], profile: Profile, scratch: Path
) -> Path:
    """An object that holds a library's packed inner modules, with cubins in place of source."""
    stream = io.BytesIO(packed[8:])
    tree = [_take(stream, 8), _take(stream, 8)]
    parts = [struct.pack("<Q", len(indices) // 8) + indices for indices in tree]
    while stream.tell() < len(packed) - 8:
        parts.append(_sized(kind := _take(stream)))
        if kind != b"_lib":
            content = _take(stream)
            parts.append(_sized(_compiled(content, to_cubin) if kind == b"cuda" else content))
    (scratch / "imports.bin").write_bytes(_sized(b"".join(parts)))
    lines = [
        ".section .rodata",
        ".balign 16",
        f".globl {_SYMBOL}",
        f'{_SYMBOL}: .incbin \\"imports.bin\\"',
    ]
    (scratch / "imports.c").write_text("".join(f'__asm__("{line}");\n' for line in lines))
    compile_c(profile, scratch / "imports.c", scratch / "imports.o", [])
    return scratch / "imports.o"


def _compiled(module: bytes, to_cubin: Callable[[bytes], bytes]) -> bytes:
    """A CUDA module is its format, a table of functions, and then its code."""
    header = _sized(b"cuda")
    ends = (i for i in range(len(module) - 8) if module[i + 4 : i + 8] == bytes(4))
    start = next(i for i in ends if struct.unpack_from("<Q", module, i)[0] == len(module) - i - 8)
    table, source = module[len(header) : start], module[start + 8 :]
    return _sized(b"cubin") + table + _sized(to_cubin(source))


def _take(stream: io.BytesIO, item_bytes: int = 1) -> bytes:
    return stream.read(item_bytes * struct.unpack("<Q", stream.read(8))[0])


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content
