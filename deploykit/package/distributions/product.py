"""What every kind of package is made from."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import InputError
from deploykit.package.bundle.folder import Bundle
from deploykit.package.static_library import StaticLibrary
from deploykit.profile.schema import Profile


@dataclass(frozen=True)
class Product:
    bundle: Bundle
    library: StaticLibrary
    shared_library: Path
    licences: Mapping[str, bytes]
    """Of what is linked in, by file name."""
    version: str
    time: int
    """Of every file in a package, in seconds since 1970."""
    architecture: str | None = None
    """As the user's distribution calls it, if they said."""

    @property
    def profile(self) -> Profile:
        return self.bundle.manifest.profile

    @property
    def package_name(self) -> str:
        """As Debian, OpenWrt, Buildroot and Yocto allow it."""
        return f"lib{self.library.name.lower().replace('_', '-').rstrip('-')}"

    @property
    def summary(self) -> str:
        return f"neural network {self.library.name}, compiled for {self.profile.cpu}"


def build_time() -> int:
    """SOURCE_DATE_EPOCH makes packages reproducible. A zip file has no date before 1980."""
    given = os.environ.get("SOURCE_DATE_EPOCH", "")
    return max(int(given) if given.isdecimal() else int(time.time()), 315532800)


def version_of(given: str | None, seconds: int) -> str:
    """By default it grows with time, since no installer takes a version that it already has."""
    if given is None:
        date = time.gmtime(seconds)
        return f"0.{time.strftime('%Y%m%d', date)}.{int(time.strftime('%H%M%S', date))}"
    if not re.fullmatch(r"(0|[1-9]\d{0,8})(\.(0|[1-9]\d{0,8})){0,4}", given):
        raise InputError(f"--package-version {given}: not numbers between dots, such as 1.4.0")
    return given
