"""deploykit quantize"""

from pathlib import Path
from typing import Annotated, Any

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_files import write_html
from deploykit.report.evaluation import quantize_text


@command(quantize_text, options.shaping)
def quantize(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A float model, or a pipeline.")],
    dataset: options.RequiredDataset,
    output: Annotated[Path, options.text("OUT.onnx", "The file to write.", "--output", "-o")],
    labels: options.Labels = None,
    max_drop: Annotated[
        float | None, options.text("POINTS", "Widen layers until accuracy drops by at most this.")
    ] = None,
    min_snr: Annotated[
        float | None, options.text("DB", "The least signal to noise of any part of an output.")
    ] = None,
    metric: options.Metric = None,
    min_metric: options.MinMetric = None,
    scores: options.Scores = None,
    classes: options.Classes = None,
    signature: Annotated[
        str | None, options.text("NAME", "Of a TFLite model that has several.")
    ] = None,
    float16: Annotated[
        bool, options.flag("--float16", "Make it float16, for ARMv8.2, and not int8.")
    ] = False,
    bits: Annotated[
        int, options.text("4|8", "With 4, matrices and embeddings become blocks of 4 bits.")
    ] = 8,
    profile: options.OptionalProfile = None,
    html: options.Html = None,
    **shared: Any,
) -> object:
    """Make a float model int8, as standard ONNX in QDQ form, or 4 bits or float16."""
    result = deploykit.quantize(
        model,
        dataset=dataset,
        output=output,
        labels=labels,
        max_drop=max_drop,
        min_snr=min_snr,
        metric=metric,
        min_metric=min_metric,
        scores=scores,
        classes=classes,
        signature=signature,
        float16=float16,
        bits=bits,
        profile=profile,
        **shared,
    )
    if html:
        write_html("quantize", result, html)
    return result
