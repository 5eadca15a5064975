"""Compares the sides' outputs, and says whether they pass and whose fault it is if not."""

from collections.abc import Mapping, Sequence

from deploykit.model.tensors import Tensors
from deploykit.workflows.cases import Case
from deploykit.workflows.comparison import Tolerance, compare, compare_within_noise
from deploykit.workflows.results import Fault, OutputCheck
from deploykit.workflows.subjects import describe_tensors

DEVICE, HOST, REFERENCE, PUBLISHED = "device", "host", "reference", "published"
PAIRS = ((DEVICE, REFERENCE), (DEVICE, HOST), (HOST, REFERENCE), (DEVICE, PUBLISHED))


def check_case(
    case: Case, device: Tensors, host: Tensors, tolerance: Tolerance, precisions: Mapping[str, str]
) -> list[OutputCheck]:
    """The case's rounding noise is allowed for, unless the user chose a tolerance."""
    sides = {REFERENCE: case.reference, PUBLISHED: case.published, HOST: host, DEVICE: device}
    checks = []
    for output in describe_tensors(device):
        arrays = {side: found[output.name] for side, found in sides.items() if output.name in found}
        # One tolerance for all pairs, from the most independent side there is.
        limits = tolerance.resolve(next(iter(arrays.values())), precisions.get(output.name))
        noise = case.noise.get(output.name) if tolerance == Tolerance() else None
        comparisons = (
            compare_within_noise(pair, arrays[pair[0]], arrays[pair[1]], limits, noise)
            if noise
            else compare(pair, arrays[pair[0]], arrays[pair[1]], *limits)
            for pair in PAIRS
            if set(pair) <= arrays.keys()
        )
        checks.append(OutputCheck(case.name, output, tuple(comparisons)))
    return checks


def failed_pairs(checks: Sequence[OutputCheck]) -> set[tuple[str, str]]:
    return {(c.actual, c.expected) for check in checks for c in check.comparisons if not c.passed}


def judge(checks: Sequence[OutputCheck], reference: str | None) -> tuple[Fault | None, str]:
    made = {(c.actual, c.expected) for check in checks for c in check.comparisons}
    failed = failed_pairs(checks)
    independent = reference if (DEVICE, REFERENCE) in made else "the published outputs"
    if (DEVICE, HOST) in failed:
        if (HOST, REFERENCE) in failed:
            return "mismatch", f"The device, TVM on the host and {reference} all differ."
        return "target", "The device differs from TVM on the host: the fault is in the target."
    if (DEVICE, REFERENCE) in failed and (DEVICE, HOST) not in made:
        return "mismatch", f"The device differs from {reference}."
    if failed & {(DEVICE, REFERENCE), (HOST, REFERENCE)}:
        return "compiler", (
            f"The device agrees with TVM on the host, but {reference} differs: "
            "the fault is in the compiler, not the target."
        )
    if failed:
        return "published", "The device differs from the outputs that came with the inputs."
    if not made & {(DEVICE, REFERENCE), (DEVICE, PUBLISHED)}:
        return "nothing compared", "No reference could run the model, so nothing is proved."
    if empty := _never_compared(checks):
        return "nothing compared", f"Output '{empty[0]}' held no numbers: it was all NaN, or empty."
    others = " and with TVM on the host" if (DEVICE, HOST) in made else ""
    return None, f"The device agrees with {independent}{others}."


def _never_compared(checks: Sequence[OutputCheck]) -> list[str]:
    """An empty output, such as no detections, is an answer as long as another holds numbers."""
    compared = {c.output.name for c in checks if any(pair.compared for pair in c.comparisons)}
    suspects = [c.output for c in checks if not compared or 0 not in c.output.shape]
    return [output.name for output in suspects if output.name not in compared]
