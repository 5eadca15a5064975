"""What `verify` says of its findings: the summary, the notes, and what is left unexercised."""

from collections.abc import Sequence

from deploykit.data.datasets import Samples
from deploykit.workflows.judging.verdict import HOST
from deploykit.workflows.results.verify import OutputCheck
from deploykit.workflows.verification.checking import Checker, notes_on_outputs
from deploykit.workflows.verification.findings import Findings
from deploykit.workflows.verification.streams import stream_gaps, stream_notes, stream_sentence


def summary_of(findings: Findings) -> str:
    sentences = [findings.verdict]
    if findings.streamed:
        sentences.append(stream_sentence(findings.streamed.summary, findings.is_drift))
    if findings.inspection.failure:
        name = findings.inspection.failure[1].output.name
        sentences.append(f"The outputs hide it. It shows inside the model, first in '{name}'.")
    return " ".join(sentences)


def notes_on(findings: Findings, checker: Checker, samples: Samples | None) -> list[str]:
    notes = list(findings.streamed.notes) if findings.streamed else []
    if not findings.inspection.failure:
        notes += checker.notes()
    notes += checker.suite.notes
    notes += notes_on_outputs(checker.suite.cases)
    notes += stream_notes(checker.manifest, samples)
    return notes


def unexercised_by(findings: Findings, checker: Checker, samples: Samples | None) -> list[str]:
    gaps = stream_gaps(checker.manifest, checker.suite, findings.streamed, samples)
    return [*gaps, *checker.gaps(), *_unanswered_outputs(findings.checks)]


def _unanswered_outputs(checks: Sequence[OutputCheck]) -> list[str]:
    answered = {
        check.output.name
        for check in checks
        if any(comparison.expected != HOST for comparison in check.comparisons)
    }
    names = dict.fromkeys(check.output.name for check in checks)
    return [f"output '{name}' had no reference" for name in names if name not in answered]
