"""The verify verb."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from deploykit.data.datasets import DatasetSource, open_dataset
from deploykit.device.selection import reached
from deploykit.device.twin import starting_twin
from deploykit.device.watching import can_pause
from deploykit.errors import DeploykitError, InputError
from deploykit.frontend.preparation import Graph
from deploykit.package.bundle import folder
from deploykit.package.release import is_of_this_release
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.other_releases import remember_pass
from deploykit.workflows.bundles.subjects import Counts, check_threads, counted, resolve_subject
from deploykit.workflows.diagnosis import evidence
from deploykit.workflows.diagnosis.causes import has_nan
from deploykit.workflows.diagnosis.conclusion import diagnose
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.diagnosis.survey import survey
from deploykit.workflows.judging.choices import ChoiceJudge
from deploykit.workflows.judging.comparison import Tolerance
from deploykit.workflows.judging.verdict import failed_pairs
from deploykit.workflows.options import Options
from deploykit.workflows.results.verify import Diagnosis, VerifyResult
from deploykit.workflows.shared.cases import Inputs, samples_for
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.verification import wording
from deploykit.workflows.verification.candidates import Candidate, candidate_of
from deploykit.workflows.verification.checking import Checker
from deploykit.workflows.verification.findings import Findings, examine
from deploykit.workflows.verification.running import Side, asking_for_inputs
from deploykit.workflows.verification.streams import streams_for


def verify(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    dataset: DatasetSource | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    threads: int | None = None,
    instructions: bool = False,
    dump: PathLike | None = None,
    **options: Unpack[Options],
) -> VerifyResult:
    """Compares the device, TVM on the host and the reference, for a model or a bundle.

    A mismatch is a result whose `passed` is false, with a `diagnosis`, and not an exception. With
    `instructions`, QEMU also counts those that the first case executes, and estimates its cycles.
    `dump` names a folder for the IR and each kernel's results. A `dataset`'s samples run in order,
    with state carried.
    """
    tolerance = Tolerance(rtol, atol)
    check_threads(threads)
    if inputs is not None and dataset is not None:
        raise InputError("give --inputs or --dataset, and not both")
    stored = None if dataset is None else open_dataset(dataset)
    subject = resolve_subject(source, profile, options)
    request = subject.request
    with ExitStack() as stack:
        draft = None if dump is None else stack.enter_context(evidence.dumping(Path(dump)))
        device = stack.enter_context(reached(subject.profile, request))
        open_twin = stack.enter_context(starting_twin(request.timeout))
        candidate = stack.enter_context(candidate_of(subject, stored or inputs, draft))
        bundle, suite, notes = candidate.bundle, candidate.suite, candidate.notes
        samples = samples_for(stored, bundle.manifest) if stored else None
        with device.open() as session:
            session.use_threads(threads)
            target = Side(session, program_of(bundle))
            with asking_for_inputs(suite):
                on_device = target.run(suite.cases)
            host = Side(open_twin(), candidate.twin.program) if candidate.twin else None
            setup = _setup_for_diagnosis(candidate, target, host, tolerance, request.device)
            choices = ChoiceJudge.of(bundle, candidate.model, tolerance)
            checker = Checker(suite, bundle.manifest, tolerance, setup, can_pause(session), choices)
            streams = streams_for(bundle, candidate.model, suite, samples)
            findings = examine(checker, bundle, on_device, streams, target, host)
            diagnosis = _looked_into(setup, findings, draft, notes) if host else None
        counts = Counts()
        if instructions:
            counts = counted(bundle, suite.cases[0], request, notes, subject.board)
        if findings.fault is None and suite.reference:
            remember_pass(bundle, request.aot, tolerance)
    if diagnosis and diagnosis.reproducer and dump is not None:
        diagnosis = replace(diagnosis, reproducer=Path(dump).absolute() / evidence.REPRODUCER)
    notes += [*wording.notes_on(findings, checker, samples), *device.notes]
    return VerifyResult(
        passed=findings.fault is None,
        fault=findings.fault,
        summary=wording.summary_of(findings),
        profile=subject.profile.name,
        device=session.device,
        emulated=session.emulated,
        reference=suite.reference,
        checks=findings.checks,
        instructions=counts.instructions,
        cycles=counts.cycles,
        notes=tuple(dict.fromkeys(notes)),
        diagnosis=diagnosis,
        unexercised=tuple(wording.unexercised_by(findings, checker, samples)),
        inner_values=findings.inspection.compared,
        stream=findings.streamed.summary if findings.streamed else None,
    )


def _setup_for_diagnosis(
    candidate: Candidate,
    device: Side,
    host: Side | None,
    tolerance: Tolerance,
    device_option: str | None,
) -> Setup | None:
    """A diagnosis steps the device and the twin together, so one release must have built both."""
    bundle, model, twin = candidate.bundle, candidate.model, candidate.twin
    if not (twin and host and is_of_this_release(bundle.manifest)):
        return None
    return Setup(
        bundle=bundle,
        graph=model.graph if model else Graph(bundle.read_onnx(folder.GRAPH)),
        model=model,
        description=twin.description,
        device=device.session,
        host=host.session,
        twin=twin.program,
        tolerance=tolerance,
        device_option=device_option,
    )


def _looked_into(
    setup: Setup | None, findings: Findings, dump: Path | None, notes: list[str]
) -> Diagnosis | None:
    outcomes = findings.outcomes
    suspects = [outcome for outcome in outcomes if failed_pairs(outcome.checks)]
    if findings.fault == "nothing compared":
        suspects = [outcome for outcome in outcomes if has_nan(outcome.on_device.values())]
    if not setup:
        if suspects or dump:
            notes.append("To look inside this bundle, build it again with this release.")
        return None
    try:
        if suspects and findings.fault != "published":
            return diagnose(setup, suspects[0], dump)
        if dump:
            survey(setup, outcomes[0].case.inputs, on_device=True, by_reference=False, dump=dump)
    except DeploykitError as error:
        if not suspects:
            raise
        notes.append(f"The diagnosis did not finish: {error.message}")
    return None
