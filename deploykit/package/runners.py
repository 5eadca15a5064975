"""Builds the runner of --aot: a small program around a model's exported library."""

from pathlib import Path

import numpy as np

from deploykit.data.tensors import dlpack_type
from deploykit.package.build_files import render
from deploykit.package.static_library import StaticLibrary, StaticRunner, made_once
from deploykit.runtime.static_runner import link_runner
from deploykit.support.cache import content_key
from deploykit.toolchain.base import Toolchain


def runner_of(library: StaticLibrary, toolchain: Toolchain) -> StaticRunner:
    def link(scratch: Path) -> Path:
        library.write_header(scratch / "include")
        render(
            "runner_model.c",
            scratch / "runner_model.c",
            name=library.name,
            plan=library.plan,
            frame=library.frame,
            output_names=library.output_names,
            type_of=lambda dtype: dlpack_type(np.dtype(dtype)),
        )
        inputs = [scratch / "runner_model.c", library.archive]
        link_runner(toolchain, inputs, scratch / "run", [scratch / "include"])
        return scratch / "run"

    path = library.folder / f"run-{content_key(library.name, toolchain.identity)}"
    return StaticRunner(made_once(path, link), library.frame, library.data_bytes)
