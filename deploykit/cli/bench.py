"""deploykit bench"""

import deploykit
from deploykit.cli import options
from deploykit.cli.console import execute
from deploykit.report.as_text import bench_text
from deploykit.support.defaults import DEFAULT_TIMEOUT


def bench(
    source: options.Source,
    profile: options.OptionalProfile = None,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    device: options.Device = None,
    tracker: options.Tracker = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Measure latency by the device's own clock."""
    execute(
        lambda: deploykit.bench(
            source,
            profile=profile,
            inputs=inputs,
            shapes=options.parse_shapes(shapes),
            device=device,
            tracker=tracker,
            threads=threads,
            timeout=timeout,
        ),
        bench_text,
        json,
        debug,
    )
