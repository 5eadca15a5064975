"""Compares the kernels that two commits make: each one's scheduled IR, and its instructions.

Run it around a change that should leave the generated code alone. The exit status is 1 if any IR
differs or, with --count, if a model's instructions grow by more than the threshold.
"""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
WORKING_TREE = "."
MOST_LINES = 40


def record(model: Path, profile: str, counts: bool) -> dict[str, Any]:
    """Runs with the commit's own deploykit on the path, so it uses only what every commit has."""
    import tvm_ffi

    import deploykit
    from deploykit.compiler.pipeline import lower
    from deploykit.frontend.preparation import prepare_model
    from deploykit.profile.lookup import load_profile

    try:
        program = lower(prepare_model(model, {}).graph, load_profile(profile))
    except deploykit.InputError as error:
        return {"kernels": [], "refused": error.message, "instructions": None}
    kernels = []
    for call, _ in program.description.running:
        function = program.module[call.name].without_attr("global_symbol")
        digest = tvm_ffi.structural_hash([function.params, function.body], map_free_vars=True)
        kernels.append({"nodes": call.nodes, "hash": digest, "ir": function.script()})
    total = None
    if counts:
        measured = deploykit.bench(model, profile=profile, device="qemu")
        total = measured.instructions
        for kernel, timed in zip(kernels, measured.kernels, strict=True):
            kernel["instructions"] = timed.instructions
    return {"kernels": kernels, "refused": None, "instructions": total}


def records_of(commit: str, arguments: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        tree = ROOT if commit == WORKING_TREE else Path(scratch)
        if commit != WORKING_TREE:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        output = Path(scratch, "records.json")
        command = [sys.executable, "-P", __file__, *arguments, "--record", output]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree)}, check=True)
        return dict(json.loads(output.read_text()))


def print_difference(before: dict[str, Any], after: dict[str, Any]) -> None:
    counts = [kernel.get("instructions") for kernel in (before, after)]
    change = f": {counts[0]:,} to {counts[1]:,} instructions" if all(counts) else ""
    print(f"  {', '.join(after['nodes'])}{change}")


def compare(name: str, before: dict[str, Any], after: dict[str, Any], threshold: float) -> bool:
    """Prints what changed, and says whether that is acceptable."""
    pairs = list(zip(before["kernels"], after["kernels"], strict=False))
    changed = [(old, new) for old, new in pairs if old["hash"] != new["hash"]]
    counts = len(before["kernels"]), len(after["kernels"])
    print(f"{name}: {counts[0]} kernels, then {counts[1]}; {len(changed)} differ")
    for old, new in changed:
        print_difference(old, new)
    if before["instructions"] and after["instructions"]:
        growth = 100 * (after["instructions"] / before["instructions"] - 1)
        print(f"  {before['instructions']:,} to {after['instructions']:,}: {growth:+.2f}%")
        return bool(growth <= threshold)
    if changed:
        texts = (kernel["ir"].splitlines() for kernel in changed[0])
        print(*list(difflib.unified_diff(*texts, lineterm="", n=1))[2:MOST_LINES], sep="\n")
    return not changed and counts[0] == counts[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--before", default="HEAD", help="a commit")
    parser.add_argument("--after", default=WORKING_TREE, help="a commit, or . for the working tree")
    parser.add_argument("--profile", action="append", help="armeb, aarch64 and mips if none")
    parser.add_argument("--count", action="store_true", help="also run each model under QEMU")
    parser.add_argument("--threshold", type=float, default=1, help="in percent")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        records = {
            f"{model} on {profile}": record(model, profile, options.count)
            for model in options.models
            for profile in options.profile or ("armeb", "aarch64", "mips")
        }
        options.record.write_text(json.dumps(records))
        return 0
    before, after = (records_of(c, sys.argv[1:]) for c in (options.before, options.after))
    verdicts = [compare(name, before[name], after[name], options.threshold) for name in before]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
