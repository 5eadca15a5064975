"""deploykit bench"""

from pathlib import Path
from typing import Annotated, Any

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import Shown, command
from deploykit.errors import InputError
from deploykit.report.as_files import write_html, write_trace
from deploykit.report.timings import bench_text, results_of


@command(bench_text, options.compiling, options.choosing_runner, options.connecting)
def bench(
    sources: Annotated[
        list[Path], typer.Argument(metavar="MODEL|BUNDLE...", help="Several are compared.")
    ],
    profile: options.Profiles = None,
    inputs: options.Inputs = None,
    threads: Annotated[
        list[str] | None, options.text("N[,N...]", "Default: a real device's cores, else 1.")
    ] = None,
    device: options.Devices = None,
    per_op: Annotated[bool, options.flag("--per-op", "Show every kernel.")] = False,
    trace: Annotated[Path | None, options.text("FILE.json", "Write a trace for Perfetto.")] = None,
    baseline: Annotated[
        Path | None, options.text("FILE.json", "Fail if slower than this earlier --json.")
    ] = None,
    threshold: Annotated[
        float | None,
        options.text("PERCENT", "Default: 10 for times, 2 for cycles and instructions."),
    ] = None,
    max_latency: Annotated[
        str | None,
        options.text("TIME", "Fail above this, such as 30ms. Emulated: by the estimate."),
    ] = None,
    html: options.Html = None,
    **shared: Any,
) -> object:
    """Measure latency on a device, or estimate it for a board."""
    words = [word.strip() for option in threads or [] for word in option.split(",")]
    if not all(word.removeprefix("-").isdecimal() for word in words):
        raise InputError("--threads takes numbers", "Write it as 2, or as 1,2,4.")
    counts = list(map(int, words))
    result = deploykit.bench(
        sources if sources[1:] else sources[0],
        profile=profile if profile and profile[1:] else next(iter(profile or []), None),
        inputs=inputs,
        threads=counts if counts[1:] else next(iter(counts), None),
        **options.one_or_several(device),
        baseline=baseline,
        threshold=threshold,
        max_latency=max_latency,
        **shared,
    )
    if trace:
        write_trace(results_of(result), trace)
    if html:
        write_html("bench", result, html)
    return Shown(result, per_op=per_op)
