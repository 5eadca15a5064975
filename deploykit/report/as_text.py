"""Results as plain text."""

import decimal
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from deploykit.report import layout
from deploykit.report.layout import rough
from deploykit.workflows.results.build import BuildResult, Kernel, Tensor
from deploykit.workflows.results.ci import Cell, CiResult
from deploykit.workflows.results.machines import (
    DoctorResult,
    PoolStatus,
    ProbeResult,
    ProfileInfo,
    Service,
)
from deploykit.workflows.results.measures import figure_name, figure_text
from deploykit.workflows.results.verify import (
    Comparison,
    Diagnosis,
    OutputCheck,
    StreamCheck,
    VerifyResult,
)

if TYPE_CHECKING:
    from deploykit.workflows.run import RunResult

_MOST_NAMES = 5
_MOST_CASES = 2
_MOST_STRETCHES = 8
SIDES = {
    "device": "the device, from TVM on the host",
    "compiler": "TVM, from the reference",
    "model": "nothing: the model itself gives NaN",
}


def build_text(result: BuildResult) -> str:
    rows = [("toolchain", result.toolchain)]
    if not result.bundle:
        rows.append(("agent", str(result.agent or "none: the board runs TVM's own server")))
    else:
        rows.append(("bundle", str(result.bundle)))
        rows += [("input", layout.tensor(tensor)) for tensor in result.inputs]
        rows += [("output", layout.tensor(tensor)) for tensor in result.outputs]
        rows += _schedule_rows(result.kernels)
        rows.append(
            (
                "test case",
                f"recorded from {result.reference}" if result.reference else "inputs only",
            )
        )
    return layout.lines(
        f"Built for {result.profile}.", *layout.table(rows), *layout.notes(result.notes)
    )


def _schedule_rows(kernels: Sequence[Kernel]) -> list[tuple[str, str]]:
    counts = Counter(kernel.schedule for kernel in kernels if kernel.schedule != "view")
    rows = [("kernels", ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none")]
    tuned = list(
        dict.fromkeys(kernel.nodes[0] for kernel in kernels if kernel.tuned and kernel.nodes)
    )
    if tuned:
        rows.append(("tuned", layout.few(tuned, _MOST_NAMES)))
    # A convolution is not generic because the copy that rearranges its input is.
    served = {n for k in kernels if k.schedule not in ("generic", "plain", "view") for n in k.nodes}
    for kind in ("generic", "plain"):
        named = dict.fromkeys(n for k in kernels if k.schedule == kind for n in k.nodes)
        nodes = [node for node in named if node not in served]
        if nodes:
            more = " (see --json)" if len(nodes) > _MOST_NAMES else ""
            rows.append((kind, layout.few(nodes, _MOST_NAMES) + more))
    return rows


def run_text(result: "RunResult") -> str:
    import numpy as np

    what = f" {result.samples:,} samples" if result.samples else ""
    lines = [f"Ran{what} on {layout.place(result.profile, result.device, result.emulated)}."]
    for name, array in result.outputs.items():
        lines.append(layout.tensor(Tensor(name, array.dtype.name, array.shape)))
        if not result.saved_to:
            lines.append(np.array2string(array, threshold=40, precision=6))
    lines += layout.notes(result.notes)
    return layout.lines(*lines, *([f"Saved to {result.saved_to}"] if result.saved_to else []))


def verify_text(result: VerifyResult) -> str:
    names = {"host": "TVM on the host", "reference": result.reference}
    shown = shown_checks(result)
    lines = []
    if len(shown) < len(result.checks):
        count = len({check.case for check in result.checks})
        what = f"{result.stream.samples:,} samples" if result.stream else f"{count:,} cases"
        failed = len({check.case for check in result.checks if not _has_passed(check)})
        failures = f", of which {failed:,} failed" if failed and not result.stream else ""
        lines += [f"{what}{failures}. The worst for each output:", ""]
    for check in shown:
        rows = [("", "max abs error", "max rel error", "passes from", "")]
        rows += [
            (f"{names.get(c.actual, c.actual)} vs {names.get(c.expected, c.expected)}", *_errors(c))
            for c in check.comparisons
        ]
        limits = "".join(f", rtol {c.rtol:g}, atol {c.atol:.2g}" for c in check.comparisons[:1])
        lines += [f"{check.case}: {layout.tensor(check.output)}{limits}", *layout.table(rows), ""]
    if result.stream and result.stream.has_state:
        lines += _errors_by_step(result.stream)
    if result.inner_values:
        lines.append(f"Values compared inside the model: {result.inner_values:,}")
    lines += [f"Instructions: {result.instructions:,}"] if result.instructions else []
    lines += [f"Cycles, estimated: {result.cycles:,}"] if result.cycles else []
    verdict = "PASSED" if result.passed else "FAILED"
    place = layout.place(result.profile, result.device, result.emulated)
    ending = _diagnosis_lines(result.diagnosis) if result.diagnosis else []
    if result.unexercised:
        ending += ["Not exercised:", *(f"  {gap}" for gap in result.unexercised)]
    return layout.lines(
        *lines, *layout.notes(result.notes), f"{verdict} on {place}. {result.summary}", *ending
    )


def shown_checks(result: VerifyResult) -> Sequence[OutputCheck]:
    """All of a few cases. Of many, each output's worst."""
    cases = {check.case for check in result.checks}
    is_long_stream = bool(result.stream and result.stream.samples > _MOST_CASES)
    if len(cases) <= _MOST_CASES and not is_long_stream:
        return result.checks

    def badness(check: OutputCheck) -> tuple[bool, float]:
        errors = (comparison.max_abs_error or 0 for comparison in check.comparisons)
        return not _has_passed(check), max(errors, default=0)

    names = dict.fromkeys(check.output.name for check in result.checks)
    return [max((c for c in result.checks if c.output.name == n), key=badness) for n in names]


def _has_passed(check: OutputCheck) -> bool:
    return all(comparison.passed for comparison in check.comparisons)


def _errors_by_step(stream: StreamCheck) -> list[str]:
    """The largest error in each of a few equal stretches."""
    points = math.ceil(stream.samples / stream.steps_per_point)
    width = math.ceil(points / _MOST_STRETCHES)
    starts = range(0, points, width)
    rows = [("from step", *(f"{start * stream.steps_per_point:,}" for start in starts))]
    rows += [
        (name, *(f"{max(errors[start : start + width]):.1e}" for start in starts))
        for name, errors in stream.errors.items()
    ]
    return ["Max abs error by step:", *layout.table(rows), ""]


def _diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    d = diagnosis
    rows = [("case", d.case), ("what differs", SIDES[d.side])]
    if d.kernel:
        rows.append(("where", f"{', '.join(d.kernel.nodes)} (kernel {d.kernel.name})"))
    rows.append(("likely cause", f"{d.cause}. {d.explanation}"))
    if d.workaround:
        rows.append(("way forward", f"It passes with {d.workaround}"))
    if d.command:
        rows.append(("reproducer", f"cd {shlex.quote(str(d.reproducer))} && {d.command}"))
        rows.append(("", "It holds those nodes' weights, and the values that reached them."))
    return layout.table(rows)


def doctor_text(result: DoctorResult) -> str:
    rows = []
    for check in result.checks:
        rows.append(("ok" if check.passed else "FAIL", check.name, check.detail))
        rows += [("", "", check.hint)] if check.hint else []
    return layout.lines(*layout.table(rows))


def profiles_text(profiles: Sequence[ProfileInfo] | ProfileInfo) -> str:
    if isinstance(profiles, ProfileInfo):
        return profiles.yaml.rstrip()
    return layout.lines(*layout.table([(p.name, p.triple, p.cpu, p.description) for p in profiles]))


def probe_text(result: ProbeResult) -> str:
    memory = f"{result.memory_bytes // 2**20:,} MB" if result.memory_bytes else "unknown"
    rows = [
        ("architecture", f"{result.architecture}, {result.bits}-bit {result.byte_order}-endian"),
        ("float ABI", result.float_abi),
        ("CPU", result.cpu + " (emulated)" * result.emulated),
        ("features", " ".join(result.features) or "not reported"),
        ("cores", str(result.cores)),
        ("memory", memory),
        ("libc", result.libc),
        ("kernel", result.kernel),
    ]
    ending = f"Wrote {result.saved_to}" if result.saved_to else f"\n{result.profile.rstrip()}"
    notes = list(result.notes)
    if result.left_out:
        notes.append(
            "The device does not tell these keys, so they are left out: "
            f"{', '.join(result.left_out)}. Estimates use them; see docs/targets.md."
        )
    return layout.lines(
        f"Probed {result.device}.", *layout.table(rows), *layout.notes(notes), ending
    )


def service_text(service: Service) -> str:
    use = f"--device {service.device}" if service.device else f"--tracker {service.address}"
    return f"Listening on {service.address}. Use it with {use}. Ctrl-C stops it."


def pool_text(status: PoolStatus) -> str:
    rows = [(d.key, str(d.free), str(d.busy), str(d.queued)) for d in status.devices]
    table = layout.table([("key", "free", "busy", "queued"), *rows])
    return layout.lines(*table) if rows else f"The tracker at {status.tracker} has no devices."


def ci_text(result: CiResult) -> str:
    goals = list(dict.fromkeys(name for cell in result.cells for name in goal_figures(cell)))
    rows = [("model", "profile", "result", "max abs error", "instructions", *goals, "time")]
    for c in result.cells:
        error = "-" if c.max_abs_error is None else f"{c.max_abs_error:.2g}"
        count = f"{c.instructions:,}" if c.instructions else "-"
        figures = (goal_figures(c).get(name, "-") for name in goals)
        rows.append((c.model, c.profile, c.status, error, count, *figures, f"{c.seconds:.0f} s"))
    faults = [
        f"{c.model} on {c.profile}: {c.summary}" for c in result.cells if c.status != "passed"
    ]
    notes = dict.fromkeys(note for cell in result.cells for note in cell.notes)
    gaps = dict.fromkeys(
        f"Not exercised in {cell.model}: {gap}" for cell in result.cells for gap in cell.unexercised
    )
    verdict = f"{len(result.cells) - len(faults)} of {len(result.cells)} cells passed."
    return layout.lines(*layout.table(rows), *faults, *layout.notes(notes), *gaps, verdict)


def goal_figures(cell: Cell) -> dict[str, str]:
    """Those that were measured, by name."""
    figures = {} if cell.accuracy is None else {"accuracy": layout.percent(cell.accuracy)}
    if cell.metric is not None and cell.metric_key:
        figures[figure_name(cell.metric_key)] = figure_text(cell.metric_key, cell.metric)
    if cell.cycles is not None:
        figures["estimated cycles"] = f"{cell.cycles:,}"
        if cell.baseline_cycles:
            figures["estimated cycles"] += f" ({cell.cycles / cell.baseline_cycles - 1:+.1%})"
    if cell.estimated_ms is not None:
        figures["estimated latency"] = f"{rough(cell.estimated_ms)} ms"
    if cell.latency_ms is not None and not cell.emulated:
        figures["latency"] = f"{rough(cell.latency_ms)} ms"
    sizes = {"flash": cell.flash_bytes, "RAM": cell.ram_bytes}
    return figures | {name: layout.size(size) for name, size in sizes.items() if size is not None}


def _errors(comparison: Comparison) -> tuple[str, str, str, str]:
    c = comparison
    absolute, relative = (
        "-" if e is None else f"{e:.2g}" for e in (c.max_abs_error, c.max_rel_error)
    )
    needed = "-" if c.atol_needed is None else f"--atol {_rounded_up(c.atol_needed):g}"
    status = "ok" if c.passed else f"FAIL: {c.problem or f'{c.mismatched} of {c.compared} differ'}"
    return absolute, relative, needed, status


def _rounded_up(value: float) -> float:
    """So that the printed tolerance really passes."""
    return float(decimal.Context(prec=2, rounding=decimal.ROUND_CEILING).create_decimal(value))
