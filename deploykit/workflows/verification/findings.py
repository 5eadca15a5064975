"""Judges a model by its cases, its streams and the values inside it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from deploykit.data.tensors import Tensors
from deploykit.package.bundle.folder import Bundle
from deploykit.reference.coverage.selection import has_discrete_output
from deploykit.workflows.judging.comparison import Tolerance
from deploykit.workflows.judging.verdict import Outcome, failed_pairs, judge
from deploykit.workflows.results.verify import Fault, OutputCheck
from deploykit.workflows.suites.suite import Suite
from deploykit.workflows.verification.checking import Checker
from deploykit.workflows.verification.inside import Inspection, inspect
from deploykit.workflows.verification.running import Side, run_streams
from deploykit.workflows.verification.stream_checking import Expectation, StreamOutcome


@dataclass(frozen=True)
class Findings:
    fault: Fault | None
    verdict: str
    checks: tuple[OutputCheck, ...]
    outcomes: Sequence[Outcome]
    """Of each case, and then of a stream's first failed step, run again as a case."""
    inspection: Inspection
    streamed: StreamOutcome | None
    is_drift: bool
    """Whether that step is right when it is given the right state."""


def examine(
    checker: Checker,
    bundle: Bundle,
    on_device: Sequence[Tensors],
    streams: Iterable[Expectation],
    device: Side,
    host: Side | None,
) -> Findings:
    """`on_device` has the device's outputs for each of the checker's cases."""
    suite, tolerance = checker.suite, checker.tolerance
    on_host: Sequence[Tensors] = host.run(suite.cases) if host else [{}] * len(suite.cases)
    outcomes = list(map(checker.check, suite.cases, on_device, on_host))
    streamed = run_streams(streams, device, host, bundle.manifest, tolerance, checker.choices)
    inspection = Inspection(0)
    if _should_look_inside(suite, outcomes, tolerance):
        inspection = inspect(suite, bundle, device.session, checker.setup)
    if inspection.failure:
        number, check = inspection.failure
        checks = [*outcomes[number].checks, check]
        outcomes[number] = replace(outcomes[number], checks=checks, wrong_inside=check.output.name)
    if suite.mistranslated:
        outcomes = [replace(each, wrong_inside=suite.mistranslated) for each in outcomes]
    checks = [check for outcome in outcomes for check in outcome.checks]
    checks += streamed.checks if streamed else ()
    # Each case finds a window almost empty, in which a logarithm, say, gives only NaN.
    must_give_numbers = suite.generated and not bundle.manifest.fill_steps
    fault, verdict = judge(checks, suite.reference, must_give_numbers)
    is_drift = False
    if streamed and (step := streamed.first_failure) and host:
        # On its own, a diagnosis can look into it.
        again = checker.check(step, device.run([step])[0], host.run([step])[0])
        is_drift = bool(bundle.manifest.state) and not failed_pairs(again.checks)
        outcomes.append(again)
    return Findings(fault, verdict, tuple(checks), outcomes, inspection, streamed, is_drift)


def _should_look_inside(suite: Suite, outcomes: Sequence[Outcome], tolerance: Tolerance) -> bool:
    """A user's tolerance is for outputs, so it is left to them unless they say little."""
    if any(failed_pairs(outcome.checks) for outcome in outcomes):
        return False
    is_discrete = has_discrete_output(outcomes[0].on_device)
    return tolerance == Tolerance() or bool(suite.unexercised) or is_discrete
