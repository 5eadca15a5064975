"""The kinds of package."""

import re
from collections.abc import Callable
from pathlib import Path

from deploykit.errors import InputError, suggest
from deploykit.package.distributions.binary_packages import write_deb, write_ipk
from deploykit.package.distributions.product import Product
from deploykit.package.distributions.recipes import write_buildroot, write_yocto
from deploykit.package.distributions.wheel import write_wheel

Writer = Callable[[Product, Path], Path]
"""Writes into a folder, and returns what to install."""

_WRITERS: dict[str, Writer] = {
    "wheel": write_wheel,
    "deb": write_deb,
    "ipk": write_ipk,
    "buildroot": write_buildroot,
    "yocto": write_yocto,
}


def writer_of(kind: str, architecture: str | None) -> Writer:
    if kind.lower() not in _WRITERS:
        raise InputError(f"unknown kind of package '{kind}'", suggest(kind, list(_WRITERS)))
    writer = _WRITERS[kind.lower()]
    if architecture and writer in (write_buildroot, write_yocto):
        raise InputError(f"--architecture does not go with {kind}, whose build names its own")
    allowed = r"\w{1,64}" if writer is write_wheel else r"\w[\w+-]{0,63}"
    if architecture and not re.fullmatch(allowed, architecture, re.ASCII):
        raise InputError(f"--architecture {architecture}: not the name of an architecture")
    return writer
