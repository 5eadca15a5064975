"""Searches for inputs that reach each branch, wake each activation and move each output."""

import itertools

from deploykit.reference.coverage.changes import InputSpace
from deploykit.reference.coverage.corpus import FEWEST_TRIALS, Corpus, Trial
from deploykit.reference.coverage.pursuit import Pursuit
from deploykit.reference.coverage.tabular import aimed_candidates

# The scale and shift of floating-point inputs, mildest first. One is the range of pixels.
_RANGES = (
    *((1, 0), (4, 0), (0.25, 0), (1, 2), (1, -2), (16, 0), (1 / 16, 0), (8, 16), (8, -16)),
    *((50, 128), (64, 0), (1 / 256, 0), (256, 0), (50, -128), (4096, 0), (2**-14, 0)),
)
# For a model that gives NaN: ranges that lie on one side of zero.
_DOMAINS = ((0.1, -0.5), (0.1, -1.5), (1, 8), (1, -8), (10, 100), (10, -100), (100, 1e4))
# Just past the range of each width of integer.
_SATURATING_SCALES = (2.0**10, 2.0**18, 2.0**34, 2.0**66)
_REPEATS = 12


class Search:
    """Adds to a corpus."""

    def __init__(self, corpus: Corpus, space: InputSpace) -> None:
        self._corpus = corpus
        self._space = space
        self._seed_numbers = itertools.count(len(corpus.seeds))

    def run(self, spare_cases: int) -> None:
        """`spare_cases` is how many more can be afforded, besides those that a branch needs."""
        for candidate in aimed_candidates(
            self._corpus.tracer, self._space, lambda: self._corpus.hits
        ):
            self._corpus.try_aimed(candidate)
        pursuit = Pursuit(self._corpus, self._space)
        pursuit.pursue_all(activations=False)
        for bounds in _DOMAINS:
            for _ in self._corpus.seeds:
                if self._corpus.least_nan_share or len(self._corpus.usable) < len(
                    self._corpus.seeds
                ):
                    base = (self._corpus.usable or self._corpus.seeds)[0].candidate
                    self._corpus.attempt(
                        self._space.rescaled(base, next(self._seed_numbers), *bounds)
                    )
        if spare_cases or self._corpus.is_lacking():
            self._try_ranges(spare_cases)
        pursuit.pursue_all(activations=True)
        self._saturate_casts()

    def shuffled(self, base: Trial) -> Trial | None:
        """One more usable trial like `base`, whether or not it reaches anything new."""
        trial = self._corpus.attempt(self._space.shuffled(base.candidate, next(self._seed_numbers)))
        return trial if trial and self._corpus.is_usable(trial) else None

    def rescaled(self, base: Trial, scale: float) -> Trial | None:
        """One more usable trial that takes the branches of `base`, with other values."""
        trial = self._corpus.attempt(
            self._space.rescaled(base.candidate, next(self._seed_numbers), scale, 0)
        )
        return trial if trial and self._corpus.is_usable(trial) else None

    def _saturate_casts(self) -> None:
        corpus = self._corpus
        ends = [(step, "flat") for step in corpus.tracer.saturating_casts]
        for scale in _SATURATING_SCALES:
            if any(goal in ends and not reached.all() for goal, reached in corpus.hits.items()):
                self.rescaled(corpus.usable[0], scale)

    def _try_ranges(self, spare_cases: int) -> None:
        """Gives each activation, in whichever branch, other ranges of input."""
        ranges = _RANGES if spare_cases > 1 or self._corpus.is_lacking() else _RANGES[1::4]
        fruitful = [bounds for bounds in ranges if self._try_range(*bounds)]
        # A slope is narrow, so a range that found it in some channels may find it in others.
        for _ in range(_REPEATS if spare_cases > 1 else 0):
            for bounds in fruitful:
                self._try_range(*bounds)

    def _try_range(self, scale: float, shift: float) -> bool:
        """Whether it reached something new."""
        count = len(self._corpus.kept)
        for base in self._bases_with_flat_channels():
            if self._corpus.trials_left > FEWEST_TRIALS // 3:
                seed = next(self._seed_numbers)
                self._corpus.attempt(self._space.rescaled(base.candidate, seed, scale, shift))
        return len(self._corpus.kept) > count

    def _bases_with_flat_channels(self) -> list[Trial]:
        bases = (
            [(self._corpus.usable or self._corpus.seeds)[0]] if self._corpus.is_lacking() else []
        )
        for goal, channels in self._corpus.hits.items():
            is_wanted = goal in self._corpus.goals or goal[1] in ("steep", "flat", "read")
            if is_wanted and goal[0].op_type != "If" and not channels.all():
                bases.append(
                    next(trial for trial in self._corpus.usable if goal in trial.trace.hits)
                )
        return list(dict.fromkeys(bases))
