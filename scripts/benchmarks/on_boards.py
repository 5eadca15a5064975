"""Estimated cycles of models on boards: deploykit's, LiteRT's and ncnn's.

An estimate is the same in every run, so the peers' are kept in their folder, under a digest of the
model and of all that estimates it.
"""

import argparse
import functools
import hashlib
import json
import signal
import statistics
import subprocess
import tempfile
from pathlib import Path

from litert_networks import write_tflite
from ncnn_networks import Network
from peers import BY_CORE

import deploykit
from deploykit.device.emulation.estimator import with_estimator
from deploykit.device.emulation.qemu import Emulator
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


def our_cycles(model: Path, profile: Profile, aot: bool) -> int:
    specs = deploykit.inspect(model).inputs
    shapes = {s.name: [d if isinstance(d, int) else 1 for d in s.shape] for s in specs}
    with temporary_bundle(model, profile, {"shapes": shapes}, None, aot=aot) as compiled:
        program, inputs = program_of(compiled.bundle), compiled.cases[0].inputs
        return estimate_run(profile, program, inputs, PATIENCE_SECONDS, aot).cycles


def their_cycles(model: Path, profile: Profile, folder: Path) -> list[int | None]:
    """LiteRT's, if it runs on that core, and then ncnn's."""
    profile = load_profile(LITTLE_ENDIAN_TWINS.get(profile.name, profile.name))
    peer = BY_CORE[find_core(profile).name]
    meter = functools.partial(with_estimator, profile=profile)
    newest = max(path.name for path in (folder / peer.root).glob("ncnn-*")).removeprefix("ncnn-")
    with tempfile.TemporaryDirectory() as scratch:
        if model.suffix == ".onnx":
            model = write_tflite(model, Path(scratch, "model.tflite"))
        network, layers = Network(model), Path(scratch, "network.param")
        network.write(layers)
        versions = sorted(path.name for path in (folder / peer.root / "site").iterdir())
        facts = repr([peer, newest, versions, meter(Emulator("qemu-arm", peer.cpu))]).encode()
        digest = hashlib.sha256(model.read_bytes() + layers.read_bytes() + facts).hexdigest()
        kept = folder / f"cycles-{digest}.json"
        if not kept.exists():
            by_ncnn = peer.ncnn(
                folder, newest, layers, network.shape, meter, takes_float16=not network.is_float
            )
            try:
                by_litert = peer.litert(folder, model, meter)
            except subprocess.CalledProcessError as error:
                if error.returncode != -signal.SIGILL:
                    raise
                by_litert = None
            kept.write_text(json.dumps([by_litert, by_ncnn]))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peers", type=Path, required=True, help="from scripts/fetch-peers")
    parser.add_argument("--profile", action="append", help=f"by default {', '.join(BOARDS)}")
    parser.add_argument("--aot", action="store_true")
    options = parser.parse_args()
    names = options.profile or BOARDS
    ratios: dict[str, list[float]] = {name: [] for name in names}
    print("Millions of cycles: deploykit / LiteRT / ncnn = deploykit over the better of those\n")
    print(f"| Model | {' | '.join(f'`{name}`' for name in names)} |")
    print("|---" * (len(names) + 1) + "|")
    for model in options.models:
        cells = []
        for name in names:
            profile = load_profile(name)
            ours = our_cycles(model, profile, options.aot)
            theirs = their_cycles(model.resolve(), profile, options.peers)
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
