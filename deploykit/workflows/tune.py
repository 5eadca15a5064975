"""The tune verb."""

import importlib.util
import re
import time
from pathlib import Path
from typing import Unpack

from deploykit.errors import InputError, ToolError
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import check_threads, resolve_subject
from deploykit.workflows.options import Options
from deploykit.workflows.results.tune import TuneResult
from deploykit.workflows.shared.cases import Inputs

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def tune(
    model: PathLike,
    *,
    profile: PathLike | None = None,
    budget: str | float = "10m",
    inputs: Inputs | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> TuneResult:
    """Searches for faster schedules for `budget`, in seconds or as text such as '10m'.

    Trials go to the file `records` as they end, and a later call resumes from it.
    """
    start, seconds = time.monotonic(), _seconds(budget)
    check_threads(threads)
    if not options.get("records"):
        raise InputError("tune needs a file for its records", "Add --records FILE.json.")
    if Path(model).is_dir():
        raise InputError(f"{model}: a bundle is already compiled", "Tune the ONNX model itself.")
    if importlib.util.find_spec("xgboost") is None:
        raise ToolError("tuning needs XGBoost", "Install the 'tune' extra: pip install '.[tune]'")
    subject = resolve_subject(model, profile, options)
    # Imported here, so that the seconds which TVM takes to load count against the budget.
    from deploykit.workflows.tuning.campaign import run_campaign

    return run_campaign(Path(model), subject, inputs, threads, start, seconds)


def _seconds(budget: str | float) -> float:
    parts = re.fullmatch(r"(\d{1,7}(?:\.\d*)?) *([a-z]*)", str(budget).strip().lower())
    if not parts or parts[2] not in _UNITS or not float(parts[1]):
        raise InputError(f"--budget {budget}: not a length of time", "Write it as 90s, 10m or 2h.")
    return float(parts[1]) * _UNITS[parts[2]]
