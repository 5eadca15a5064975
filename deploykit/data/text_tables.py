"""Reads CSV files as spreadsheets, pandas and NumPy write them, one row at a time."""

import csv
import itertools
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from deploykit.errors import InputError
from deploykit.support.files import check_readable
from deploykit.support.terminal import one_line

TABLE_SUFFIXES = (".csv", ".tsv")

Row = tuple[int, list[str]]
"""A line's number, and its cells."""

_LINES_TO_TELL = 50
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
_WITH_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.I | re.A)
_PERHAPS_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SWITCHES = {"true": "1", "false": "0"}


def read_lines(path: Path, what: str) -> Iterator[str]:
    """Bytes that are no UTF-8 are spelled out, so that different words stay different."""
    check_readable(path, what)
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding, errors="backslashreplace") as file:
            yield from file
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: not a readable {what}: {error}") from error


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


class Table:
    """A CSV file with a header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._delimiter = self._likeliest_delimiter()
        first = list(itertools.islice(self._filled_rows(), _LINES_TO_TELL))
        self._header_line, self._heading = self._header_among(first)
        self.header = _numbered_apart(self._heading)
        self.count, self.has_numbers = 0, [False] * len(self.header)
        self._has_decimal_commas = False
        for _, cells in self.rows():
            self.count += 1
            self._survey(cells)

    def rows(self) -> Iterator[Row]:
        width = len(self.header)
        for line, cells in self._filled_rows():
            # Files that were joined repeat their header.
            if line <= self._header_line or cells[0].startswith("# ") or cells == self._heading:
                continue
            if len(cells) > width:
                raise InputError(
                    f"{self.path}:{line}: it has {len(cells)} cells, and the header {width}"
                )
            yield line, cells + [""] * (width - len(cells))

    def take(self, numbers: Sequence[int]) -> Iterator[Row]:
        """`numbers` must ascend."""
        rows, passed = self.rows(), 0
        for number in numbers:
            yield next(itertools.islice(rows, number - passed, None))
            passed = number + 1

    def number(self, row: Row, column: int) -> str:
        """A cell as Python spells numbers."""
        line, cells = row
        if is_number(text := self._plain(cells[column])):
            return text
        where = f"{self.path}:{line}: column '{one_line(self.header[column])}'"
        if not cells[column]:
            raise InputError(f"{where} is empty", "Write nan for a value that is missing.")
        raise InputError(
            f"{where} holds '{one_line(cells[column])}', which is not a plain number",
            "Write numbers with one kind of decimal mark, and with no units or marks of thousands.",
        )

    def text(self, row: Row, column: int) -> str:
        cell = row[1][column]
        return plain if is_number(plain := self._plain(cell)) else cell

    def _plain(self, cell: str) -> str:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if self._has_decimal_commas:
            # Beside decimal commas, a point marks thousands.
            return "" if "." in cell else _SWITCHES.get(cell.lower(), cell.replace(",", "."))
        return _SWITCHES.get(cell.lower(), cell)

    def _survey(self, cells: list[str]) -> None:
        for column, cell in enumerate(cells):
            if "," in cell and _WITH_COMMA.fullmatch(cell):
                self._has_decimal_commas |= not _PERHAPS_THOUSANDS.fullmatch(cell)
                self.has_numbers[column] = True
            elif not self.has_numbers[column]:
                self.has_numbers[column] = is_number(self._plain(cell))

    def _likeliest_delimiter(self) -> str:
        lines = filter(str.strip, read_lines(self.path, "table"))
        first = list(itertools.islice(lines, _LINES_TO_TELL))
        # A comma is last, since beside the others it may be a decimal mark.
        found = (mark for mark in "\t;|" if 2 * sum(mark in line for line in first) > len(first))
        return next(found, ",")

    def _filled_rows(self) -> Iterator[Row]:
        """Without the empty cells at their ends."""
        lines = read_lines(self.path, "table")
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{self.path}:{reader.line_num}: not CSV: {error}") from error

    def _header_among(self, rows: list[Row]) -> Row:
        """The first that is as wide as most. Those above it are a title."""
        if not rows:
            raise InputError(f"{self.path}: it holds no samples")
        width = statistics.median_high(len(cells) for _, cells in rows)
        position = next(i for i, (_, cells) in enumerate(rows) if len(cells) >= width)
        line, cells = rows[position]
        # numpy.savetxt writes its header as a comment, and pandas numbers columns with no names.
        cells[0] = cells[0].removeprefix("# ")
        numbers = [cell for cell in cells if is_number(cell.replace(",", "."))]
        are_positions = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
        if 2 * len(numbers) >= len(cells) and not are_positions:
            raise InputError(
                f"{self.path}:{line}: it holds numbers, where a header must name each column"
            )
        return line, cells


def _numbered_apart(names: Sequence[str]) -> list[str]:
    """As pandas tells columns of one name apart."""
    seen, found = Counter[str](), []
    for name in names:
        found.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found
