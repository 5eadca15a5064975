"""Instructions for one run of each model, beside a peer's: `int8.py --peers FOLDER MODEL...`.

On ARM the peer is LiteRT. With a vector unit it is the same CPU without, and on the others each
count is divided by the model's multiply-adds.
"""

import argparse
import functools
import statistics
from pathlib import Path

from peers import PEERS, Peer

import deploykit
from deploykit.device.counting import count_instructions
from deploykit.profile.lookup import load_profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

SCALAR_TWINS = {"riscv64-v": "riscv64", "s390x-z14": "s390x", "powerpc64le": "powerpc64"}
PROFILES = [
    *PEERS,
    "mips",
    "armeb-v5",
    "powerpc",
    "riscv64",
    "mt7621",
    "mips-msa",
    "powerpc-altivec",
]
PROFILES += SCALAR_TWINS
PATIENCE_SECONDS = 3600


@functools.cache
def our_count(model: Path, name: str, aot: bool) -> int:
    specs = deploykit.inspect(model).inputs
    shapes = {s.name: [d if isinstance(d, int) else 1 for d in s.shape] for s in specs}
    profile = load_profile(name)
    with temporary_bundle(model, profile, {"shapes": shapes}, None, aot=aot) as compiled:
        program, inputs = program_of(compiled.bundle), compiled.cases[0].inputs
        return count_instructions(profile, program, inputs, PATIENCE_SECONDS, aot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--peers", type=Path, required=True, help="from scripts/fetch-peers")
    parser.add_argument("--profile", action="append", help="by default, all that have a goal")
    parser.add_argument("--aot", action="store_true")
    options = parser.parse_args()
    peer_count = functools.cache(Peer.count)
    names = " | ".join(model.stem for model in options.models)
    print(f"| Profile | Beside | {names} | Geometric mean |")
    print("|---" * (len(options.models) + 3) + "|")
    for name in options.profile or PROFILES:
        cells, ratios = [], []
        for model in options.models:
            ours = our_count(model, name, options.aot)
            if name in PEERS:
                what, theirs = "LiteRT", peer_count(PEERS[name], options.peers, model)
            elif name in SCALAR_TWINS:
                what = f"`{SCALAR_TWINS[name]}`"
                theirs = our_count(model, SCALAR_TWINS[name], options.aot)
            else:
                what, theirs = "multiply-adds", deploykit.inspect(model).macs or 0
            ratios.append(ours / theirs)
            cells.append(f"{ours / 1e6:.3g} / {theirs / 1e6:.3g} = {ratios[-1]:.2f}")
        mean = statistics.geometric_mean(ratios)
        print(f"| `{name}` | {what} | {' | '.join(cells)} | **{mean:.2f}** |", flush=True)


if __name__ == "__main__":
    main()
