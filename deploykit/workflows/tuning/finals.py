"""Decides between whole builds of the model, since only those show what a choice is worth."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from deploykit.compiler.tuning.records import Records
from deploykit.data.tensors import Tensors
from deploykit.frontend.preparation import Model
from deploykit.workflows.tuning.builds import Build, Builder, ChoicesBySite
from deploykit.workflows.tuning.farm import Farm
from deploykit.workflows.tuning.measuring import MeasureOptions, measure_models, worst_severity
from deploykit.workflows.tuning.tasks import Task, cost_by_site
from deploykit.workflows.tuning.trials import Trials

# A timed build must beat the default in this share of their turns.
_LEAST_WIN_RATE = 0.65
# A thorough choice tries each site's best trial, its second, and so on.
_THOROUGH_RANKS = 3


@dataclass(frozen=True)
class Candidate:
    """Choices for the whole model, and how their build did against the default."""

    choices: ChoicesBySite
    default_cost: float
    ratio: float
    win_rate: float
    ratio_by_site: dict[str, float]


@dataclass(frozen=True)
class ModelEvaluator:
    """Measures whole builds beside the default, one at a time: a device holds only two."""

    model: Model
    inputs: Tensors
    default: Build
    builder: Builder
    farm: Farm
    options: MeasureOptions
    seconds: float
    notes: list[str] = field(default_factory=list)

    def evaluate(self, configurations: Sequence[ChoicesBySite]) -> list[Candidate]:
        """Builds and measures each. One that fails to compile, or is wrong, is left out."""
        builds = self.builder.build_all([(self.model, choices) for choices in configurations])
        candidates = []
        for choices, build in zip(configurations, builds, strict=True):
            if not isinstance(build, Build):
                continue
            if candidate := self._measure(choices, build, self.seconds / len(configurations)):
                candidates.append(candidate)
        if len(candidates) < len(configurations):
            self.notes.append(
                "A whole build did not compile or gave other values, and was dropped."
            )
        return candidates

    def _measure(self, choices: ChoicesBySite, build: Build, seconds: float) -> Candidate | None:
        default, tuned = self.farm.run(
            functools.partial(
                measure_models, builds=[self.default, build], inputs=self.inputs, seconds=seconds
            )
        )
        # Last bits grow through a quantized model, whose layers were each checked alone.
        must_agree = not self.options.is_quantized
        if must_agree and worst_severity(tuned.outputs, default.outputs, self.options) > 1:
            return None
        before = cost_by_site(self.default.description, default.by_kernel)
        after = cost_by_site(build.description, tuned.by_kernel)
        # A stock server cannot measure kernels, so there only the whole counts.
        by_site = {
            key: after[key] / cost if tuned.is_traced else tuned.ratio
            for key, cost in before.items()
            if cost
        }
        return Candidate(choices, default.cost, tuned.ratio, tuned.win_rate, by_site)


def choose(
    evaluator: ModelEvaluator,
    tasks: Sequence[Task],
    trials: Trials,
    records: Records,
    thorough: bool,
) -> Candidate | None:
    """Puts the fastest whole build's choices in the records. None if that is the default."""
    configurations = _configurations(tasks, trials, records, _THOROUGH_RANKS if thorough else 1)
    candidates = evaluator.evaluate(configurations)
    if thorough:
        mixed = _best_of_each(candidates, tasks)
        if mixed and mixed not in configurations:
            candidates += evaluator.evaluate([mixed])
    faster = [c for c in candidates if c.ratio < 1 and c.win_rate >= _LEAST_WIN_RATE]
    best = min(faster, key=lambda candidate: candidate.ratio, default=None)
    for task in tasks:
        if task.key in records.sites:
            records.sites[task.key].choices = dict(best.choices.get(task.key, {})) if best else {}
    return best


def _configurations(
    tasks: Sequence[Task], trials: Trials, records: Records, ranks: int
) -> list[ChoicesBySite]:
    """Every site at its best trial, then at its second, and so on; last, an earlier run's pick."""
    earlier = {task.key: records.chosen[task.key] for task in tasks if task.key in records.chosen}
    wanted = []
    for rank in range(ranks):
        choices = dict(earlier)
        for task in tasks:
            if gains := trials.confirmed_gains(task):
                choices[task.key] = gains[rank % len(gains)].choices
        wanted.append(choices)
    distinct: list[ChoicesBySite] = []
    for choices in (*wanted, earlier):
        if choices and choices not in distinct:
            distinct.append(choices)
    return distinct


def _best_of_each(candidates: Sequence[Candidate], tasks: Sequence[Task]) -> ChoicesBySite:
    """For each site, the choices that did best within a whole model.

    Alone, a layer does not share the caches with its neighbours, so it may rank otherwise.
    """
    mixed = {}
    for task in tasks:
        best_ratio = 1.0
        for candidate in candidates:
            ratio = candidate.ratio_by_site.get(task.key, 1)
            if task.key in candidate.choices and ratio < best_ratio:
                best_ratio = ratio
                mixed[task.key] = candidate.choices[task.key]
    return mixed
