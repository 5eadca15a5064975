"""Times every model in some folders beside the best peer that can run it: `breadth.py FOLDER...`.

On x86-64 all take turns, so that they see the same noise, and each one's best sample counts. For a
board's profile, the figures are the estimate's cycles on one thread. The outputs of each program
that is timed must pass the rule of `verify`. The exit status is 1 if one does not, or cannot run.

Each row is kept as soon as it is measured, and the smallest models go first. So a run may be cut
short, and the next one carries on. After a change, `--again` measures the chosen rows anew.
"""

import argparse
import fnmatch
import functools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import onnx
import yaml
from host_peers import Run, onnx_runtime, peers_for
from on_boards import peer_on
from ways import WAYS, Timer, is_estimated

import deploykit
from deploykit.data.tensors import Tensors
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.package.release import source_digest
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.support.cache import content_key
from deploykit.support.files import replacing, sha256
from deploykit.workflows.bundles.replaying import fault_in_case
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.suites.recording import recorded_suite

SETTINGS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
KEPT = Path(__file__).parents[2] / ".tools/breadth"
SAMPLE_SECONDS = 0.001
FEWEST_TURNS = 3
SETTLING_SECONDS = 0.001
# Lets the workers of the side that has just run stop spinning.
PAUSE_SECONDS = 0.3


@dataclass
class Row:
    name: str
    sources: str
    """The digest of deploykit's."""
    ours: dict[str, float] = field(default_factory=dict)
    theirs: dict[str, float] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Why a peer could not run the model."""

    @property
    def ratios(self) -> dict[str, float]:
        if not self.theirs:
            return {}
        return {way: cost / min(self.theirs.values()) for way, cost in self.ours.items()}


def find_models(places: list[Path]) -> dict[str, Path]:
    """By name, smallest first. A `model.onnx`, as in the ONNX Model Zoo, takes its folder's."""
    files = [file for p in places for file in (sorted(p.rglob("*")) if p.is_dir() else [p])]
    models = [file.resolve() for file in files if file.suffix in (".onnx", ".tflite")]
    models.sort(key=lambda file: file.stat().st_size)
    return {file.parent.name if file.stem == "model" else file.stem: file for file in models}


def build(name: str, model: Path, profile: Profile, options: argparse.Namespace) -> Bundle:
    """Or finds the bundle that these sources built before. State is what `inspect` suggests."""
    settings = SETTINGS.get(name, {})
    key = content_key(source_digest(), sha256(model), repr(settings), repr(profile), options.free)
    path = options.keep / f"{name}-{profile.name}-{key}"
    if path.exists():
        return open_bundle(path)
    found, random = deploykit.inspect(model), np.random.default_rng(0)
    shapes, inputs = {}, {}
    for spec in found.inputs:
        least = [size if isinstance(size, int) else 1 for size in spec.shape]
        shape = shapes[spec.name] = settings.get("shapes", {}).get(spec.name, least)
        values = settings.get("values", {}).get(spec.name)
        if values is None:
            low, high = {"int8": (-128, 128), "uint8": (0, 256)}.get(spec.dtype, (0, 100))
            is_float = spec.dtype.startswith("float")
            values = random.uniform(-1, 1, shape) if is_float else random.integers(low, high, shape)
        if spec.name not in found.likely_state:
            inputs[spec.name] = np.full(shape, values, spec.dtype)
    deploykit.build(
        model,
        profile=options.profile,
        output=path,
        inputs=inputs,
        state=found.likely_state,
        shapes={} if options.free else shapes,
        max_shapes=(shapes if options.free else {}) | settings.get("max_shapes", {}),
    )
    return open_bundle(path)


def with_fixed_shapes(model: Path, inputs: Tensors, folder: Path) -> Path:
    """Tells the peers the sizes that deploykit is told, unless ONNX Runtime then refuses it."""
    if model.suffix != ".onnx":
        return model
    stored = onnx.load(model)
    for value in stored.graph.input:
        if value.name in inputs:
            sizes = inputs[value.name].shape
            for dim, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
                dim.dim_value = size
    onnx.save(stored, fixed := folder / "fixed.onnx")
    try:
        onnx_runtime(fixed, inputs, 1)()
    except Exception:  # Its errors have no base class.
        return model
    return fixed


@contextmanager
def noting(faults: list[str], who: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        faults.append(f"{who}: {' '.join(lines)[:300]}")


def timed(run: Run, runs: int) -> float:
    run()
    start = time.perf_counter()
    for _ in range(runs):
        run()
    return (time.perf_counter() - start) / runs


def with_descendants(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for each in lists for word in each.read_text().split()]
    return [pid, *(found for child in children for found in with_descendants(child))]


def without_waiting(timer: Timer, processes: list[int]) -> Timer:
    """On a busy machine no long run has a core throughout, and CPU time is the closer bound."""

    def cpu_seconds() -> float:
        # As clock_getcpuclockid makes it, which Python lacks.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in processes)

    def measure(runs: int) -> float:
        start = cpu_seconds()
        each = timer(runs)
        # Another process's clock lags until it stops running, which would hide the whole sample.
        time.sleep(SETTLING_SECONDS)
        return min(each, (cpu_seconds() - start) / (runs + 1))

    return measure


def race(timers: dict[str, Timer], seconds: float, threads: int) -> dict[str, float]:
    """Each side's best sample, of as many as fit in so many seconds for each."""
    if threads == 1:
        processes = with_descendants(os.getpid())
        timers = {name: without_waiting(timer, processes) for name, timer in timers.items()}
    best = {name: timer(1) for name, timer in timers.items()}
    turns, deadline = 0, time.monotonic() + seconds * len(timers)
    while turns < FEWEST_TURNS or time.monotonic() < deadline:
        for name, timer in timers.items():
            time.sleep(PAUSE_SECONDS if threads > 1 else 0)
            for _ in range(1 if threads == 1 else FEWEST_TURNS):
                best[name] = min(best[name], timer(math.ceil(SAMPLE_SECONDS / best[name])))
        turns += 1
    return best


def open_ways(
    row: Row, bundle: Bundle, case: Case, options: argparse.Namespace, stack: ExitStack
) -> dict[str, Timer]:
    """The timers of those that give the right outputs."""
    timers = {}
    for way in options.way or WAYS:
        with noting(row.faults, way):
            outputs, timer = stack.enter_context(WAYS[way](bundle, case.inputs, options.threads))
            if fault := fault_in_case(bundle, case, outputs):
                raise ValueError(fault)
            timers[way] = timer
    return timers


def measure(row: Row, model: Path, profile: Profile, options: argparse.Namespace) -> None:
    bundle = build(row.name, model, profile, options)
    case = recorded_suite(bundle).cases[0]
    inputs = {spec.name: case.inputs[spec.name] for spec in bundle.manifest.inputs}
    with ExitStack() as stack:
        if not options.free:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model = with_fixed_shapes(model, inputs, scratch)
        ours = open_ways(row, bundle, case, options, stack)
        if is_estimated(profile):
            row.ours = {way: timer(1) for way, timer in ours.items()}
            peer, meter = peer_on(profile)
            if model.suffix == ".tflite":
                with noting(row.refusals, "LiteRT"):
                    row.theirs["LiteRT"] = peer.litert(options.peers, model, meter)
            else:
                with noting(row.refusals, "ONNX Runtime"):
                    cycles = peer.onnx_runtime(options.peers, model, inputs, meter)
                    row.theirs["ONNX Runtime"] = cycles
            return
        theirs = {}
        for name, start in peers_for(model).items():
            with noting(row.refusals, name):
                run = start(model, inputs, options.threads)
                run()
                theirs[name] = functools.partial(timed, run)
        best = race(ours | theirs, options.seconds, options.threads)
        row.ours = {way: best[way] for way in ours}
        row.theirs = {name: best[name] for name in theirs}


def line(row: Row, ways: list[str], unit: float) -> str:
    def figure(cost: float) -> str:
        return f"{float(f'{cost / unit:.3g}'):,g}"

    missing = "FAILED" if row.faults else "not run"
    peers = sorted(row.theirs, key=row.theirs.__getitem__)
    cells = [f"`{row.name}`", ", ".join(f"{p} {figure(row.theirs[p])}" for p in peers) or "none"]
    for way in ways:
        cell = figure(row.ours[way]) if way in row.ours else missing
        cells.append(f"{cell} = {row.ratios[way]:.2f}" if way in row.ratios else cell)
    return f"| {' | '.join(cells)} |"


def report(rows: list[Row], ways: list[str], unit: float) -> None:
    print(f"| Model | Peers | {' | '.join(ways)} |\n{'|---' * (len(ways) + 2)}|")
    for row in sorted(rows, key=lambda row: -max(row.ratios.values(), default=math.inf)):
        print(line(row, ways, unit))
    means = []
    for way in ways:
        ratios = [row.ratios[way] for row in rows if way in row.ratios]
        mean = f"**{statistics.geometric_mean(ratios):.2f}**" if ratios else "none"
        means.append(f"{mean}, of {len(ratios)}")
    print(f"| Geometric mean | {len(rows)} models | {' | '.join(means)} |\n")
    for row in rows:
        for fault in (*row.faults, *row.refusals):
            print(f"- `{row.name}`, {fault}")
    if older := [f"`{row.name}`" for row in rows if row.sources != source_digest()]:
        print(f"- Measured with other sources than these: {', '.join(older)}")


def kept_row(file: Path, model: Path) -> Row | None:
    kept = json.loads(file.read_text()) if file.exists() else {}
    return Row(**kept["row"]) if kept.get("model") == sha256(model) else None


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", type=Path, nargs="+", help="folders of models, or models")
    parser.add_argument("--only", action="append", help="a name, which may have * in it")
    parser.add_argument("--way", action="append", choices=WAYS, help="by default, all")
    parser.add_argument("--profile", default="host")
    parser.add_argument("--peers", type=Path, help="for a board, from scripts/fetch-peers")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="of samples, for each side")
    parser.add_argument("--free", action="store_true", help="leave free sizes free, for all sides")
    parser.add_argument("--keep", type=Path, default=KEPT, help="a folder for bundles and rows")
    parser.add_argument("--again", action="store_true", help="measure rows that were kept, too")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then start no more rows")
    options = parser.parse_args()
    if is_estimated(load_profile(options.profile)) and (options.threads > 1 or not options.peers):
        parser.error("a board needs --peers, and is estimated on one thread")
    return options


def main() -> int:
    options = parse_options()
    profile, ways = load_profile(options.profile), options.way or list(WAYS)
    models = {
        name: model
        for name, model in find_models(options.places).items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.only or ["*"])
    }
    if not models:
        sys.exit("No .onnx or .tflite file matches.")
    unit = 1e6 if is_estimated(profile) else 1e-3
    deadline, rows, not_run = time.monotonic() + 60 * options.minutes, [], []
    options.keep.mkdir(parents=True, exist_ok=True)
    for name, model in models.items():
        key = content_key(repr(SETTINGS.get(name)), options.threads, options.free)
        file = options.keep / f"{name}-{profile.name}-{key}.json"
        row = None if options.again else kept_row(file, model)
        is_late = time.monotonic() >= deadline
        if row and (is_late or set(ways) <= set(row.ours)):
            rows.append(row)
        elif is_late:
            not_run.append(f"`{name}`")
        else:
            rows.append(row := Row(name, source_digest()))
            with noting(row.faults, "every way"):
                measure(row, model, profile, options)
            with replacing(file) as draft:
                draft.write_text(json.dumps({"model": sha256(model), "row": asdict(row)}))
            print(line(row, ways, unit), *row.faults, file=sys.stderr)
    units = "Millions of cycles" if is_estimated(profile) else "Milliseconds"
    print(f"{units} on `{profile.name}`, and deploykit's over the best peer's\n")
    report(rows, ways, unit)
    if not_run:
        print(f"- Not run: {', '.join(not_run)}")
    return int(any(row.faults for row in rows))


if __name__ == "__main__":
    sys.exit(main())
