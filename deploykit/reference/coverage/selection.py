"""Picks the few trials of a search that are worth running on a device."""

import itertools
from collections.abc import Sequence

import numpy as np

from deploykit.data.tensors import Tensors, is_float
from deploykit.reference.coverage import gaps
from deploykit.reference.coverage.corpus import Corpus, Trial, new_channels, still_outputs
from deploykit.reference.coverage.search import Search
from deploykit.reference.coverage.tracing import Goal, Tracer

_MOST_CASES = 40
# A model of at most so many multiplications runs in no time, so it gets cases at these scales too.
_TINY_WORK = 10**6
_FURTHER_SCALES = (2, 0.5, 3, 1.5, 8, 1, 0.1, 5)


def select(corpus: Corpus, search: Search, spare_cases: int, is_picture: bool) -> list[Trial]:
    """The seeds, whatever a required goal needs, and up to `spare_cases` that reach more channels.

    The first is the one that a deployed release tests itself with, so its outputs say something.
    """
    usable, tracer = corpus.usable, corpus.tracer
    if not usable:
        return corpus.seeds
    chosen = [trial for trial in (*corpus.seeds, *corpus.aimed) if trial in usable]

    while len(chosen) < _MOST_CASES and (others := [t for t in usable if t not in chosen]):
        gains = _gains(corpus.goals, tracer, chosen, others)
        best = max(others, key=gains.__getitem__)
        required, channels = gains[best]
        if not required and len(chosen) >= len(corpus.seeds):
            if not channels or not spare_cases:
                break
            spare_cases -= 1
        chosen.append(best)
    # A class or a decision is only a few bits, so it takes more cases to pin down.
    # A detector finds nothing in a picture that has been shuffled.
    if has_discrete_output(chosen[0].trace.outputs) and not (corpus.aimed or is_picture):
        richest = max(chosen, key=_variety)
        chosen += filter(None, (search.shuffled(richest) for _ in range(spare_cases)))
    if corpus.work <= _TINY_WORK:
        bases = {tuple(trial.candidate.changes.values()): trial for trial in chosen}.values()
        pairs = zip(itertools.cycle(bases), _FURTHER_SCALES)
        chosen += filter(None, (search.rescaled(base, scale) for base, scale in pairs))
    first = min(chosen, key=lambda trial: len(still_outputs(tracer, [trial])))
    chosen = [first, *(trial for trial in chosen if trial is not first)]
    return chosen + _only_with_nan(corpus, chosen)


def has_discrete_output(outputs: Tensors) -> bool:
    return not all(is_float(array.dtype.name) for array in outputs.values())


def _variety(trial: Trial) -> int:
    """How many elements of the discrete outputs differ from the commonest value."""
    arrays = [a for a in trial.trace.outputs.values() if not is_float(a.dtype.name)]
    return sum(a.size - int(np.unique(a, return_counts=True)[1].max(initial=0)) for a in arrays)


def _gains(
    goals: Sequence[Goal], tracer: Tracer, chosen: Sequence[Trial], others: Sequence[Trial]
) -> dict[Trial, tuple[int, int]]:
    """What each of the others would add: in required goals and moved outputs, and in channels."""
    hits = gaps.all_hits(trial.trace for trial in chosen)
    reached = _reached(goals, chosen)
    still = still_outputs(tracer, chosen)
    gains = {}
    for trial in others:
        moved = still and still - still_outputs(tracer, [*chosen, trial])
        required = len(_reached(goals, [trial]) - reached) + len(moved)
        gains[trial] = required, new_channels(trial.trace.hits, hits)
    return gains


def _only_with_nan(corpus: Corpus, chosen: Sequence[Trial]) -> list[Trial]:
    """A branch that gives NaN whatever was tried is run all the same, so that this is reported."""
    branches = [goal for goal in corpus.goals if goal[1] != "responsive"]
    added = list[Trial]()
    for trial in sorted(corpus.kept, key=lambda trial: trial.trace.nan_share):
        is_new = _reached(branches, [trial]) - _reached(branches, [*chosen, *added])
        if is_new and trial.trace.outputs and trial.trace.is_portable:
            added.append(trial)
    return added[:_MOST_CASES]


def _reached(goals: Sequence[Goal], trials: Sequence[Trial]) -> set[Goal]:
    return {
        goal
        for trial in trials
        for goal in goals
        if goal in trial.trace.hits and trial.trace.hits[goal].any()
    }
