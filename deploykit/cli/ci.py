"""deploykit ci"""

from pathlib import Path
from typing import Annotated, Any

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_files import write_html, write_junit
from deploykit.report.as_text import ci_text


@command(ci_text, options.connecting)
def ci(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG.yaml]", help="Default: deploykit-ci.yaml.")
    ] = None,
    junit: Annotated[Path | None, options.text("FILE", "Write JUnit XML.")] = None,
    html: options.Html = None,
    baseline: Annotated[
        Path | None,
        options.text("FILE.json", "Fail if a count, a latency or an accuracy is worse than here."),
    ] = None,
    update_baseline: Annotated[
        bool,
        options.flag("--update-baseline", "If all pass, add new cells to it and drop old ones."),
    ] = False,
    jobs: Annotated[
        int | None, options.text("N", "Cells at a time. Default: one a core or board.")
    ] = None,
    shard: Annotated[
        str | None, options.text("K/N", "Run only the Kth of N shares of the cells.")
    ] = None,
    device: Annotated[str | None, options.text("D", options.DEVICE_HELP)] = None,
    **shared: Any,
) -> object:
    """Verify many models on many profiles."""
    if junit or html:
        # Imported here, so that --help does not wait for it.
        from deploykit.workflows.ci import check_reports

        check_reports(config, {"--junit": junit, "--html": html})
    result = deploykit.ci(
        config,
        baseline=baseline,
        update_baseline=update_baseline,
        jobs=jobs,
        shard=shard,
        device=device,
        **shared,
    )
    if junit:
        write_junit(result, junit)
    if html:
        write_html("ci", result, html)
    return result
