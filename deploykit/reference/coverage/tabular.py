"""Rows for a classical model, made from what it holds.

Its features are lengths, prices or ports, so random numbers near 0 would all take one path. But a
scaler knows their ranges, an encoder their categories, an SVM some of the very samples, and a tree
the box that leads to each leaf.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from deploykit.data.generation import seeded_inputs
from deploykit.data.tensors import Array, is_float
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import ML, class_labels, label_mapping, matrix, numbers
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.support_vectors import MACHINES, read_machine
from deploykit.reference.coverage.changes import Candidate, InputSpace
from deploykit.reference.coverage.inversion import Columns, Inversion
from deploykit.reference.coverage.leaves import LeafSampler
from deploykit.reference.coverage.tracing import Goal, Hits, Tracer
from deploykit.reference.interpreter import Step

# The first batch is small, because it is the one that a deployed release tests itself with.
_BATCH_SIZES = (16, 64, 256, *[512] * 13)
_LEAST_BATCHES = 2
_MOST_ELEMENTS = 2**16
# Of a model whose batch is fixed, so that each case holds few rows.
_MOST_FIXED_BATCHES = 32
_MISSING_SHARE = 0.1


def aimed_candidates(
    tracer: Tracer, space: InputSpace, hits: Callable[[], Hits]
) -> Iterator[Candidate]:
    """Batches, each aimed at what `hits` still lacks by then. For classical models only."""
    steps = [s for s in tracer.interpreter.top.steps if s.node.domain == ML or s.op_type == "Sub"]
    # An input is [row, feature], or a single feature's rows.
    is_table = all(
        spec.shape and all(isinstance(size, int) for size in spec.shape[1:]) for spec in space.specs
    )
    if not is_table or not space.specs or not any(step.node.domain for step in steps):
        return
    with suppress(ReferenceFailure, Unsupported):
        yield from _Aim(tracer, space, steps).candidates(hits)


class _Aim:
    def __init__(self, tracer: Tracer, space: InputSpace, steps: Sequence[Step]) -> None:
        self._tracer, self._space, self._steps = tracer, space, steps
        self._random = np.random.default_rng(0)
        self._samplers: dict[Step, LeafSampler] = {}
        fixed = [spec.shape[0] for spec in space.specs if isinstance(spec.shape[0], int)]
        is_one_row = len(space.specs) == 1 and len(space.specs[0].shape) == 1
        self._fixed_rows = (1 if is_one_row else max(1, int(fixed[0]))) if fixed else None
        rows = self._fixed_rows or 1
        self._inversion = Inversion(
            tracer.interpreter, tracer.dependences, self._seeded(rows), rows
        )

    def candidates(self, hits: Callable[[], Hits]) -> Iterator[Candidate]:
        width = sum(self._inversion.width(spec.name) for spec in self._space.specs)
        most = min([max(1, _MOST_ELEMENTS // max(width, 1)), *self._space.max_sizes.values()])
        sizes = [min(size, most) for size in _BATCH_SIZES]
        if self._fixed_rows:
            sizes = [self._fixed_rows] * _MOST_FIXED_BATCHES
        for number, rows in enumerate(sizes):
            found = hits()
            lacking = (not c.all() for (_, kind), c in found.items() if kind in ("leaf", "class"))
            if number >= _LEAST_BATCHES and found and not any(lacking):
                return
            inputs = self._batch(rows, found, number)
            yield Candidate(inputs, f"aimed {number}")
            for marker in self._missing_markers() if number == 0 else ():
                yield Candidate(self._with_gaps(inputs, marker), f"aimed 0, with {marker:g}")

    def _missing_markers(self) -> list[float]:
        """The values that the model takes for a missing feature."""
        markers = [np.nan] if self._tracer.forests else []
        for step in self._steps:
            if step.op_type == "Imputer":
                kind = "float" if "imputed_value_floats" in step.attributes else "int64"
                markers.append(step.attributes.get(f"replaced_value_{kind}", 0))
        return list(np.unique(markers))

    def _seeded(self, rows: int, number: int = 0) -> dict[str, Array]:
        specs = self._space.specs
        sizes = {spec.shape[0]: rows for spec in specs if isinstance(spec.shape[0], str)}
        return seeded_inputs(specs, sizes, self._space.index_limits, [number, 5])

    def _batch(self, rows: int, hits: Hits, number: int) -> dict[str, Array]:
        """The first nodes make every feature plausible. The models then share the rows."""
        inputs = self._seeded(rows, number)
        models = []
        for step in self._steps:
            if wanted := self._plausible(step, rows):
                self._write(inputs, np.arange(rows), *wanted)
            elif step in self._tracer.forests or step.op_type in (*MACHINES, "LinearClassifier"):
                models.append(step)
        models = [step for step in models if _is_lacking(hits, step)] or models
        # With few rows, the models take turns from batch to batch.
        turns = np.arange(number * rows, (number + 1) * rows) % max(len(models), 1)
        for turn, step in enumerate(models):
            if len(own := np.flatnonzero(turns == turn)):
                self._write(inputs, own, step.node.input[0], self._telling(step, len(own), hits))
        return inputs

    def _plausible(self, step: Step, rows: int) -> tuple[str, Columns] | None:
        """A value beside a node that prepares features, and what it holds for real samples."""
        source = step.node.input[0]
        width = self._inversion.width(source)
        if step.op_type == "Scaler":
            return step.node.output[0], _columns(self._random.standard_normal((rows, width)))
        if step.op_type == "Sub":
            return self._near_means(step, rows)
        if step.op_type == "OneHotEncoder":
            known = numbers(step.attributes, "cats_int64s")
        elif step.op_type == "LabelEncoder":
            known, _ = label_mapping(step.attributes)
        else:
            return None
        return (source, _columns(self._random.choice(known, (rows, width)))) if len(known) else None

    def _near_means(self, step: Step, rows: int) -> tuple[str, Columns] | None:
        """What is subtracted from features is their mean, or that of each class."""
        source, subtrahend = step.node.input
        means, width = (
            self._tracer.interpreter.top.stored.get(subtrahend),
            self._inversion.width(source),
        )
        if means is None or width < 2 or means.shape[-1:] != (width,) or not means.size:
            return None
        means = means.astype(np.float64).reshape(-1, width)
        spread = means.std(axis=0) if len(means) > 1 else np.abs(means) / 4 + 1
        noise = self._random.standard_normal((rows, width)) * spread
        return source, _columns(self._random.choice(means, rows) + noise)

    def _telling(self, step: Step, rows: int, hits: Hits) -> Columns:
        """Features for a model, which tell its parts apart."""
        if step in self._tracer.forests:
            return self._for_leaves(step, rows, hits)
        if step.op_type in MACHINES:
            machine = read_machine(step.op_type, step.attributes)
            # Some vectors of every class, however few it has.
            shares = np.repeat(1 / np.maximum(machine.counts, 1), machine.counts)
            chosen = self._random.choice(machine.vectors, rows, p=shares / shares.sum())
            noise = self._random.standard_normal(chosen.shape) * machine.vectors.std(axis=0) / 8
            return _columns(chosen + noise)
        # Scores of a few units, so that each class wins some rows and none is certain.
        count = len(numbers(step.attributes, "intercepts")) or len(class_labels(step.attributes))
        weights = np.nan_to_num(matrix(step.attributes, "coefficients", count)).astype(np.float64)
        intercepts = np.resize(numbers(step.attributes, "intercepts"), len(weights))
        scores = 2 * self._random.standard_normal((rows, len(weights)))
        start = self._random.standard_normal((rows, weights.shape[1]))
        change = (scores - intercepts - start @ weights.T) @ np.linalg.pinv(weights, 1e-3).T
        return _columns(start + change)

    def _for_leaves(self, step: Step, rows: int, hits: Hits) -> Columns:
        forest = self._tracer.forests[step]
        if step not in self._samplers:
            self._samplers[step] = LeafSampler(forest, self._random)
        reached = hits.get((step, "leaf"), np.zeros(len(forest.leaves), bool))
        missing = np.flatnonzero(reached if reached.all() else ~reached)
        leaves = itertools.islice(itertools.cycle(self._random.permutation(missing).tolist()), rows)
        # After any arithmetic, the side of a threshold that a value lands on is up to rounding.
        is_direct = any(spec.name == step.node.input[0] for spec in self._space.specs)
        return self._samplers[step].rows_for(list(leaves), on_edges=is_direct)

    def _write(self, inputs: dict[str, Array], rows: Array, name: str, wanted: Columns) -> None:
        for input_name, columns in self._inversion.inputs_for(name, wanted):
            array = inputs[input_name]
            table = array.reshape(-1, max(1, self._inversion.width(input_name)))
            for column, values in columns.items():
                if column < table.shape[1] and rows.max() < len(table):
                    table[rows, column] = _representable(values, array.dtype.name)

    def _with_gaps(self, inputs: dict[str, Array], marker: float) -> dict[str, Array]:
        changed = {name: array.copy() for name, array in inputs.items()}
        for array in changed.values():
            if is_float(array.dtype.name) or np.isfinite(marker):
                is_missing = self._random.random(array.shape) < _MISSING_SHARE
                array[is_missing] = _representable(np.array(marker), array.dtype.name)
        return changed


def _is_lacking(hits: Hits, step: Step) -> bool:
    goals: list[Goal] = [(step, "leaf"), (step, "class")]
    return any(not hits[goal].all() for goal in goals if goal in hits)


def _columns(rows: Array) -> Columns:
    return dict(enumerate(rows.T))


def _representable(values: Array, dtype: str) -> Array:
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    if dtype == "bool":
        return values > 0.5
    if values.dtype.kind == "f":
        low, high = max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)
        values = np.nan_to_num(values.round()).clip(low, high)
    return values.astype(dtype)
