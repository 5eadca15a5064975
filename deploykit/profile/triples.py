"""Target triples, as users and vendors spell them."""

import re
from dataclasses import dataclass

from deploykit.errors import InputError, suggest
from deploykit.profile.architectures import ARCHITECTURES, Architecture


@dataclass(frozen=True)
class Triple:
    architecture: Architecture
    libc: str
    ending: str

    def __str__(self) -> str:
        # Always four parts: TVM does not normalise three, and then misreads the ABI.
        return f"{self.architecture.name}-unknown-linux-{self.libc}{self.ending}"


def find_architecture(name: str) -> Architecture | None:
    return next((a for a in ARCHITECTURES if re.fullmatch(a.spellings, name)), None)


def parse_triple(text: str) -> Triple:
    # Some vendors leave the libc out, or name uClibc, whose calling convention is glibc's.
    parts = re.fullmatch(r"(\w+)(?:-\w+)?-linux(?:-(musl|gnu|uclibc(?:gnu)?)(\w*))?", text.lower())
    if not parts:
        raise InputError(
            f"'{text}' is not a Linux target triple",
            "Write ARCH-linux-ABI, such as armeb-linux-musleabi or aarch64-linux-gnu.",
        )
    name, libc, ending = parts[1], "musl" if parts[2] == "musl" else "gnu", parts[3] or ""
    if (architecture := find_architecture(name)) is None:
        raise InputError(
            f"unsupported architecture '{name}'", suggest(name, (a.name for a in ARCHITECTURES))
        )
    if ending not in architecture.triple_endings:
        raise InputError(
            f"unknown ABI '{libc}{ending}' for {architecture.name}",
            suggest(libc + ending, (libc + known for known in architecture.triple_endings)),
        )
    return Triple(architecture, libc, ending)
