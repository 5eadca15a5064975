"""Decides between whole builds of the model, since only those show what a choice is worth."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from deploykit.compiler.records import (
    Records,
)
from deploykit.model.preparation import Model
from deploykit.model.tensors import Tensors
from deploykit.workflows.tuning.builds import Build, Builder, ChoicesBySite
from deploykit.workflows.tuning.contests import Rules, Standing, standings, worst_severity
from deploykit.workflows.tuning.farm import Farm
from deploykit.workflows.tuning.tasks import Task, cost_by_site
from deploykit.workflows.tuning.trials import Trials

# A timed build must beat the default in this share of their turns.
_LEAST_WINS = 0.65
_PLACES = 3


@dataclass(frozen=True)
class Arena:
    """Where whole builds of the model meet the default."""

    model: Model
    inputs: Tensors
    default: Build
    builder: Builder
    farm: Farm
    rules: Rules
    seconds: float
    notes: list[str] = field(default_factory=list)

    def contest(
        self, entries: Sequence[ChoicesBySite]
    ) -> tuple[Standing, list[tuple[ChoicesBySite, Build, Standing]]]:
        """The default's standing, and those of the entries that compile and compute the same."""
        built = self.builder.build_all([(self.model, entry) for entry in entries])
        pairs = [
            (entry, b) for entry, b in zip(entries, built, strict=True) if isinstance(b, Build)
        ]
        builds = [self.default, *(build for _, build in pairs)]
        first, *others = self.farm.run(
            functools.partial(standings, builds=builds, inputs=self.inputs, seconds=self.seconds)
        )
        sound = [
            (*pair, standing)
            for pair, standing in zip(pairs, others, strict=True)
            # Last bits grow through a quantized model, whose layers were each checked alone.
            if self.rules.may_flip
            or worst_severity(standing.outputs, first.outputs, self.rules) <= 1
        ]
        if len(sound) < len(entries):
            self.notes.append(
                "A whole build did not compile or gave other values, and was dropped."
            )
        return first, sound


def choose(
    arena: Arena,
    tasks: Sequence[Task],
    trials: Trials,
    records: Records,
    thorough: bool,
    profiled: float,
) -> tuple[float, float]:
    """Keeps the fastest whole build's choices. Gives the default's cost, and that one's ratio."""
    earlier = {task.key: chosen for task in tasks if (chosen := records.chosen.get(task.key))}
    leaders = {task.key: found for task in tasks if (found := trials.leaders(task))}
    if not leaders and not earlier:
        return profiled, 1
    teams = [
        earlier | {key: found[place % len(found)].choices for key, found in leaders.items()}
        for place in range(_PLACES if thorough else 1)
    ]
    teams += [earlier] * bool(earlier)
    first, entries = arena.contest([team for i, team in enumerate(teams) if team not in teams[:i]])
    if thorough and entries:
        # Alone, a layer does not share the caches with its neighbours. So each site gets the
        # choice that was fastest within the whole model.
        sides = [({}, arena.default, first), *entries]
        costs = [
            (team, cost_by_site(build.description, standing.by_kernel))
            for team, build, standing in sides
        ]
        picks = {t.key: min(costs, key=lambda side: side[1][t.key])[0].get(t.key) for t in tasks}
        mixed = {key: chosen for key, chosen in picks.items() if chosen}
        entries += arena.contest([mixed])[1] if mixed and mixed not in teams else []
    ranked = sorted(
        (e for e in entries if e[2].ratio < 1 and e[2].wins >= _LEAST_WINS),
        key=lambda e: e[2].ratio,
    )
    for task in tasks:
        if task.key in records.sites:
            records.sites[task.key].choices = dict(ranked[0][0].get(task.key, {})) if ranked else {}
    return first.cost, ranked[0][2].ratio if ranked else 1
