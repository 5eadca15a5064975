"""Whether `bench` can be trusted: false alarms, a planted slowdown, and the sum of the kernels.

Usage: baseline.py [MODEL.onnx...]. The slowdown is 12 equal layers in place of 10.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import deploykit
from deploykit.report.as_json import to_json

REPEATS, PLANTED = 20, 5


def layered(count: int, folder: Path) -> Path:
    body = " ".join(f"a{i} = MatMul(x{i}, w) x{i + 1} = Tanh(a{i})" for i in range(count))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> m (float[128,256] x0) '
        f"=> (float[128,256] x{count}) {{ {body} }}"
    )
    weight = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "layers.onnx")
    return deploykit.build(
        folder / "layers.onnx", profile="host", output=folder / str(count)
    ).bundle


def main(models: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        usual, slower = (layered(count, Path(scratch)) for count in (10, 12))
        (baseline := Path(scratch, "baseline.json")).write_text(
            to_json(deploykit.bench(usual, threads=1))
        )
        for name, bundle, count in (("itself", usual, REPEATS), ("20% more work", slower, PLANTED)):
            checks = [
                deploykit.bench(bundle, threads=1, baseline=baseline).baseline for _ in range(count)
            ]
            changes = sorted(check.after / check.before - 1 for check in checks)
            alarms = sum(check.slower for check in checks)
            print(
                f"{name}: {alarms} alarms in {count}, changes from {changes[0]:+.1%} to "
                f"{changes[-1]:+.1%}"
            )
    for model in models:
        result = deploykit.bench(model, profile="host", threads=1)
        total = sum(kernel.ms for kernel in result.kernels)
        print(
            f"{Path(model).stem}: the kernels add up to {total / result.traced_ms:.1%} of a "
            f"traced run, and {total / result.latency_ms.median:.1%} of the median"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
