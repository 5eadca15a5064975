"""Estimated cycles of int8 TFLite models on boards: deploykit's, LiteRT's and ncnn's."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

from ncnn_networks import write_network
from peers import BY_CORE

import deploykit
from deploykit.device.emulation.estimator import with_estimator
from deploykit.device.estimating import estimate_run
from deploykit.estimate.cores import find_core
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

BOARDS = ["imx6ull", "pi-3", "rk3566", "pi-4", "pi-5"]
PATIENCE_SECONDS = 3600


def our_cycles(model: Path, profile: Profile, aot: bool) -> int:
    specs = deploykit.inspect(model).inputs
    shapes = {s.name: [d if isinstance(d, int) else 1 for d in s.shape] for s in specs}
    with temporary_bundle(model, profile, {"shapes": shapes}, None, aot=aot) as compiled:
        program, inputs = program_of(compiled.bundle), compiled.cases[0].inputs
        return estimate_run(profile, program, inputs, PATIENCE_SECONDS, aot).cycles


def their_cycles(model: Path, profile: Profile, folder: Path) -> tuple[int, int]:
    peer = BY_CORE[find_core(profile).name]
    meter = functools.partial(with_estimator, profile=profile)
    newest = max(path.name for path in (folder / peer.root).glob("ncnn-*")).removeprefix("ncnn-")
    with tempfile.TemporaryDirectory() as scratch:
        network = Path(scratch, "network.param")
        shape = write_network(model, network)
        return peer.litert(folder, model, meter), peer.ncnn(folder, newest, network, shape, meter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peers", type=Path, required=True, help="from scripts/fetch-peers")
    parser.add_argument("--profile", action="append", help=f"by default {', '.join(BOARDS)}")
    parser.add_argument("--aot", action="store_true")
    options = parser.parse_args()
    print("Millions of cycles: deploykit / LiteRT / ncnn = deploykit over the better of those\n")
    print(f"| Board | {' | '.join(model.stem for model in options.models)} | Geometric mean |")
    print("|---" * (len(options.models) + 2) + "|")
    for name in options.profile or BOARDS:
        profile, cells, ratios = load_profile(name), [], []
        for model in options.models:
            ours = our_cycles(model, profile, options.aot)
            theirs = their_cycles(model.resolve(), profile, options.peers)
            ratios.append(ours / min(theirs))
            counts = " / ".join(f"{cycles / 1e6:.3g}" for cycles in (ours, *theirs))
            cells.append(f"{counts} = {ratios[-1]:.2f}")
        mean = statistics.geometric_mean(ratios)
        print(f"| `{name}` | {' | '.join(cells)} | **{mean:.2f}** |", flush=True)


if __name__ == "__main__":
    main()
