"""Times deploykit beside ONNX Runtime or OpenVINO on this machine: `speed.py MODEL.onnx...`.

The two take turns, a few runs at a time, so that both see the same noise.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import deploykit
from deploykit.data.tensors import Tensors
from deploykit.device.selection import DeviceRequest, reached
from deploykit.frontend.preparation import prepare_model
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.reference.onnx_runtimes import import_onnx_runtime
from deploykit.support.processes import usable_cores
from deploykit.workflows.shared.cases import recorded_case
from deploykit.workflows.shared.programs import program_of

TOKENS = 128
RUNS_PER_TURN = 3
# Lets the side that has just run stop spinning, which takes TVM's workers 300,000 system calls.
PAUSE_SECONDS = 0.6


def build(model: Path, profile: str, folder: Path, symbolic: bool) -> Bundle:
    specs = prepare_model(model, {}).graph.inputs
    shapes = {
        spec.name: [
            d if isinstance(d, int) else TOKENS if i else 1 for i, d in enumerate(spec.shape)
        ]
        for spec in specs
    }
    inputs = {s.name: np.ones(shapes[s.name], s.dtype) for s in specs} if symbolic else None
    options = {"inputs": inputs} if symbolic else {"shapes": shapes}
    deploykit.build(model, profile=profile, output=folder / model.stem, **options)
    return open_bundle(folder / model.stem)


def onnx_runtime(model: Path, threads: int) -> Callable[[Tensors], object]:
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def open_vino(model: Path, threads: int) -> Callable[[Tensors], object]:
    """It needs `pip install openvino`."""
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)


PEERS = {"onnxruntime": onnx_runtime, "openvino": open_vino}


def race(
    peer: Callable[[Tensors], object], bundle: Bundle, threads: int, turns: int
) -> tuple[float, float]:
    """Our median time and the peer's, in milliseconds."""
    inputs = recorded_case(bundle).inputs
    ours, theirs = [], []
    with (
        reached(bundle.manifest.profile, DeviceRequest("local")) as device,
        device.open() as session,
    ):
        session.use_threads(threads)
        loaded = session.load(program_of(bundle))
        loaded.set_inputs(inputs)
        for _ in range(turns):
            time.sleep(PAUSE_SECONDS)
            ours += loaded.time(1, RUNS_PER_TURN)
            time.sleep(PAUSE_SECONDS)
            peer(inputs)
            for _ in range(RUNS_PER_TURN):
                start = time.perf_counter()
                peer(inputs)
                theirs.append(time.perf_counter() - start)
    return 1000 * statistics.median(ours), 1000 * statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--profile", default="host")
    parser.add_argument("--peer", choices=PEERS, default="onnxruntime")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--symbolic", action="store_true", help="leave dimensions unfixed")
    options = parser.parse_args()
    ratios: dict[int, list[float]] = {threads: [] for threads in (1, usable_cores())}
    print(f"| Model | Threads | deploykit | {options.peer} | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            bundle = build(model, options.profile, Path(folder), options.symbolic)
            for threads, found in ratios.items():
                peer = PEERS[options.peer](model, threads)
                ours, theirs = race(peer, bundle, threads, options.turns)
                found.append(ours / theirs)
                times = f"{ours:.1f} ms | {theirs:.1f} ms | {found[-1]:.2f}"
                print(f"| {model.stem} | {threads} | {times} |", flush=True)
    for threads, found in ratios.items():
        print(f"| Geometric mean | {threads} | | | {statistics.geometric_mean(found):.2f} |")


if __name__ == "__main__":
    main()
