"""The boards, and booting one. Its only way out is its SSH port, forwarded to loopback."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from boards import free_port, make_key, tool
from helpers import wait_until

from deploykit import SshOptions
from deploykit.support.processes import Command, started
from real_kernels import kernels, userland
from real_kernels.debian import Archive, run

DISK_MB = 24
_BOOT_SECONDS = 300
_READY = "the board is up"
_INIT = f"""#!/bin/busybox sh
/bin/busybox mount -t proc none /proc
/bin/busybox --install -s /bin
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mount -t tmpfs none /tmp
for module in /modules/*; do [ -f $module ] && insmod $module && rm $module; done
until [ -e /dev/vda ] && [ -e /sys/class/net/eth0 ]; do sleep 1; done
mount -t ext4 /dev/vda /data
ifconfig eth0 10.0.2.15 up
dropbear -r /etc/host_key -s
echo {_READY}
# The board's real work, which must outlive whatever deploykit does.
sleep 1000000 &
echo $! >/work.pid
while :; do sleep 1000; done
"""


@dataclass(frozen=True)
class Machine:
    profile: str
    """The shipped one that suits it."""
    description: str
    qemu: str
    memory_mb: int
    bus: str
    command_line: str
    kernel: kernels.Packaged | kernels.Built
    userland: userland.Packaged | userland.Built


_ARM = (
    "ARCH_MULTIPLATFORM AEABI ARM_THUMB KUSER_HELPERS SERIAL_AMBA_PL011 SERIAL_AMBA_PL011_CONSOLE"
)
_ARM64, _S390X = Archive("trixie", "arm64"), Archive("bookworm", "s390x")
MACHINES = {
    "aarch64": Machine(
        "aarch64",
        "Linux 6.12, 16 KB pages",
        "qemu-system-aarch64 -M virt -cpu cortex-a76",
        160,
        "device",
        "console=ttyAMA0 cma=0 swiotlb=noforce cryptomgr.notests",
        kernels.Packaged(_ARM64, r"linux-image-6\.12\..*-arm64-16k-unsigned", "virtio_mmio"),
        userland.Packaged(Archive("bookworm", "arm64")),
    ),
    "s390x": Machine(
        "s390x",
        "Linux 6.1",
        "qemu-system-s390x -M s390-ccw-virtio -cpu qemu",
        160,
        "ccw",
        "console=ttysclp0 cryptomgr.notests",
        kernels.Packaged(_S390X, r"linux-image-6\.1\.0-\d+-s390x"),
        userland.Packaged(_S390X),
    ),
    "armeb": Machine(
        "armeb",
        "Linux 6.1, 64 MB",
        "qemu-system-arm -M virt -cpu cortex-a15 -global virtio-mmio.force-legacy=false",
        64,
        "device",
        "console=ttyAMA0",
        kernels.Built(
            "arm",
            "arm-linux-gnueabihf-",
            f"{_ARM} ARCH_MULTI_V7 ARCH_VIRT CPU_BIG_ENDIAN VFP NEON VIRTIO_MMIO",
            "arch/arm/boot/zImage",
        ),
        userland.Built("armeb"),
    ),
    "armel": Machine(
        "armel",
        "Linux 6.1, 64 MB",
        "qemu-system-arm -M versatilepb -cpu arm926 -audiodev none,id=silence",
        64,
        "pci,romfile=",
        "console=ttyAMA0",
        kernels.Built(
            "arm",
            "arm-linux-gnueabihf-",
            f"{_ARM} -ARCH_MULTI_V7 ARCH_MULTI_V5 ARCH_VERSATILE PCI PCI_VERSATILE VIRTIO_PCI",
            "arch/arm/boot/zImage",
            "arch/arm/boot/dts/versatile-pb.dtb",
        ),
        userland.Packaged(Archive("bookworm", "armel")),
    ),
    "mips": Machine(
        "mips",
        "Linux 6.1, 64 MB, no FPU emulation",
        "qemu-system-mips -M malta -cpu 24Kc",
        64,
        "pci,romfile=",
        "console=ttyS0",
        kernels.Built(
            "mips",
            "mips-linux-gnu-",
            "MIPS_MALTA CPU_BIG_ENDIAN CPU_MIPS32_R2 32BIT PCI VIRTIO_PCI SERIAL_8250 "
            "SERIAL_8250_CONSOLE",
            "vmlinux",
        ),
        userland.Built("mips"),
    ),
}


class Board:
    """It keeps its port, its keys and its disk, which is at /data, from one boot to the next."""

    def __init__(self, machine, folder):
        self.machine, self.folder, self.port = machine, folder, free_port()
        self.address = f"ssh://root@127.0.0.1:{self.port}"
        self.ssh = SshOptions(make_key(folder / "key"), folder / "known_hosts", True)
        self.flags = ["--device", self.address, "--identity", folder / "key"]
        self.flags += ["--known-hosts", folder / "known_hosts", "--accept-new-host-key"]
        self._power = ExitStack()
        self._write_initramfs()
        run(tool("mke2fs"), "-q", "-t", "ext4", "-m", "0", folder / "disk", f"{DISK_MB}M")

    def power_on(self):
        machine, folder = self.machine, self.folder
        words = [*machine.qemu.split(), "-m", str(machine.memory_mb), "-nodefaults"]
        words += [*machine.kernel.arguments(), "-initrd", folder / "initramfs"]
        words += ["-append", machine.command_line, "-display", "none"]
        words += ["-serial", f"file:{folder}/console", "-qmp", "unix:monitor,server,nowait"]
        words += ["-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.port}-:22"]
        words += ["-drive", f"if=none,id=disk,format=raw,file={folder}/disk"]
        for device, settings in [("net", ",netdev=net"), ("blk", ",drive=disk"), ("rng", "")]:
            words += ["-device", f"virtio-{device}-{machine.bus}{settings}"]
        (folder / "console").write_text("")
        child = self._power.enter_context(started(Command("booting", words, folder=folder)))
        wait_until(lambda: child.process.poll() is not None or self.boots, _BOOT_SECONDS)
        assert self.boots, child.output()

    def cut_power(self):
        self._power.close()

    @property
    def console(self):
        return (self.folder / "console").read_text(errors="replace")

    @property
    def boots(self):
        return self.console.count(_READY)

    def monitor(self, command):
        """Has QEMU do something to the machine, such as system_reset or stop."""
        with socket.socket(socket.AF_UNIX) as link, link.makefile("r") as replies:
            link.connect(str(self.folder / "monitor"))
            for name in ("qmp_capabilities", command):
                link.sendall(json.dumps({"execute": name}).encode())
                next(line for line in replies if '"return"' in line)

    def shell(self, script, feed=b""):
        """By OpenSSH's client, so that what a test sees does not depend on deploykit."""
        words = ["ssh", "-F", "none", "-i", self.folder / "key", "-p", str(self.port)]
        words += ["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oBatchMode=yes"]
        words += ["-oKexAlgorithms=curve25519-sha256", "root@127.0.0.1", script]
        done = subprocess.run(words, input=feed, capture_output=True, timeout=120)
        assert done.returncode == 0, (done.stdout, done.stderr)
        return done.stdout.decode()

    def _write_initramfs(self):
        root = self.folder / "root"
        for name in [
            "bin",
            "lib",
            "modules",
            "proc",
            "sys",
            "dev",
            "tmp",
            "data",
            "etc",
            "root/.ssh",
        ]:
            (root / name).mkdir(parents=True)
        self.machine.userland.install(root)
        for index, (name, content) in enumerate(self.machine.kernel.modules().items()):
            (root / f"modules/{index:02}-{name}.ko").write_bytes(content)
        (root / "init").write_text(_INIT)
        (root / "init").chmod(0o755)
        (root / "etc/passwd").write_text("root::0:0::/root:/bin/sh\n")
        shutil.copy(self.folder / "key.pub", root / "root/.ssh/authorized_keys")
        run(tool("dropbearkey"), "-t", "ed25519", "-f", root / "etc/host_key")
        run("chmod", "-R", "go-w", root)
        names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
        run("cpio", "-o", "-Hnewc", "-R0:0", "-O", self.folder / "initramfs", input=names, cwd=root)


@contextmanager
def booted(name, folder):
    board = Board(MACHINES[name], folder)
    try:
        board.power_on()
        yield board
    finally:
        board.cut_power()
