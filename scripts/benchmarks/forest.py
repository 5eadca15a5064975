"""Times forests of 100 trees on one sample, beside ONNX Runtime. It needs the `dev` extra.

Both have one thread, and take turns on each of some held-out samples. ONNX Runtime gets the model
without its ZipMap. It is timed from Python and deploykit in its agent, so the last columns take off
what each side needs to call a model that does next to nothing.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from skl2onnx import to_onnx
from sklearn import datasets, ensemble

import deploykit
from deploykit.device.selection import DeviceRequest, reached
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.reference.onnx_runtimes import import_onnx_runtime
from deploykit.workflows.shared.programs import program_of

RUNS_PER_TURN = 300
TRIVIAL = """
    <ir_version: 10, opset_import: ["": 18]>
    trivial (float[n, 1] X) => (float[n, 1] y) { y = Neg(X) }
"""
MODELS = {
    "Random forest, digits": (ensemble.RandomForestClassifier, datasets.load_digits),
    "Random forest, breast cancer": (ensemble.RandomForestClassifier, datasets.load_breast_cancer),
    "Boosted trees, breast cancer": (
        ensemble.GradientBoostingClassifier,
        datasets.load_breast_cancer,
    ),
}


def peer_of(model: onnx.ModelProto):
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def peer_seconds(peer, inputs: dict) -> float:
    names = [output.name for output in peer.get_outputs()]
    peer.run(names, inputs)
    start = time.perf_counter()
    for _ in range(RUNS_PER_TURN):
        peer.run(names, inputs)
    return (time.perf_counter() - start) / RUNS_PER_TURN


def built(model: onnx.ModelProto, path: Path) -> Bundle:
    onnx.save(model, path.with_suffix(".onnx"))
    deploykit.build(path.with_suffix(".onnx"), profile="host", output=path)
    return open_bundle(path)


def race(estimator, samples: np.ndarray, folder: Path) -> list[float]:
    """Medians in microseconds: ours and ONNX Runtime's, and the same for the trivial model."""
    trivial = onnx.parser.parse_model(TRIVIAL)
    bundles = (
        built(to_onnx(estimator, samples[:1]), folder / "forest"),
        built(trivial, folder / "t"),
    )
    peers = peer_of(to_onnx(estimator, samples[:1], options={"zipmap": False})), peer_of(trivial)
    turns = []
    with (
        reached(bundles[0].manifest.profile, DeviceRequest("local")) as device,
        device.open() as session,
    ):
        session.use_threads(1)
        models = [session.load(program_of(bundle)) for bundle in bundles]
        for sample in samples:
            feeds = {"X": sample[None]}, {"X": sample[None, :1]}
            scores = models[0].run(feeds[0])["output_probability"]
            np.testing.assert_allclose(scores, peers[0].run(None, feeds[0])[1], atol=1e-5)
            times = []
            for model, peer, inputs in zip(models, peers, feeds, strict=True):
                model.set_inputs(inputs)
                times += [*model.time(RUNS_PER_TURN, 1), peer_seconds(peer, inputs)]
            turns.append(times)
    return [1e6 * statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=60)
    count = parser.parse_args().samples
    print("| Model | deploykit | ONNX Runtime | Ours, less a call | Its, less a call |")
    print("|---|---|---|---|---|")
    for name, (kind, load) in MODELS.items():
        features, labels = load(return_X_y=True)
        features = features.astype(np.float32)
        estimator = kind(n_estimators=100, random_state=0).fit(features[count:], labels[count:])
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs, our_call, their_call = race(estimator, features[:count], Path(folder))
        times = ours, theirs, ours - our_call, theirs - their_call
        print(f"| {name} | {' | '.join(f'{value:.1f} µs' for value in times)} |", flush=True)


if __name__ == "__main__":
    main()
