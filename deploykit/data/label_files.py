"""Reads text and JSON files of labels, and pairs the names in them with a folder's files."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from deploykit.data.datasets import Dataset
from deploykit.data.table_inputs import LABEL_HEADINGS
from deploykit.data.text_tables import is_number, read_lines
from deploykit.errors import InputError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json")

_FILE_HEADINGS = ("file", "filename", "file_name", "path", "image", "name")
_WHAT = "file of labels"


class FileFinder:
    """Finds the sample that a name means. It may have folders before it, and any suffix."""

    def __init__(self, files: Sequence[str]) -> None:
        paths = list(map(_path, files))
        self._by_path = _unique([(str(p), str(p.with_suffix(""))) for p in paths])
        self._by_name = _unique([(p.name, p.stem) for p in paths])

    def find(self, name: object) -> int | None:
        path = _path(str(name))
        # The 5 of t_100.5 is no suffix.
        has_suffix = path.suffix and not path.suffix[1:].isdigit()
        for parts in [path.parts, path.with_suffix("").parts] if has_suffix else [path.parts]:
            for start in range(len(parts)):
                if (number := self._by_path.get("/".join(parts[start:]))) is not None:
                    return number
            if len(parts) == 1 and parts[0] in self._by_name:
                return self._by_name[parts[0]]
        return None


def files_for_samples(
    folder: Path, suffixes: tuple[str, ...], dataset: Dataset, but: Sequence[str] = ()
) -> dict[int, Path]:
    """The file of labels that is named as each sample is, at any depth."""
    finder, found = FileFinder(dataset.files), dict[int, Path]()
    for path in sorted(folder.rglob("*")):
        name = path.name.lower()
        if not name.endswith(suffixes) or name.startswith(".") or name in but:
            continue
        relative = path.relative_to(folder).as_posix()
        # The folder may hold both `images` and `labels`.
        twins = (relative, re.sub(r"(^|/)labels/", r"\1images/", relative))
        number = next((n for n in map(finder.find, twins) if n is not None), None)
        if number is not None and found.setdefault(number, path) != path:
            raise InputError(
                f"{folder}: both {found[number]} and {path} label '{dataset.name_of(number)}'"
            )
    return found


def read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads("".join(read_lines(path, _WHAT)), **options)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a readable {_WHAT}: {error}") from error


def read_class_names(path: Path) -> list[str]:
    """One a line, in the model's order. A line may start with its number."""
    lines = [line.strip() for line in read_lines(path, "file of classes")]
    while lines and not lines[-1]:
        lines.pop()
    numbered = [line.split(maxsplit=1) for line in lines]
    if all(cells[1:] and cells[0].rstrip(":") == str(i) for i, cells in enumerate(numbered)):
        return [cells[1] for cells in numbered]
    if "" in lines:
        raise InputError(f"{path}:{lines.index('') + 1}: a blank line would count as a class")
    return lines


def read_labels(path: Path, dataset: Dataset, count: int) -> tuple[list[object], bool]:
    """The labels of `count` samples in the dataset's order, and whether they went by position."""
    if path.suffix.lower() == ".json":
        entries = read_json(path, object_pairs_hook=tuple)
        if isinstance(entries, list) and not any(isinstance(e, tuple) for e in entries):
            return entries, True
        if not isinstance(entries, tuple):
            raise InputError(f'{path}: it must be a list, or one object such as {{"a.npy": 3}}')
        return by_file(entries, str(path), dataset), False
    lines = _entry_lines(path)
    try:
        rows = {number: _cells(line) for number, line in lines.items()}
    except csv.Error as error:
        raise InputError(f"{path}: not a readable {_WHAT}: {error}") from error
    if (in_turn := _in_turn(path, lines, rows, dataset, count)) is not None:
        return in_turn, True
    return by_file(_entries(path, rows), str(path), dataset), False


def by_file(entries: Iterable[tuple[str, object]], origin: str, dataset: Dataset) -> list[object]:
    """The labels in the dataset's order."""
    if not dataset.files:
        raise InputError(
            f"{origin}: these labels name files, and {dataset.origin} is not a folder of them",
            "Give one label a line, in the order of the samples.",
        )
    finder, labels = FileFinder(dataset.files), dict[int, object]()
    for name, label in entries:
        if (number := finder.find(name)) is None:
            continue
        if label is None or isinstance(label, tuple):
            raise InputError(
                f"{origin}: the label of '{dataset.name_of(number)}' is not a class number or name"
            )
        if repr(labels.setdefault(number, label)) != repr(label):
            raise InputError(f"{origin}: '{dataset.name_of(number)}' has two different labels")
    if missing := [number for number in range(len(dataset.files)) if number not in labels]:
        more = f" and {len(missing) - 1:,} more" if missing[1:] else ""
        raise InputError(
            f"{origin}: it has no label for '{dataset.name_of(missing[0])}'{more}",
            "Each entry is a file's name, and then its class.",
        )
    return [labels[number] for number in range(len(dataset.files))]


def _in_turn(
    path: Path,
    lines: Mapping[int, str],
    rows: Mapping[int, list[str]],
    dataset: Dataset,
    count: int,
) -> list[object] | None:
    """None if the lines name files."""
    table = list(rows.values())
    vectors = [line.replace(",", " ").replace(";", " ").split() for line in lines.values()]
    if len(vectors) == count + 1 and not _is_one_hot(vectors[0]):
        vectors = vectors[1:]
    if len(vectors) == count and all(map(_is_one_hot, vectors)):
        return [list(map(float, vector)) for vector in vectors]
    heading = [cell.lower() for cell in table[0]] if table else []
    if _names_files(table, dataset) or set(heading) & set(_FILE_HEADINGS):
        return None
    if column := [i for i, word in enumerate(heading) if word in LABEL_HEADINGS]:
        return _column(path, rows, column[0])
    if all(len(cells) == 1 for cells in table):
        labels = [cells[0] for cells in table]
        has_heading = len(labels) == count + 1 and labels[0] not in labels[1:]
        has_heading = has_heading and not is_number(labels[0])
        return list(labels[1:] if has_heading else labels)
    # Class names may have spaces in them.
    is_delimited = any(mark in line for line in lines.values() for mark in "\t,;")
    return None if is_delimited or all(is_number(c[-1]) for c in table) else list(lines.values())


def _column(path: Path, rows: Mapping[int, list[str]], column: int) -> list[object]:
    (_, heading), *body = rows.items()
    for line, cells in body:
        if len(cells) <= column or len(cells) > len(heading):
            raise InputError(f"{path}:{line}: its cells are not those of the heading")
    if heading[0].lower() in ("", "id", "index") and all(is_number(c[0]) for _, c in body):
        indices = [float(cells[0]) for _, cells in body]
        if indices != sorted(indices):
            raise InputError(
                f"{path}: its first column numbers the labels out of order",
                "Give them in the order of the samples, without that column.",
            )
    return [cells[column] for _, cells in body]


def _names_files(table: Iterable[list[str]], dataset: Dataset) -> bool:
    finder = FileFinder(dataset.files)
    rows = [cells for cells in table if cells[1:]]
    return any(finder.find(cells[0]) is not None for cells in rows) or any(
        finder.find(cell) is not None for cells in rows for cell in cells if not is_number(cell)
    )


def _is_one_hot(cells: list[str]) -> bool:
    if len(cells) < 2 or not all(map(is_number, cells)):
        return False
    return sorted(map(float, cells)) == [0] * (len(cells) - 1) + [1]


def _entry_lines(path: Path) -> dict[int, str]:
    """By their numbers, without blank lines and comments."""
    lines = enumerate(map(str.strip, read_lines(path, _WHAT)), 1)
    return {
        number: line
        for number, line in lines
        if line.strip(',;#"') and not line.startswith(("# ", "sep="))
    }


def _cells(line: str) -> list[str]:
    for delimiter in "\t;,":
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if len(cells) > 1:
            cells = [cell.strip() for cell in cells]
            while cells[1:] and not cells[-1]:
                cells.pop()
            return cells
    return cells if line.startswith('"') and line.endswith('"') else line.rsplit(maxsplit=1)


def _entries(path: Path, rows: Mapping[int, list[str]]) -> list[tuple[str, object]]:
    """Names and labels. Without a heading that names the columns, there are two."""
    name, label, start = 0, 1, 0
    for line, cells in rows.items():
        heading = [cell.lower() for cell in cells]
        named = [
            [heading.index(word) for word in words if word in heading]
            for words in (_FILE_HEADINGS, LABEL_HEADINGS)
        ]
        if all(named):
            name, label, start = named[0][0], named[1][0], line
            break
    body = {line: cells for line, cells in rows.items() if line > start}
    for line, cells in body.items():
        if len(cells) <= max(name, label) or (len(cells) > 2 and not start):
            raise InputError(
                f"{path}: line {line} must have a file's name and a class number or name, and "
                "any other columns need a heading with 'file' and 'label'"
            )
    return [(cells[name], cells[label]) for cells in body.values()]


def _path(name: str) -> PurePosixPath:
    # macOS and others spell an accent differently.
    return PurePosixPath(normalize("NFC", name).replace("\\", "/"))


def _unique(keys: Sequence[tuple[str, str]]) -> dict[str, int]:
    """The number of each file, by its key with a suffix and without, where no other has that."""
    found: dict[str, int] = {}
    for index in (1, 0):
        counts = Counter(pair[index] for pair in keys)
        found |= {pair[index]: n for n, pair in enumerate(keys) if counts[pair[index]] == 1}
    return found
