"""Runs ONNX's operator cases on the host and on armeb, and again with their inputs as weights.

On each profile a case runs in the VM and with --aot, whose own refusals are only counted. The exit
status is 1 if any case is wrong, crashes, or is refused and not in the list of refused cases. A
whole run writes the table in docs/operators.md, and with --accept that list too.
"""

import argparse
import functools
import json
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.reference
from onnx.backend.test.case.node import collect_testcases

import deploykit
from deploykit.data.tensors import NARROW_BITS
from deploykit.support.processes import usable_cores
from deploykit.workflows.judging.comparison import Tolerance

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from differential.runner import Outcome, Runner  # noqa: E402

WAYS = ["host", "armeb", "weights"]
PAGE = ROOT / "docs/operators.md"
REFUSED = ROOT / "tests/compiler/refused_cases.txt"
# The inputs, by their names in ONNX's schemas, that only supply a shape, axes or a mode.
SHAPE_LIKE = """
    shape axes axis starts ends steps split pads repeats sizes scales roi depth values k start
    limit delta size output_shape image_shape block_shape dft_length frame_step frame_length M
    ratio training_mode position num_mel_bins sample_rate lower_edge_hertz upper_edge_hertz
"""
BY_OPERATOR = {"ConstantOfShape": "input", "Loop": "cond", "TopK": "K"}
CASES: dict[str, Any] = {}


def array_of(value: Any) -> Any:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def tested_nodes(name: str) -> list[onnx.NodeProto]:
    """An expanded case tests the operator that it expands."""
    nodes = list(CASES.get(name.partition("_expanded")[0], CASES[name]).model.graph.node)
    return [node for node in nodes if node.op_type != "Constant"] or nodes


def shape_like_inputs(name: str) -> set[str]:
    return {
        given
        for node in tested_nodes(name)
        if onnx.defs.has(node.op_type, node.domain)
        for given, formal in zip(
            node.input, onnx.defs.get_schema(node.op_type, node.domain).inputs, strict=False
        )
        if formal.name in (*SHAPE_LIKE.split(), BY_OPERATOR.get(node.op_type))
    }


def is_random(case: Any) -> bool:
    """Its published values are one draw, so only their shapes and types can be compared."""
    return any(re.match("Bernoulli|Random", node.op_type) for node in case.model.graph.node)


def difference(actual: Any, expected: Any, case: Any) -> str | None:
    """A value passes within the case's own tolerance, or within that of `deploykit verify`."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    if is_random(case):
        return None
    close = actual == expected
    if "float" in expected.dtype.name:
        wide = actual.astype(float), expected.astype(float)
        limits = (case.rtol, case.atol), Tolerance().resolve(expected, None)
        close = np.logical_or(*(np.isclose(*wide, *pair, equal_nan=True) for pair in limits))
    return None if close.all() else f"{actual[~close][:4]}, not {expected[~close][:4]}"


@functools.cache
def runner_for(way: str) -> Runner:
    """One for each worker. Its agent ends when the worker does."""
    # Folding happens on the host, whatever the target and the runner.
    return Runner("host") if way == "weights" else Runner(way, also_aot=True)


def run_case(case: Any, way: str) -> Outcome:
    model, inputs, (given, expected) = onnx.ModelProto(), {}, case.data_sets[0]
    model.CopyFrom(case.model)
    frozen = shape_like_inputs(case.name)
    for declared, value in zip(list(model.graph.input), given, strict=False):
        if not declared.type.HasField("tensor_type"):
            continue
        is_narrow = array_of(value).dtype.name in NARROW_BITS
        if way == "weights" or is_narrow or declared.name in frozen:
            tensor = onnx.numpy_helper.from_array(array_of(value), declared.name)
            model.graph.initializer.append(tensor)
            model.graph.input.remove(declared)
        else:
            inputs[declared.name] = array_of(value)

    def judge(outputs: dict[str, Any]) -> str | None:
        for (name, actual), wanted in zip(outputs.items(), expected, strict=True):
            if fault := difference(actual, array_of(wanted), case):
                return f"{name} is {fault}"
        return None

    with warnings.catch_warnings(action="ignore"):
        return runner_for(way).run(model, inputs, judge)


def outcome(ways: list[str], name: str) -> dict[str, Any]:
    results = {way: run_case(CASES[name], way) for way in ways}
    statuses = {result.status for result in results.values()}
    worst = next(s for s in ("wrong", "crashed", "refused", "passed") if s in statuses)
    details = {way: [result.status, result.detail] for way, result in results.items()}
    if worst == "passed" and is_random(CASES[name]):
        worst = "random"
    aot_refusal = next((r.aot_refusal for r in results.values() if r.aot_refusal), "")
    return {"case": name, "verdict": worst, "aot_refusal": aot_refusal, **details}


def table(verdicts: dict[str, str], refused_by_aot: int) -> str:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, verdict in verdicts.items():
        counts[tested_nodes(name)[0].op_type][verdict] += 1
    total, rows = Counter(verdicts.values()), {"All": [], "Some": [], "None": []}
    for name, count in sorted(counts.items()):
        passed, cases = count["passed"], count.total()
        row = "All" if passed == cases else "Some" if passed else "None"
        rows[row].append(f"{name} {passed}/{cases}" if row == "Some" else f"{name} {cases}")
    summary = (
        f"Of the {total.total():,} cases of onnx {onnx.__version__}, {total['passed']:,} pass on "
        f"`host`, on `armeb` and as weights.\n{total['refused']} are refused, "
        f"{total['random']} are random and cannot be compared, "
        f"{total['wrong']} are wrong and {total['crashed']} crash.\n"
        f"Of those that the VM runs, `--aot` refuses {refused_by_aot}.\n\n"
        "| Cases that pass | Operators, with their numbers of cases |\n|---|---|\n"
    )
    return summary + "".join(f"| {row} | {', '.join(names)} |\n" for row, names in rows.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only cases whose names match")
    parser.add_argument("--sample", type=int, help="only so many, chosen with a fixed seed")
    parser.add_argument("--only", action="append", help="a profile, or 'weights'; may be repeated")
    parser.add_argument("--log", type=Path, default="/dev/null", help="a line of JSON a case")
    parser.add_argument("--accept", action="store_true", help="rewrite the list of refused cases")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        CASES.update((case.name, case) for case in collect_testcases())
    chosen = sorted(name for name in CASES if re.search(options.match, name))
    if options.sample:
        chosen = random.Random(0).sample(chosen, options.sample)
    # Once here, so that no forked process repeats it.
    ways = options.only or WAYS
    for profile in {"host" if way == "weights" else way for way in ways}:
        deploykit.build(profile=profile)
    onnx.reference.ReferenceEvaluator(CASES["test_abs"].model)
    listed, faults = set(REFUSED.read_text().split()), 0
    verdicts, refused_by_aot = {}, 0
    with (
        ProcessPoolExecutor(usable_cores(), get_context("fork")) as pool,
        options.log.open("w", buffering=1) as log,
    ):
        for result in pool.map(functools.partial(outcome, ways), chosen):
            refused_by_aot += bool(result["aot_refusal"])
            verdicts[result["case"]] = result["verdict"]
            print(json.dumps(result), file=log)
            may_refuse = options.accept or result["case"] in listed
            if result["verdict"] not in ("passed", "random") and not (
                result["verdict"] == "refused" and may_refuse
            ):
                faults += 1
                print(result, file=sys.stderr)
    counts = Counter(verdicts.values())
    print(json.dumps({**counts, "refused_by_aot": refused_by_aot}))
    if len(chosen) == len(CASES) and ways == WAYS:
        method = PAGE.read_text().partition("Of the ")[0]
        PAGE.write_text(method + table(verdicts, refused_by_aot))
        if options.accept:
            refused = (name for name, verdict in verdicts.items() if verdict == "refused")
            REFUSED.write_text("".join(f"{name}\n" for name in refused))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
