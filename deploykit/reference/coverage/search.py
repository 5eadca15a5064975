"""Searches for inputs that reach each branch, wake each activation and move each output.

It is guided as a fuzzer is: a trial is kept if it reaches something new. A branch is pursued
through the comparisons that decide it, first with the constants that they compare with, and then
by bisection. The effort is counted in work rather than time, so a build is reproducible.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.generation import candidate_inputs
from deploykit.data.tensors import Tensors
from deploykit.reference.coverage import gaps
from deploykit.reference.coverage.changes import Candidate, InputSpace, Knob
from deploykit.reference.coverage.dependence import BRANCHES, GATES, Test, merged, negated
from deploykit.reference.coverage.tabular import aimed_candidates
from deploykit.reference.coverage.tracing import Goal, Hits, Trace, Tracer, union

# The scale and shift of floating-point inputs, mildest first. One is the range of pixels.
_RANGES = (
    *((1, 0), (4, 0), (0.25, 0), (1, 2), (1, -2), (16, 0), (1 / 16, 0), (8, 16), (8, -16)),
    *((50, 128), (64, 0), (1 / 256, 0), (256, 0), (50, -128), (4096, 0), (2**-14, 0)),
)
# For a model that gives NaN: ranges that lie on one side of zero.
_DOMAINS = ((0.1, -0.5), (0.1, -1.5), (1, 8), (1, -8), (10, 100), (10, -100), (100, 1e4))
_PROBES = tuple(sign * 4.0**power for power in range(11) for sign in (1, -1))
_BISECTIONS = 30
_RANDOM_TRIALS = 24
_REPEATS = 12
_LEAST_AIMED = 3
# What the whole search may cost, and what a node costs at the least, in multiplications.
_BUDGET = 2 * 10**10
_NODE_COST = 10**6
_FEWEST_TRIALS = 24
_MOST_TRIALS = 1500


@dataclass(frozen=True, eq=False)
class Trial:
    candidate: Candidate
    trace: Trace


class Search:
    def __init__(self, tracer: Tracer, space: InputSpace, seeds: Sequence[Candidate]) -> None:
        self._tracer = tracer
        self._space = space
        self.seeds = [Trial(seed, tracer.trace(seed.inputs)) for seed in seeds]
        self.goals = gaps.required_goals(tracer, [seed.trace for seed in self.seeds])
        self.work = max(seed.trace.work for seed in self.seeds)
        self.aimed: list[Trial] = []
        """For a classical model: batches of rows made from its trees, vectors or scales."""
        self._kept = list(self.seeds)
        self._take_stock()
        cost = self.work + _NODE_COST * len(tracer.dependences.operands)
        self._trials_left = min(max(_BUDGET // max(cost, 1), _FEWEST_TRIALS), _MOST_TRIALS)
        self._seed_numbers = itertools.count(len(seeds))

    @property
    def kept(self) -> list[Trial]:
        """The trials that reached something first, in order."""
        return list(self._kept)

    @property
    def usable(self) -> list[Trial]:
        return [trial for trial in self._kept if self._is_usable(trial)]

    def run(self, spare_cases: int) -> None:
        """`spare_cases` is how many more can be afforded, besides those that a branch needs."""
        for candidate in aimed_candidates(self._tracer, self._space, lambda: self._hits):
            self._try_aimed(candidate)
        self._pursue_all(activations=False)
        for bounds in _DOMAINS:
            for _ in self.seeds:
                if self._least_nan_share or len(self.usable) < len(self.seeds):
                    base = (self.usable or self.seeds)[0].candidate
                    self._try(self._space.rescaled(base, next(self._seed_numbers), *bounds))
        if spare_cases or self._is_lacking():
            self._try_ranges(spare_cases)
        self._pursue_all(activations=True)

    def shuffled(self, base: Trial) -> Trial | None:
        """One more usable trial like `base`, whether or not it reaches anything new."""
        trial = self._try(self._space.shuffled(base.candidate, next(self._seed_numbers)))
        return trial if trial and self._is_usable(trial) else None

    def rescaled(self, base: Trial, scale: float) -> Trial | None:
        """One more usable trial that takes the branches of `base`, with other values."""
        trial = self._try(self._space.rescaled(base.candidate, next(self._seed_numbers), scale, 0))
        return trial if trial and self._is_usable(trial) else None

    def _is_usable(self, trial: Trial) -> bool:
        """Whether it is as fit to be compared as any so far."""
        return self._is_fair(trial) and trial.trace.nan_share <= self._least_nan_share

    def _is_fair(self, trial: Trial) -> bool:
        """Whether it gives some numbers, and asks no more of a device than the seeds do."""
        trace, seeds = trial.trace, [seed.trace for seed in self.seeds]
        return (
            trace.nan_share < 1
            and trace.infinite_share <= max(seed.infinite_share for seed in seeds)
            and (trace.is_portable or not all(seed.is_portable for seed in seeds))
        )

    def _is_lacking(self) -> bool:
        return len(self.usable) < len(self.seeds) or bool(self._missed() or self._still_outputs)

    def _missed(self) -> list[Goal]:
        seen = {goal for trial in self._kept for goal in trial.trace.hits}
        return [goal for goal in self.goals if goal in seen and not self._is_reached(goal)]

    def _is_reached(self, goal: Goal) -> bool:
        return goal in self._hits and bool(self._hits[goal].any())

    def _moves_an_output(self, trial: Trial) -> bool:
        still = self._still_outputs
        return bool(still) and still_outputs(self._tracer, [*self.usable, trial]) < still

    def _try(self, candidate: Candidate | None) -> Trial | None:
        if candidate is None or self._trials_left <= 0:
            return None
        self._trials_left -= 1
        trial = Trial(candidate, self._tracer.trace(candidate.inputs))
        if self._is_usable(trial):
            is_news = (
                len(self.usable) < len(self.seeds)
                or trial.trace.nan_share < self._least_nan_share
                or new_channels(trial.trace.hits, self._hits)
                or self._moves_an_output(trial)
            )
        else:
            is_news = self._takes_new_branch(trial)
        if is_news:
            self._kept.append(trial)
            self._take_stock()
        return trial

    def _try_aimed(self, candidate: Candidate) -> None:
        """The first few are kept whatever they reach, since nothing else is like real data."""
        trial = Trial(candidate, self._tracer.trace(candidate.inputs))
        is_wanted = len(self.aimed) < _LEAST_AIMED or new_channels(trial.trace.hits, self._hits)
        if is_wanted and self._is_usable(trial):
            self.aimed.append(trial)
            self._kept.append(trial)
            self._take_stock()

    def _take_stock(self) -> None:
        shares = [trial.trace.nan_share for trial in self._kept if self._is_fair(trial)]
        self._least_nan_share = min(shares, default=1.0)
        self._hits = gaps.all_hits(trial.trace for trial in self.usable)
        self._still_outputs = still_outputs(self._tracer, self.usable)

    def _takes_new_branch(self, trial: Trial) -> bool:
        return any(
            channels.any()
            and not any(goal in t.trace.hits and t.trace.hits[goal].any() for t in self._kept)
            for goal, channels in trial.trace.hits.items()
            if goal[1] in ("true", "false")
        )

    def _try_ranges(self, spare_cases: int) -> None:
        """Gives each activation, in whichever branch, other ranges of input."""
        ranges = _RANGES if spare_cases > 1 or self._is_lacking() else _RANGES[1::4]
        fruitful = [bounds for bounds in ranges if self._try_range(*bounds)]
        # A slope is narrow, so a range that found it in some channels may find it in others.
        for _ in range(_REPEATS if spare_cases > 1 else 0):
            for bounds in fruitful:
                self._try_range(*bounds)

    def _try_range(self, scale: float, shift: float) -> bool:
        """Whether it reached something new."""
        count = len(self._kept)
        for base in self._bases_with_flat_channels():
            if self._trials_left > _FEWEST_TRIALS // 3:
                seed = next(self._seed_numbers)
                self._try(self._space.rescaled(base.candidate, seed, scale, shift))
        return len(self._kept) > count

    def _bases_with_flat_channels(self) -> list[Trial]:
        bases = [(self.usable or self.seeds)[0]] if self._is_lacking() else []
        for goal, channels in self._hits.items():
            is_wanted = goal in self.goals or goal[1] in ("steep", "flat", "read")
            if is_wanted and goal[0].op_type != "If" and not channels.all():
                bases.append(next(trial for trial in self.usable if goal in trial.trace.hits))
        return list(dict.fromkeys(bases))

    def _pursue_all(self, activations: bool) -> None:
        """Reaching a branch can reveal others inside it, so the list grows as it is worked."""
        pursued = set[Goal]()
        while True:
            goals = self._missed()
            if not self.usable:
                # The model may fail in the branch that the seeds take, before its If has ended.
                failed = self.seeds[0].trace.hits
                goals += [goal for goal in failed if goal[1] in ("true", "false")]
            goals = [g for g in goals if g not in pursued and (activations or g[1] != "responsive")]
            if not goals:
                return
            pursued.add(goals[0])
            # One hopeless goal must leave trials for the others.
            reserved = self._trials_left - self._trials_left // min(len(goals) + 1, 4)
            self._trials_left -= reserved
            self._pursue(goals[0])
            self._trials_left += reserved

    def _pursue(self, goal: Goal) -> None:
        step, outcome = goal
        operands = self._tracer.dependences.operands[step]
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
        trials = [trial for trial in (*self.usable, *self._kept) if goal in trial.trace.hits]
        for trial in trials:
            if any(c.any() for (other, _), c in trial.trace.hits.items() if other is step):
                return trial
        return trials[0]

    def _satisfy(self, goal: Goal, test: Test, tests: Sequence[Test], base: Trial) -> Trial:
        """Changes one input of `base` for the sake of `test`. Returns what satisfies most tests."""
        best = base
        if _score(base, [test]) == 1 or test[0] not in base.trace.margins:
            return best
        knobs = self._space.knobs(merged(self._tracer.dependences.operands[test[0]]))
        attempts = [self._near_thresholds(base, knob, test) for knob in knobs]
        attempts += [self._bisected(base, knob, test, goal) for knob in knobs]
        for trials in attempts:
            if self._is_reached(goal) or _score(best, [test]) == 1:
                break
            best = max([best, *trials], key=lambda trial: _score(trial, tests))
        return best

    def _near_thresholds(self, base: Trial, knob: Knob, test: Test) -> Iterator[Trial]:
        for number in _near(base.trace.margins[test[0]].thresholds):
            if trial := self._try(self._space.turned(base.candidate, knob, number)):
                yield trial

    def _bisected(self, base: Trial, knob: Knob, test: Test, goal: Goal) -> Iterator[Trial]:
        """Turns the knob ever further until the test's offset changes sign, and then closes in."""
        ends: dict[bool, float] = {}
        probes = iter(_PROBES)
        for _ in range(len(_PROBES) + _BISECTIONS):
            number = _between(*ends.values()) if len(ends) == 2 else next(probes, None)
            if number is None:
                return
            trial = self._try(self._space.turned(base.candidate, knob, number))
            if trial and test[0] in trial.trace.margins:
                yield trial
                if self._is_reached(goal) or _score(trial, [test]) == 1:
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
            if self._is_reached(goal):
                return
            candidate = base.candidate
            for knob, number in setting:
                candidate = self._space.turned(candidate, knob, number) or candidate
            self._try(candidate)

    def _mend(self, goal: Goal) -> None:
        """If the goal is reached only with NaN, tries tamer values for the other inputs."""
        reaching = [t for t in self._kept if goal in t.trace.hits and t.trace.hits[goal].any()]
        if not reaching:
            # A branch that fails does not count as taken, but its comparison does.
            reaching = [trial for trial in self._kept if not trial.trace.outputs][-1:]
        space = self._space
        for trial in reaching[:1]:
            tamer = candidate_inputs(space.specs, space.index_limits, space.max_sizes, 0)
            for candidate in space.with_settings_of(trial.candidate, tamer):
                if not self._is_reached(goal):
                    self._try(candidate)


def still_outputs(tracer: Tracer, trials: Sequence[Trial]) -> set[str]:
    """The outputs that depend on the inputs' values, and that say little in these trials."""
    outputs: list[Tensors] = [trial.trace.outputs for trial in trials]
    return {
        name
        for name in (outputs[0] if outputs else ())
        if tracer.dependences.values[name].inputs
        and gaps.output_gap(name, [found[name] for found in outputs], should_move=True)
    }


def new_channels(hits: Hits, known: Hits) -> int:
    count = 0
    for goal, channels in hits.items():
        before = known.get(goal, np.zeros_like(channels))
        count += int(union(before, channels).sum() - union(before, channels & False).sum())
    return count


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
