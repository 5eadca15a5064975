"""Kernels: Debian's own where it has one for the board, else a small one from its source."""

import lzma
import re
import shutil
from dataclasses import dataclass

from deploykit.support.processes import usable_cores
from real_kernels.debian import Archive, run, stored_folder

_COMMON_OPTIONS = """
    MMU PRINTK TTY UNIX98_PTYS BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT MULTIUSER FUTEX POSIX_TIMERS
    HIGH_RES_TIMERS COMPAT_32BIT_TIME FILE_LOCKING PROC_FS PROC_SYSCTL SYSFS SHMEM TMPFS DEVTMPFS
    NET UNIX INET NETDEVICES NET_CORE VIRTIO_MENU VIRTIO_NET HW_RANDOM HW_RANDOM_VIRTIO
    BLOCK BLK_DEV VIRTIO_BLK EXT4_FS
"""
_COMMON_MODULES = "virtio_net virtio-rng virtio_blk crc32c_generic ext4"


@dataclass(frozen=True)
class Packaged:
    archive: Archive
    package: str
    bus_modules: str = ""

    def arguments(self):
        return ["-kernel", next(self._root().glob("boot/vmlinuz-*"))]

    def modules(self):
        """Each one's content by its name, after those that it needs."""
        files = {_module_name(path.name): path for path in self._root().rglob("*.ko*")}
        ordered = {}

        def add(name):
            # What has no file is built in.
            if name in files and name not in ordered:
                with (lzma.open if files[name].suffix == ".xz" else open)(
                    files[name], "rb"
                ) as file:
                    content = file.read()
                for needed in re.search(rb"depends=([\w,-]*)\0", content)[1].decode().split(","):
                    add(_module_name(needed))
                ordered[name] = content

        for name in f"{self.bus_modules} {_COMMON_MODULES}".split():
            add(_module_name(name))
        return ordered

    def _root(self):
        return self.archive.unpacked(self.package)


@dataclass(frozen=True)
class Built:
    architecture: str
    prefix: str
    options: str
    """What it has beyond tinyconfig, and after a minus what it must not have."""
    image: str
    device_tree: str | None = None

    def arguments(self):
        key = [self.architecture, self.options, _COMMON_OPTIONS]
        folder = stored_folder(f"linux-{self.architecture}", key, self._build)
        device_tree = ["-dtb", folder / "dtb"] if self.device_tree else []
        return ["-kernel", folder / "image", *device_tree]

    def modules(self):
        return {}

    def _build(self, folder, scratch):
        make = ["make", "-C", _linux_source(), f"O={scratch}", f"-j{usable_cores()}"]
        make += [f"ARCH={self.architecture}", f"CROSS_COMPILE={self.prefix}"]
        names = f"{self.options} {_COMMON_OPTIONS}".split()
        wanted = [f"CONFIG_{name}=y" for name in names if not name.startswith("-")]
        unwanted = [f"CONFIG_{name[1:]}=n" for name in names if name.startswith("-")]
        run(*make, "tinyconfig")
        with (scratch / ".config").open("a") as config:
            print(*wanted, *unwanted, sep="\n", file=config)
        run(*make, "olddefconfig")
        dropped = set(wanted) - set((scratch / ".config").read_text().splitlines())
        assert not dropped, f"the kernel's configuration dropped {sorted(dropped)}"
        run(*make, self.image.rpartition("/")[2], *["dtbs"] * bool(self.device_tree))
        shutil.copy(scratch / self.image, folder / "image")
        if self.device_tree:
            shutil.copy(scratch / self.device_tree, folder / "dtb")


def _linux_source():
    def fill(folder, _):
        root = Archive("bookworm", "amd64").unpacked(r"linux-source-6\.1")
        archive = root / "usr/src/linux-source-6.1.tar.xz"
        run("tar", "-xf", archive, "--strip-components=1", "-C", folder)

    return stored_folder("source-linux", "6.1", fill)


def _module_name(text):
    return text.partition(".")[0].replace("-", "_")
