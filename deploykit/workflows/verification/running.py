"""Runs cases and streams on the device and on the host twin."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from deploykit.data.tensors import Tensors
from deploykit.device.rpc.client import CrashError, RemoteError
from deploykit.device.session import Program, Session
from deploykit.errors import InputError
from deploykit.package.bundle.manifest import Manifest
from deploykit.support import progress
from deploykit.workflows.judging.choices import ChoiceJudge
from deploykit.workflows.judging.comparison import Tolerance
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.suites.suite import Suite
from deploykit.workflows.verification.stream_checking import (
    Expectation,
    StreamChecker,
    StreamOutcome,
)


@dataclass(frozen=True)
class Side:
    """A program, and the session in which it runs."""

    session: Session
    program: Program

    def run(self, cases: Sequence[Case]) -> list[Tensors]:
        model, results = self.session.load(self.program), list[Tensors]()
        with progress.step(f"Running on {self.session.device}", len(cases)) as advance:
            for case in cases:
                results.append(model.run(case.inputs))
                advance(1)
        model.release()
        return results


def run_streams(
    streams: Iterable[Expectation],
    device: Side,
    host: Side | None,
    manifest: Manifest,
    tolerance: Tolerance,
    choices: ChoiceJudge,
) -> StreamOutcome | None:
    """Gives the outcome of the first that fails, or else of the last."""
    outcome = None
    for expected in streams:
        on_device = device.session.load(device.program)
        on_host = host.session.load(host.program) if host else None
        outcome = StreamChecker(expected, manifest, tolerance, choices).run(on_device, on_host)
        for model in filter(None, (on_device, on_host)):
            model.release()
        if outcome.summary.failed:
            break
    return outcome


@contextmanager
def asking_for_inputs(suite: Suite) -> Iterator[None]:
    """Generated inputs that the reference refused too are at fault, and not the device."""
    try:
        yield
    except RemoteError as error:
        if suite.generated and suite.failure and not isinstance(error, CrashError):
            message = f"the model takes none of the generated inputs: {error.message}"
            raise InputError(message, "Give real ones with --inputs.") from error
        raise
