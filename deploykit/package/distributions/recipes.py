"""Recipes for Buildroot and Yocto. The library lies beside each, so nothing is downloaded."""

import hashlib
import shutil
from pathlib import Path

from deploykit.package.build_files import render
from deploykit.package.distributions.product import Product


def write_buildroot(product: Product, output: Path) -> Path:
    """A package's folder, as `package/` of Buildroot or of a br2-external tree holds them."""
    folder, name = output / product.package_name, product.package_name
    _write_files(product, folder / "files")
    values = {"product": product, "prefix": name.upper().replace("-", "_")}
    render("Config.in", folder / "Config.in", **values)
    render("buildroot.mk", folder / f"{name}.mk", **values)
    hashes = (
        f"sha256  {hashlib.sha256(text).hexdigest()}  {title}\n"
        for title, text in product.licences.items()
    )
    (folder / f"{name}.hash").write_text("".join(["# Locally computed\n", *hashes]))
    return folder


def write_yocto(product: Product, output: Path) -> Path:
    """A recipe's folder, as `recipes-*/` of a layer holds them."""
    folder, name = output / product.package_name, product.package_name
    _write_files(product, folder / "files" / name)
    sums = {title: hashlib.md5(text).hexdigest() for title, text in product.licences.items()}
    render("yocto.bb", folder / f"{name}_{product.version}.bb", product=product, sums=sums)
    return folder


def _write_files(product: Product, folder: Path) -> None:
    product.library.write_header(folder)
    shutil.copyfile(product.shared_library, folder / product.shared_library.name)
    for title, text in product.licences.items():
        (folder / title).write_bytes(text)
