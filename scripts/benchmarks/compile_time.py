"""What `build` takes, and how its time grows with depth: `compile_time.py MODEL...`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from helpers import COMMAND, model_of, normal, saved


def measure(model: Path, folder: Path) -> str:
    start = time.perf_counter()
    command = [*COMMAND, "build", "--profile", "host", model, "-o", folder / "bundle"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{model} did not build"
    seconds = time.perf_counter() - start
    return f"| {model.stem} | {seconds:.1f} s | {usage.ru_maxrss / 2**20:.2f} GB |"


def tower(layers: int, folder: Path) -> Path:
    """Every layer has its own shape, so that none shares a kernel with another."""
    body = " ".join(f"m{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(m{i})" for i in range(layers))
    weights = {f"w{i}": normal(64 + i, 65 + i) / 8 for i in range(layers)}
    model = model_of(f"{body} y = Neg(h{layers})", {"h0": normal(16, 64)}, **weights)
    return saved(model, folder / f"{layers} layers.onnx")


if __name__ == "__main__":
    print("| Model | Time | Memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        # A cache of its own has the toolchain's parts after one build, and no model's code.
        os.environ["DEPLOYKIT_CACHE"] = f"{scratch}/cache"
        measure(tower(1, Path(scratch)), Path(scratch))
        for path in (*map(Path, sys.argv[1:]), *(tower(n, Path(scratch)) for n in (15, 150))):
            print(measure(path, Path(scratch)))
