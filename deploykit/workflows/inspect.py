"""The inspect verb."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from deploykit.data.tensors import Tensors, TensorSpec
from deploykit.errors import InputError
from deploykit.frontend.foreign_files import refuse_foreign_file
from deploykit.frontend.formats import is_pipeline
from deploykit.frontend.pipeline.suggestion import suggested_pipeline
from deploykit.package.bundle.folder import Bundle
from deploykit.support.defaults import DEFAULT_TIMEOUT
from deploykit.support.files import PathLike, check_readable
from deploykit.support.sizes import parse_size
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.bundles.subjects import resolve_subject
from deploykit.workflows.inspection.description import describe_bundle, describe_file, doubting
from deploykit.workflows.inspection.footprints import aot_footprint, sdk_footprint
from deploykit.workflows.inspection.results import InspectResult
from deploykit.workflows.options import CompileOptions, refuse_unused, split_options
from deploykit.workflows.results.build import Tensor
from deploykit.workflows.shared.cases import Inputs, given_cases, recorded_case
from deploykit.workflows.suites.generated_work import dependence_of_recorded_case


def inspect(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    max_ram: int | str | None = None,
    max_flash: int | str | None = None,
    aot: bool | None = None,
    timeout: float | None = None,
    **options: Unpack[CompileOptions],
) -> InspectResult:
    """Describes a model. For a bundle, or given a profile, it also measures flash and RAM.

    Those are of `export --aot` if the model allows it, and else of the SDK. `aot` measures only the
    one or the other. The result has not `passed` if they exceed a limit, such as "64M", or if the
    RAM depends on the data and no real `inputs` were given.
    """
    ram_limit = None if max_ram is None else parse_size(max_ram, "--max-ram")
    flash_limit = None if max_flash is None else parse_size(max_flash, "--max-flash")
    path = Path(source)
    if profile is None and not path.is_dir():
        if (ram_limit, flash_limit, aot) != (None, None, None):
            raise InputError("flash and RAM depend on the target", "Name one with --profile.")
        compiling = {key: options.get(key) for key in ("records", "opt_level", "disabled_passes")}
        hint = "Name a target with --profile."
        refuse_unused("has no effect unless the model is compiled", hint, **compiling)
        refuse_unused("has no effect unless the model is run", hint, timeout=timeout)
        refuse_foreign_file(path)
        check_readable(path, "model or bundle")
        return _suggesting(describe_file(path, split_options(options)[0], inputs), path)
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    subject = resolve_subject(source, profile, {**options, "timeout": timeout})
    subject.profile.require_own_runtime("inspect --profile")
    if isinstance(subject.source, Bundle):
        with subject.unchecked_bundle(answered=False) as (bundle, _):
            case, dependence = _inputs_for(bundle, inputs)
            described = describe_bundle(bundle, case, dependence)
            result = _measured(described, bundle, case, aot, timeout)
    else:
        arguments = path, subject.profile, subject.compile_options, inputs
        with temporary_bundle(*arguments, purpose="keep", aot=bool(aot)) as compiled:
            case, dependence = _inputs_for(compiled.bundle, inputs)
            described = describe_file(path, subject.compile_options, case, dependence)
            result = _measured(_suggesting(described, path), compiled.bundle, case, aot, timeout)
    # The plan of --aot has room for any data, and the SDK's RAM is that of a run.
    if not aot:
        result = doubting(result, dependence)
    if dependence and result.export == "sdk":
        result = replace(result, doubtful=(*result.doubtful, "ram_bytes"))
    ram = None if "ram_bytes" in result.doubtful else result.ram_bytes
    pairs = (ram, ram_limit), (result.flash_bytes, flash_limit)
    passed = all(limit is None or (size is not None and size <= limit) for size, limit in pairs)
    return replace(result, max_ram=ram_limit, max_flash=flash_limit, passed=passed)


def _suggesting(result: InspectResult, path: Path) -> InspectResult:
    if result.unsupported or is_pipeline(path):
        return result
    inputs, outputs = (
        [TensorSpec(each.name, each.dtype, each.shape) for each in side]
        for side in (result.inputs, result.outputs)
    )
    return replace(result, pipeline=suggested_pipeline(path, inputs, outputs, result.operators))


def _inputs_for(bundle: Bundle, given: Inputs | None) -> tuple[Tensors, Sequence[str]]:
    """The inputs and, if they are generated, what they decide of the work.

    Those are brought up to the bounds of --max-shape, since RAM grows with them.
    """
    manifest = bundle.manifest
    if given is not None:
        return given_cases(given, manifest)[0].inputs, ()
    recorded = recorded_case(bundle).inputs
    bounded = [spec for spec in manifest.inputs if spec.name in manifest.options.max_shapes]
    sizes = {d: manifest.max_sizes[d] for s in bounded for d in s.shape if isinstance(d, str)}
    inputs = {}
    for spec in manifest.inputs:
        array = recorded[spec.name]
        pairs = zip(spec.with_sizes(sizes).shape, array.shape, strict=True)
        inputs[spec.name] = np.resize(array, [d if isinstance(d, int) else n for d, n in pairs])
    return inputs, dependence_of_recorded_case(bundle)


def _measured(
    result: InspectResult, bundle: Bundle, inputs: Tensors, aot: bool | None, timeout: float
) -> InspectResult:
    footprints, peak, notes = [], None, list(result.notes)
    if aot is not False:
        try:
            footprint, peak = aot_footprint(bundle)
            footprints.append(footprint)
        except InputError as refusal:
            if aot:
                raise
            notes.append(f"{refusal.message}. {refusal.hint or ''}".strip())
    if not aot:
        footprints.append(sdk_footprint(bundle, inputs, timeout, notes))
        if any(state.grows for state in bundle.manifest.state):
            notes.append("The state grows, and the SDK's RAM is that of one run at these sizes.")
    outputs = (Tensor(spec.name, spec.dtype, spec.shape) for spec in bundle.manifest.outputs)
    return replace(
        result,
        outputs=tuple(outputs),
        profile=bundle.manifest.profile.name,
        footprints=tuple(footprints),
        export=footprints[0].export,
        flash_bytes=footprints[0].flash_bytes,
        ram_bytes=footprints[0].ram_bytes,
        peak=peak,
        notes=tuple(notes),
    )
