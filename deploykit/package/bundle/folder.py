"""A bundle's folder: opening it with every hash checked, and writing it whole or not at all."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.data.legacy import refuse_graph_executor_file
from deploykit.data.params import read_params
from deploykit.data.tensors import Tensors
from deploykit.errors import InputError
from deploykit.package.bundle.loaded_image import loaded_sha256
from deploykit.package.bundle.manifest import REBUILD_HINT, Manifest, read_manifest, write_manifest
from deploykit.package.static_library import StaticLibrary
from deploykit.support import files
from deploykit.support.files import check_readable, replacing, sha256
from deploykit.toolchain.elf import expected_identity, read_identity

if TYPE_CHECKING:
    import onnx

MANIFEST = "manifest.json"
LIBRARY = "model.so"
PARAMS = "model.params"
TEST_INPUTS = "test/inputs.params"
TEST_OUTPUTS = "test/outputs.params"
STATE = "state.params"
STREAM_INPUTS = "test/stream-inputs.params"
STREAM_OUTPUTS = "test/stream-outputs.params"
GRAPH = "host/graph.onnx"
TRANSFORM = "host/transform.onnx"
SOURCE_WEIGHTS = "host/weights.params"
CASES = "host/cases.json"
CASE_TENSORS = "host/cases.params"

_HOST_FILES = (GRAPH, TRANSFORM, SOURCE_WEIGHTS, CASES, CASE_TENSORS)
_TEST_FILES = (TEST_INPUTS, TEST_OUTPUTS, STREAM_INPUTS, STREAM_OUTPUTS)
_FILES = (LIBRARY, PARAMS, STATE, *_TEST_FILES, *_HOST_FILES)
_OWN_ENTRIES = {MANIFEST, "test", "host", *_FILES}


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    static_library: StaticLibrary | None = None
    """What --aot runs in place of its own library. It lies outside the folder."""

    @property
    def has_host_part(self) -> bool:
        return (self.path / "host").exists()

    @property
    def has_source_weights(self) -> bool:
        return self.has_host_part and SOURCE_WEIGHTS in self.manifest.files

    @property
    def quoted_path(self) -> str:
        return shlex.quote(str(self.path))

    @property
    def upgrade_hint(self) -> str:
        return (
            "Upgrade it from its model, which keeps its profile and options: deploykit build "
            f"{self.quoted_path} --params {shlex.quote(self.manifest.model)} -o NEW"
        )

    @property
    def device_files(self) -> list[str]:
        return [
            MANIFEST,
            *(name for name in _FILES if name in self.manifest.files and name not in _HOST_FILES),
        ]

    def initial_state(self) -> Tensors:
        """The value that each state has after a reset, by its input's name."""
        return read_params(self.path / STATE) if self.manifest.state else {}

    def source_weights(self) -> Tensors:
        """As the model had them, by their names in its graph."""
        return read_params(self.path / SOURCE_WEIGHTS)

    def read_onnx(self, name: str) -> "onnx.ModelProto":
        import onnx

        return onnx.load_model_from_string((self.path / name).read_bytes())


def open_bundle(path: Path) -> Bundle:
    if not path.exists():
        raise InputError(f"{path}: no such bundle")
    refuse_graph_executor_file(path)
    if not (path / MANIFEST).exists():
        raise InputError(
            f"{path}: not a bundle, which is a folder with a {MANIFEST}",
            "Make one with 'deploykit build --profile P MODEL.onnx -o BUNDLE'.",
        )
    bundle = Bundle(path, read_manifest(path / MANIFEST))
    for name in _FILES:
        if name in bundle.manifest.files and (bundle.has_host_part or name not in _HOST_FILES):
            _check_file(bundle, name)
    return bundle


def check_replaceable(path: Path) -> None:
    """Only an earlier bundle may be replaced, and only if nobody has put other files in it."""
    manifest = path / MANIFEST
    is_bundle = manifest.is_file() and b'"format_version"' in manifest.read_bytes()
    own = _OWN_ENTRIES if is_bundle else set()
    hint = "Choose another folder with -o."
    files.check_replaceable(path, lambda name: name in own, "writing a bundle", hint)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a folder to fill and `seal`. It then takes the place of `path`."""
    with replacing(path) as draft:
        for folder in ("test", "host"):
            (draft / folder).mkdir(parents=True)
        yield draft
        check_replaceable(path)


def seal(draft: Path, manifest: Manifest) -> Manifest:
    hashes = {name: sha256(draft / name) for name in _FILES if (draft / name).exists()}
    loaded = (LIBRARY in hashes and loaded_sha256(draft / LIBRARY)) or ""
    sealed = manifest.model_copy(update={"files": hashes, "loaded_sha256": loaded})
    write_manifest(draft / MANIFEST, sealed)
    return sealed


def _check_file(bundle: Bundle, name: str) -> None:
    path, profile = bundle.path / name, bundle.manifest.profile
    check_readable(path, "bundle's file")
    if sha256(path) == bundle.manifest.files[name]:
        return
    if name == LIBRARY and loaded_sha256(path) == bundle.manifest.loaded_sha256:
        return
    found = read_identity(path) if name == LIBRARY else None
    if found and found != expected_identity(profile):
        raise InputError(
            f"{path}: it is built for {found}, but the bundle is for {profile.describe_target()}",
            REBUILD_HINT,
        )
    raise InputError(f"{path}: the file is damaged: its hash is not the manifest's", REBUILD_HINT)
