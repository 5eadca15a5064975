"""Decides between whole builds of the model, since only those show what a choice is worth."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from deploykit.compiler.records import Records
from deploykit.model.preparation import Model
from deploykit.model.tensors import Tensors
from deploykit.workflows.tuning.builds import Build, Builder, ChoicesBySite
from deploykit.workflows.tuning.contests import Rules, standings, worst_severity
from deploykit.workflows.tuning.farm import Farm
from deploykit.workflows.tuning.tasks import Task, cost_by_site
from deploykit.workflows.tuning.trials import Trials

# A timed build must beat the default in this share of their turns.
_LEAST_WINS = 0.65
_PLACES = 3


@dataclass(frozen=True)
class Entry:
    choices: ChoicesBySite
    default_cost: float
    ratio: float
    wins: float
    ratio_by_site: dict[str, float]


@dataclass(frozen=True)
class Arena:
    """Whole builds meet the default one at a time, so a device holds two copies of the weights."""

    model: Model
    inputs: Tensors
    default: Build
    builder: Builder
    farm: Farm
    rules: Rules
    seconds: float
    notes: list[str] = field(default_factory=list)

    def contest(self, teams: Sequence[ChoicesBySite]) -> list[Entry]:
        """For those that compile, and compute what the default does."""
        built = self.builder.build_all([(self.model, team) for team in teams])
        entries = [
            self._entry(team, build, self.seconds / len(teams))
            for team, build in zip(teams, built, strict=True)
            if isinstance(build, Build)
        ]
        if len(sound := list(filter(None, entries))) < len(teams):
            self.notes.append(
                "A whole build did not compile or gave other values, and was dropped."
            )
        return sound

    def _entry(self, team: ChoicesBySite, build: Build, seconds: float) -> Entry | None:
        first, own = self.farm.run(
            functools.partial(
                standings, builds=[self.default, build], inputs=self.inputs, seconds=seconds
            )
        )
        # Last bits grow through a quantized model, whose layers were each checked alone.
        if not self.rules.may_flip and worst_severity(own.outputs, first.outputs, self.rules) > 1:
            return None
        before = cost_by_site(self.default.description, first.by_kernel)
        after = cost_by_site(build.description, own.by_kernel)
        # A stock server cannot measure kernels, so there only the whole counts.
        by_site = {
            key: after[key] / cost if own.is_traced else own.ratio
            for key, cost in before.items()
            if cost
        }
        return Entry(team, first.cost, own.ratio, own.wins, by_site)


def choose(
    arena: Arena, tasks: Sequence[Task], trials: Trials, records: Records, thorough: bool
) -> Entry | None:
    """Puts the fastest whole build's choices in the records. None if that is the default."""
    earlier = {task.key: chosen for task in tasks if (chosen := records.chosen.get(task.key))}
    leaders = {task.key: found for task in tasks if (found := trials.leaders(task))}
    teams = [
        earlier | {key: found[place % len(found)].choices for key, found in leaders.items()}
        for place in range(_PLACES if thorough else 1)
    ]
    teams = [team for i, team in enumerate([*teams, earlier]) if team and team not in teams[:i]]
    entries = arena.contest(teams)
    if thorough and entries and (mixed := _best_of_each(entries, tasks)) and mixed not in teams:
        entries += arena.contest([mixed])
    faster = (entry for entry in entries if entry.ratio < 1 and entry.wins >= _LEAST_WINS)
    best = min(faster, key=lambda entry: entry.ratio, default=None)
    for task in tasks:
        if task.key in records.sites:
            records.sites[task.key].choices = dict(best.choices.get(task.key, {})) if best else {}
    return best


def _best_of_each(entries: Sequence[Entry], tasks: Sequence[Task]) -> ChoicesBySite:
    """Alone, a layer does not share the caches with its neighbours, so it may rank otherwise."""
    mixed = {}
    for key in (task.key for task in tasks):
        options = [
            (e.ratio_by_site.get(key, 1), e.choices[key]) for e in entries if key in e.choices
        ]
        ratio, choices = min(options, key=lambda option: option[0], default=(1, {}))
        if ratio < 1:
            mixed[key] = choices
    return mixed
