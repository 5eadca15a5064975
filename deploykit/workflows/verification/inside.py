"""Compares the values inside a model, for the faults that its outputs hide."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from deploykit.data.tensors import Array, Tensors, is_float
from deploykit.device.call_order import CallOrder
from deploykit.device.session import LoadedModel, Program, Session
from deploykit.device.watching import can_pause, paused_calls
from deploykit.package.bundle.folder import Bundle
from deploykit.reference.inner_values import sample
from deploykit.support import progress
from deploykit.workflows.bundles.twins import compile_exposed_twin
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.judging.comparison import ROUNDING_ROOM, Tolerance
from deploykit.workflows.judging.verdict import check_case, failed_pairs
from deploykit.workflows.results.verify import OutputCheck
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.suites.suite import InnerValue, Suite


@dataclass(frozen=True)
class Inspection:
    compared: int
    """Values, over all cases."""
    failure: tuple[int, OutputCheck] | None = None
    """The number of a case, and the first value that differs in it."""


def inspect(suite: Suite, bundle: Bundle, device: Session, setup: Setup | None) -> Inspection:
    """Compares each kernel's results, and then any values that fused kernels hide."""
    cases = {number: case for number, case in enumerate(suite.cases) if case.inside}
    if not cases:
        return Inspection(0)
    with progress.step("Comparing the values inside the model"):
        found = _between_kernels(suite, cases, bundle, device, setup)
        if found.failure or not setup:
            return found
        within = _within_kernels(suite, cases, setup)
    return Inspection(found.compared + within.compared, within.failure)


def _between_kernels(
    suite: Suite, cases: Mapping[int, Case], bundle: Bundle, device: Session, setup: Setup | None
) -> Inspection:
    """A stock server cannot pause. The host twin, which has the same weights, then stands in."""
    host = (setup.host, setup.twin) if setup else None
    is_device = can_pause(device)
    kernels = [kernel.name for kernel in bundle.manifest.kernels if kernel.schedule != "view"]
    side = (device, program_of(bundle)) if is_device else host
    if not side or not suite.inner:
        return Inspection(0)
    compared = 0
    with _loaded(*side) as watched:
        for number, case in cases.items():
            values = _values(watched, kernels, suite, case)
            compared += len(values)
            case, failed = _judged(suite, case, *((values, {}) if is_device else ({}, values)))
            if failed and is_device and host:
                # The twin tells whose fault it is.
                name = failed[0].output.name
                with _loaded(*host) as twin:
                    on_host = _values(twin, kernels, suite, case)
                failed = _failed(suite, case, {name: values[name]}, on_host)
            if failed:
                return Inspection(compared, (number, failed[0]))
    return Inspection(compared)


def _within_kernels(suite: Suite, cases: Mapping[int, Case], setup: Setup) -> Inspection:
    """Compiles a twin that also gives the hidden values, and runs it on the bundle's weights."""
    known = {name for case in cases.values() if case.inside for name in case.inside.reference}
    names = [name for name in suite.hidden if name in known]
    compared = 0
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        library = Path(scratch, "twin.so")
        if not names or not compile_exposed_twin(setup.bundle, names, library):
            return Inspection(0)
        outputs = [*setup.twin.output_names, *names]
        with _loaded(
            setup.host, replace(setup.twin, library=library, output_names=outputs)
        ) as twin:
            for number, case in cases.items():
                assert case.inside
                found, expected = twin.run(case.inputs), case.inside.reference
                values = {n: _where_meaningful(sample(found[n]), expected[n]) for n in names}
                compared += len(values)
                if failed := _judged(suite, case, {}, values)[1]:
                    return Inspection(compared, (number, failed[0]))
    return Inspection(compared)


@contextmanager
def _loaded(session: Session, program: Program) -> Iterator[LoadedModel]:
    model = session.load(program)
    yield model
    model.release()


def _judged(
    suite: Suite, case: Case, device: Tensors, host: Tensors
) -> tuple[Case, Sequence[OutputCheck]]:
    """The case with whatever float64 added to it, and the values that fail all the same."""
    if suite.judge and _failed(suite, case, device, host):
        case = suite.judge.settled(case, lambda exact: not _failed(suite, exact, device, host))
    return case, _failed(suite, case, device, host)


def _failed(suite: Suite, case: Case, device: Tensors, host: Tensors) -> Sequence[OutputCheck]:
    assert case.inside
    precisions = suite.inner_precisions
    checks = check_case(case.inside, device, host, Tolerance(), precisions, ROUNDING_ROOM)
    return [check for check in checks if failed_pairs([check])]


def _values(model: LoadedModel, kernels: Sequence[str], suite: Suite, case: Case) -> Tensors:
    assert case.inside
    expected = case.inside.reference
    by_call: dict[int | None, list[InnerValue]] = defaultdict(list)
    for value in suite.inner:
        if value.name in expected:
            by_call[value.call].append(value)
    found = {}
    order = CallOrder(kernels)
    for call in paused_calls(model, case.inputs):
        for value in by_call[order.next(call.kernel)]:
            array = call.read(value.position).transpose(np.argsort(value.order))
            wanted = expected[value.name]
            array = array if suite.forced else sample(array)
            if suite.forced and (array.shape, array.dtype) == (wanted.shape, wanted.dtype):
                call.replace(value.position, np.asarray(wanted.transpose(value.order), order="C"))
            found[value.name] = _where_meaningful(array, wanted)
    return found


def _where_meaningful(array: Array, expected: Array) -> Array:
    """Hides NaN, overflow and underflow, which matter only if they reach an output."""
    if array.shape != expected.shape or not is_float(expected.dtype.name):
        return array
    with np.errstate(all="ignore"):
        has_underflowed = np.abs(array.astype(np.float64) - expected.astype(np.float64)) < 1e-30
    return np.where(np.isfinite(expected) & ~has_underflowed, array, expected).astype(array.dtype)
