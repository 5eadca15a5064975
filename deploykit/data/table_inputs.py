"""Which columns of a CSV file feed which input."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise

import numpy as np

from deploykit.data.input_rules import InputRules
from deploykit.data.tensors import Array, TensorSpec, is_float
from deploykit.data.text_tables import Row, Table
from deploykit.errors import InputError, suggest
from deploykit.support.terminal import one_line

LABEL_HEADINGS = ("label", "labels", "class", "target")
_INDEX_HEADINGS = ("", "unnamed: 0", "id", "index")
_SUMS = ("total", "totals", "sum", "mean", "average")
_MOST_NAMED = 8


def columns_by_input(
    table: Table, rules: InputRules, labels_name: str | None
) -> dict[TensorSpec, list[int]]:
    """Those that bear an input's name. Or else, for a model's only input, all of its features."""
    specs = rules.streamed
    found = {spec: _named_as(table.header, spec, rules) for spec in specs}
    if len(specs) == 1:
        only, count = specs[0], len(found[specs[0]])
        if not count or _size(only) not in (count, None):
            return {only: _features(table, only, labels_name)}
    for spec, columns in found.items():
        if not columns:
            raise InputError(
                f"{table.path}: it has no column for input {spec}",
                f"Name it '{spec.name}' or, if it takes several, '{spec.name}_0' and so on. "
                + one_line(suggest(spec.name, table.header)),
            )
    return found


def order_notes(table: Table, rules: InputRules, labels_name: str | None) -> list[str]:
    """Where nothing in the header tells the model's order, the user must check it."""
    return [
        f"Input '{one_line(spec.name)}' takes the columns from left to right, which must be the "
        f"order in which the model was trained: {_listed(table, columns)}."
        for spec, columns in columns_by_input(table, rules, labels_name).items()
        if columns[1:] and columns != _named_as(table.header, spec, rules)
    ]


def row_input(table: Table, row: Row, columns: Sequence[int], spec: TensorSpec) -> Array:
    line, cells = row
    if cells[0].lower().rstrip(":") in _SUMS:
        raise InputError(f"{table.path}:{line}: '{cells[0]}' is no sample", "Take that line out.")
    texts = [table.number(row, column) for column in columns]
    if is_float(spec.dtype):
        return np.array(texts, np.float64)
    low, high = (0, 1) if spec.dtype == "bool" else _limits(spec.dtype)
    numbers = list(map(Decimal, texts))
    for column, number in zip(columns, numbers, strict=True):
        if not number.is_finite() or not low <= number <= high or number != int(number):
            raise InputError(
                f"{table.path}:{line}: column '{one_line(table.header[column])}' holds {number}, "
                f"but input '{spec.name}' takes {spec.dtype}"
            )
    return np.array(list(map(int, numbers)), spec.dtype)


def _named_as(header: Sequence[str], spec: TensorSpec, rules: InputRules) -> list[int]:
    """A column with the input's name, or else those with a number after that, by their numbers."""
    names = [spec.name, *(alias for alias, own in rules.aliases.items() if own == spec.name)]
    if exact := [i for i, name in enumerate(header) if name in names]:
        return exact[:1]
    matches = (re.fullmatch(rf"{re.escape(spec.name)}[_.\[ ]?([0-9]+)\]?", name) for name in header)
    return [i for _, i in sorted((int(found[1]), i) for i, found in enumerate(matches) if found)]


def _features(table: Table, spec: TensorSpec, labels_name: str | None) -> list[int]:
    """All columns of numbers but the labels and an index, from left to right."""
    columns = [
        i
        for i, name in enumerate(table.header)
        if (table.has_numbers[i] or not table.count)
        and name != labels_name
        and name.lower() not in (*LABEL_HEADINGS, *_INDEX_HEADINGS)
    ]
    if not columns or _size(spec) not in (len(columns), None):
        raise InputError(
            f"{table.path}: it has {len(columns):,} columns of numbers for input {spec}",
            f"They are: {_listed(table, columns) or 'none'}. Name a column of labels 'label', "
            "and take out any other that the model does not read.",
        )
    _check_numbers_ascend(table, columns, spec)
    return columns


def _check_numbers_ascend(table: Table, columns: Sequence[int], spec: TensorSpec) -> None:
    """Of names such as f0, f1 and f2. Otherwise the model may want either order."""
    found = [re.fullmatch(r"(\D*)([0-9]{1,9})\]?", table.header[i]) for i in columns]
    numbered = [(each[1], int(each[2])) for each in found if each]
    if len(numbered) < len(columns) or len({prefix for prefix, _ in numbered}) > 1:
        return
    for (left, right), numbers in zip(pairwise(columns), pairwise(numbered), strict=True):
        if numbers[0] > numbers[1]:
            raise InputError(
                f"{table.path}: column '{one_line(table.header[left])}' stands before "
                f"'{one_line(table.header[right])}', so the order of the features is in doubt",
                f"Put the columns in the order of their numbers, or name them '{spec.name}_0' "
                "and so on, in the model's order.",
            )


def _listed(table: Table, columns: Sequence[int]) -> str:
    names = [f"'{one_line(table.header[i])}'" for i in columns]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED // 2 : -_MOST_NAMED // 2] = ["..."]
    return ", ".join(names)


def _size(spec: TensorSpec) -> int | None:
    """Of one sample. None if it is free."""
    shape = spec.shape[1:] if spec.shape[1:] and isinstance(spec.shape[0], str) else spec.shape
    sizes = [size for size in shape if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(shape) else None


def _limits(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
