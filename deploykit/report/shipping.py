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
    title = f"Exported for {result.profile}."
    return layout.lines(title, *layout.table(rows), *layout.notes(result.notes))


def deploy_text(result: DeployResult | DeployTable) -> str:
    if isinstance(result, DeployResult):
        return _device_text(result)
    rows = [("device", "result", "current release")]
    for each in result.results:
        current = each.current or ("see above" if each.error_status else "none")
        rows.append((each.device, "passed" if each.passed else "FAILED", current))
    count = sum(each.passed for each in result.results)
    verdict = layout.lines(*layout.table(rows), f"{count} of {len(result.results)} devices passed.")
    return "\n\n".join([*map(_device_text, result.results), verdict])


def _device_text(result: DeployResult) -> str:
    if result.error_status:
        return f"FAILED on {result.device}: {result.summary}"
    rows = [
        ("folder", f"{result.folder} on {result.device}"),
        (
            "sent",
            f"{', '.join(result.sent)} ({layout.size(result.sent_bytes)})"
            if result.sent
            else "nothing",
        ),
        (
            "releases",
            ", ".join(name + " (current)" * (name == result.current) for name in result.releases)
            or "none",
        ),
    ]
    return layout.lines(*layout.table(rows), f"{'FAILED. ' * (not result.passed)}{result.summary}")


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
