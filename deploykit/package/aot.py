"""A model as one static library and one header, with its weights inside."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import onnx

from deploykit.compiler.backends.aot.backend import Signature, compile_plan, make_plan
from deploykit.compiler.backends.aot.frame import Frame
from deploykit.compiler.backends.aot.plan import Plan
from deploykit.compiler.driver import Job, lower_job
from deploykit.compiler.failures import guarded
from deploykit.compiler.program import LoweredProgram
from deploykit.data.params import read_params
from deploykit.data.plausibility import swapped
from deploykit.data.state import State
from deploykit.data.tensors import Array, Tensors, raw_bytes
from deploykit.errors import InputError
from deploykit.frontend.state_pairs import states_of
from deploykit.frontend.transform import packs_equally
from deploykit.frontend.variables import variables_of
from deploykit.package.aot_source import source_values
from deploykit.package.build_files import render, write_build_files
from deploykit.package.bundle import folder as files
from deploykit.package.bundle.folder import Bundle
from deploykit.package.jobs import job_of
from deploykit.runtime.helpers import build_helpers, compile_c
from deploykit.support import progress
from deploykit.toolchain.archives import write_sealed_archive
from deploykit.toolchain.base import Toolchain

Result = TypeVar("Result")

_MOST_BYTES = 2**31 - 1


@dataclass(frozen=True)
class StaticModel:
    """All that a library is made from."""

    title: str
    """The model's file name."""
    job: Job
    params: Path
    transform: onnx.ModelProto | None = None
    """The one that made `params`, unless this release did."""
    states: Sequence[State] | None = None
    """None for the graph's variables alone."""
    initial_state: Tensors = field(default_factory=dict)
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    classes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)

    @staticmethod
    def of_bundle(bundle: Bundle) -> "StaticModel":
        manifest = bundle.manifest
        manifest.profile.require_own_runtime("--aot")
        if not bundle.has_host_part:
            raise InputError(
                f"{bundle.path}: it lacks its host folder, from which --aot compiles",
                "Use the bundle as 'deploykit build' wrote it, or leave out --aot.",
            )
        return StaticModel(
            manifest.model,
            job_of(bundle),
            bundle.path / files.PARAMS,
            bundle.read_onnx(files.TRANSFORM),
            manifest.state,
            bundle.initial_state(),
            manifest.max_sizes,
            manifest.classes,
        )

    @property
    def default_name(self) -> str:
        """With an ending, so that a model called 'm' or 'time' does not hide libm or time.h."""
        plain = unicodedata.normalize("NFKD", Path(self.title).stem).encode("ascii", "ignore")
        words = re.findall(r"[a-z0-9]+", plain.decode().lower().lstrip("0123456789_- "))
        if words[-1:] != ["model"]:
            words.append("model")
        name = "_".join(words)
        return name if name[0].isalpha() else f"the_{name}"


@dataclass(frozen=True)
class StaticLibrary:
    name: str
    archive: Path
    header: Path
    frame: Frame
    data_bytes: int
    """Of its weights and constants."""

    @property
    def plan(self) -> Plan:
        return self.frame.plan


def write_library(model: StaticModel, name: str, folder: Path, scratch: Path) -> StaticLibrary:
    """Writes lib/libNAME.a and include/NAME.h. The same model always gives the same bytes."""
    profile = model.job.profile
    with progress.step("Compiling the model ahead of time"):
        plan, kernels = _from_lowered(
            model, lambda program, signature: compile_plan(program, signature, profile, scratch)
        )
    weights = list(read_params(model.params).values())
    initial = {**variables_of(model.job.graph), **model.initial_state}
    # A reset starts by clearing the state.
    initial = {key: array for key, array in initial.items() if any(raw_bytes(array))}
    arrays = [*weights, *plan.constants, *initial.values()]
    *offsets, size = _write_data(
        scratch / "data.bin", arrays, plan, profile.architecture.byte_order
    )
    if max(plan.workspace_bytes, size) > _MOST_BYTES:
        raise InputError(f"{model.title}: its weights or its workspace pass 2 GB")
    frame = Frame(plan, offsets[: len(weights)], offsets[len(weights) :])
    starts = zip(initial.items(), offsets[len(arrays) - len(initial) :], strict=True)
    values = {"name": name, "plan": plan, "frame": frame}
    header, archive = folder / f"include/{name}.h", folder / f"lib/lib{name}.a"
    render("model.h", header, model=model.title, profile=profile, classes=model.classes, **values)
    places = {key: (offset, array.nbytes) for (key, array), offset in starts}
    render("model.c", scratch / "model.c", initial=places, **values, **source_values(frame))
    compile_c(profile, scratch / "model.c", scratch / "model.o", [header.parent])
    archive.parent.mkdir(exist_ok=True)
    public = [f"{name}_run", f"{name}_run_with", *([f"{name}_reset"] if plan.states else [])]
    objects = [build_helpers(profile), scratch / "model.o", kernels]
    write_sealed_archive(objects, public, archive, scratch, throws=False)
    return StaticLibrary(name, archive, header, frame, size)


def write_package(library: StaticLibrary, toolchain: Toolchain, folder: Path) -> None:
    """The example, and the files for a user's build."""
    render("static_example.c", folder / "example/example.c", name=library.name, plan=library.plan)
    render("values.h", folder / "example/values.h")
    write_build_files(folder, library.name, toolchain, ["-lm"], False)


def plan_of(model: StaticModel) -> Plan:
    """Generates no code, and so is quicker than `write_library`."""
    profile = model.job.profile
    return _from_lowered(
        model, lambda program, signature: make_plan(program, signature, profile)[0]
    )


def _from_lowered(
    model: StaticModel, finish: Callable[[LoweredProgram, Signature], Result]
) -> Result:
    job = model.job

    def compile_() -> Result:
        lowered = lower_job(job)
        found = lowered.description
        if model.transform and not packs_equally(found.transform, model.transform):
            raise InputError("this release packs weights otherwise", "Build the bundle again.")
        states = states_of(job.graph, found.outputs, {}) if model.states is None else model.states
        names = job.graph.output_names
        signature = Signature(job.graph.inputs, names, states, job.max_shapes, model.max_sizes)
        return finish(lowered, signature)

    try:
        return guarded(compile_)
    except InputError as error:
        message = f"{model.title} cannot be compiled with --aot: {error.message}"
        raise InputError(message, error.hint or "Leave out --aot.") from error


def _write_data(path: Path, arrays: Sequence[Array], plan: Plan, byte_order: str) -> list[int]:
    """Each array's offset, and then the size."""
    offsets = [0]
    with path.open("wb") as file:
        for array in arrays:
            file.write(raw_bytes(swapped(array) if byte_order == "big" else array))
            file.write(bytes(plan.aligned(array.nbytes) - array.nbytes))
            offsets.append(file.tell())
    return offsets
