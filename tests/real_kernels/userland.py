"""BusyBox and dropbear for a board: Debian's programs, or its sources compiled by zig."""

import os
import shlex
import shutil
from dataclasses import dataclass

from deploykit.profile.lookup import load_profile
from deploykit.support.processes import usable_cores
from deploykit.toolchain.selection import select_toolchain
from deploykit.toolchain.zig import zig_command
from real_kernels.debian import Archive, run, stored_folder

_PACKAGES = "busybox-static dropbear-bin libc6 libcrypt1 libgmp10 libtomcrypt1 libtommath1 zlib1g"
_LIBRARIES = "ld*.so* libc.so* libcrypt.so* libgmp.so* libtom*.so* libz.so*"
_BUSYBOX_OPTIONS = """
    STATIC LFS BUSYBOX FEATURE_INSTALLER SH_IS_ASH ASH ASH_ECHO ASH_TEST FEATURE_SH_MATH TEST
    CAT CHMOD DD ID LS FEATURE_LS_SORTFILES FEATURE_LS_TIMESTAMPS MKDIR MV RM UNAME WC KILL
    READLINK SLEEP SYNC MOUNT FEATURE_MOUNT_FLAGS UMOUNT IFCONFIG
"""
# zig refuses these flags, which ask only for reports.
_COMPILER = """#!/bin/sh
for word; do
    shift
    case $word in -Wl,--warn-common | -Wl,-Map,* | -Wl,--verbose) ;; *) set -- "$@" "$word" ;; esac
done
exec {} -w "$@"
"""


@dataclass(frozen=True)
class Packaged:
    archive: Archive

    def install(self, root):
        unpacked = self.archive.unpacked(*_PACKAGES.split())
        for pattern, folder in [("busybox dropbear", "bin"), (_LIBRARIES, "lib")]:
            for name in pattern.split():
                for path in unpacked.rglob(name):
                    if path.is_file() and path.read_bytes().startswith(b"\x7fELF"):
                        shutil.copy(path, root / folder)


@dataclass(frozen=True)
class Built:
    profile: str

    def install(self, root):
        key = [self.profile, _BUSYBOX_OPTIONS]
        built = stored_folder(f"userland-{self.profile}", key, self._build)
        shutil.copytree(built, root / "bin", dirs_exist_ok=True)

    def _build(self, folder, scratch):
        tools = select_toolchain(load_profile(self.profile)).tools
        compiler = scratch / "cc"
        compiler.write_text(_COMPILER.format(shlex.join(tools["cc"])))
        compiler.chmod(0o755)
        caches = {k: v for k, v in zig_command("", []).environment.items() if v}
        environment = os.environ | caches
        make = ["make", f"-j{usable_cores()}", f"CC={compiler}"]
        make += [f"AR={shlex.join(tools['ar'])}", f"RANLIB={shlex.join(tools['ranlib'])}"]

        busybox = _copied_source("busybox", scratch)
        run("make", "allnoconfig", cwd=busybox)
        config = (busybox / ".config").read_text()
        for name in _BUSYBOX_OPTIONS.split():
            config = config.replace(f"# CONFIG_{name} is not set", f"CONFIG_{name}=y")
        (busybox / ".config").write_text(config)
        run(*make, "SKIP_STRIP=y", "LDFLAGS=-s", "busybox", cwd=busybox, env=environment)
        shutil.copy(busybox / "busybox", folder)

        dropbear = _copied_source("dropbear", scratch)
        disabled = [f"--disable-{name}" for name in ("zlib", "harden", "lastlog", "syslog")]
        configure = ["./configure", "--host=none-linux", f"CC={compiler}", "LDFLAGS=-s", *disabled]
        run(*configure, "--enable-bundled-libtom", cwd=dropbear, env=environment)
        run(*make, "PROGRAMS=dropbear", cwd=dropbear, env=environment)
        shutil.copy(dropbear / "dropbear", folder)


def _copied_source(name, scratch):
    return shutil.copytree(Archive("bookworm", "amd64").source(name), scratch / name)
