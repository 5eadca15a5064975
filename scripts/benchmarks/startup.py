"""Times the commands that a user waits for, from an empty cache: `startup.py MNIST.onnx`."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from deploykit.support.cache import cache_root
from deploykit.support.cache_entries import SCRATCH


def timed(*arguments: str) -> tuple[float, bytes]:
    start = time.perf_counter()
    command = [Path(sys.executable).with_name("deploykit"), *arguments]
    done = subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start, done.stdout


def median_time(*arguments: str) -> float:
    return statistics.median(timed(*arguments)[0] for _ in range(5))


def times_as_new(*arguments: str) -> Iterator[float]:
    """Each run must compile the model, as the first of a day does."""
    for _ in range(5):
        shutil.rmtree(cache_root() / SCRATCH, ignore_errors=True)
        yield timed(*arguments)[0]


def main(model: str) -> None:
    build = ("build", "--profile", "armeb", "--json")
    verify = ("verify", model, "-p", "armeb")
    with tempfile.TemporaryDirectory() as os.environ["DEPLOYKIT_CACHE"]:
        cold, result = timed(*build)
        rows = [
            ("Cold `build --profile armeb`", cold, 240, "s"),
            ("Warm `build --profile armeb`", median_time(*build), 1, "s"),
            ("`--help`", median_time("--help"), 0.3, "s"),
            ("Warm `verify` on armeb", statistics.median(times_as_new(*verify)), 8, "s"),
            ("The armeb agent", Path(json.loads(result)["agent"]).stat().st_size / 1e6, 2, "MB"),
        ]
    print("| | Measured | Goal |\n|---|---|---|")
    for name, value, goal, unit in rows:
        print(f"| {name} | {value:.3g} {unit} | {goal} {unit}{' MISSED' * (value > goal)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
