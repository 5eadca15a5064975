"""Pursues a branch or an activation that no trial has reached.

It follows the comparisons that decide it, first with the constants that they compare with, and
then by bisection.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from deploykit.data.generation import candidate_inputs
from deploykit.reference.coverage.changes import InputSpace, Knob
from deploykit.reference.coverage.corpus import Corpus, Trial
from deploykit.reference.coverage.dependence import BRANCHES, GATES, Test, merged, negated
from deploykit.reference.coverage.tracing import Goal

_PROBES = tuple(sign * 4.0**power for power in range(11) for sign in (1, -1))
_BISECTIONS = 30
_RANDOM_TRIALS = 24


class Pursuit:
    def __init__(self, corpus: Corpus, space: InputSpace) -> None:
        self._corpus = corpus
        self._space = space

    def pursue_all(self, activations: bool) -> None:
        """Reaching a branch can reveal others inside it, so the list grows as it is worked."""
        pursued = set[Goal]()
        while True:
            goals = self._corpus.missed()
            if not self._corpus.usable:
                # The model may fail in the branch that the seeds take, before its If has ended.
                failed = self._corpus.seeds[0].trace.hits
                goals += [goal for goal in failed if goal[1] in ("true", "false")]
            goals = [g for g in goals if g not in pursued and (activations or g[1] != "responsive")]
            if not goals:
                return
            pursued.add(goals[0])
            # One hopeless goal must leave trials for the others.
            reserved = self._corpus.trials_left - self._corpus.trials_left // min(len(goals) + 1, 4)
            self._corpus.trials_left -= reserved
            self._pursue(goals[0])
            self._corpus.trials_left += reserved

    def _pursue(self, goal: Goal) -> None:
        step, outcome = goal
        operands = self._corpus.tracer.dependences.operands[step]
        base = self._base_for(goal)
        if step.op_type in (*BRANCHES, *GATES):
            cause = operands[0] if step.op_type in BRANCHES else merged(operands)
            tests = negated(cause.tests) if outcome == "false" else cause.tests
        else:
            cause = merged(operands)
            tests = ((step, outcome != "false"),)
        for test in tests:
            base = self._satisfy(goal, test, tests, base)
        if outcome != "responsive":
            self._try_switches(goal, base, self._space.knobs(cause), tests)
        self._mend(goal)

    def _base_for(self, goal: Goal) -> Trial:
        """A trial in which the goal's node ran, if possible one in which its result mattered."""
        step = goal[0]
        trials = [
            trial
            for trial in (*self._corpus.usable, *self._corpus.kept)
            if goal in trial.trace.hits
        ]
        for trial in trials:
            if any(c.any() for (other, _), c in trial.trace.hits.items() if other is step):
                return trial
        return trials[0]

    def _satisfy(self, goal: Goal, test: Test, tests: Sequence[Test], base: Trial) -> Trial:
        """Changes one input of `base` for the sake of `test`. Returns what satisfies most tests."""
        best = base
        if _score(base, [test]) == 1 or test[0] not in base.trace.margins:
            return best
        knobs = self._space.knobs(merged(self._corpus.tracer.dependences.operands[test[0]]))
        attempts = [self._near_thresholds(base, knob, test) for knob in knobs]
        attempts += [self._bisected(base, knob, test, goal) for knob in knobs]
        for trials in attempts:
            if self._corpus.is_reached(goal) or _score(best, [test]) == 1:
                break
            best = max([best, *trials], key=lambda trial: _score(trial, tests))
        return best

    def _near_thresholds(self, base: Trial, knob: Knob, test: Test) -> Iterator[Trial]:
        for number in _near(base.trace.margins[test[0]].thresholds):
            if trial := self._corpus.attempt(self._space.turned(base.candidate, knob, number)):
                yield trial

    def _bisected(self, base: Trial, knob: Knob, test: Test, goal: Goal) -> Iterator[Trial]:
        """Turns the knob ever further until the test's offset changes sign, and then closes in."""
        ends: dict[bool, float] = {}
        probes = iter(_PROBES)
        for _ in range(len(_PROBES) + _BISECTIONS):
            number = _between(*ends.values()) if len(ends) == 2 else next(probes, None)
            if number is None:
                return
            trial = self._corpus.attempt(self._space.turned(base.candidate, knob, number))
            if trial and test[0] in trial.trace.margins:
                yield trial
                if self._corpus.is_reached(goal) or _score(trial, [test]) == 1:
                    return
                ends[trial.trace.margins[test[0]].offset > 0] = number
            elif len(ends) == 2:
                return

    def _try_switches(
        self, goal: Goal, base: Trial, knobs: Sequence[Knob], tests: Sequence[Test]
    ) -> None:
        """Sets one input at a time to 0 and to 1, and then several at random."""
        switches = [knob for knob in knobs if knob.kind in ("fill", "size")]
        margins = [base.trace.margins[step] for step, _ in tests if step in base.trace.margins]
        numbers = _near([value for margin in margins for value in margin.thresholds])
        random = np.random.default_rng(0)
        settings = [[(knob, number)] for knob in switches for number in (0.0, 1.0)]
        for _ in range(_RANDOM_TRIALS if len(switches) > 1 else 0):
            choices = numbers if numbers and random.integers(2) else [0.0, 1.0]
            settings.append([(knob, float(random.choice(choices))) for knob in switches])
        for setting in [[(knob, 1.0) for knob in switches], *settings]:
            if self._corpus.is_reached(goal):
                return
            candidate = base.candidate
            for knob, number in setting:
                candidate = self._space.turned(candidate, knob, number) or candidate
            self._corpus.attempt(candidate)

    def _mend(self, goal: Goal) -> None:
        """If the goal is reached only with NaN, tries tamer values for the other inputs."""
        reaching = [
            t for t in self._corpus.kept if goal in t.trace.hits and t.trace.hits[goal].any()
        ]
        if not reaching:
            # A branch that fails does not count as taken, but its comparison does.
            reaching = [trial for trial in self._corpus.kept if not trial.trace.outputs][-1:]
        space = self._space
        for trial in reaching[:1]:
            tamer = candidate_inputs(space.specs, space.index_limits, space.max_sizes, 0)
            for candidate in space.with_settings_of(trial.candidate, tamer):
                if not self._corpus.is_reached(goal):
                    self._corpus.attempt(candidate)


def _score(trial: Trial, tests: Sequence[Test]) -> float:
    """The sum, over the tests, of the share of elements that are as wanted."""
    margins = trial.trace.margins
    return sum(
        margins[step].share if wanted else 1 - margins[step].share
        for step, wanted in tests
        if step in margins
    )


def _near(thresholds: Sequence[float]) -> list[float]:
    steps = [(t, t + 1, t - 1, round(t), t * 1.001, t * 0.999) for t in thresholds]
    return list(dict.fromkeys(number for numbers in steps for number in numbers))


def _between(first: float, second: float) -> float:
    """A whole number while there is one, since the knob may take no other."""
    middle = (first + second) / 2
    return float(math.floor(middle)) if abs(first - second) >= 2 else middle
