"""Compares a result with an earlier one, as `bench --json` printed it."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import pydantic

from deploykit.errors import InputError, ToolError
from deploykit.support.files import check_readable
from deploykit.support.formats import check_version
from deploykit.workflows.results.bench import BaselineCheck, BenchResult, Change, Unit

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
_DEFAULT_PERCENT = {"ms": 10.0, "cycles": 2.0, "instructions": 2.0}
_AGAIN = "If that is meant, record the baseline again with 'bench --json'."


def read_baseline(path: Path) -> list[BenchResult]:
    check_readable(path, "baseline", MAX_BYTES)
    try:
        fields = json.loads(path.read_bytes())
        check_version(path, fields.get("format_version"), FORMAT_VERSION)
        results = pydantic.TypeAdapter(list[BenchResult]).validate_python(
            fields.get("results", [fields])
        )
        if not results or not all(map(_has_sound_figures, results)):
            raise ValueError
        return results
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: not the output of 'deploykit bench --json'") from error


def on_one_thread(results: Sequence[BenchResult]) -> list[BenchResult]:
    """For a run that names no threads, and so is emulated on one.

    Counts are of one thread, whatever QEMU ran with. Earlier releases gave it this machine's cores.
    """
    counted = [result for result in results if result.instructions and not result.estimate]
    if len({result.threads for result in counted}) > 1:
        return list(results)
    return [replace(result, threads=1) if result in counted else result for result in results]


def _has_sound_figures(result: BenchResult) -> bool:
    """Against a NaN, nothing would ever be slower."""
    figures = (*astuple(result.latency_ms), result.instructions or 0)
    if result.estimate and not 0 < result.estimate.elapsed_cycles < 2**63:
        return False
    return all(0 <= figure < math.inf for figure in figures) and result.latency_ms.min > 0


@dataclass(frozen=True)
class Baseline:
    """Pairs a run's results with the earlier ones. Neither side may have one left over."""

    path: Path
    results: Sequence[BenchResult]
    sources: int
    devices: int
    """How many of each the run has."""

    def counterpart(self, result: BenchResult) -> BenchResult:
        """Sources and devices go by name, unless each side has only one."""
        alike = [other for other in self.results if self._terms(other) == self._terms(result)]
        if not alike:
            has = "; ".join(dict.fromkeys(map(self._terms, self.results)))
            raise InputError(
                f"{self.path}: it has no result for {self._terms(result)}",
                f"It has {has}. {_AGAIN}",
            )
        earlier = alike[0]
        if earlier.instructions and not result.instructions:
            message = f"{self.path}: it has an instruction count, and none could be taken here"
            raise ToolError(message, " ".join(result.warnings) or None)
        if earlier.emulated and earlier.estimate and not result.estimate:
            message = f"{self.path}: it has estimated cycles, and there are none here"
            raise InputError(message, f"{result.why_no_estimate} {_AGAIN}")
        if result.instructions and not earlier.instructions:
            raise InputError(f"{self.path}: it has no instruction count to compare with", _AGAIN)
        return earlier

    def check_all_measured(self, results: Sequence[BenchResult]) -> None:
        measured = set(map(self._terms, results))
        for terms in map(self._terms, self.results):
            if terms not in measured:
                raise InputError(f"{self.path}: it has {terms}, which was not measured", _AGAIN)

    def _terms(self, result: BenchResult) -> str:
        terms = []
        if self.sources > 1 or len({other.source for other in self.results}) > 1:
            terms.append(os.path.normpath(result.source))
        terms.append(f"profile {result.profile}")
        if self.devices > 1 or len({other.device for other in self.results}) > 1:
            terms.append(f"on {result.device}")
        terms.append(f"{result.threads} thread(s)")
        if result.emulated:
            terms.append("emulated")
        if result.aot:
            terms.append("--aot")
        shapes = ", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in result.inputs)
        return ", ".join([*terms, f"with {shapes or 'no inputs'}"])


def compared(result: BenchResult, earlier: BenchResult, percent: float | None) -> BaselineCheck:
    unit = _common_unit(result, earlier)
    before = _figure(earlier, unit)
    after = _figure(result, unit)
    noise = 100 * max(r.latency_ms.quiet_noise for r in (earlier, result)) if unit == "ms" else 0
    allowed = max(_DEFAULT_PERCENT[unit] if percent is None else percent, noise)
    old, new = (_by_nodes(r, unit) for r in (earlier, result))
    changes = (
        [Change(nodes, old.get(nodes), new.get(nodes)) for nodes in new | old]
        if old and new
        else []
    )
    changes.sort(key=lambda change: -abs((change.after or 0) - (change.before or 0)))
    return BaselineCheck(
        after > before * (1 + allowed / 100), unit, before, after, allowed, tuple(changes)
    )


def _common_unit(*results: BenchResult) -> Unit:
    if all(result.emulated and result.estimate for result in results):
        return "cycles"
    return "instructions" if all(result.instructions for result in results) else "ms"


def _figure(result: BenchResult, unit: Unit) -> float:
    if unit == "cycles":
        assert result.estimate
        return float(result.estimate.elapsed_cycles)
    if unit == "instructions":
        return float(result.instructions or 0)
    # Noise only ever adds time.
    return result.latency_ms.quiet or result.latency_ms.min


def _by_nodes(result: BenchResult, unit: Unit) -> dict[tuple[str, ...], float]:
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    for kernel in result.kernels:
        totals[kernel.nodes] += getattr(kernel, unit) or 0
    return dict(totals)
