"""The results of `evaluate` and `quantize` as plain text."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from deploykit.report import layout
from deploykit.report.layout import decibels, percent
from deploykit.support.terminal import one_line
from deploykit.workflows.results.measures import METRIC, Alarms, figure_name, figure_text

if TYPE_CHECKING:
    from deploykit.workflows.evaluate import EvaluateResult
    from deploykit.workflows.results.quantize import QuantizeResult

_MOST_CLASSES = 20
_MOST_MISTAKES = 10


def evaluate_text(result: "EvaluateResult") -> str:
    place = layout.place(result.profile, result.device, result.emulated)
    lines = [
        f"Evaluated {result.samples:,} samples on {place}.",
        *layout.table(figure_rows(result)),
    ]
    if result.errors:
        lines += ["", f"Beside {result.against}:", *layout.table(error_rows(result))]
    lines += [*_confusion_lines(result), *layout.notes(result.notes)]
    lines += [verdict for _, verdict in evaluate_verdicts(result)]
    return layout.lines(*lines)


def figure_rows(result: "EvaluateResult") -> list[tuple[str, str]]:
    shares = {
        "top-1 accuracy": result.accuracy,
        "top-5 accuracy": result.top5_accuracy,
        f"top-1 accuracy of {result.against}": result.against_accuracy,
        f"agreement with {result.against}": result.agreement,
    }
    rows = [(name, percent(share)) for name, share in shares.items() if share is not None]
    for whose, figures in (
        ("", result.measures),
        (f" of {result.against}", result.against_measures),
    ):
        rows += [
            (_name(key, result.metric_function) + whose, figure_text(key, value))
            for key, value in figures.items()
        ]
    return rows + (_alarm_rows(result.alarms) if result.alarms else [])


def _alarm_rows(found: Alarms) -> list[tuple[str, str]]:
    rows = [("threshold", f"{found.threshold:g}")]
    if found.miss_rate is not None:
        count = f"{len(found.missed):,} of {found.positives:,}"
        rows.append(("misses", f"{count}, {percent(found.miss_rate)}"))
        rows += [("  missed", name) for name in found.missed[:_MOST_MISTAKES]]
    if found.false_alarms_per_hour is not None:
        count = f"{found.false_alarms:,} in {found.negative_hours:.3g} hours"
        rows.append(("false alarms an hour", f"{found.false_alarms_per_hour:,.2f}, from {count}"))
        rows += [("  raised by", name) for name in found.first_false_alarms[:_MOST_MISTAKES]]
    return rows


def evaluate_verdicts(result: "EvaluateResult") -> list[tuple[bool, str]]:
    """For each limit that was set, whether it is kept, and that in words."""
    found = []
    if result.accuracy is not None and result.min_accuracy is not None:
        passed = result.accuracy >= result.min_accuracy
        words = f"The accuracy of {percent(result.accuracy)} is {'at least' if passed else 'below'}"
        found.append((passed, f"{words} {percent(result.min_accuracy)}."))
    if result.shortfall:
        found.append((False, result.shortfall))
    elif result.metric is not None and result.min_metric is not None:
        key = result.metric_key
        value, least = (figure_text(key, each) for each in (result.metric, result.min_metric))
        name = _name(key, result.metric_function)
        found.append((True, f"For {name} it has {value}, and the least is {least}."))
    return [(ok, one_line(f"{'PASSED' if ok else 'FAILED'}. {words}")) for ok, words in found]


def _name(key: str, function: str | None) -> str:
    return function if function and key == METRIC else figure_name(key)


def error_rows(result: "EvaluateResult") -> list[tuple[str, ...]]:
    """The first is the heading."""
    rows: list[tuple[str, ...]] = [
        ("output", "max abs error", "of a score", "RMS error", "signal to noise", "worst")
    ]
    for error in result.errors:
        sizes = (error.max_abs_error, error.score_error, error.rms_error)
        cells = ["-" if size is None else f"{size:.3g}" for size in sizes]
        rows.append((error.name, *cells, _snr(error.snr_db, error.worst_part), error.worst))
    return rows


def _snr(snr_db: float, part: str | None) -> str:
    return f"{decibels(snr_db)} in {part}" if part else decibels(snr_db)


def _confusion_lines(result: "EvaluateResult") -> list[str]:
    if 0 < len(result.classes) <= _MOST_CLASSES:
        rows = [("", *map(str, result.classes))]
        rows += [
            (str(label), *(str(count or ".") for count in counts))
            for label, counts in zip(result.classes, result.confusion, strict=True)
        ]
        width = max(len(cell) for row in rows for cell in row)
        aligned = ["  " + " ".join(cell.rjust(width) for cell in row) for row in rows]
        heading = "Confusion, with a row for each label and a column for each answer:"
        return ["", heading, *aligned]
    if not result.mistakes:
        return []
    rows = [("label", "answer", "times")]
    rows += [(str(m.label), str(m.answer), f"{m.count:,}") for m in result.mistakes]
    return ["", "The commonest mistakes:", *layout.table(rows[: 1 + _MOST_MISTAKES])]


def quantize_text(result: "QuantizeResult") -> str:
    count = result.narrowest_layers
    layers = [(result.narrowest, f"{count:,} layer{'' if count == 1 else 's'}")]
    layers += [(f"widened to {w.precision}", f"{w.name} ({w.operator})") for w in result.widened]
    if result.left_in_float:
        layers.append(("left in float", layout.counts(result.left_in_float)))
    return layout.lines(
        f"Calibrated on {result.calibration_samples:,} samples, and judged on "
        f"{result.judged_samples:,} others.",
        *layout.table(layers),
        "",
        *layout.table(before_and_after(result)),
        *layout.notes(result.notes),
        quantize_verdict(result),
    )


def before_and_after(result: "QuantizeResult") -> list[tuple[str, ...]]:
    """The first row is the heading. Between the two, int8 throughout shows what widening cost."""
    forms = {
        "before": result.before,
        f"all {result.narrowest}": result.unwidened,
        "after": result.after,
    }
    columns = {name: figures for name, figures in forms.items() if figures}

    def row(name: str, field: str, shown: Callable[[Any], str]) -> list[tuple[str, ...]]:
        values = [getattr(figures, field) for figures in columns.values()]
        cells = ["-" if value is None else shown(value) for value in values]
        return [] if set(cells) == {"-"} else [(name, *cells)]

    blanks = [""] * (len(columns) - 1)
    errors = []
    for key in result.after.measures:
        values = [figures.measures.get(key) for figures in columns.values()]
        cells = ["" if value is None else figure_text(key, value) for value in values]
        errors.append((_name(key, result.metric_function), *cells))
    for name, snr in result.snr_db.items():
        errors.append(
            (f"signal to noise, {name}", *blanks, _snr(snr, result.worst_parts.get(name)))
        )
        if name in result.score_errors:
            errors.append(
                ("  largest error of a score", *blanks, f"{result.score_errors[name]:.3f}")
            )
    return [
        ("", *columns),
        *row("top-1 accuracy", "accuracy", percent),
        *errors,
        *row("file", "file_bytes", layout.size),
        *row("RAM for activations", "ram_bytes", layout.size),
        *row(f"instructions on {result.profile}", "instructions", "{:,}".format),
        *row("time on this machine", "latency_ms", lambda ms: f"{ms:.3g} ms"),
    ]


def quantize_verdict(result: "QuantizeResult") -> str:
    if result.passed:
        return f"Wrote {result.output}"
    return one_line(f"FAILED. At best {result.shortfall}. Nothing was written.")
