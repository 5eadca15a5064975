"""Compares a result with an earlier one, as `bench --json` printed it."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Literal

import pydantic

from deploykit.errors import InputError
from deploykit.support.files import check_readable
from deploykit.support.formats import check_version
from deploykit.workflows.results.bench import BaselineCheck, BenchResult, Change

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
_DEFAULT_PERCENT = {"ms": 10.0, "instructions": 2.0}


def read_baseline(path: Path) -> list[BenchResult]:
    check_readable(path, "baseline", MAX_BYTES)
    try:
        fields = json.loads(path.read_bytes())
        check_version(path, fields.get("format_version"), FORMAT_VERSION)
        results = pydantic.TypeAdapter(list[BenchResult]).validate_python(
            fields.get("results", [fields])
        )
        for latency in (result.latency_ms for result in results):
            # Against a NaN, nothing would ever be slower.
            if not all(0 <= figure < math.inf for figure in astuple(latency)) or not latency.min:
                raise ValueError
        return results
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: not the output of 'deploykit bench --json'") from error


def counterpart(result: BenchResult, earlier: Sequence[BenchResult], path: Path) -> BenchResult:
    """The earlier result on like terms. Among several, the same device and source come first."""

    def terms(r: BenchResult) -> str:
        shapes = ", ".join(f"{t.name} {list(t.shape)}" for t in r.inputs)
        emulated = ", emulated" if r.emulated else ""
        runner = ", --aot" if r.aot else ""
        return f"{r.threads} thread(s){emulated}{runner}, with {shapes or 'no inputs'}"

    alike = [other for other in earlier if terms(other) == terms(result)]
    if not alike:
        has = "; ".join(dict.fromkeys(map(terms, earlier))) or "nothing"
        raise InputError(f"{path}: it has no result for {terms(result)}", f"It has {has}.")
    return max(
        alike, key=lambda other: (other.device == result.device, other.source == result.source)
    )


def compared(result: BenchResult, earlier: BenchResult, percent: float | None) -> BaselineCheck:
    """Compares counts if both have them, else the quiet times: noise only ever adds time."""
    counts = bool(result.instructions and earlier.instructions)
    unit: Literal["ms", "instructions"] = "instructions" if counts else "ms"
    before = _figure(earlier, counts)
    after = _figure(result, counts)
    noise = 0 if counts else 100 * max(r.latency_ms.quiet_noise for r in (earlier, result))
    allowed = max(_DEFAULT_PERCENT[unit] if percent is None else percent, noise)
    old, new = (_by_nodes(r, counts) for r in (earlier, result))
    changes = (
        [Change(nodes, old.get(nodes), new.get(nodes)) for nodes in new | old]
        if old and new
        else []
    )
    changes.sort(key=lambda change: -abs((change.after or 0) - (change.before or 0)))
    return BaselineCheck(
        after > before * (1 + allowed / 100), unit, before, after, allowed, tuple(changes)
    )


def _figure(result: BenchResult, counts: bool) -> float:
    if counts:
        return float(result.instructions or 0)
    return result.latency_ms.quiet or result.latency_ms.min


def _by_nodes(result: BenchResult, counts: bool) -> dict[tuple[str, ...], float]:
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    for kernel in result.kernels:
        totals[kernel.nodes] += (kernel.instructions or 0) if counts else kernel.ms
    return dict(totals)
