"""Holds estimates to the times in published.yaml, by running ncnn's own code through the model.

It takes about five minutes. NETWORKS is the folder `benchmark` of ncnn's release 20250916.
"""

import argparse
import itertools
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import yaml
from peers import BY_CORE

from deploykit.device.emulation.estimator import with_settings
from deploykit.estimate.accuracy import ERRORS, ninth_decile
from deploykit.estimate.cores import all_cores
from deploykit.estimate.settings import plugin_settings

PUBLISHED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
# The others are too large for a run to find anything in the caches.
WARMED_UP = {"blazeface"}
CLEARLY_APART = 1.2


@dataclass(frozen=True)
class Figure:
    board: str
    core: str
    is_set_aside: bool
    real_ms: float
    estimated_ms: float

    @property
    def error(self) -> float:
        return self.estimated_ms / self.real_ms - 1


def settings_of(listing: dict) -> tuple[dict, float]:
    core = all_cores()[listing["core"]]
    facts = {"l2_kb": 0, "l3_kb": 0, **listing["caches"], **listing.get("memory", {})}
    board = core.typical.model_copy(update={"clock_mhz": listing["clock_mhz"], **facts})
    return plugin_settings(core, board, core.instruction_set, False), board.clock_mhz


def estimate_ms(listing: dict, network: str, options: argparse.Namespace) -> float:
    settings, clock_mhz = settings_of(listing)
    side = PUBLISHED["networks"][network]
    cycles = BY_CORE[listing["core"]].ncnn(
        options.peers,
        listing["ncnn"],
        options.networks.resolve() / f"{network}.param",
        (side, side, 3),
        lambda emulator: with_settings(emulator, settings),
        warm_ups=int(network in WARMED_UP),
    )
    return cycles / clock_mhz / 1000


def summary(what: str, figures: list[Figure]) -> str:
    errors = [abs(figure.error) for figure in figures]
    median, decile = statistics.median(errors), ninth_decile(errors)
    return f"| {what} | {len(errors)} | {median:.0%} | {decile:.0%} | {max(errors):.0%} |"


def order(figures: list[Figure]) -> str:
    pairs = [
        (fast, slow)
        for fast, slow in itertools.permutations(figures, 2)
        if fast.board == slow.board and slow.real_ms > CLEARLY_APART * fast.real_ms
    ]
    wrong = [pair for pair in pairs if pair[0].estimated_ms >= pair[1].estimated_ms]
    named = "".join(f"\n- {a.board}: {a.real_ms} and {b.real_ms} ms" for a, b in wrong)
    return f"Of {len(pairs)} pairs that differ by over 20%, {len(wrong)} are out of order.{named}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="from scripts/fetch-peers")
    parser.add_argument("--networks", type=Path, required=True)
    parser.add_argument(
        "--final", action="store_true", help="add the figures set aside, and store their errors"
    )
    options = parser.parse_args()
    print(f"| Board | Core | {' | '.join(PUBLISHED['networks'])} |")
    print("|---" * (len(PUBLISHED["networks"]) + 2) + "|")
    figures = []
    for row, listing in enumerate(PUBLISHED["boards"]):
        cells = []
        for column, network in enumerate(PUBLISHED["networks"]):
            is_set_aside, real_ms = (row + column) % 2 == 1, listing["ms"][column]
            if is_set_aside and not options.final:
                cells.append("")
                continue
            estimated_ms = estimate_ms(listing, network, options)
            figure = Figure(listing["name"], listing["core"], is_set_aside, real_ms, estimated_ms)
            figures.append(figure)
            cell = f"{real_ms:g} {figure.error:+.0%}"
            cells.append(f"**{cell}**" if is_set_aside else cell)
        core = listing["core"].removeprefix("cortex-").upper()
        print(f"| {listing['name']} | {core} | {' | '.join(cells)} |", flush=True)

    print("\n| Figures | Count | Median error | Nine in ten | Worst |\n|---|---|---|---|---|")
    print(summary("For fitting", [figure for figure in figures if not figure.is_set_aside]))
    if options.final:
        set_aside = [figure for figure in figures if figure.is_set_aside]
        print(summary("Set aside", set_aside))
        errors = defaultdict(list)
        for figure in set_aside:
            errors[figure.core].append(round(figure.error, 3))
        for core in errors:
            own = [figure for figure in set_aside if figure.core == core]
            print(summary(f"Set aside, {all_cores()[core].title}", own))
        ERRORS.write_text(json.dumps(errors, indent=1) + "\n")
    print(f"\n{order(figures)}")


if __name__ == "__main__":
    main()
