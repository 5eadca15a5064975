"""Builds the runner of --aot: a small program around a model's exported library."""

import shutil
import tempfile
import weakref
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deploykit.data.tensors import dlpack_type
from deploykit.package.build_files import render
from deploykit.package.bundle.folder import Bundle
from deploykit.package.static_runner import StaticRunner
from deploykit.runtime.static_runner import link_runner
from deploykit.support.cache import content_key
from deploykit.toolchain.base import Toolchain

if TYPE_CHECKING:
    from deploykit.compiler.driver import Job
    from deploykit.package.aot import StaticModel

# One command loads a bundle several times, and perhaps in several sessions.
_MOST_KEPT = 2
_recent: OrderedDict[str, StaticRunner] = OrderedDict()


def runner_of_bundle(bundle: Bundle, toolchain: Toolchain) -> StaticRunner:
    # Imported here, so that a bundle that the VM runs does not wait for TVM's compiler.
    from deploykit.package.aot import StaticModel

    key = content_key(bundle.manifest.model_dump_json(), toolchain.identity)
    if key not in _recent:
        _recent[key] = _built(StaticModel.of_bundle(bundle), toolchain)
        if len(_recent) > _MOST_KEPT:
            _recent.popitem(last=False)
    return _recent[key]


def runner_of_job(job: "Job", toolchain: Toolchain) -> StaticRunner:
    """For a job that has written its weights."""
    from deploykit.package.aot import StaticModel

    assert job.params
    return _built(StaticModel("model", job, job.params), toolchain)


def _built(model: "StaticModel", toolchain: Toolchain) -> StaticRunner:
    """Its file lasts as long as it does."""
    from deploykit.frontend.variables import variables_of
    from deploykit.package.aot import write_library

    graph = model.job.graph
    outputs = graph.output_names[: len(graph.output_names) - len(variables_of(graph))]
    with tempfile.TemporaryDirectory(prefix="deploykit-") as name:
        scratch = Path(name)
        library = write_library(model, model.default_name, scratch, scratch)
        render(
            "runner_model.c",
            scratch / "runner_model.c",
            name=library.name,
            plan=library.plan,
            frame=library.frame,
            output_names=outputs,
            type_of=lambda dtype: dlpack_type(np.dtype(dtype)),
        )
        inputs = [scratch / "runner_model.c", library.archive]
        link_runner(toolchain, inputs, scratch / "run", [library.header.parent])
        folder = Path(tempfile.mkdtemp(prefix="deploykit-"))
        runner = StaticRunner(folder / "run", library.frame, library.data_bytes)
        weakref.finalize(runner, shutil.rmtree, folder, ignore_errors=True)
        (scratch / "run").rename(runner.path)
    return runner
