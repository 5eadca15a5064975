"""The verify verb."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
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
from deploykit.model.analysis import is_quantized
from deploykit.model.preparation import Graph
from deploykit.model.tensors import Tensors, is_float
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.workflows.cases import Case, Inputs, given_cases, recorded_case
from deploykit.workflows.comparison import Tolerance, compare
from deploykit.workflows.compilation import compile_twin, compiled_for_now
from deploykit.workflows.options import Options
from deploykit.workflows.results import OutputCheck, VerifyResult
from deploykit.workflows.subjects import (
    check_threads,
    counted,
    describe_tensors,
    program_of,
    resolve_subject,
)
from deploykit.workflows.verdict import DEVICE, HOST, PAIRS, PUBLISHED, REFERENCE, judge


def verify(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    threads: int | None = None,
    instructions: bool = False,
    **options: Unpack[Options],
) -> VerifyResult:
    """Compares the device, TVM on the host and the reference, for an ONNX model or a bundle.

    A mismatch is a result whose `passed` is false, not an exception. With `instructions`, QEMU
    also counts those that the first case executes.
    """
    tolerance = Tolerance(rtol, atol)
    check_threads(threads)
    subject = resolve_subject(source, profile, options)
    with ExitStack() as stack:
        device = stack.enter_context(reached(subject.profile, subject.request))
        open_twin = stack.enter_context(starting_twin(subject.request.timeout))
        twin = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="deploykit-")), "twin.so"
        )
        if isinstance(subject.source, Bundle):
            bundle = stack.enter_context(subject.as_bundle(None))
            (cases, notes), has_twin = _bundle_cases(bundle, inputs), compile_twin(bundle, twin)
        else:
            made = stack.enter_context(
                compiled_for_now(
                    subject.source, subject.profile, subject.compile_options, inputs, twin
                )
            )
            bundle, cases, notes, has_twin = made.bundle, made.cases, made.notes, True
        with device.open() as session:
            session.use_threads(threads)
            on_device = _run_cases(session, program_of(bundle), cases)
        on_host: list[Tensors] = [{}] * len(cases)
        if has_twin:
            on_host = _run_cases(open_twin(), replace(program_of(bundle), library=twin), cases)
        else:
            notes.append(
                "The bundle has no host part that this release can use, so no host twin ran."
            )
        quantized = bundle.has_host_part and is_quantized(Graph(bundle.read_onnx(folder.GRAPH)))
        count = None
        if instructions:
            count = counted(bundle, cases[0], subject.request.timeout, notes)

    checks = tuple(
        check
        for outcome in zip(cases, on_device, on_host, strict=True)
        for check in _check_case(*outcome, tolerance, bundle.manifest.precisions)
    )
    fault, summary = judge(checks, bundle.manifest.reference)
    notes += [*device.notes, *_nan_notes(cases)]
    if quantized and fault in ("target", "compiler", "mismatch"):
        notes.append(
            "The model is quantized, so a difference in the last bit can grow to whole steps. "
            "Compare the errors with its output's step, and set --atol."
        )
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
        notes=tuple(notes),
    )


def _bundle_cases(bundle: Bundle, inputs: Inputs | None) -> tuple[list[Case], list[str]]:
    given = [] if inputs is None else given_cases(inputs, bundle.manifest)
    notes = [
        f"A bundle lacks the source weights, so no reference ran on {case.name}. "
        "For that, verify the model itself."
        for case in given
        if not case.published
    ]
    return [recorded_case(bundle), *given], notes


def _run_cases(session: Session, program: Program, cases: Sequence[Case]) -> list[Tensors]:
    model, results = session.load(program), list[Tensors]()
    with progress.step(f"Running on {session.device}", len(cases)) as advance:
        for case in cases:
            results.append(model.run(case.inputs))
            advance(1)
    return results


def _check_case(
    case: Case, device: Tensors, host: Tensors, tolerance: Tolerance, precisions: Mapping[str, str]
) -> Iterator[OutputCheck]:
    sides = {REFERENCE: case.reference, PUBLISHED: case.published, HOST: host, DEVICE: device}
    for output in describe_tensors(device):
        arrays = {side: found[output.name] for side, found in sides.items() if output.name in found}
        # One tolerance for all pairs, from the most independent side there is.
        limits = tolerance.resolve(next(iter(arrays.values())), precisions.get(output.name))
        pairs = [pair for pair in PAIRS if set(pair) <= arrays.keys()]
        comparisons = (compare(pair, arrays[pair[0]], arrays[pair[1]], *limits) for pair in pairs)
        yield OutputCheck(case.name, output, tuple(comparisons))


def _nan_notes(cases: Sequence[Case]) -> list[str]:
    return [
        f"The reference itself gives {count} NaN values in '{name}' on {case.name}."
        for case in cases
        for name, array in case.reference.items()
        if is_float(array.dtype.name) and (count := np.count_nonzero(np.isnan(array)))
    ]
