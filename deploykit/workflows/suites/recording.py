"""Stores a suite of cases in a bundle, and reads it back.

The first case is in `test/`, where a deployed release finds it. The rest stays in `host/`.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydantic

from deploykit.data.noise import ChannelNoise, Exact
from deploykit.data.params import read_params, write_params
from deploykit.data.tensors import Array, Tensors, is_float
from deploykit.errors import InputError
from deploykit.frontend.preparation import Graph
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import REBUILD_HINT, Manifest
from deploykit.workflows.judging.comparison import (
    LARGEST_MARGIN,
    RMS_MARGIN,
    Tolerance,
    is_swamped,
    limits_of,
)
from deploykit.workflows.shared.cases import Case, recorded_case
from deploykit.workflows.suites.planning import unmeasured_gaps
from deploykit.workflows.suites.suite import InnerValue, Suite

MOST_RECORDED = 8
"""Of the cases that a user gives."""


class _CaseRecord(pydantic.BaseModel):
    name: str
    searched: bool
    noise: dict[str, ChannelNoise]
    inner_noise: dict[str, ChannelNoise]


class _SuiteRecord(pydantic.BaseModel):
    """cases.json. In cases.params, a tensor is named CASE/KIND/NAME."""

    cases: list[_CaseRecord]
    generated: bool
    unexercised: list[str]
    notes: list[str]
    inner: list[InnerValue]
    hidden: list[str]
    inner_precisions: dict[str, str]
    forced: bool


def record_first(draft: Path, manifest: Manifest, suite: Suite) -> Manifest:
    """Fills `test/`, and returns the manifest that describes it."""
    case = suite.cases[0]
    outputs, noises, by_float64 = as_self_test(case, manifest)
    outputs = {**outputs, **suite.by_twin}
    noises = {name: noise for name, noise in noises.items() if name not in suite.by_twin}
    write_params(draft / folder.TEST_INPUTS, case.inputs)
    if suite.reference:
        write_params(draft / folder.TEST_OUTPUTS, outputs)
    unexercised = suite.unexercised_by_first
    return manifest.model_copy(
        update={
            "reference": suite.reference,
            "rounding_noise": noises,
            "by_float64": tuple(by_float64),
            "by_twin": tuple(suite.by_twin),
            "unexercised": None if unexercised is None else tuple(unexercised),
        }
    )


def as_self_test(
    case: Case, manifest: Manifest
) -> tuple[Tensors, dict[str, ChannelNoise], list[str]]:
    """One answer for each output and its noise, and the outputs for which that is float64's."""
    outputs, noises, by_float64 = dict(case.reference), dict(case.noise), []
    for name, exact in case.exact.items():
        limits = Tolerance().resolve(exact.values, manifest.precisions.get(name))
        if _can_stand_in(exact, case.reference[name], case.noise.get(name), limits):
            outputs[name] = exact.values
            noises[name] = _as_noise(exact, limits)
            by_float64.append(name)
    return outputs, noises, by_float64


def record_all(draft: Path, manifest: Manifest, suite: Suite) -> Manifest:
    """Also records the other cases, and float64's answers wherever a device may need them."""
    if not suite.reference:
        return record_first(draft, manifest, suite)
    if suite.judge:
        cases = [suite.judge.foreseen(case) for case in suite.cases]
        suite = replace(suite, cases=cases)
    manifest = record_first(draft, manifest, suite)
    tensors: dict[str, Array] = {}
    for number, case in enumerate(suite.cases):
        groups = _answers(case) | {"input": case.inputs}
        if number == 0:
            groups["input"] = {}
            replaced = (*manifest.by_float64, *manifest.by_twin)
            groups["reference"] = {name: case.reference[name] for name in replaced}
        if case.inside:
            groups |= {f"inner {kind}": group for kind, group in _answers(case.inside).items()}
        for kind, group in groups.items():
            tensors |= {f"{number}/{kind}/{name}": array for name, array in group.items()}
    write_params(draft / folder.CASE_TENSORS, tensors)
    record = _SuiteRecord(
        cases=[
            _CaseRecord(
                name=case.name,
                searched=case.searched,
                noise=dict(case.noise),
                inner_noise=dict(case.inside.noise) if case.inside else {},
            )
            for case in suite.cases
        ],
        generated=suite.generated,
        unexercised=list(suite.unexercised),
        notes=list(suite.notes),
        inner=list(suite.inner),
        hidden=list(suite.hidden),
        inner_precisions=dict(suite.inner_precisions),
        forced=suite.forced,
    )
    (draft / folder.CASES).write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return manifest


def recorded_suite(bundle: Bundle) -> Suite:
    """A bundle that lacks `host/`, or that an earlier release built, has one case."""
    manifest, first = bundle.manifest, recorded_case(bundle)
    if not bundle.has_host_part or folder.CASES not in manifest.files:
        unexercised = manifest.unexercised
        if unexercised is None:
            graph = Graph(bundle.read_onnx(folder.GRAPH)) if bundle.has_host_part else None
            unexercised = tuple(unmeasured_gaps(graph, [first]))
        return Suite([first], manifest.reference, unexercised=unexercised)
    try:
        record = _SuiteRecord.model_validate_json((bundle.path / folder.CASES).read_bytes())
    except pydantic.ValidationError as error:
        path = bundle.path / folder.CASES
        raise InputError(f"{path}: the file is damaged: {error}", REBUILD_HINT) from error
    groups: dict[int, dict[str, dict[str, Array]]] = defaultdict(lambda: defaultdict(dict))
    for key, array in read_params(bundle.path / folder.CASE_TENSORS).items():
        number, kind, name = key.split("/", 2)
        groups[int(number)][kind][name] = array
    groups[0]["input"] = dict(first.inputs)
    groups[0]["reference"] = {**first.reference, **groups[0]["reference"]}
    names = [first.name, *(f"recorded {entry.name}" for entry in record.cases[1:])]
    return Suite(
        cases=[_case(names[i], entry, groups[i]) for i, entry in enumerate(record.cases)],
        reference=manifest.reference,
        generated=record.generated,
        unexercised=record.unexercised,
        notes=record.notes,
        inner=record.inner,
        hidden=record.hidden,
        inner_precisions=record.inner_precisions,
        forced=record.forced,
    )


def _answers(case: Case) -> dict[str, Tensors]:
    return {
        "reference": case.reference,
        "exact": {name: exact.values for name, exact in case.exact.items()},
        "allowance": {name: exact.allowance for name, exact in case.exact.items()},
    }


def _case(name: str, entry: _CaseRecord, groups: Mapping[str, Tensors]) -> Case:
    def answered(name: str, prefix: str, noise: Mapping[str, ChannelNoise]) -> Case:
        exact = {
            value: Exact(array, groups[f"{prefix}allowance"][value])
            for value, array in groups[f"{prefix}exact"].items()
        }
        return Case(name, groups["input"], groups[f"{prefix}reference"], noise=noise, exact=exact)

    inside = answered(f"{name}, inside", "inner ", entry.inner_noise)
    return replace(
        answered(name, "", entry.noise),
        inside=inside if inside.reference else None,
        searched=entry.searched,
    )


def _can_stand_in(
    exact: Exact, reference: Array, noise: ChannelNoise | None, limits: tuple[float, float]
) -> bool:
    """Whether float64's answer is the better one for a self-test, which can hold only one."""
    if (noise and noise.largest) or is_swamped(exact, limits):
        return False
    if not is_float(reference.dtype.name):
        return False
    # An overflow that float64 does not have is part of what the model computes.
    return np.array_equal(np.isfinite(exact.values), np.isfinite(reference))


def _as_noise(exact: Exact, limits: tuple[float, float]) -> ChannelNoise:
    """The allowances as two numbers, which is all that a release's runner takes."""
    beyond = np.maximum(exact.allowance - limits_of(exact.values, *limits), 0)
    rms = float(np.sqrt(np.square(beyond).sum() / max(1, beyond.size)))
    return ChannelNoise(rms / RMS_MARGIN, float(beyond.max(initial=0)) / LARGEST_MARGIN)
