"""A model as one static library and one header, with its weights inside."""

import pickle
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from deploykit.compiler.backends.aot.frame import Frame
from deploykit.compiler.backends.aot.plan import Plan, Status
from deploykit.compiler.backends.aot.source import steps_of, tables_of
from deploykit.compiler.compiled_plan import CompiledPlan
from deploykit.data.plausibility import swapped
from deploykit.data.steps import Steps
from deploykit.data.tensors import Array, Tensors, raw_bytes
from deploykit.errors import InputError
from deploykit.package.build_files import render, write_build_files
from deploykit.package.bundle.manifest import Manifest
from deploykit.package.c_names import argument_names
from deploykit.package.examples import decoder_of, takes_only_frames, write_frame_example
from deploykit.package.shared_library import shared_library_of
from deploykit.package.static_library import StaticLibrary
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_helpers, compile_c
from deploykit.runtime.units import NATIVE
from deploykit.toolchain.archives import write_sealed_archive
from deploykit.toolchain.base import Toolchain

_MOST_BYTES = 2**31 - 1


@dataclass(frozen=True)
class StaticModel:
    """All that a library is made from."""

    title: str
    """The model's file name."""
    profile: Profile
    compiled: CompiledPlan
    weights: Tensors
    """Packed for `compiled`."""
    initial_state: Tensors = field(default_factory=dict)
    classes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    steps: Steps = field(default_factory=Steps)


def read_plan(path: Path) -> CompiledPlan:
    """What the compiler wrote on this machine. A bundle never holds one."""
    compiled: CompiledPlan = pickle.loads(path.read_bytes())
    return compiled


def link_library(model: StaticModel, name: str, folder: Path, scratch: Path) -> StaticLibrary:
    """Writes libNAME.a in `folder`. The same model always gives the same bytes."""
    profile, compiled, plan = model.profile, model.compiled, model.compiled.plan
    weights = list(model.weights.values())
    initial = {**compiled.variables, **model.initial_state}
    # A reset starts by clearing the state.
    # One whose size follows the inputs repeats its zero point as far as it has room.
    initial = {
        port.name: np.resize(initial[port.name], port.count)
        for port in plan.states
        if port.name in initial and any(raw_bytes(initial[port.name]))
    }
    arrays = [*weights, *plan.constants, *initial.values()]
    *offsets, size = _write_data(
        scratch / "data.bin", arrays, plan, profile.architecture.byte_order
    )
    if max(plan.workspace_bytes, size) > _MOST_BYTES:
        raise InputError(f"{model.title}: its weights or its workspace pass 2 GB")
    frame = Frame(plan, offsets[: len(weights)], offsets[len(weights) :])
    starts = zip(initial.items(), offsets[len(arrays) - len(initial) :], strict=True)
    values = {"name": name, "plan": plan, "frame": frame}
    header = scratch / f"include/{name}.h"
    described = {
        "classes": model.classes,
        "steps": model.steps,
        "names": argument_names(plan, name),
    }
    render("model.h", header, model=model.title, profile=profile, **described, **values)
    places = {key: (offset, array.nbytes) for (key, array), offset in starts}
    code = {"tables": tables_of(frame), "steps": steps_of(frame, plan.steps), "status": Status}
    render("model.c", scratch / "model.c", initial=places, **values, **code)
    compile_c(profile, scratch / "model.c", scratch / "model.o", [header.parent, NATIVE])
    (scratch / "kernels.o").write_bytes(compiled.object_code)
    public = [f"{name}_run", f"{name}_run_with"]
    if plan.states:
        public.append(f"{name}_reset" if plan.takes_state else f"{name}_seed")
    objects = [build_helpers(profile), scratch / "model.o", scratch / "kernels.o"]
    text = header.read_text(encoding="utf-8")
    library = StaticLibrary(
        name, folder, text, frame, size, compiled.output_names, compiled.kernels
    )
    archive = scratch / library.archive.name
    write_sealed_archive(objects, public, archive, scratch, throws=False)
    archive.replace(library.archive)
    return library


def write_package(
    library: StaticLibrary, manifest: Manifest, toolchain: Toolchain, folder: Path
) -> None:
    """The library and its header, the example, and the files for a user's build."""
    library.write_header(folder / "include")
    (folder / "lib").mkdir()
    shutil.copyfile(library.archive, folder / "lib" / library.archive.name)
    # Apart, since -l would prefer it, and the program would then need it.
    (folder / "lib/shared").mkdir()
    shared = shared_library_of(library, manifest.profile)
    for title in (shared.name, shared.stem):
        shutil.copyfile(shared, folder / "lib/shared" / title)
    name, plan, steps = library.name, library.plan, manifest.steps
    if takes_only_frames(steps, [port.name for port in plan.inputs]):
        outputs, names = [port.name for port in plan.outputs], argument_names(plan, name)
        values = {"name": name, "plan": plan, "names": names}
        write_frame_example("static_frame_example.c", folder, manifest, outputs, **values)
    elif decoder := decoder_of(plan, manifest):
        example = folder / "example/example.c"
        render("static_decoder_example.c", example, name=name, plan=plan, decoder=decoder)
    else:
        render("static_example.c", folder / "example/example.c", name=name, plan=plan)
    render("values.h", folder / "example/values.h")
    write_build_files(folder, library.name, toolchain, ["-lm"], False)


def _write_data(path: Path, arrays: Sequence[Array], plan: Plan, byte_order: str) -> list[int]:
    """Each array's offset, and then the size."""
    offsets = [0]
    with path.open("wb") as file:
        for array in arrays:
            file.write(raw_bytes(swapped(array) if byte_order == "big" else array))
            file.write(bytes(plan.aligned(array.nbytes) - array.nbytes))
            offsets.append(file.tell())
    return offsets
