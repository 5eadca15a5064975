"""Makes a model or a bundle ready to be verified: its code, its host twin and its cases."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.data.datasets import Dataset
from deploykit.frontend.preparation import Model
from deploykit.package.bundle.folder import Bundle
from deploykit.package.kept_libraries import check_can_compile, plan_path, with_static_library
from deploykit.package.release import is_of_this_release
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.bundles.replaying import refuse_unscaled_state
from deploykit.workflows.bundles.subjects import Subject
from deploykit.workflows.bundles.twins import Twin, compile_twin, twin_of
from deploykit.workflows.shared.cases import Inputs, given_cases
from deploykit.workflows.suites.recording import recorded_suite
from deploykit.workflows.suites.suite import Suite


@dataclass(frozen=True)
class Candidate:
    bundle: Bundle
    model: Model | None
    """None if a bundle was given."""
    twin: Twin | None
    suite: Suite
    notes: list[str]


@contextmanager
def candidate_of(
    subject: Subject, inputs: Inputs | Dataset | None, dump: Path | None
) -> Iterator[Candidate]:
    """The twin and the library of --aot come from one lowering."""
    aot = subject.request.aot
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        if not isinstance(subject.source, Bundle):
            library = Path(scratch, "twin.so")
            arguments = subject.source, subject.profile, subject.compile_options, inputs
            with temporary_bundle(*arguments, library, dump, purpose="verify", aot=aot) as made:
                twin = twin_of(made.bundle, library, made.description)
                yield Candidate(made.bundle, made.model, twin, made.suite, made.notes)
            return
        refuse_unscaled_state(subject.source)
        with subject.unchecked_bundle() as (bundle, place):
            suite, notes = _bundle_suite(bundle, inputs)
            if aot:
                check_can_compile(bundle)
            host = compile_twin(bundle, Path(scratch), plan_path(bundle) if aot else None, dump)
            if not host:
                notes.append(
                    "The bundle has no host part that this release can use, so no host twin ran."
                )
            if aot:
                bundle = with_static_library(bundle, place)
            if aot and not is_of_this_release(bundle.manifest):
                # Where its inner values lie was recorded for that release's kernels.
                suite = replace(suite, cases=[replace(case, inside=None) for case in suite.cases])
            yield Candidate(bundle, None, host, suite, notes)


def _bundle_suite(bundle: Bundle, inputs: Inputs | Dataset | None) -> tuple[Suite, list[str]]:
    suite, manifest = recorded_suite(bundle), bundle.manifest
    given = [] if inputs is None else given_cases(inputs, manifest)
    unanswered = [case.name for case in given if not case.published]
    notes = [
        f"A bundle has only the answers that it recorded, so no reference ran on {name}. "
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
