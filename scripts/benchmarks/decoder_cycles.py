"""Estimated cycles of a decoder beside ONNX Runtime: `decoder_cycles.py MODEL --peers PEERS`.

The model is one that decoder_files.py writes. Both sides copy its cache.
"""

import argparse
from pathlib import Path

import numpy as np
from decoder import inputs_of
from on_boards import PATIENCE_SECONDS, peer_on

import deploykit
from deploykit.device.estimating import estimate_run
from deploykit.profile.lookup import load_profile
from deploykit.workflows.bundles.compilation import temporary_bundle
from deploykit.workflows.shared.programs import program_of

# How many tokens, and after how many.
WORKS = {"A token after 127": (1, 127), "A prompt of 128": (128, 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peers", type=Path, required=True, help="from scripts/fetch-peers")
    parser.add_argument("--profile", default="pi-5")
    options = parser.parse_args()
    profile, pasts = load_profile(options.profile), deploykit.inspect(options.model).inputs[2:]
    peer, meter = peer_on(profile)

    def inputs_for(length: int, before: int) -> dict[str, np.ndarray]:
        cache = {p.name: np.ones((1, p.shape[1], before, p.shape[3]), np.float32) for p in pasts}
        return inputs_of(np.arange(length), before) | cache

    print("| Millions of cycles | deploykit | ONNX Runtime | Ratio |\n|---|---|---|---|")
    with temporary_bundle(options.model, profile, {}, inputs_for(1, 1)) as compiled:
        for work, sizes in WORKS.items():
            program, inputs = program_of(compiled.bundle), inputs_for(*sizes)
            ours = estimate_run(profile, program, inputs, PATIENCE_SECONDS).cycles
            theirs = peer.onnx_runtime(options.peers, options.model.resolve(), inputs, meter)
            cells = f"{ours / 1e6:.3g} | {theirs / 1e6:.3g} | {ours / theirs:.2f}"
            print(f"| {work} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
