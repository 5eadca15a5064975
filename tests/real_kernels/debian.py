"""Debian's packages for any architecture and release, unpacked without installing them."""

import getpass
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from helpers import ROOT

from deploykit.support.cache import content_key, ensure_cached

STORE = ROOT / ".tools/boards"
_MIRROR = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian"


def run(*words, **keywords):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, f"{words}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def stored_folder(name, key, fill):
    """A folder that `fill` makes once, and that is there whole or not at all."""
    folder = STORE / f"{name}-{content_key(key)}"

    def make(scratch):
        (scratch / "content").mkdir()
        fill(scratch / "content", scratch)
        (scratch / "content").rename(folder / "content")
        (scratch / "done").touch()
        return scratch / "done"

    return ensure_cached(folder / "done", make).with_name("content")


@dataclass(frozen=True)
class Archive:
    release: str
    architecture: str

    def unpacked(self, *patterns):
        """A root with the last package that matches each pattern."""

        def fill(root, scratch):
            options = self._options(scratch, "deb")
            known = sorted(run("apt-cache", *options, "pkgnames").split(), key=_numbers)
            names = [[n for n in known if re.fullmatch(p, n)][-1] for p in patterns]
            run("apt-get", *options, "download", *names, cwd=scratch)
            for package in scratch.glob("*.deb"):
                run("dpkg-deb", "--extract", package, root)

        return stored_folder("packages", [self.release, self.architecture, patterns], fill)

    def source(self, name):
        """The tree of a source package, with Debian's patches."""

        def fill(root, scratch):
            run("apt-get", *self._options(scratch, "deb-src"), "source", name, cwd=root)

        root = stored_folder(f"source-{name}", [self.release], fill)
        return next(path for path in root.iterdir() if path.is_dir())

    def _options(self, scratch: Path, kind):
        """Fetches an index of its own, so that the system's stays as it is."""
        (scratch / "lists/partial").mkdir(parents=True)
        (scratch / "sources.list").write_text(f"{kind} {_MIRROR} {self.release} main\n")
        settings = {
            "Dir::State::Lists": scratch / "lists",
            "Dir::State::Status": "/dev/null",
            "Dir::Cache": scratch,
            "Dir::Etc::SourceList": scratch / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "APT::Architecture": self.architecture,
            "APT::Architectures": self.architecture,
            "APT::Sandbox::User": getpass.getuser(),
        }
        options = ["-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        run("apt-get", *options, "update")
        return options


def _numbers(name):
    return [int(number) for number in re.findall(r"\d+", name)]
