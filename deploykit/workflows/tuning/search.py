"""Model-based search over the parameters of one site's schedule, as in AutoTVM.

The first trials change one parameter at a time. Then boosted trees learn costs from the trials so
far, and rank random choices and mutants of the best.
"""

import random
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
import xgboost

from deploykit.compiler.tuning.choices import VALUES
from deploykit.compiler.tuning.records import Trial
from deploykit.workflows.tuning.tasks import Task

Chosen = dict[str, int]
# With several parameters, a sample then differs from the default in two or three.
_DEFAULT_SHARE = 0.55
_SAMPLES = 64
_PARENTS = 4
_FAILED_RATIO = 3.0
_LEAST_TO_LEARN_FROM = 8


def candidates(task: Task, trials: Sequence[Trial], count: int) -> list[Chosen]:
    """Up to so many choices that have not been tried. Empty once it finds no more."""
    generator = random.Random(zlib.crc32(task.key.encode()) + len(trials))
    known = sorted([Trial(choices={}, ratio=1), *trials], key=_cost)
    if len(trials) < _LEAST_TO_LEARN_FROM and (steps := _one_step_each(task, known, generator)):
        return steps[:count]
    pool = [_sample(task, generator) for _ in range(_SAMPLES)]
    for parent in known[:_PARENTS]:
        pool += [mutant for knob in task.knobs for mutant in _mutants(parent, knob)]
    fresh = _untried(task, pool, known)
    if not fresh:
        return []
    costs = _predicted_costs(task, known, fresh)
    ranked = [fresh[index] for index in np.argsort(costs, kind="stable")]
    if len(ranked) > count > 2:
        # The last is a random one, so that the model learns something new.
        return [*ranked[: count - 1], generator.choice(ranked[count - 1 :])]
    return ranked[:count]


def _one_step_each(task: Task, known: Sequence[Trial], generator: random.Random) -> list[Chosen]:
    """A mutant of the best trial for each parameter, the least tried parameters first."""
    tries = Counter(knob for trial in known for knob in trial.choices)
    steps = []
    for knob in sorted(task.knobs, key=lambda knob: tries[knob]):
        if mutants := _untried(task, _mutants(known[0], knob), known):
            steps.append(generator.choice(mutants))
    return steps


def _mutants(parent: Trial, knob: str) -> list[Chosen]:
    return [{**parent.choices, knob: value} for value in VALUES[knob]]


def _sample(task: Task, generator: random.Random) -> Chosen:
    changed = [knob for knob in task.knobs if generator.random() > _DEFAULT_SHARE]
    return {knob: generator.choice(VALUES[knob][1:]) for knob in changed}


def _untried(task: Task, pool: list[Chosen], known: Sequence[Trial]) -> list[Chosen]:
    seen = {frozenset(trial.choices.items()) for trial in known}
    fresh = []
    for drawn in pool:
        choices = task.in_effect({knob: drawn[knob] for knob in task.knobs if drawn.get(knob)})
        if (key := frozenset(choices.items())) not in seen:
            seen.add(key)
            fresh.append(choices)
    return fresh


def _predicted_costs(task: Task, known: Sequence[Trial], fresh: Sequence[Chosen]) -> list[float]:
    features = np.array([_features(task, trial.choices) for trial in known])
    data = xgboost.DMatrix(features, np.log([_cost(trial) for trial in known]), nthread=1)
    model = xgboost.train({"max_depth": 4, "eta": 0.25, "nthread": 1, "base_score": 0}, data, 30)
    return list(model.inplace_predict(np.array([_features(task, choices) for choices in fresh])))


def _features(task: Task, choices: Chosen) -> list[int]:
    tile_size = choices.get("height", 0) * choices.get("vectors", 0)
    return [*(choices.get(knob, 0) for knob in task.knobs), tile_size]


def _cost(trial: Trial) -> float:
    return min(trial.ratio or _FAILED_RATIO, _FAILED_RATIO)
