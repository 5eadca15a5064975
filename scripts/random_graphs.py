"""Compiles seeded random graphs and compares them with ONNX Runtime, for as long as you like.

Each runs in the VM and with --aot. What fails is shrunk, printed, and saved as a model with its
inputs. The exit status is 1 if any graph is wrong or crashes.
"""

import argparse
import itertools
import json
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

import deploykit
from deploykit.reference.onnx_runtimes import import_onnx_runtime

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from differential.graph import Graph
from differential.runner import Outcome, Runner
from differential.trial import outcome_of, random_graph, shrunk


def report(seed: int, profile: str, graph: Graph, outcome: Outcome, folder: Path) -> None:
    model, stem = graph.model(), folder / f"{seed}-{profile}"
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, f"{stem}.onnx")
    np.savez(f"{stem}.npz", **graph.inputs)
    lines = (line.strip()[:300] for line in onnx.printer.to_text(model).splitlines()[4:])
    print(f"Seed {seed} on {profile}, operator set {graph.opset}, {outcome.status}:")
    print("", outcome.detail[:400], *(line for line in lines if line not in "{}"), sep="\n  ")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--graphs", type=int, help="stop after so many")
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    parser.add_argument("--profile", action="append", help="taken in turn; host and armeb if none")
    parser.add_argument("--operator", action="append", help="start each graph with one of these")
    parser.add_argument("--failures", type=Path, default=Path("differential-failures"))
    parser.add_argument("--vm-only", action="store_true", help="do not run them with --aot too")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    import_onnx_runtime().set_default_logger_severity(4)
    profiles, operators = options.profile or ["host", "armeb"], options.operator or [None]
    # Before any session opens, since one that waits for another's agent would time out.
    for name in profiles:
        deploykit.build(profile=name)
    deadline, counts, refusals = time.monotonic() + options.seconds, Counter(), Counter()
    nodes = 0
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(Runner(name, also_aot=not options.vm_only))
            for name in profiles
        }
        for seed in itertools.islice(itertools.count(options.seed), options.graphs):
            if time.monotonic() > deadline:
                break
            profile = profiles[seed % len(profiles)]
            graph = random_graph(seed, operators[seed // len(profiles) % len(operators)])
            outcome = outcome_of(graph, runners[profile])
            counts[outcome.status] += 1
            nodes += len(graph.steps)
            counts["refused_by_aot"] += bool(outcome.aot_refusal)
            if outcome.status == "refused" or outcome.aot_refusal:
                cause = outcome.aot_refusal or outcome.detail
                refusals[re.sub(r"node '.*?' |\d+|\[.*\]", "", cause)] += 1
            elif outcome.status != "passed":
                report(seed, profile, *shrunk(graph, runners[profile]), options.failures)
    for cause, count in refusals.most_common():
        print(f"Refused {count}: {cause}")
    print(json.dumps({**counts, "nodes": nodes}))
    return int(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
