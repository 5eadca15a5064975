"""One run of `tune`: profile the model, try candidates until the budget nears its end, choose."""

import functools
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from deploykit.compiler.target import Cpu
from deploykit.compiler.tuning.records import (
    Records,
    SiteRecord,
    new_records,
    read_records,
    write_records,
)
from deploykit.data.tensors import Tensors
from deploykit.device.selection import reached
from deploykit.errors import DeviceError, InputError
from deploykit.frontend.analysis import coarsest, is_quantized
from deploykit.frontend.preparation import Model
from deploykit.frontend.runner import ReferenceFailure
from deploykit.support import progress
from deploykit.support.files import sha256
from deploykit.support.processes import usable_cores
from deploykit.workflows.bundles.compilation import describe, prepared
from deploykit.workflows.bundles.subjects import Subject
from deploykit.workflows.results.tune import TunedLayer, TuneResult
from deploykit.workflows.shared.cases import Inputs, generated_cases, given_cases
from deploykit.workflows.tuning.builds import Build, Builder
from deploykit.workflows.tuning.farm import Farm
from deploykit.workflows.tuning.finals import ModelEvaluator, choose
from deploykit.workflows.tuning.measuring import Measurement, MeasureOptions, measure_models
from deploykit.workflows.tuning.tasks import Task, make_tasks
from deploykit.workflows.tuning.trials import Trials

_FINAL_SHARE, _MOST_FINAL_SECONDS = 0.05, 10.0
_MOST_FAILED_TRIALS = 24
# A longer wait for the device is a first build of the runtime or a queue, and is not charged.
_LONG_WAIT_SECONDS = 15


def run_campaign(
    path: Path,
    subject: Subject,
    inputs: Inputs | None,
    threads: int | None,
    start: float,
    budget: float,
) -> TuneResult:
    profile = subject.profile
    records_path = subject.compile_options.get("records")
    assert records_path is not None
    file = Path(records_path).absolute()
    earlier = read_records(file, profile) if file.exists() else None
    model, options = prepared(path, subject.compile_options)
    if "Schedule" in options.disabled_passes:
        raise InputError("without the pass Schedule there is nothing to tune")
    with ExitStack() as stack:
        device = stack.enter_context(reached(profile, subject.request, counted=True))
        opening = time.monotonic()
        # Trials in instructions cannot be ranked among trials in cycles, so those go on as begun.
        may_estimate = not (earlier and earlier.metric == "instructions")
        farm = stack.enter_context(closing(Farm(device, profile, threads, may_estimate)))
        if (waited := time.monotonic() - opening) > _LONG_WAIT_SECONDS:
            start += waited
        fresh = new_records(profile, farm.threads, farm.metric)
        records = _resumed(earlier, file, fresh)
        records.unfinished = True
        save = functools.partial(write_records, file, records)
        save()
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="deploykit-")))
        builder = Builder(profile, frozenset(options.disabled_passes), scratch)
        began = time.monotonic()
        with progress.step(f"Profiling {path.name} with the default schedules"):
            (default,) = builder.build_all([(model, {})])
            if isinstance(default, Exception):
                raise default
            # It is loaded again and again, so a device that can keep its weights should.
            kept = replace(default.program, params_hash=sha256(default.program.params))
            default = replace(default, program=kept)
            build_seconds = time.monotonic() - began
            manifest = describe(model, default.description, profile, options)
            if inputs is None:
                case = generated_cases(manifest, None, 1)[0]
            else:
                case = given_cases(inputs, manifest)[0]
            (first,) = farm.run(
                functools.partial(measure_models, builds=[default], inputs=case.inputs, seconds=0.3)
            )
            measure_seconds = time.monotonic() - began - build_seconds
            tasks = _tasks(model, default, first, case.inputs)
        if farm.counting:
            # QEMU shows what a prefetch costs and not what it saves, so it would always lose.
            tasks = [task.without("prefetch") for task in tasks]
        precision = coarsest("float64", *manifest.precisions.values())
        measuring = MeasureOptions(precision, is_quantized(model.graph), Cpu.of(profile).l2_bytes)
        final_seconds = min(_FINAL_SHARE * budget, _MOST_FINAL_SECONDS)
        evaluator = ModelEvaluator(
            model, case.inputs, default, builder, farm, measuring, final_seconds
        )
        # The search stops in time for so many whole builds to be made and measured.
        timing_seconds = 0 if farm.counting else final_seconds
        seconds_each = 1.1 * build_seconds + measure_seconds + max(measure_seconds, timing_seconds)
        # Only a count of instructions is the same for a layer alone and among its neighbours.
        thorough = 20 * seconds_each < budget and farm.metric != "instructions"
        whole_builds = 2 if records.chosen else 1
        if thorough:
            whole_builds = 3
        trials = Trials(tasks, records, save, builder, farm, measuring)
        _search(trials, farm, deadline=start + 0.98 * budget - whole_builds * seconds_each)
        with progress.step("Measuring the whole model"):
            best = choose(evaluator, tasks, trials, records, thorough)
        cost, ratio = (best.default_cost, best.ratio) if best else (first.cost, 1)
        records.unfinished = False
        save()
    elapsed = time.monotonic() - start
    scale = 1 if farm.counting else 1000
    return TuneResult(
        profile=profile.name,
        device=device.name,
        emulated=farm.emulated,
        records=file,
        threads=farm.threads,
        unit="ms" if farm.metric == "seconds" else farm.metric,
        default=scale * cost,
        tuned=scale * cost * ratio,
        trials=len(trials.made),
        failed_trials=sum(trial.ratio is None for trial in trials.made),
        devices=farm.most_at_once,
        seconds=elapsed,
        layers=tuple(_layer(task, records) for task in tasks),
        notes=(*_notes(farm, elapsed > 1.1 * budget), *evaluator.notes),
    )


def _resumed(earlier: Records | None, file: Path, fresh: Records) -> Records:
    if earlier and (earlier.threads, earlier.metric) != (fresh.threads, fresh.metric):
        raise InputError(
            f"{file}: its trials were measured in {earlier.metric} on {earlier.threads} thread(s), "
            f"and this run's would be in {fresh.metric} on {fresh.threads}",
            "Give the same --threads and kind of device, or another file.",
        )
    return fresh.model_copy(update={"sites": earlier.sites}) if earlier else fresh


def _tasks(model: Model, default: Build, measured: Measurement, inputs: Tensors) -> list[Task]:
    try:
        tasks = make_tasks(model, default.description, measured.by_kernel, inputs)
    except ReferenceFailure as failure:
        raise InputError(
            f"{model.path}: no reference can compute its layers' inputs: {failure}",
            "Real inputs may help: use --inputs.",
        ) from failure
    if not tasks:
        raise InputError(f"{model.path}: it has no convolution, matmul or pooling to tune")
    return tasks


def _search(trials: Trials, farm: Farm, deadline: float) -> None:
    """Runs rounds of trials until the deadline nears: at least one, however small the budget."""
    last = time.monotonic()
    usual_round_seconds = 0.0
    # Progress is in tenths of a second.
    with progress.step("Trying candidates", max(1, int(10 * (deadline - last)))) as advance:
        while trials.run_round(_round_size(farm, deadline - last)):
            now = time.monotonic()
            advance(int(10 * now) - int(10 * last))
            round_seconds = now - last
            usual_round_seconds = (round_seconds + (usual_round_seconds or round_seconds)) / 2
            last = now
            out_of_time = now + 0.7 * usual_round_seconds > deadline
            all_failed = all(trial.error for trial in trials.made)
            if out_of_time or (all_failed and len(trials.made) >= _MOST_FAILED_TRIALS):
                break
    if trials.made and all(trial.error for trial in trials.made):
        cause, count = Counter(trial.error for trial in trials.made).most_common(1)[0]
        raise DeviceError(f"all {len(trials.made)} trials failed, {count} of them thus: {cause}")


def _round_size(farm: Farm, seconds_left: float) -> int:
    """Enough trials to keep every core and device busy, and twice that while there is time."""
    size = max(usable_cores(), len(farm))
    return 2 * size if seconds_left > 30 else size


def _layer(task: Task, records: Records) -> TunedLayer:
    site = records.sites.get(task.key) or SiteRecord()
    ratio = next((trial.ratio for trial in site.trials if trial.choices == site.choices), None)
    return TunedLayer(task.key, task.nodes, task.share, len(site.trials), site.choices, ratio)


def _notes(farm: Farm, overran: bool) -> list[str]:
    notes = []
    if farm.metric == "cycles":
        notes.append("The device is emulated, so this optimised estimated cycles on one thread.")
    elif farm.counting:
        notes.append(
            "The device is emulated, so this optimised the instruction count on one thread, not "
            "time."
        )
    elif farm.emulated:
        notes.append(
            "The device is emulated and QEMU cannot count instructions, so this optimised QEMU's "
            "time, which says little about hardware."
        )
    if farm.lost_sessions:
        notes.append(
            f"{farm.lost_sessions} session(s) ended midway, and their trials were measured again."
        )
    if overran:
        notes.append("The budget was too small to build and measure the model twice.")
    return notes
