"""Test cases: inputs, and what others say that the outputs are."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from deploykit.data.array_files import read_input_sets
from deploykit.data.datasets import Dataset, MissingInputs, Samples
from deploykit.data.generation import CASE_COUNT, candidate_inputs
from deploykit.data.input_rules import InputRules
from deploykit.data.noise import ChannelNoise, Exact
from deploykit.data.params import read_params
from deploykit.data.tensors import Array, Tensors, TensorSpec, is_float
from deploykit.errors import InputError
from deploykit.frontend.runner import ReferenceFailure, Runner
from deploykit.frontend.state_pairs import likely_pairs, state_flags
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest
from deploykit.support.files import PathLike
from deploykit.workflows.results.build import Tensor

Inputs = PathLike | Mapping[str, Array]

_SAMPLES_AS_CASES = 6


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Tensors
    reference: Tensors = field(default_factory=dict)
    published: Tensors = field(default_factory=dict)
    noise: Mapping[str, ChannelNoise] = field(default_factory=dict)
    exact: Mapping[str, Exact] = field(default_factory=dict)
    """By float64, for the outputs that it has been asked to judge."""
    inside: "Case | None" = None
    """The same case, with values inside the model in place of its outputs."""
    searched: bool = False
    """Whether it was made to reach something, so that its inputs may be far from ordinary."""


def input_rules(manifest: Manifest) -> InputRules:
    return InputRules(
        manifest.inputs,
        manifest.state,
        manifest.input_aliases,
        manifest.frozen_inputs,
        manifest.max_sizes,
        manifest.index_limits,
        frames=manifest.steps.frames,
        sounds=manifest.steps.sounds,
    )


def samples_for(dataset: Dataset, manifest: Manifest) -> Samples:
    with suggesting_state(manifest.inputs, manifest.outputs):
        return dataset.samples(input_rules(manifest))


@contextmanager
def suggesting_state(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Iterator[None]:
    """An input that a dataset lacks may be state, which the user has not declared."""
    try:
        yield
    except MissingInputs as error:
        if likely := likely_pairs(inputs, outputs):
            advice = f"If that is state, give the model {state_flags(likely, inputs, outputs)}"
            raise InputError(error.message, f"{error.hint} {advice}") from error
        raise


def given_cases(inputs: Inputs | Dataset, manifest: Manifest) -> list[Case]:
    """State starts afresh in each. A dataset gives a few of its samples."""
    rules = input_rules(manifest)
    if isinstance(inputs, Dataset):
        samples = samples_for(inputs, manifest)
        # With a state that grows, such as a cache, a later sample may fit only in its place.
        grows = any(state.grows for state in manifest.state)
        numbers = samples.spread(1 if grows else _SAMPLES_AS_CASES)
        suffix = ", afresh" if manifest.state else ""
        return [
            Case(samples.name_of(number) + suffix, rules.afresh(sample))
            for number, sample in zip(numbers, samples.take(numbers), strict=True)
        ]
    return cases_by_rules(inputs, rules, manifest.output_names)


def cases_by_rules(inputs: Inputs, rules: InputRules, outputs: Sequence[str]) -> list[Case]:
    if isinstance(inputs, Mapping):
        return [Case("given", rules.afresh(rules.checked(inputs, "inputs")))]
    path, streamed = Path(inputs), [spec.name for spec in rules.streamed]
    every = [spec.name for spec in rules.specs]
    names = every if path.is_dir() or len(streamed) != 1 else streamed
    return [
        Case(
            Path(each.origin).name,
            rules.afresh(rules.checked(each.inputs, each.origin)),
            published=each.published_outputs,
        )
        for each in read_input_sets(path, names, outputs)
    ]


def recorded_case(bundle: Bundle) -> Case:
    """The first, which goes to the device with the bundle."""
    outputs = read_params(bundle.path / folder.TEST_OUTPUTS) if bundle.manifest.reference else {}
    return Case(
        "recorded",
        read_params(bundle.path / folder.TEST_INPUTS),
        outputs,
        noise=bundle.manifest.rounding_noise,
    )


def answered(case: Case, reference: Runner | None) -> Case:
    try:
        return replace(case, reference=reference.run(case.inputs)) if reference else case
    except ReferenceFailure as failure:
        raise InputError(f"{case.name}: the model cannot take these inputs: {failure}") from failure


def generated_cases(
    manifest: Manifest, reference: Runner | None, count: int = CASE_COUNT
) -> list[Case]:
    """Raises ReferenceFailure if the reference accepts none of the inputs tried."""
    return [_generated_case(manifest, reference, number) for number in range(count)]


def _generated_case(manifest: Manifest, reference: Runner | None, number: int) -> Case:
    name, outcomes = f"seed {number}", list[Case | ReferenceFailure]()
    for inputs in candidate_inputs(
        manifest.inputs, manifest.index_limits, manifest.max_sizes, number, manifest.likely_sizes
    ):
        try:
            case = Case(name, inputs, reference.run(inputs) if reference else {})
        except ReferenceFailure as failure:
            outcomes.append(failure)
            continue
        if not any(is_float(a.dtype.name) and np.isnan(a).any() for a in case.reference.values()):
            return case
        outcomes.append(case)
        if sum(isinstance(outcome, Case) for outcome in outcomes) == 3:
            break
    best = next((outcome for outcome in outcomes if isinstance(outcome, Case)), outcomes[0])
    if isinstance(best, ReferenceFailure):
        raise best
    return best


def describe_tensors(tensors: Tensors) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, array.dtype.name, array.shape) for name, array in tensors.items())
