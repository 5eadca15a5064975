"""The verify verb."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from deploykit.bundle import folder
from deploykit.bundle.folder import Bundle
from deploykit.device.selection import reached
from deploykit.device.session import Program, Session
from deploykit.device.twin import starting_twin
from deploykit.errors import DeploykitError
from deploykit.model.preparation import Graph
from deploykit.model.tensors import Tensors, is_float
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.workflows.cases import Case, Inputs, given_cases, recorded_case
from deploykit.workflows.comparison import Tolerance
from deploykit.workflows.compilation import compile_twin, compiled_for_now
from deploykit.workflows.diagnosis import evidence
from deploykit.workflows.diagnosis.causes import has_nan
from deploykit.workflows.diagnosis.conclusion import Outcome, diagnose
from deploykit.workflows.diagnosis.scene import Scene
from deploykit.workflows.diagnosis.survey import survey
from deploykit.workflows.options import Options
from deploykit.workflows.results import Diagnosis, Fault, OutputCheck, VerifyResult
from deploykit.workflows.subjects import check_threads, counted, program_of, resolve_subject
from deploykit.workflows.verdict import check_case, failed_pairs, judge


def verify(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    threads: int | None = None,
    instructions: bool = False,
    dump: PathLike | None = None,
    **options: Unpack[Options],
) -> VerifyResult:
    """Compares the device, TVM on the host and the reference, for an ONNX model or a bundle.

    A mismatch is a result whose `passed` is false, with a `diagnosis`, and not an exception. With
    `instructions`, QEMU also counts those that the first case executes. `dump` names a folder for
    the IR and each kernel's results.
    """
    tolerance = Tolerance(rtol, atol)
    check_threads(threads)
    subject = resolve_subject(source, profile, options)
    with ExitStack() as stack:
        draft = None if dump is None else stack.enter_context(evidence.dumping(Path(dump)))
        device = stack.enter_context(reached(subject.profile, subject.request))
        open_twin = stack.enter_context(starting_twin(subject.request.timeout))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="deploykit-"))
        twin, ir = Path(scratch, "twin.so"), draft and draft / evidence.IR
        if isinstance(subject.source, Bundle):
            bundle, model = stack.enter_context(subject.as_bundle(None)), None
            (cases, notes), description = (
                _bundle_cases(bundle, inputs),
                compile_twin(bundle, twin, ir),
            )
        else:
            made = stack.enter_context(
                compiled_for_now(
                    subject.source, subject.profile, subject.compile_options, inputs, twin, ir
                )
            )
            bundle, model, description = made.bundle, made.model, made.description
            cases, notes = made.cases, made.notes
        with device.open() as session:
            session.use_threads(threads)
            on_device, scene = _run_cases(session, program_of(bundle), cases), None
            on_host: list[Tensors] = [{}] * len(cases)
            if description:
                graph = model.graph if model else Graph(bundle.read_onnx(folder.GRAPH))
                sides = session, open_twin(), replace(program_of(bundle), library=twin, gpu=None)
                scene = Scene(
                    bundle, graph, model, description, *sides, tolerance, subject.request.device
                )
                on_host = _run_cases(scene.host, scene.twin, cases)
            else:
                notes.append(
                    "The bundle has no host part that this release can use, so no host twin ran."
                )
            outcomes = [
                _compared(*results, tolerance, bundle, scene, notes)
                for results in zip(cases, on_device, on_host, strict=True)
            ]
            checks = tuple(check for outcome in outcomes for check in outcome.checks)
            fault, summary = judge(checks, bundle.manifest.reference)
            diagnosis = _looked_into(scene, outcomes, fault, draft, notes) if scene else None
        count = counted(bundle, cases[0], subject.request.timeout, notes) if instructions else None
    if diagnosis and diagnosis.reproducer and dump is not None:
        diagnosis = replace(diagnosis, reproducer=Path(dump).absolute() / evidence.REPRODUCER)
    return VerifyResult(
        passed=fault is None,
        fault=fault,
        summary=summary,
        profile=subject.profile.name,
        device=session.device,
        emulated=session.emulated,
        reference=bundle.manifest.reference,
        checks=checks,
        instructions=count,
        notes=tuple(dict.fromkeys([*notes, *device.notes, *_nan_notes(cases)])),
        diagnosis=diagnosis,
    )


def _bundle_cases(bundle: Bundle, inputs: Inputs | None) -> tuple[list[Case], list[str]]:
    given = [] if inputs is None else given_cases(inputs, bundle.manifest)
    notes = [
        f"A bundle lacks the source weights, so no reference ran on {case.name}. "
        "For that, verify the model itself."
        for case in given
        if not case.published
    ]
    noise = bundle.manifest.rounding_noise
    return [recorded_case(bundle), *(replace(case, noise=noise) for case in given)], notes


def _run_cases(session: Session, program: Program, cases: Sequence[Case]) -> list[Tensors]:
    model, results = session.load(program), list[Tensors]()
    with progress.step(f"Running on {session.device}", len(cases)) as advance:
        for case in cases:
            results.append(model.run(case.inputs))
            advance(1)
    model.release()
    return results


def _compared(
    case: Case,
    on_device: Tensors,
    on_host: Tensors,
    tolerance: Tolerance,
    bundle: Bundle,
    scene: Scene | None,
    notes: list[str],
) -> Outcome:
    """Rounding noise excuses a quantized model's outputs only if each kernel is right as well."""

    def checked(variant: Case) -> list[OutputCheck]:
        return check_case(variant, on_device, on_host, tolerance, bundle.manifest.precisions)

    checks = checked(replace(case, noise={}))
    if failed_pairs(checks) and case.noise and not failed_pairs(lenient := checked(case)):
        if scene is None or not scene.can_walk:
            notes.append(
                "The model is quantized, and its outputs differ within its rounding noise."
            )
            checks = lenient
        elif not survey(scene, case.inputs, True, scene.model is not None).departure:
            by = bundle.manifest.reference if scene.model else "TVM on the host"
            notes.append(
                "The model is quantized. Its outputs differ within its rounding noise, and "
                f"given the same inputs each kernel agrees with {by}."
            )
            checks = lenient
    return Outcome(case, on_device, on_host, checks)


def _looked_into(
    scene: Scene,
    outcomes: Sequence[Outcome],
    fault: Fault | None,
    dump: Path | None,
    notes: list[str],
) -> Diagnosis | None:
    suspects = [outcome for outcome in outcomes if failed_pairs(outcome.checks)]
    if fault == "nothing compared":
        suspects = [outcome for outcome in outcomes if has_nan(outcome.on_device.values())]
    try:
        if not scene.can_walk and (suspects or dump):
            notes.append("To look inside this bundle, build it again with this release.")
        elif suspects and fault != "published":
            return diagnose(scene, suspects[0], dump)
        elif dump:
            survey(scene, outcomes[0].case.inputs, True, False, dump)
    except DeploykitError as error:
        if not suspects:
            raise
        notes.append(f"The diagnosis did not finish: {error.message}")
    return None


def _nan_notes(cases: Sequence[Case]) -> list[str]:
    return [
        f"The reference itself gives {count} NaN values in '{name}' on {case.name}."
        for case in cases
        for name, array in case.reference.items()
        if is_float(array.dtype.name) and (count := np.count_nonzero(np.isnan(array)))
    ]
