"""Reads a board's clock, cores and caches from what Linux has in /sys/devices/system/cpu."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from deploykit.profile.hardware import Facts
from deploykit.profile.schema import ProfileFile

FOLDER = "/sys/devices/system/cpu"
FILES = (
    "cpu[0-9]*/cpufreq/cpuinfo_max_freq",
    "cpu[0-9]*/topology/thread_siblings_list",
    "cpu[0-9]*/cache/index*/level",
    "cpu[0-9]*/cache/index*/type",
    "cpu[0-9]*/cache/index*/size",
)
"""Those of `Facts.cpu_files`. native/core/machine.c reads the same."""

# As the runtime's threads do, it leaves out cores that are slower than this share of the fastest.
_FAST_SHARE = 0.85

_Files = Mapping[str, str]


def board_figures(facts: Facts, cpu: str) -> dict[str, Any]:
    """A profile's `clock_mhz`, `cores` and `caches`, as far as the machine tells them.

    Where cores differ, they are of the fastest among those that are a `cpu`.
    """
    if facts.emulated:
        return {}
    processors = _processors(facts, cpu)
    top_khz = max(map(_top_khz, processors.values()), default=0)
    fast = {n: files for n, files in processors.items() if _top_khz(files) >= _FAST_SHARE * top_khz}
    # The threads of one core share its pipeline.
    cores = {files.get("topology/thread_siblings_list", number) for number, files in fast.items()}
    powerpc_clock = re.search(r"^clock\s*: (\d+(\.\d+)?)MHz", facts.cpuinfo, re.M)
    clock = top_khz / 1000 or (float(powerpc_clock[1]) if powerpc_clock else 0)
    figures = _plausible({"clock_mhz": round(clock), "cores": len(cores)})
    sizes = _cache_sizes(max(fast.values(), key=_top_khz, default={}))
    if caches := {key: kb for key, kb in sizes.items() if _plausible({"caches": {key: kb}})}:
        figures["caches"] = caches
    return figures


def has_other_cores(facts: Facts, cpu: str) -> bool:
    """Whether it is known to have a core that is not a `cpu`. Only ARM's tell."""
    sign = _part_sign(facts, cpu)
    parts = re.findall(r"CPU part\s*: \w+", facts.own_cpuinfo)
    return sign is not None and not all(re.match(sign, part) for part in parts)


def _processors(facts: Facts, cpu: str) -> dict[int, _Files]:
    """The files of each that is a `cpu`, by its number. All of them, if cpuinfo does not say."""
    files: dict[int, dict[str, str]] = defaultdict(dict)
    for number, path, text in re.findall(r"^cpu(\d+)/([\w/]+):(\S+)", facts.cpu_files, re.M):
        files[int(number)][path] = text
    _, *parts = re.split(r"^processor\s*:?\s*(\d+)", facts.cpuinfo, flags=re.M)
    listed = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    sign = _part_sign(facts, cpu)
    if sign and has_other_cores(facts, cpu):
        listed = {number: text for number, text in listed.items() if re.search(sign, text)}
    return {number: files[number] for number in listed or sorted(files)}


def _part_sign(facts: Facts, cpu: str) -> str | None:
    """The pattern for the CPU's part number in cpuinfo."""
    signs = facts.architecture.cpu_signs if facts.architecture else ()
    return next((sign for name, sign in signs if name == cpu and "CPU part" in sign), None)


def _top_khz(files: _Files) -> int:
    text = files.get("cpufreq/cpuinfo_max_freq", "")
    return int(text) if text.isdecimal() else 0


def _cache_sizes(files: _Files) -> dict[str, int]:
    sizes = {}
    for path, level in files.items():
        cache, _, name = path.rpartition("/")
        size = re.fullmatch(r"(\d+)K", files.get(f"{cache}/size", ""))
        if name == "level" and size and files.get(f"{cache}/type") != "Instruction":
            sizes[f"l{level}_kb"] = int(size[1])
    return sizes


def _plausible(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a profile may hold. Firmware gives zeros, and virtual machines anything."""
    kept = {}
    for key, value in figures.items():
        with suppress(ValidationError):
            ProfileFile.model_validate({key: value})
            kept[key] = value
    return kept
