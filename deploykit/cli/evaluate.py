"""deploykit evaluate"""

from pathlib import Path
from typing import Annotated, Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_files import write_html
from deploykit.report.evaluation import evaluate_text


@command(evaluate_text, options.compiling, options.choosing_runner, *options.executing)
def evaluate(
    source: options.Source,
    dataset: options.RequiredDataset,
    profile: options.OptionalProfile = None,
    labels: options.Labels = None,
    against: Annotated[
        Path | None, options.text("MODEL", "Compare with this model, run on this machine.")
    ] = None,
    metric: options.Metric = None,
    min_metric: options.MinMetric = None,
    scores: options.Scores = None,
    classes: options.Classes = None,
    min_accuracy: Annotated[
        float | None, options.text("SHARE", "Fail below this top-1 accuracy, from 0 to 1.")
    ] = None,
    threshold: Annotated[
        float | None, options.text("SCORE", "Count misses and false alarms at this score.")
    ] = None,
    positive: Annotated[
        str | None, options.text("LABEL", "That of the recordings which should raise an alarm.")
    ] = None,
    threads: options.Threads = None,
    html: options.Html = None,
    **shared: Any,
) -> object:
    """Run a dataset on a device, and score it against labels or another model."""
    result = deploykit.evaluate(
        source,
        dataset=dataset,
        profile=profile,
        labels=labels,
        against=against,
        metric=metric,
        min_metric=min_metric,
        scores=scores,
        classes=classes,
        min_accuracy=min_accuracy,
        threshold=threshold,
        positive=positive,
        threads=threads,
        **shared,
    )
    if html:
        write_html("evaluate", result, html)
    return result
