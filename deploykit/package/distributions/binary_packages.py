"""A .deb or an .ipk of the shared library and its header. Both are two tar files in an archive."""

import gzip
import hashlib
import io
import os
import tarfile
import tempfile
from collections.abc import Mapping
from email.utils import formatdate
from pathlib import Path, PurePosixPath

from deploykit.package.build_files import rendered
from deploykit.package.distributions.architectures import debian_architecture, opkg_architecture
from deploykit.package.distributions.product import Product
from deploykit.support.processes import run_commands
from deploykit.support.terminal import one_line
from deploykit.toolchain.checks import needed_versions
from deploykit.toolchain.zig import zig_command

Tree = Mapping[str, bytes | PurePosixPath]
"""By path: a file's content, or a link's target."""


def write_deb(product: Product, output: Path) -> Path:
    name, library = product.package_name, product.library.name
    architecture = product.architecture or debian_architecture(product.profile)
    values = _values(product, architecture)
    changelog = rendered("changelog", date=formatdate(product.time), **values).encode()
    files = _installed(product)
    files[f"usr/share/doc/{name}/changelog.gz"] = gzip.compress(changelog, mtime=0)
    contents = {path: each for path, each in files.items() if isinstance(each, bytes)}
    sums = (f"{hashlib.md5(each).hexdigest()}  {path}\n" for path, each in contents.items())
    kilobytes = sum(len(each) // 1024 + 1 for each in contents.values())
    abi_version = product.shared_library.suffix.removeprefix(".")
    depends = "libc6" if needed_versions(product.shared_library) else None
    control = {
        "control": rendered("control", size=kilobytes, depends=depends, **values),
        "md5sums": "".join(sums),
        "shlibs": f"lib{library} {abi_version} {name} (>= {product.version})\n",
        "triggers": "activate-noawait ldconfig\n",
    }
    path = output / f"{name}_{product.version}_{architecture}.deb"
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        members = _members(control, files, product.time)
        for title, content in members.items():
            Path(scratch, title).write_bytes(content)
        inputs = [Path(scratch, title) for title in members]
        run_commands([zig_command("archiving", ["ar", "rcSD", "--format=gnu", path, *inputs])])
    return path


def write_ipk(product: Product, output: Path) -> Path:
    architecture = product.architecture or opkg_architecture(product.profile)
    files = _installed(product)
    size = sum(len(each) for each in files.values() if isinstance(each, bytes))
    values = _values(product, architecture)
    control = {"control": rendered("control", size=size, depends=None, **values)}
    path = output / f"{product.package_name}_{product.version}_{architecture}.ipk"
    # OpenWrt's opkg reads no ar archive.
    path.write_bytes(_tar(_members(control, files, product.time), product.time))
    return path


def _installed(product: Product) -> dict[str, bytes | PurePosixPath]:
    name, soname = product.library.name, product.shared_library.name
    notice = rendered("copyright", product=product).encode()
    return {
        f"usr/lib/{soname}": product.shared_library.read_bytes(),
        f"usr/lib/lib{name}.so": PurePosixPath(soname),
        f"usr/include/{name}.h": product.library.header.encode(),
        f"usr/share/doc/{product.package_name}/copyright": notice,
        **{
            f"usr/share/licenses/{product.package_name}/{title}": text
            for title, text in product.licences.items()
        },
    }


def _values(product: Product, architecture: str) -> dict[str, object]:
    """The maintainer is named as for Debian's own tools."""
    person = os.environ.get("DEBFULLNAME", "deploykit export")
    address = os.environ.get("DEBEMAIL", "nobody@deploykit.invalid")
    maintainer = one_line(f"{person} <{address}>")
    return {"product": product, "architecture": architecture, "maintainer": maintainer}


def _members(control: Mapping[str, str], files: Tree, time: int) -> dict[str, bytes]:
    return {
        "debian-binary": b"2.0\n",
        "control.tar.gz": _tar({name: text.encode() for name, text in control.items()}, time),
        "data.tar.gz": _tar(files, time),
    }


def _tar(files: Tree, time: int) -> bytes:
    """Everything is root's, and each folder comes before what it holds."""
    folders = sorted({folder for path in files for folder in PurePosixPath(path).parents})
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path, content in [*((folder, None) for folder in folders), *files.items()]:
            entry = tarfile.TarInfo("." if str(path) == "." else f"./{path}")
            entry.mtime, entry.uname, entry.gname = time, "root", "root"
            if content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            elif isinstance(content, PurePosixPath):
                entry.type, entry.mode, entry.linkname = tarfile.SYMTYPE, 0o777, str(content)
            else:
                entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content) if isinstance(content, bytes) else None)
    return gzip.compress(packed.getvalue(), mtime=0)
