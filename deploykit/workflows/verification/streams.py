"""Which streams `verify` runs, and what it says of them."""

import itertools
from collections.abc import Iterator, Sequence

from deploykit.data.datasets import Samples
from deploykit.data.tensors import Tensors
from deploykit.frontend.preparation import Model
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.state_pairs import likely_state_notes
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.streams import ListedStream, Stream, reference_outputs
from deploykit.workflows.results.verify import StreamCheck
from deploykit.workflows.shared.cases import input_rules
from deploykit.workflows.shared.streaming import answers_to
from deploykit.workflows.suites.stream_recording import recorded_stream, short_stream
from deploykit.workflows.suites.stream_rounding import StreamJudge
from deploykit.workflows.suites.suite import Suite
from deploykit.workflows.verification.stream_checking import Expectation, StreamOutcome


def streams_for(
    bundle: Bundle, model: Model | None, suite: Suite, samples: Samples | None
) -> Iterator[Expectation]:
    """The user's samples. And for state, a bundle's recorded stream or a model's generated one."""
    manifest = bundle.manifest
    if steps := recorded_stream(bundle):
        stream = ListedStream((step.inputs for step in steps), input_rules(manifest))
        yield Expectation(stream, [step.reference for step in steps], noise=manifest.stream_noise)
    if not model or not suite.reference:
        if samples:
            nothing: Iterator[Tensors] = itertools.repeat({})
            yield Expectation(samples, nothing, noise=suite.cases[-1].noise)
        return

    source = model.stream_source

    def judge(stream: Stream) -> StreamJudge | None:
        return StreamJudge(source, stream, manifest, model.graph) if suite.judge else None

    if len(samples or ()) < manifest.fill_steps:
        # Only a stream is compared with the model on whole windows, so there must be a long one.
        stream = short_stream(manifest, suite)
        yield Expectation(stream, answers_to(stream, source, manifest.output_names), judge(stream))
    elif not samples and manifest.state and suite.generated:
        stream = short_stream(manifest, suite)
        try:
            listed = list(reference_outputs(source, manifest.output_names, stream))
        except ReferenceFailure:
            return
        yield Expectation(stream, listed, judge(stream))
    if samples:
        answers = answers_to(samples, source, manifest.output_names)
        yield Expectation(samples, answers, judge(samples))


def stream_sentence(check: StreamCheck, is_drift: bool) -> str:
    """`is_drift` if the first step that failed is right when it is given the right state."""
    samples = f"{check.samples:,} {'steps with state carried' if check.has_state else 'samples'}"
    if not check.failed:
        return f"Of {samples}, the worst is {check.worst}, off by {check.max_abs_error:.2g}."
    text = (
        f"Of {samples}, {check.failed:,} failed. The first is {check.first_failure}, and the "
        f"worst {check.worst}."
    )
    drift = " Given the same state the first one passes, so the error built up in the state."
    return text + drift if is_drift else text


def stream_gaps(
    manifest: Manifest, suite: Suite, outcome: StreamOutcome | None, samples: Samples | None
) -> list[str]:
    """What the suite and a stream together leave unexercised."""
    if not outcome:
        is_missed = bool(manifest.state) and suite.generated
        advice = ["state was never carried from one run to the next: that needs --dataset"]
        return [*suite.unexercised, *(advice if is_missed else [])]
    if not samples and not manifest.fill_steps:
        return list(suite.unexercised)
    seen = tuple(f"output '{name}' was " for name in outcome.output_gaps)
    inside = [gap for gap in suite.unexercised if not gap.startswith(seen)]
    if manifest.state or len(samples or ()) > len(suite.cases):
        where = f"in the {len(suite.cases)} cases that were followed inside the model"
        inside = [f"{gap}, {where}" for gap in inside]
    gaps = [*filter(None, outcome.output_gaps.values()), *inside]
    if not samples and outcome.summary.samples < manifest.fill_steps:
        gaps.append("the recorded stream does not fill the window: verify the model itself")
    return gaps


def stream_notes(
    manifest: Manifest, samples: Samples | None, used: Sequence[str] = ()
) -> Sequence[str]:
    """`used` names the dataset's arrays that served as something else than inputs."""
    notes = samples.notes(used) if samples else []
    if not manifest.options.state:
        notes += likely_state_notes(manifest.inputs, manifest.outputs)
    return notes
