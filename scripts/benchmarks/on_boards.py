"""Estimated cycles of models on boards: deploykit's, LiteRT's, ncnn's and ONNX Runtime's."""

import argparse
import contextlib
import functools
import signal
import statistics
import subprocess
import tempfile
from pathlib import Path

from litert_networks import write_tflite
from ncnn_networks import Network
from peers import BY_CORE, Meter, Peer

import deploykit
from deploykit.cli.options import parse_shapes
from deploykit.data.tensors import Tensors
from deploykit.device.emulation.estimator import with_estimator
from deploykit.device.estimating import estimate_run
from deploykit.estimate.cores import find_core
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

BOARDS = ["imx6ull", "armhf", "armeb", "pi-3", "rk3566", "pi-4", "pi-5"]
# The peers have no big-endian build.
LITTLE_ENDIAN_TWINS = {"armeb": "armhf", "aarch64_be": "aarch64"}
PATIENCE_SECONDS = 3600


def our_cycles(model: Path, profile: Profile, aot: bool, given: dict) -> tuple[int, Tensors]:
    """With the inputs of that run. A free size is 1, unless the input's shape is given."""
    shapes = {
        spec.name: given.get(spec.name, [d if isinstance(d, int) else 1 for d in spec.shape])
        for spec in deploykit.inspect(model).inputs
    }
    with temporary_bundle(model, profile, {"shapes": shapes}, None, aot=aot) as compiled:
        program, inputs = program_of(compiled.bundle), compiled.cases[0].inputs
        return estimate_run(profile, program, inputs, PATIENCE_SECONDS, aot).cycles, inputs


def peer_on(profile: Profile) -> tuple[Peer, Meter]:
    profile = load_profile(LITTLE_ENDIAN_TWINS.get(profile.name, profile.name))
    return BY_CORE[find_core(profile).name], functools.partial(with_estimator, profile=profile)


def their_cycles(model: Path, inputs: Tensors, profile: Profile, folder: Path) -> list[int | None]:
    """LiteRT's, ncnn's and ONNX Runtime's. None stands for one that cannot run the model there."""
    peer, meter = peer_on(profile)
    by_litert = by_ncnn = by_onnx_runtime = None
    if model.suffix == ".onnx" and peer.root == "arm64":
        by_onnx_runtime = peer.onnx_runtime(folder, model, inputs, meter)
    newest = max(path.name for path in (folder / peer.root).glob("ncnn-*")).removeprefix("ncnn-")
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(NotImplementedError):
        if model.suffix == ".onnx":
            model = write_tflite(model, Path(scratch, "model.tflite"))
        try:
            by_litert = peer.litert(folder, model, meter)
        except subprocess.CalledProcessError as error:
            if error.returncode != -signal.SIGILL:
                raise
        network, layers = Network(model), Path(scratch, "network.param")
        network.write(layers)
        by_ncnn = peer.ncnn(
            folder, newest, layers, network.shape, meter, takes_float16=not network.is_float
        )
    return [by_litert, by_ncnn, by_onnx_runtime]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peers", type=Path, required=True, help="from scripts/fetch-peers")
    parser.add_argument("--profile", action="append", help=f"by default {', '.join(BOARDS)}")
    parser.add_argument("--aot", action="store_true")
    parser.add_argument("--shape", action="append", metavar="NAME=1x128")
    options = parser.parse_args()
    names = options.profile or BOARDS
    ratios: dict[str, list[float]] = {name: [] for name in names}
    print("Millions of cycles: deploykit / LiteRT / ncnn / ONNX Runtime = ours over their best\n")
    print(f"| Model | {' | '.join(f'`{name}`' for name in names)} |")
    print("|---" * (len(names) + 1) + "|")
    for model in options.models:
        cells, by_peers = [], {}
        for name in names:
            profile = load_profile(name)
            ours, inputs = our_cycles(model, profile, options.aot, parse_shapes(options.shape))
            twin = LITTLE_ENDIAN_TWINS.get(name, name)
            if twin not in by_peers:
                by_peers[twin] = their_cycles(model.resolve(), inputs, profile, options.peers)
            theirs = by_peers[twin]
            ratios[name].append(ours / min(filter(None, theirs)))
            counts = " / ".join(
                f"{float(f'{n / 1e6:.3g}'):g}" if n else "-" for n in (ours, *theirs)
            )
            cells.append(f"{counts} = {ratios[name][-1]:.2f}")
        print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)
    means = (f"**{statistics.geometric_mean(ratios[name]):.2f}**" for name in names)
    print(f"| Geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
