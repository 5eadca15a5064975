"""The verify verb."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from deploykit.data.datasets import Dataset, DatasetSource, open_dataset
from deploykit.data.tensors import Tensors
from deploykit.device.rpc.client import CrashError, RemoteError
from deploykit.device.selection import reached
from deploykit.device.session import Program, Session
from deploykit.device.twin import starting_twin
from deploykit.device.watching import can_pause
from deploykit.errors import DeploykitError, InputError
from deploykit.frontend.preparation import Graph
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.reference.coverage.selection import has_discrete_output
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.workflows.diagnosis import evidence
from deploykit.workflows.diagnosis.causes import has_nan
from deploykit.workflows.diagnosis.conclusion import diagnose
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.diagnosis.survey import survey
from deploykit.workflows.options import Options
from deploykit.workflows.results.verify import Diagnosis, Fault, OutputCheck, VerifyResult
from deploykit.workflows.shared.cases import Case, Inputs, given_cases, samples_for
from deploykit.workflows.shared.compilation import compile_twin, compiled_for_now
from deploykit.workflows.shared.subjects import check_threads, counted, program_of, resolve_subject
from deploykit.workflows.verification.checking import Checker, notes_on_outputs
from deploykit.workflows.verification.comparison import Tolerance
from deploykit.workflows.verification.inside import Inspection, inspect
from deploykit.workflows.verification.recording import recorded_suite
from deploykit.workflows.verification.stream_checking import (
    Expectation,
    StreamChecker,
    StreamOutcome,
)
from deploykit.workflows.verification.streams import (
    stream_gaps,
    stream_notes,
    stream_sentence,
    streams_for,
)
from deploykit.workflows.verification.suite import Suite
from deploykit.workflows.verification.verdict import HOST, Outcome, failed_pairs, judge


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
    `instructions`, QEMU also counts those that the first case executes. `dump` names a folder for
    the IR and each kernel's results. A `dataset`'s samples run in order, with state carried.
    """
    tolerance = Tolerance(rtol, atol)
    check_threads(threads)
    if inputs is not None and dataset is not None:
        raise InputError("give --inputs or --dataset, and not both")
    stored = None if dataset is None else open_dataset(dataset)
    subject = resolve_subject(source, profile, options)
    with ExitStack() as stack:
        draft = None if dump is None else stack.enter_context(evidence.dumping(Path(dump)))
        device = stack.enter_context(reached(subject.profile, subject.request))
        open_twin = stack.enter_context(starting_twin(subject.request.timeout))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="deploykit-"))
        twin = Path(scratch, "twin.so")
        if isinstance(subject.source, Bundle):
            bundle, model = stack.enter_context(subject.as_bundle(None)), None
            suite, notes = _bundle_suite(bundle, stored or inputs)
            description = compile_twin(bundle, twin, draft)
        else:
            arguments = subject.source, subject.profile, subject.compile_options, stored or inputs
            made = stack.enter_context(compiled_for_now(*arguments, twin, draft, "verify"))
            bundle, model, description = made.bundle, made.model, made.description
            suite, notes = made.suite, made.notes
        cases, manifest = suite.cases, bundle.manifest
        samples = samples_for(stored, manifest) if stored else None
        with device.open() as session:
            session.use_threads(threads)
            with _asking_for_inputs(suite):
                on_device = _run_cases(session, program_of(bundle), cases)
            on_host: list[Tensors] = [{}] * len(cases)
            setup = None
            if description:
                graph = model.graph if model else Graph(bundle.read_onnx(folder.GRAPH))
                twin_program = replace(program_of(bundle), library=twin, profile=None)
                sides = session, open_twin(), twin_program
                setup = Setup(
                    bundle, graph, model, description, *sides, tolerance, subject.request.device
                )
                on_host = _run_cases(setup.host, setup.twin, cases)
            else:
                notes.append(
                    "The bundle has no host part that this release can use, so no host twin ran."
                )
            checker = Checker(suite, manifest, tolerance, setup, can_pause(session))
            outcomes = list(map(checker.check, cases, on_device, on_host))
            streams = streams_for(bundle, model, suite, samples)
            streamed = _run_streams(streams, session, bundle, checker)
            inspection = Inspection(0)
            if _should_look_inside(suite, outcomes, tolerance):
                inspection = inspect(suite, bundle, session, setup)
            if inspection.failure:
                number, check = inspection.failure
                outcomes[number] = _failing_inside(outcomes[number], check)
            if suite.mistranslated:
                outcomes = [replace(each, wrong_inside=suite.mistranslated) for each in outcomes]
            checks = tuple(check for outcome in outcomes for check in outcome.checks)
            checks += tuple(streamed.checks) if streamed else ()
            fault, summary = judge(checks, suite.reference, suite.generated)
            if streamed:
                again = _on_its_own(streamed.first_failure, session, bundle, checker)
                is_drift = bool(manifest.state and again and not failed_pairs(again.checks))
                summary += f" {stream_sentence(streamed.summary, is_drift)}"
                outcomes += [again] if again else []
                notes += streamed.notes
            diagnosis = _looked_into(setup, outcomes, fault, draft, notes) if setup else None
        count = counted(bundle, cases[0], subject.request, notes) if instructions else None
    if inspection.failure:
        name = inspection.failure[1].output.name
        summary += f" The outputs hide it. It shows inside the model, first in '{name}'."
    if diagnosis and diagnosis.reproducer and dump is not None:
        diagnosis = replace(diagnosis, reproducer=Path(dump).absolute() / evidence.REPRODUCER)
    notes += [] if inspection.failure else checker.notes()
    notes += [*suite.notes, *device.notes, *notes_on_outputs(cases)]
    notes += stream_notes(manifest, samples)
    gaps = stream_gaps(manifest, suite, streamed, samples)
    return VerifyResult(
        passed=fault is None,
        fault=fault,
        summary=summary,
        profile=subject.profile.name,
        device=session.device,
        emulated=session.emulated,
        reference=suite.reference,
        checks=checks,
        instructions=count,
        notes=tuple(dict.fromkeys(notes)),
        diagnosis=diagnosis,
        unexercised=(*gaps, *checker.gaps(), *_unanswered_outputs(checks)),
        inner_values=inspection.compared,
        stream=streamed.summary if streamed else None,
    )


def _bundle_suite(bundle: Bundle, inputs: Inputs | Dataset | None) -> tuple[Suite, list[str]]:
    suite, manifest = recorded_suite(bundle), bundle.manifest
    given = [] if inputs is None else given_cases(inputs, manifest)
    unanswered = [case.name for case in given if not case.published]
    notes = [
        f"A bundle lacks the source weights, so no reference ran on {name}. "
        "For that, verify the model itself."
        for name in (["the dataset"] if isinstance(inputs, Dataset) else unanswered)
    ]
    if manifest.by_float64 and not bundle.has_host_part:
        names = ", ".join(f"'{name}'" for name in manifest.by_float64)
        notes.append(f"The recorded values of {names} are those of a float64 evaluation.")
    # The drift of a channel belongs to one shape, which other inputs may not have.
    noise = {name: replace(found, drift=()) for name, found in manifest.rounding_noise.items()}
    given = [replace(case, noise=noise) for case in given]
    return replace(suite, cases=[*suite.cases, *given]), notes


def _should_look_inside(suite: Suite, outcomes: Sequence[Outcome], tolerance: Tolerance) -> bool:
    """A user's tolerance is for outputs, so it is left to them unless they say little."""
    if any(failed_pairs(outcome.checks) for outcome in outcomes):
        return False
    is_discrete = has_discrete_output(outcomes[0].on_device)
    return tolerance == Tolerance() or bool(suite.unexercised) or is_discrete


def _failing_inside(outcome: Outcome, check: OutputCheck) -> Outcome:
    return replace(outcome, checks=[*outcome.checks, check], wrong_inside=check.output.name)


def _unanswered_outputs(checks: Sequence[OutputCheck]) -> list[str]:
    answered = {
        check.output.name
        for check in checks
        if any(comparison.expected != HOST for comparison in check.comparisons)
    }
    names = dict.fromkeys(check.output.name for check in checks)
    return [f"output '{name}' had no reference" for name in names if name not in answered]


@contextmanager
def _asking_for_inputs(suite: Suite) -> Iterator[None]:
    """Generated inputs that the reference refused too are at fault, and not the device."""
    try:
        yield
    except RemoteError as error:
        if suite.generated and suite.failure and not isinstance(error, CrashError):
            message = f"the model takes none of the generated inputs: {error.message}"
            raise InputError(message, "Give real ones with --inputs.") from error
        raise


def _run_cases(session: Session, program: Program, cases: Sequence[Case]) -> list[Tensors]:
    model, results = session.load(program), list[Tensors]()
    with progress.step(f"Running on {session.device}", len(cases)) as advance:
        for case in cases:
            results.append(model.run(case.inputs))
            advance(1)
    model.release()
    return results


def _run_streams(
    streams: Iterable[Expectation], session: Session, bundle: Bundle, checker: Checker
) -> StreamOutcome | None:
    """The first that fails, or else the last."""
    outcome, setup = None, checker.setup
    for expected in streams:
        device = session.load(program_of(bundle))
        host = setup.host.load(setup.twin) if setup else None
        outcome = StreamChecker(expected, bundle.manifest, checker.tolerance).run(device, host)
        for model in filter(None, (device, host)):
            model.release()
        if outcome.summary.failed:
            break
    return outcome


def _on_its_own(
    case: Case | None, session: Session, bundle: Bundle, checker: Checker
) -> Outcome | None:
    """Runs a stream's step again as a separate case, which a diagnosis can look into."""
    if not case or not checker.setup:
        return None
    (on_device,) = _run_cases(session, program_of(bundle), [case])
    (on_host,) = _run_cases(checker.setup.host, checker.setup.twin, [case])
    return checker.check(case, on_device, on_host)


def _looked_into(
    setup: Setup,
    outcomes: Sequence[Outcome],
    fault: Fault | None,
    dump: Path | None,
    notes: list[str],
) -> Diagnosis | None:
    suspects = [outcome for outcome in outcomes if failed_pairs(outcome.checks)]
    if fault == "nothing compared":
        suspects = [outcome for outcome in outcomes if has_nan(outcome.on_device.values())]
    try:
        if not setup.can_walk and (suspects or dump):
            notes.append("To look inside this bundle, build it again with this release.")
        elif suspects and fault != "published":
            return diagnose(setup, suspects[0], dump)
        elif dump:
            survey(setup, outcomes[0].case.inputs, True, False, dump)
    except DeploykitError as error:
        if not suspects:
            raise
        notes.append(f"The diagnosis did not finish: {error.message}")
    return None
