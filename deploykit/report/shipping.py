"""The results of export, deploy and params, as plain text."""

import shlex

from deploykit.report import layout
from deploykit.workflows.results.shipping import (
    DeployResult,
    DeployTable,
    ExportResult,
    ParamsResult,
)


def export_text(result: ExportResult) -> str:
    title = f"Exported for {result.profile}."
    if result.package:
        size = layout.size(result.library_bytes)
        rows = [("package", str(result.package)), ("library", f"{result.library} ({size})")]
        return layout.lines(title, *layout.table(rows), *layout.notes(result.notes))
    rows = [("header", str(result.header))]
    if result.flash_bytes and result.ram_bytes and result.workspace_bytes:
        workspace = layout.size(result.workspace_bytes)
        rows += [
            ("library", str(result.library)),
            ("flash", f"{layout.size(result.flash_bytes)}, added to a stripped program"),
            ("RAM", f"{layout.size(result.ram_bytes)}, of which the workspace is {workspace}"),
        ]
    else:
        rows.append(("library", f"{result.library} ({layout.size(result.library_bytes)})"))
    example, toolchain = (
        shlex.quote(str(result.folder / name)) for name in ("example", "toolchain.cmake")
    )
    rows.append(
        ("example", f"cmake -S {example} -B build --toolchain {toolchain} && cmake --build build")
    )
    return layout.lines(title, *layout.table(rows), *layout.notes(result.notes))


def deploy_text(result: DeployResult | DeployTable) -> str:
    if isinstance(result, DeployResult):
        return _device_text(result)
    rows = [("device", "result", "current release")]
    for each in result.results:
        current = each.current or ("see above" if each.error_status else "none")
        verdict = "passed" if each.passed else "held back" if each.is_held_back else "FAILED"
        rows.append((each.device, verdict, current))
    count = sum(each.passed for each in result.results)
    total = f"{count} of {len(result.results)} devices passed. {result.advice}".strip()
    ending = layout.lines(*layout.table(rows), total)
    return "\n\n".join([*map(_device_text, result.results), ending])


def _device_text(result: DeployResult) -> str:
    if result.error_status:
        return f"FAILED on {result.device}: {result.summary}"
    facts = [("folder", f"{result.folder} on {result.device}")]
    if result.sent:
        facts.append(("sent", f"{', '.join(result.sent)} ({layout.size(result.sent_bytes)})"))
    releases = [("release", "model", "label", "date")] if result.details else []
    for each in result.details:
        name = f"{each.name} (current)" if each.name == result.current else each.name
        releases.append((name, each.model or "-", each.label or "-", each.date or "-"))
    summary = result.summary
    if not result.passed and not result.is_held_back:
        summary = f"FAILED. {summary}"
    return layout.lines(*layout.table(facts), *layout.table(releases), summary)


def params_text(result: ParamsResult) -> str:
    rows = [("name", "dtype", "shape", "min", "max", "NaN", "inf", "")]
    for w in result.weights:
        low, high = ("-" if value is None else f"{value:.4g}" for value in (w.min, w.max))
        remark = "looks byte-swapped" * w.looks_swapped
        rows.append(
            (
                w.name,
                w.dtype,
                "x".join(map(str, w.shape)) or "scalar",
                low,
                high,
                str(w.nans),
                str(w.infinities),
                remark,
            )
        )
    return layout.lines(*layout.table(rows), converted_text(result))


def converted_text(result: ParamsResult) -> str:
    count = sum(weight.looks_swapped for weight in result.weights)
    note = f"{count} of them look byte-swapped. 'params convert --swap-bytes' reverses all."
    total = f"{result.path} holds {len(result.weights)} weights, {layout.size(result.bytes)}."
    return layout.lines(total, *layout.notes([note] * bool(count)))
