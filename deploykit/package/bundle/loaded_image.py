"""The hash of what a loader takes from a library, which `strip` leaves as it is.

`native/sdk/loaded_image.cc` computes the same on the device.
"""

import hashlib
from pathlib import Path

_IDENTITY_BYTES = 20
"""Of the file's header: the class, the byte order, the ABI, the type and the machine."""
_LOADED = {"PT_LOAD": 1, "PT_DYNAMIC": 2}


def loaded_sha256(path: Path) -> str | None:
    """None if the file is no whole library."""
    from elftools.common.exceptions import ELFError
    from elftools.common.utils import struct_parse
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        try:
            elf = ELFFile(file)
            file.seek(elf["e_phoff"])
            segments = [struct_parse(elf.structs.Elf_Phdr, file) for _ in range(elf["e_phnum"])]
        except (ELFError, OSError, OverflowError, ValueError):
            return None
        headers_end = file.tell()
    content = bytearray(path.read_bytes())
    if headers_end > len(content):
        return None
    digest = hashlib.sha256(content[:_IDENTITY_BYTES] + f"{elf['e_flags']}\n".encode())
    # The first segment holds the headers, which strip rewrites.
    content[:headers_end] = bytes(headers_end)
    for segment in (each for each in segments if each.p_type in _LOADED):
        stored = content[segment.p_offset : segment.p_offset + segment.p_filesz]
        if len(stored) != segment.p_filesz:
            return None
        # sstrip drops the zeros at a segment's end.
        stored = stored.rstrip(b"\0")
        kind, size = _LOADED[segment.p_type], len(stored)
        place = f"{kind} {segment.p_vaddr} {segment.p_memsz} {segment.p_flags} {size}\n"
        digest.update(place.encode() + stored)
    return digest.hexdigest()
