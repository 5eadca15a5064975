"""Keeps what --aot compiles for a bundle, so that the library that was run is the one exported."""

import atexit
import functools
import os
import pickle
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from deploykit.errors import InputError
from deploykit.package.aot import StaticModel, link_library
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.names import default_name
from deploykit.package.static_library import StaticLibrary, made_once
from deploykit.support.cache import cache_folder, cache_root, content_key
from deploykit.support.packages import generator_versions, source_digest

PLAN = "plan.pickle"


def static_library_of(
    bundle: Bundle, name: str | None = None, place: Path | None = None
) -> StaticLibrary:
    """Compiles and links only what is not kept already.

    `place` is a temporary folder, for a bundle that will not last. It may hold the plan.
    """
    check_can_compile(bundle)
    manifest, chosen = bundle.manifest, name or default_name(bundle.manifest.model)
    kept = place or cache_entry(bundle, manifest.model_dump_json(exclude={"kernels"}))

    def link(scratch: Path) -> Path:
        # Imported here, so that a library that is kept does not wait for ONNX and TVM.
        from deploykit.package.recompiling import plan_and_weights

        plan = kept / PLAN if (kept / PLAN).exists() else plan_path(bundle)
        compiled, weights = plan_and_weights(bundle, plan)
        state = bundle.initial_state()
        model = StaticModel(
            manifest.model,
            manifest.profile,
            compiled,
            weights,
            state,
            manifest.classes,
            manifest.steps,
        )
        (scratch / "record").write_bytes(pickle.dumps(link_library(model, chosen, kept, scratch)))
        return scratch / "record"

    library: StaticLibrary = pickle.loads(
        made_once(kept / f"lib{chosen}.pickle", link).read_bytes()
    )
    # The cache may have been moved.
    return replace(library, folder=kept)


def with_static_library(bundle: Bundle, place: Path | None = None) -> Bundle:
    """The bundle as --aot runs it. If another release built it, its kernels may be other ones."""
    library = static_library_of(bundle, place=place)
    manifest = bundle.manifest.model_copy(update={"kernels": library.kernels})
    return replace(bundle, manifest=manifest, static_library=library)


def check_can_compile(bundle: Bundle) -> None:
    bundle.manifest.profile.require_own_runtime("--aot")
    if not bundle.has_host_part:
        raise InputError(
            f"{bundle.path}: it lacks its host folder, from which --aot compiles",
            "Use the bundle as 'deploykit build' wrote it, or leave out --aot.",
        )


def plan_path(bundle: Bundle) -> Path:
    """Where its compiled plan is kept. Bundles that differ only in their weights share one."""
    described = bundle.manifest.model_dump_json(include={"profile", "options", "max_sizes"})
    return cache_entry(bundle, bundle.manifest.files[folder.GRAPH], described) / PLAN


def cache_entry(bundle: Bundle, *content: object) -> Path:
    """The folder for what this release makes of that content."""
    key = content_key(source_digest(), generator_versions(), *content)
    kept = cache_folder("models", f"{bundle.manifest.profile.architecture.name}-{key}")
    is_read_only = cache_root().exists() and not os.access(cache_root(), os.W_OK)
    return _folder_until_exit() / kept.name if is_read_only else kept


@functools.cache
def _folder_until_exit() -> Path:
    path = tempfile.mkdtemp(prefix="deploykit-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
