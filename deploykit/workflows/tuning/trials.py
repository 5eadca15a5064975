"""Rounds of trials: candidates are drawn for the sites that matter most, built and measured."""

import functools
from collections.abc import Callable, Sequence

from deploykit.compiler.choices import EVERY_SITE
from deploykit.compiler.records import Records, SiteRecord, Trial
from deploykit.errors import DeviceError
from deploykit.support.files import sha256
from deploykit.support.processes import interrupts_deferred
from deploykit.workflows.tuning.builds import Build, Builder
from deploykit.workflows.tuning.contests import Rules, layer_ratio
from deploykit.workflows.tuning.farm import Farm
from deploykit.workflows.tuning.search import Search
from deploykit.workflows.tuning.tasks import Task

_TRIAL_SECONDS, _CONFIRMING_SECONDS = 0.12, 0.3
_CANDIDATES_A_DRAW = 4
# Less than this is not worth a record, and is mostly noise.
_LEAST_GAIN = 0.99
# So near the best, a candidate may yet win within the whole model.
_CLOSE = 1.02


class Trials:
    def __init__(
        self,
        tasks: Sequence[Task],
        records: Records,
        save: Callable[[], None],
        builder: Builder,
        farm: Farm,
        rules: Rules,
    ) -> None:
        self._tasks, self._records, self._save = list(tasks), records, save
        self._builder, self._farm, self._rules = builder, farm, rules
        self._searches: dict[Task, Search] = {}
        self._defaults: dict[Task, Build | Exception] = {}
        self._drawn: dict[Task, list[dict[str, int]]] = {task: [] for task in tasks}
        self._by_code: dict[tuple[Task, str], Trial] = {}
        self.made: list[Trial] = []

    def history(self, task: Task) -> list[Trial]:
        return self._records.sites.setdefault(task.key, SiteRecord()).trials

    def leaders(self, task: Task) -> list[Trial]:
        """Those that beat the default when they were measured again, best first."""
        confirmed = [t for t in self.history(task) if t.measurements > 1 and _cost(t) < _LEAST_GAIN]
        return sorted(confirmed, key=_cost)

    def winner(self, task: Task) -> Trial | None:
        return next(iter(self.leaders(task)), None)

    def run_round(self, size: int) -> bool:
        """False if there is nothing left to try."""
        batch: list[tuple[Task, Trial]] = []
        while len(batch) < size and self._tasks:
            task = max(
                self._tasks, key=lambda t: self._promise(t, sum(other is t for other, _ in batch))
            )
            if not self._drawn[task]:
                # An interrupt that is raised inside one of TVM's callbacks crashes the process.
                with interrupts_deferred():
                    if task not in self._searches:
                        self._searches[task] = Search(task, self.history(task))
                    fresh = self._searches[task].candidates(_CANDIDATES_A_DRAW)
                fresh = [c for c in self._borrowed(task)[:1] if c not in fresh] + fresh
                self._drawn[task] = [c for c in fresh if (task, Trial(choices=c)) not in batch]
            if self._drawn[task]:
                batch.append((task, Trial(choices=self._drawn[task].pop(0))))
            else:
                self._tasks.remove(task)
        if batch:
            self._try(batch)
        return bool(batch)

    def _borrowed(self, task: Task) -> list[dict[str, int]]:
        """What won at other sites and has not been tried at this one, best first."""
        tried = [{}, *(trial.choices for trial in self.history(task))]
        winners = sorted(filter(None, map(self.winner, self._drawn)), key=_cost)
        own = (
            task.in_effect({k: v for k, v in w.choices.items() if k in task.knobs}) for w in winners
        )
        return [choices for choices in own if choices not in tried]

    def _promise(self, task: Task, waiting: int) -> float:
        """A site's share of what is left of the model's cost, less the more it has been tried."""
        left = _cost(winner) if (winner := self.winner(task)) else 1
        return task.share * left / (len(self.history(task)) + waiting + 3)

    def _try(self, batch: list[tuple[Task, Trial]]) -> None:
        new = list({task: None for task, _ in batch if task not in self._defaults})
        wanted = [(task.model, {EVERY_SITE: trial.choices}) for task, trial in batch]
        built = self._builder.build_all([*wanted, *((task.model, {}) for task in new)])
        self._defaults |= dict(zip(new, built[len(batch) :], strict=True))
        entrants, twins = [], []
        for (task, trial), build in zip(batch, built, strict=False):
            if isinstance(default := self._defaults[task], Exception) or isinstance(
                build, Exception
            ):
                trial.error = _first_line(default if isinstance(default, Exception) else build)
                continue
            self._by_code.setdefault(
                (task, sha256(default.program.library)), Trial(choices={}, ratio=1)
            )
            same = self._by_code.setdefault((task, sha256(build.program.library)), trial)
            if same is trial:
                entrants.append((task, trial, default, build))
            else:
                twins.append((trial, same))
        self._measure(entrants, _TRIAL_SECONDS)
        leaders = [
            e for e in entrants if _cost(e[1]) < min(_LEAST_GAIN, _CLOSE * _cost(self.winner(e[0])))
        ]
        self._measure(leaders, _CONFIRMING_SECONDS, again=True)
        for trial, same in twins:
            trial.ratio, trial.error = same.ratio, same.error
        for task, trial in batch:
            self.history(task).append(trial)
            self.made.append(trial)
        self._save()
        for build in built[: len(batch)]:
            if isinstance(build, Build):
                build.delete()

    def _measure(
        self,
        entrants: Sequence[tuple[Task, Trial, Build, Build]],
        seconds: float,
        again: bool = False,
    ) -> None:
        """A second measurement replaces the first, which was chosen for being lucky."""
        works = [
            functools.partial(
                layer_ratio,
                default=default,
                candidate=build,
                inputs=task.inputs,
                rules=self._rules,
                seconds=seconds,
            )
            for task, _, default, build in entrants
        ]
        for (_, trial, _, _), result in zip(entrants, self._farm.run_all(works), strict=True):
            failed = isinstance(result, DeviceError)
            trial.ratio = None if isinstance(result, DeviceError) else result
            trial.error = _first_line(result) if failed else None
            trial.measurements += again


def _cost(trial: Trial | None) -> float:
    return trial.ratio if trial and trial.ratio else float("inf")


def _first_line(error: object) -> str:
    return str(error).partition("\n")[0][:300]
