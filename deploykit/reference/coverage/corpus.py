"""The trials that a search has kept, as a fuzzer's corpus: each reached something new.

The effort is counted in work rather than time, so a build is reproducible.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Tensors
from deploykit.reference.coverage import gaps
from deploykit.reference.coverage.changes import Candidate
from deploykit.reference.coverage.tracing import Goal, Hits, Trace, Tracer, union

_LEAST_AIMED = 3
# What the whole search may cost, and what a node costs at the least, in multiplications.
_BUDGET = 2 * 10**10
_NODE_COST = 10**6
FEWEST_TRIALS = 24
_MOST_TRIALS = 1500


@dataclass(frozen=True, eq=False)
class Trial:
    candidate: Candidate
    trace: Trace


class Corpus:
    def __init__(self, tracer: Tracer, seeds: Sequence[Candidate]) -> None:
        self.tracer = tracer
        self.seeds = [Trial(seed, tracer.trace(seed.inputs)) for seed in seeds]
        self.goals = gaps.required_goals(tracer, [seed.trace for seed in self.seeds])
        self.work = max(seed.trace.work for seed in self.seeds)
        self.aimed: list[Trial] = []
        """For a classical model: batches of rows made from its trees, vectors or scales."""
        self.kept = list(self.seeds)
        """The trials that reached something first, in order."""
        self._take_stock()
        nodes = max(len(tracer.dependences.operands), *(s.trace.nodes_run for s in self.seeds))
        cost = self.work + _NODE_COST * nodes
        self.trials_left = min(max(_BUDGET // max(cost, 1), FEWEST_TRIALS), _MOST_TRIALS)

    @property
    def usable(self) -> list[Trial]:
        return [trial for trial in self.kept if self.is_usable(trial)]

    def is_usable(self, trial: Trial) -> bool:
        """Whether it is as fit to be compared as any so far."""
        return self._is_fair(trial) and trial.trace.nan_share <= self.least_nan_share

    def _is_fair(self, trial: Trial) -> bool:
        """Whether it gives some numbers, and asks no more of a device than the seeds do."""
        trace, seeds = trial.trace, [seed.trace for seed in self.seeds]
        return (
            trace.nan_share < 1
            and trace.infinite_share <= max(seed.infinite_share for seed in seeds)
            and (trace.is_portable or not all(seed.is_portable for seed in seeds))
        )

    def is_lacking(self) -> bool:
        return len(self.usable) < len(self.seeds) or bool(self.missed() or self._still_outputs)

    def missed(self) -> list[Goal]:
        seen = {goal for trial in self.kept for goal in trial.trace.hits}
        return [goal for goal in self.goals if goal in seen and not self.is_reached(goal)]

    def is_reached(self, goal: Goal) -> bool:
        return goal in self.hits and bool(self.hits[goal].any())

    def _moves_an_output(self, trial: Trial) -> bool:
        still = self._still_outputs
        return bool(still) and still_outputs(self.tracer, [*self.usable, trial]) < still

    def attempt(self, candidate: Candidate | None) -> Trial | None:
        if candidate is None or self.trials_left <= 0:
            return None
        self.trials_left -= 1
        trial = Trial(candidate, self.tracer.trace(candidate.inputs))
        if self.is_usable(trial):
            is_news = (
                len(self.usable) < len(self.seeds)
                or trial.trace.nan_share < self.least_nan_share
                or new_channels(trial.trace.hits, self.hits)
                or self._moves_an_output(trial)
            )
        else:
            is_news = self._takes_new_branch(trial)
        if is_news:
            self.kept.append(trial)
            self._take_stock()
        return trial

    def try_aimed(self, candidate: Candidate) -> None:
        """The first few are kept whatever they reach, since nothing else is like real data."""
        trial = Trial(candidate, self.tracer.trace(candidate.inputs))
        is_wanted = len(self.aimed) < _LEAST_AIMED or new_channels(trial.trace.hits, self.hits)
        if is_wanted and self.is_usable(trial):
            self.aimed.append(trial)
            self.kept.append(trial)
            self._take_stock()

    def _take_stock(self) -> None:
        shares = [trial.trace.nan_share for trial in self.kept if self._is_fair(trial)]
        self.least_nan_share = min(shares, default=1.0)
        self.hits = gaps.all_hits(trial.trace for trial in self.usable)
        self._still_outputs = still_outputs(self.tracer, self.usable)

    def _takes_new_branch(self, trial: Trial) -> bool:
        return any(
            channels.any()
            and not any(goal in t.trace.hits and t.trace.hits[goal].any() for t in self.kept)
            for goal, channels in trial.trace.hits.items()
            if goal[1] in ("true", "false")
        )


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
