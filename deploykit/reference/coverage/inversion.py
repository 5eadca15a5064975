"""Follows wanted features back through a pipeline's scalers and encoders, to the model's inputs.

The result is only a guess. Whether it reaches what it was meant to is measured afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.ml_attributes import label_mapping, numbers
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.coverage.dependence import Dependences
from deploykit.reference.interpreter import Interpreter, Operands, Step

Columns = dict[int, Array]
"""For some of a value's features, what each row should hold."""

_KEEPS_VALUES = ("Cast", "Identity", "Imputer", "Normalizer")
_MOVES = (
    *("ArrayFeatureExtractor", "Concat", "FeatureVectorizer", "Flatten", "Gather", "Reshape"),
    *("Slice", "Split", "Squeeze", "Unsqueeze"),
)
_SCALES = ("Add", "Div", "Mul", "Scaler", "Sub")
# Far enough from 0 that the slope between the two is exact enough, whatever the offset.
_PROBE = 4096


@dataclass(frozen=True)
class _Call:
    step: Step
    operands: Operands
    results: Sequence[Array]


class Inversion:
    def __init__(
        self, interpreter: Interpreter, dependences: Dependences, example: Tensors, rows: int
    ) -> None:
        """One run on `example`, which has so many `rows`, shows each value's width."""
        self._interpreter, self._dependences, self._rows = interpreter, dependences, rows
        self._example = example
        self._makers: dict[str, _Call] = {}
        self._widths = {name: array.size // rows for name, array in example.items()}
        interpreter.run(example, self._compute, self._note)

    def width(self, name: str) -> int:
        return self._widths.get(name, 0)

    def inputs_for(self, name: str, wanted: Columns) -> Iterator[tuple[str, Columns]]:
        """The model's inputs and their features that should give value `name` what is wanted."""
        pending = [(name, wanted)]
        while pending:
            name, wanted = pending.pop()
            if name in self._example:
                yield name, wanted
            elif name in self._makers and wanted:
                with np.errstate(all="ignore"):
                    pending += self._operands_for(self._makers[name], name, wanted)

    def _compute(self, step: Step, operands: Operands) -> list[Array]:
        try:
            return self._interpreter.compute(step, operands)
        except ReferenceFailure:
            if step.op_type != "OneHotEncoder":
                raise
        # It may refuse what the example holds, which is the very thing to be mended.
        count = len(numbers(step.attributes, "cats_int64s"))
        return [np.zeros((*np.shape(operands[0]), count), np.float32)]  # type: ignore[arg-type]

    def _note(self, step: Step, operands: Operands, results: list[Array]) -> None:
        for name, result in zip(step.node.output, results, strict=False):
            self._makers[name] = _Call(step, operands, results)
            self._widths[name] = result.size // self._rows

    def _operands_for(self, call: _Call, name: str, wanted: Columns) -> list[tuple[str, Columns]]:
        step, op_type = call.step, call.step.op_type
        varying = [
            i for i, operand in enumerate(self._dependences.operands[step]) if operand.inputs
        ]
        if op_type in _MOVES and (varying == [0] or op_type in ("Concat", "FeatureVectorizer")):
            return self._unmoved(call, varying, list(step.node.output).index(name), wanted)
        if len(varying) != 1:
            return []
        source = step.node.input[varying[0]]
        if op_type in _KEEPS_VALUES:
            return [(source, wanted)]
        if op_type in _SCALES and self.width(source) == self.width(name):
            return [(source, self._unscaled(call, varying[0], wanted))]
        if op_type == "MatMul" and varying == [0]:
            return [(source, _unprojected(np.asarray(call.operands[1]), wanted))]
        if op_type == "Binarizer":
            threshold = step.attributes.get("threshold", 0)
            return [(source, {k: values - 0.5 + threshold for k, values in wanted.items()})]
        if op_type == "OneHotEncoder":
            return [(source, _categories(numbers(step.attributes, "cats_int64s"), wanted))]
        if op_type == "LabelEncoder":
            return [(source, _keys(*label_mapping(step.attributes), wanted))]
        return []

    def _unmoved(
        self, call: _Call, varying: Sequence[int], output: int, wanted: Columns
    ) -> list[tuple[str, Columns]]:
        """Runs the node on serial numbers, to see where each element goes."""
        operands: list[Array | None] = list(call.operands)
        origins: list[tuple[int, int]] = []
        for i, operand in enumerate(operands):
            if operand is not None and i in varying:
                serials = np.arange(operand.size).reshape(operand.shape) + len(origins) + 1
                origins += [(i, k) for k in range(operand.size)]
                operands[i] = serials.astype(operand.dtype)
            elif operand is not None and call.step.op_type in ("Concat", "FeatureVectorizer"):
                operands[i] = np.zeros_like(operand)
        moved = self._interpreter.compute(call.step, operands)[output].ravel()
        found: dict[int, Columns] = {i: {} for i in varying}
        for column, values in wanted.items():
            if column < len(moved) and 0 < (serial := int(moved[column])) <= len(origins):
                operand_number, source_column = origins[serial - 1]
                found[operand_number][source_column] = values
        return [(call.step.node.input[i], columns) for i, columns in found.items()]

    def _unscaled(self, call: _Call, position: int, wanted: Columns) -> Columns:
        def result_of(value: float) -> Array:
            operands = list(call.operands)
            operands[position] = np.full_like(np.asarray(operands[position]), value)
            return self._interpreter.compute(call.step, operands)[0].astype(np.float64).ravel()

        offsets = result_of(0)
        slopes = (result_of(_PROBE) - offsets) / _PROBE
        return {
            k: (values - offsets[k]) / slopes[k]
            for k, values in wanted.items()
            if k < len(slopes) and np.isfinite(slopes[k]) and slopes[k]
        }


def _unprojected(matrix: Array, wanted: Columns) -> Columns:
    if matrix.ndim != 2 or max(wanted) >= matrix.shape[1] or not np.isfinite(matrix).all():
        return {}
    inverse = np.linalg.pinv(matrix[:, list(wanted)].astype(np.float64))
    return dict(enumerate((np.column_stack(list(wanted.values())) @ inverse).T))


def _categories(categories: Array, wanted: Columns) -> Columns:
    """For each feature, the category whose column is wanted to be largest."""
    by_feature: dict[int, Columns] = {}
    for column, values in wanted.items():
        feature, category = divmod(column, len(categories))
        by_feature.setdefault(feature, {})[category] = values
    return {
        feature: categories[list(columns)][np.argmax(list(columns.values()), axis=0)]
        for feature, columns in by_feature.items()
    }


def _keys(keys: Array, values: Array, wanted: Columns) -> Columns:
    """For each wanted value, the key of the nearest that there is."""
    order = np.argsort(values)
    ascending = values[order].astype(np.float64)
    borders = (ascending[:-1] + ascending[1:]) / 2
    return {k: keys[order][np.searchsorted(borders, column)] for k, column in wanted.items()}
