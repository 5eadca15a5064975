"""Rounds of trials: candidates are drawn for the sites that matter most, built and measured."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deploykit.compiler.tuning.choices import EVERY_SITE
from deploykit.compiler.tuning.records import Records, SiteRecord, Trial
from deploykit.errors import DeviceError
from deploykit.support.files import sha256
from deploykit.workflows.tuning.builds import Build, Builder
from deploykit.workflows.tuning.farm import Farm
from deploykit.workflows.tuning.measuring import MeasureOptions, layer_ratio
from deploykit.workflows.tuning.search import candidates
from deploykit.workflows.tuning.tasks import Task

_TRIAL_SECONDS, _CONFIRMING_SECONDS = 0.12, 0.3
_CANDIDATES_A_DRAW = 4
# Less than this is not worth a record, and is mostly noise.
_LEAST_GAIN = 0.99
# So near the best, a candidate may yet win within the whole model.
_CLOSE = 1.02

_Batch = list[tuple[Task, Trial]]


@dataclass(frozen=True)
class _BuiltTrial:
    task: Task
    trial: Trial
    default: Build
    build: Build


class Trials:
    def __init__(
        self,
        tasks: Sequence[Task],
        records: Records,
        save: Callable[[], None],
        builder: Builder,
        farm: Farm,
        options: MeasureOptions,
    ) -> None:
        self._all_tasks = tasks
        self._open_tasks = list(tasks)
        """Those that may still have something to try."""
        self._records = records
        self._save = save
        self._builder = builder
        self._farm = farm
        self._options = options
        self._defaults: dict[Task, Build | Exception] = {}
        self._drawn: dict[Task, list[dict[str, int]]] = {task: [] for task in tasks}
        self._by_code: dict[tuple[Task, str], Trial] = {}
        self.made: list[Trial] = []

    def history(self, task: Task) -> list[Trial]:
        return self._records.sites.setdefault(task.key, SiteRecord()).trials

    def confirmed_gains(self, task: Task) -> list[Trial]:
        """The trials that beat the default when they were measured again, best first."""
        confirmed = [t for t in self.history(task) if t.measurements > 1 and _cost(t) < _LEAST_GAIN]
        return sorted(confirmed, key=_cost)

    def best(self, task: Task) -> Trial | None:
        return next(iter(self.confirmed_gains(task)), None)

    def run_round(self, size: int) -> bool:
        """Builds and measures up to so many trials. False if there was nothing left to try."""
        batch: _Batch = []
        while len(batch) < size and self._open_tasks:
            task = max(self._open_tasks, key=lambda task: self._priority(task, batch))
            if not self._drawn[task]:
                drawn = self._draw(task)
                self._drawn[task] = [c for c in drawn if (task, Trial(choices=c)) not in batch]
            if self._drawn[task]:
                batch.append((task, Trial(choices=self._drawn[task].pop(0))))
            else:
                self._open_tasks.remove(task)
        if batch:
            self._run_batch(batch)
        return bool(batch)

    def _draw(self, task: Task) -> list[dict[str, int]]:
        """The next choices to try: what won at another site, and then the search's own."""
        searched = candidates(task, self.history(task), _CANDIDATES_A_DRAW)
        transferred = self._best_from_other_sites(task)
        if transferred is not None and transferred not in searched:
            return [transferred, *searched]
        return searched

    def _best_from_other_sites(self, task: Task) -> dict[str, int] | None:
        """The best choices that won elsewhere and have not been tried at this site."""
        tried = [{}, *(trial.choices for trial in self.history(task))]
        winners = [trial for other in self._all_tasks if (trial := self.best(other))]
        for winner in sorted(winners, key=_cost):
            own = {knob: value for knob, value in winner.choices.items() if knob in task.knobs}
            choices = task.in_effect(own)
            if choices not in tried:
                return choices
        return None

    def _priority(self, task: Task, batch: _Batch) -> float:
        """A site's share of what is left of the model's cost, less the more it has been tried."""
        best = self.best(task)
        remaining_share = task.share * (_cost(best) if best else 1)
        tries = len(self.history(task)) + sum(other is task for other, _ in batch)
        return remaining_share / (tries + 3)

    def _run_batch(self, batch: _Batch) -> None:
        builds = self._build(batch)
        distinct = []
        duplicates = []
        for (task, trial), build in zip(batch, builds, strict=True):
            default = self._defaults[task]
            if isinstance(default, Exception):
                trial.error = _first_line(default)
            elif isinstance(build, Exception):
                trial.error = _first_line(build)
            else:
                built = _BuiltTrial(task, trial, default, build)
                original = self._first_with_same_code(built)
                if original is trial:
                    distinct.append(built)
                else:
                    duplicates.append((trial, original))
        self._measure(distinct, _TRIAL_SECONDS)
        # A second measurement replaces the first, which was chosen for being lucky.
        promising = [built for built in distinct if self._is_promising(built)]
        self._measure(promising, _CONFIRMING_SECONDS)
        for built in promising:
            built.trial.measurements += 1
        for trial, original in duplicates:
            trial.ratio = original.ratio
            trial.error = original.error
        for task, trial in batch:
            self.history(task).append(trial)
            self.made.append(trial)
        self._save()
        for build in builds:
            if isinstance(build, Build):
                build.delete()

    def _build(self, batch: _Batch) -> list[Build | Exception]:
        """Builds each trial, and beside them the default of any task that has none yet."""
        new_tasks = list(dict.fromkeys(task for task, _ in batch if task not in self._defaults))
        wanted = [(task.model, {EVERY_SITE: trial.choices}) for task, trial in batch]
        builds = self._builder.build_all([*wanted, *((task.model, {}) for task in new_tasks)])
        self._defaults.update(zip(new_tasks, builds[len(batch) :], strict=True))
        return builds[: len(batch)]

    def _first_with_same_code(self, built: _BuiltTrial) -> Trial:
        """Different choices often compile to one library, which need be measured only once."""
        default_key = (built.task, sha256(built.default.program.library))
        self._by_code.setdefault(default_key, Trial(choices={}, ratio=1))
        key = (built.task, sha256(built.build.program.library))
        return self._by_code.setdefault(key, built.trial)

    def _is_promising(self, built: _BuiltTrial) -> bool:
        return _cost(built.trial) < min(_LEAST_GAIN, _CLOSE * _cost(self.best(built.task)))

    def _measure(self, built_trials: Sequence[_BuiltTrial], seconds: float) -> None:
        """Sets each trial's ratio, or its error."""
        jobs = [
            functools.partial(
                layer_ratio,
                default=built.default,
                candidate=built.build,
                inputs=built.task.inputs,
                options=self._options,
                seconds=seconds,
            )
            for built in built_trials
        ]
        for built, result in zip(built_trials, self._farm.run_all(jobs), strict=True):
            if isinstance(result, DeviceError):
                built.trial.ratio = None
                built.trial.error = _first_line(result)
            else:
                built.trial.ratio = result
                built.trial.error = None


def _cost(trial: Trial | None) -> float:
    return trial.ratio if trial and trial.ratio else float("inf")


def _first_line(error: object) -> str:
    return str(error).partition("\n")[0][:300]
