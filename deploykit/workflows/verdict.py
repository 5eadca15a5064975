"""Reads the comparisons, and says whether they pass and whose fault it is if not."""

from collections.abc import Sequence

from deploykit.workflows.results import Fault, OutputCheck

DEVICE, HOST, REFERENCE, PUBLISHED = "device", "host", "reference", "published"
PAIRS = ((DEVICE, REFERENCE), (DEVICE, HOST), (HOST, REFERENCE), (DEVICE, PUBLISHED))


def judge(checks: Sequence[OutputCheck], reference: str | None) -> tuple[Fault | None, str]:
    comparisons = [comparison for check in checks for comparison in check.comparisons]
    made = {(c.actual, c.expected) for c in comparisons}
    failed = {(c.actual, c.expected) for c in comparisons if not c.passed}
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
