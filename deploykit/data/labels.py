"""The class of each sample of a dataset, and signs that labels and samples do not match."""

import csv
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np

from deploykit.data.columns import UNNAMED
from deploykit.data.datasets import Dataset, Samples, open_dataset
from deploykit.data.file_order import by_numbers
from deploykit.data.scoring import Tally
from deploykit.data.tensors import Array, format_shape
from deploykit.errors import InputError
from deploykit.support.files import PathLike, check_readable
from deploykit.support.terminal import one_line

LabelsSource = PathLike | Array | Mapping[str, int]

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
LABEL_SUFFIXES = (".npy", *_TABLE_SUFFIXES)
_HEADINGS = ("file", "filename", "path", "image", "name"), ("label", "class", "target")


class Labels:
    """From an array of the dataset, an .npy file, or a table that names each sample's file."""

    def __init__(self, source: LabelsSource, samples: Samples) -> None:
        dataset = samples.dataset
        self.arrays_used: list[str] = []
        self.origin, self._name = "labels", UNNAMED
        self._files_by_position: Sequence[str] = ()
        if isinstance(source, Mapping):
            self._dataset = _by_file(source.items(), self.origin, dataset)
        elif isinstance(source, np.ndarray | list | tuple):
            self._dataset = open_dataset({UNNAMED: np.asarray(source)})
            self._files_by_position = dataset.files
        elif str(source) in dataset.names():
            self._dataset, self._name, self.origin = dataset, str(source), dataset.origin
            self.arrays_used.append(self._name)
        elif Path(source).suffix.lower() in _TABLE_SUFFIXES:
            self.origin = str(source)
            self._dataset = _by_file(_read_table(Path(source)), self.origin, dataset)
        else:
            self._dataset, self.origin = _array_file(Path(source), dataset), str(source)
            self._files_by_position = dataset.files
        if (count := self._dataset.count([self._name])) != len(samples):
            raise InputError(f"{self.origin}: it has {count:,} labels for {len(samples):,} samples")
        self._count = count
        extremes = np.array([(row.min(), row.max()) for row in self])
        self.smallest, self.largest = int(extremes.min()), int(extremes.max())

    def __iter__(self) -> Iterator[Array]:
        return self.take(range(self._count))

    def take(self, numbers: Sequence[int]) -> Iterator[Array]:
        """For each sample, a vector with one label, or with one for each of its rows."""
        for number, row in zip(numbers, self._dataset.rows([self._name], numbers), strict=True):
            labels = row[self._name]
            if not _are_class_numbers(labels):
                raise InputError(
                    f"{self.origin}: the label of sample {number} is not a class number "
                    f"({labels.dtype.name} {format_shape(labels.shape)})",
                    "Labels are whole numbers from 0.",
                )
            yield labels.astype(np.int64).ravel()

    def tally(self, output: str, columns: Sequence[int | str] = ()) -> Tally:
        """An empty one, for an output to be scored against these."""
        return Tally(output, self.largest, columns, smallest_label=self.smallest)

    def check_fit(self, tally: Tally, numbers: Sequence[int]) -> None:
        """Refuses labels that the answers to those samples fit far better when read otherwise."""
        self._check_first_class(tally)
        if self._files_by_position and len(tally.answers) == len(numbers):
            self._check_order(np.array(tally.answers), list(numbers))

    def _check_first_class(self, tally: Tally) -> None:
        causes = {
            -1: ("seem to start from 1", "Class numbers start at 0, so subtract 1 from each."),
            1: (
                "seem to be one below the model's classes",
                "If the model's class 0 is a background, add 1 to each.",
            ),
        }
        for shift, (cause, remedy) in causes.items():
            fitting = {a: n for (label, a), n in tally.confusion.items() if a == label + shift >= 0}
            # A model that always gives one answer fits some shift by accident.
            if len(fitting) < 2:
                continue
            right = sum(fitting.values())
            if _is_far_better(right, tally.right, right + tally.right, tally.confusion.total()):
                raise InputError(
                    f"{self.origin}: the labels {cause}, so no accuracy is given", remedy
                )

    def _check_order(self, answers: Array, numbers: list[int]) -> None:
        files, labels = self._files_by_position, np.concatenate(list(self))
        is_right = answers == labels[numbers]
        orders = {
            "in the order of sorted(), in which 10 comes before 9": sorted(files),
            "in natural order, in which 10 comes after 9": by_numbers(files),
            "in the order of the decimal numbers": by_numbers(files, with_fractions=True),
            "in the order of the names, whatever their case": sorted(files, key=str.lower),
        }
        counts = {}
        for cause, order in orders.items():
            label_of = dict(zip(order, labels, strict=True))
            fits = answers == [label_of[files[number]] for number in numbers]
            if _is_far_better(fits.sum(), is_right.sum(), (fits != is_right).sum(), len(numbers)):
                counts[cause] = fits.sum()
        if counts:
            raise InputError(
                f"{self.origin}: the labels seem to be {max(counts, key=counts.__getitem__)}, and "
                "the files are read in another order, so no accuracy is given",
                "Give --labels a .csv file with a line such as "
                f"'{one_line(files[0])},3' for each sample.",
            )


def _is_far_better(right: int, rival: int, disputed: int, total: int) -> bool:
    """McNemar's test at three standard deviations, for a reading that is mostly right."""
    return right > rival and right - rival >= 3 * math.sqrt(disputed) and 3 * right > total


def _are_class_numbers(labels: Array) -> bool:
    if labels.dtype.kind not in "biuf" or not labels.size:
        return False
    wide = labels.astype(np.float64)
    return bool(((wide >= 0) & (wide < 2**31) & (wide == np.floor(wide))).all())


def _array_file(path: Path, dataset: Dataset) -> Dataset:
    if path.suffix.lower() != ".npy":
        names = ", ".join(f"'{name}'" for name in dataset.names() if name != UNNAMED)
        held = f"The dataset holds {one_line(names)}. " if names else ""
        raise InputError(
            f"--labels: '{path}' is neither an .npy file nor an array of {dataset.origin}",
            f"{held}A table that names files may be {', '.join(_TABLE_SUFFIXES)}.",
        )
    labels = open_dataset(path)
    if UNNAMED not in labels.names():
        raise InputError(f"{path}: it is an archive of arrays, and not one array")
    return labels


def _by_file(entries: Iterable[tuple[str, object]], origin: str, dataset: Dataset) -> Dataset:
    """The labels in the dataset's order. A name may have folders before it, and any suffix."""
    if not dataset.files:
        raise InputError(
            f"{origin}: these labels name files, and {dataset.origin} is not a folder of them",
            "Give an .npy file with a label for each sample.",
        )
    stems = Counter(Path(file).stem for file in dataset.files)
    known = {Path(file).stem: file for file in dataset.files if stems[Path(file).stem] == 1}
    known |= {file: file for file in dataset.files}
    # macOS and others spell an accent differently.
    known = {normalize("NFC", name): file for name, file in known.items()}
    labels: dict[str, int] = {}
    for given, label in entries:
        path = PurePosixPath(normalize("NFC", str(given)).replace("\\", "/"))
        file = known.get(path.name)
        # The 5 of t_100.5 is no suffix.
        if file is None and not path.suffix[1:].isdigit():
            file = known.get(path.stem)
        if file is None:
            continue
        if (number := _class_number(label)) is None:
            raise InputError(
                f"{origin}: the label of '{one_line(file)}' is not a class number: "
                f"{one_line(repr(label))}",
                "Labels are whole numbers from 0.",
            )
        if labels.setdefault(file, number) != number:
            raise InputError(f"{origin}: '{one_line(file)}' has two different labels")
    if missing := [file for file in dataset.files if file not in labels]:
        more = f" and {len(missing) - 1:,} more" if missing[1:] else ""
        raise InputError(
            f"{origin}: it has no label for '{one_line(missing[0])}'{more}",
            "Each entry is a file's name, and then its class number.",
        )
    return open_dataset({UNNAMED: np.array([labels[file] for file in dataset.files])})


def _class_number(label: object) -> int | None:
    try:
        number = np.asarray(float(label) if isinstance(label, str) else label)
    except ValueError:
        return None
    return int(number.item()) if number.size == 1 and _are_class_numbers(number) else None


def _read_table(path: Path) -> list[tuple[str, object]]:
    """Names and labels. A heading is one more entry, which names no file."""
    check_readable(path, "file of labels")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json":
            lines = enumerate(map(str.strip, text.split("\n")), 1)
            return _entries({n: _cells(line) for n, line in lines if _is_entry(line)})
        entries = json.loads(text, object_pairs_hook=tuple)
        if not isinstance(entries, tuple):
            raise ValueError('it must be one object, such as {"a.npy": 3}')
        return list(entries)
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"{path}: not a readable table of labels: {error}") from error


def _is_entry(line: str) -> bool:
    return bool(line.strip(",;#")) and not line.startswith("# ")


def _cells(line: str) -> list[str]:
    for delimiter in "\t,;":
        cells = next(
            csv.reader([line.rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True)
        )
        if len(cells) > 1:
            return [cell.strip() for cell in cells]
    return line.rsplit(maxsplit=1)


def _entries(rows: Mapping[int, list[str]]) -> list[tuple[str, object]]:
    """`rows` go by line number. Without a heading that names the columns, there are two."""
    heading = [cell.lower() for cell in next(iter(rows.values()), [])]
    named = [[heading.index(word) for word in words if word in heading] for words in _HEADINGS]
    name, label = (found[0] for found in named) if all(named) else (0, 1)
    for number, cells in rows.items():
        if len(cells) <= max(name, label) or (len(cells) > 2 and not all(named)):
            raise ValueError(
                f"line {number} must have a file's name and a class number, and any other "
                "columns need a heading with 'file' and 'label'"
            )
    return [(cells[name], cells[label]) for cells in rows.values()]
