"""Refuses to send a device more than its memory has room for, which would end in the OOM killer."""

import re
from pathlib import PurePosixPath

from deploykit.errors import DeviceError

_RAM_DISKS = ("tmpfs", "ramfs", "rootfs", "devtmpfs")


def available_bytes(meminfo: str) -> int | None:
    """With free swap. None if the kernel does not say."""
    kb = {name: int(size) for name, size in re.findall(r"^(\w+):\s*(\d+) kB", meminfo, re.M)}
    if "MemFree" not in kb:
        return None
    # Linux before 3.14 makes no estimate of its own.
    reclaimable = kb.get("Cached", 0) + kb.get("Buffers", 0) - kb.get("Shmem", 0)
    return 1024 * (kb.get("MemAvailable", kb["MemFree"] + reclaimable) + kb.get("SwapFree", 0))


def check_memory(meminfo: str, size: int, what: str, device: str) -> None:
    available = available_bytes(meminfo)
    if available is not None and size > available:
        raise DeviceError(
            f"{size / 1e6:.1f} MB of memory is needed for {what}, and {device} has "
            f"{available / 1e6:.1f} MB available",
            "Free some memory, use a folder on a disk, or shrink the model with "
            "'deploykit quantize'.",
        )


def is_on_ram_disk(mounts: str, path: str) -> bool:
    """`mounts` is the text of /proc/mounts. A relative path is taken not to be."""
    rows = (line.split() for line in mounts.splitlines())
    kinds = {PurePosixPath(row[1].replace("\\040", " ")): row[2] for row in rows if len(row) > 2}
    place = PurePosixPath(path)
    return next((kinds[p] in _RAM_DISKS for p in (place, *place.parents) if p in kinds), False)
