"""deploykit bench"""

from typing import Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_text import bench_text


@command(bench_text, options.compiling, options.executing)
def bench(
    source: options.Source,
    profile: options.OptionalProfile = None,
    inputs: options.Inputs = None,
    threads: options.Threads = None,
    **shared: Any,
) -> object:
    """Measure latency by the device's own clock."""
    return deploykit.bench(source, profile=profile, inputs=inputs, threads=threads, **shared)
