"""The class of each sample of a dataset, and signs that labels and samples do not match."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from deploykit.data.columns import UNNAMED
from deploykit.data.datasets import Dataset, Samples, open_dataset
from deploykit.data.file_order import by_numbers
from deploykit.data.label_files import TEXT_SUFFIXES, by_file, read_labels
from deploykit.data.scoring import NO_ANSWER, Tally
from deploykit.data.tensors import Array, format_shape
from deploykit.data.text_tables import is_number
from deploykit.errors import InputError, suggest
from deploykit.support.files import PathLike
from deploykit.support.terminal import one_line

LabelsSource = PathLike | Array | Sequence[int | str] | Mapping[str, int | str]

LABEL_SUFFIXES = (".npy", *TEXT_SUFFIXES)
CLASSES_HINT = "Give --classes a file with the model's classes in their order, one name a line."


def class_folders(dataset: Dataset) -> list[str]:
    """The subfolder of each sample, if they all lie one deep."""
    parts = [file.split("/") for file in dataset.files]
    return [each[0] for each in parts] if all(len(each) == 2 for each in parts) else []


class StoredLabels:
    """One for each sample, as they are stored: numbers of any shape, or names."""

    def __init__(self, source: LabelsSource, samples: Samples) -> None:
        dataset, self._count = samples.dataset, len(samples)
        self.arrays_used: list[str] = []
        self.origin, self._name, self.is_by_position = "labels", UNNAMED, False
        self.are_folders = False
        self.listed_classes: Sequence[str] = ()
        """From a file that lists the classes of the dataset's subfolders."""
        if isinstance(source, Mapping):
            self._dataset = self._holding(by_file(source.items(), self.origin, dataset))
        elif not isinstance(source, str | Path) and not hasattr(source, "__fspath__"):
            self._dataset, self.is_by_position = self._holding(source), True
        elif name := dataset.name_for(str(source)):
            self._dataset, self._name, self.origin = dataset, name, dataset.origin
            self.arrays_used.append(self._name)
        else:
            self.origin = str(source)
            self._dataset = self._read(Path(self.origin), dataset)
        if (count := self._dataset.count([self._name])) != len(samples):
            raise InputError(f"{self.origin}: it has {count:,} labels for {len(samples):,} samples")

    def __iter__(self) -> Iterator[Array]:
        return self.take(range(self._count))

    def take(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Text that spells a number is that number."""
        for row in self._dataset.rows([self._name], numbers):
            label = row[self._name]
            if label.dtype.kind in "SU":
                label = (
                    np.char.decode(label, errors="replace") if label.dtype.kind == "S" else label
                )
                if all(map(is_number, label.flat)):
                    label = label.astype(np.float64)
            yield np.asarray(label)

    def _read(self, path: Path, dataset: Dataset) -> Dataset:
        folders = class_folders(dataset)
        if folders and path.resolve() == dataset.folder.resolve():
            self.are_folders = True
            return self._holding(folders)
        if path.suffix.lower() not in TEXT_SUFFIXES:
            self.is_by_position = True
            return _array_file(path, dataset)
        labels, self.is_by_position = read_labels(path, dataset, self._count)
        names = list(map(str, labels))
        if folders and len(set(names)) == len(names) != self._count and set(folders) <= set(names):
            self.listed_classes, self.is_by_position, self.are_folders = names, False, True
            return self._holding(folders)
        return self._holding(labels)

    def _holding(self, labels: object) -> Dataset:
        try:
            array = np.asarray(labels)
            is_text = array.dtype.hasobject and all(isinstance(each, str) for each in array.flat)
            array = array.astype(str) if is_text else array
            if array.dtype.hasobject:
                raise ValueError
        except ValueError as error:
            raise InputError(f"{self.origin}: a label is not a class number or a name") from error
        return open_dataset({UNNAMED: array})


class Labels:
    """Class numbers, from numbers, one-hot rows or names."""

    def __init__(self, source: LabelsSource, samples: Samples, classes: Sequence[str] = ()) -> None:
        """`classes` are the model's, in order. Without them, names are numbered as they sort."""
        self._stored = stored = StoredLabels(source, samples)
        self._name_of, self._count = samples.name_of, len(samples)
        self.arrays_used, self.origin = stored.arrays_used, stored.origin
        self._files_by_position = samples.dataset.files if stored.is_by_position else ()
        self._is_one_hot = all(map(_is_one_hot, stored))
        self.names = list(classes or stored.listed_classes)
        """Of the classes, where they are known."""
        self._is_named = any(label.dtype.kind == "U" for label in stored)
        self._is_named |= stored.are_folders and bool(self.names)
        # Training may have sorted numbered folders as text, with 10 before 2.
        self._is_order_guessed = (self._is_named or stored.are_folders) and not self.names
        if self._is_order_guessed and self._is_named:
            self.names = sorted({_spelled(each) for label in stored for each in label.flat})
            _check_are_distinct(self.names, self.origin)
        self._numbers = {_spelled(name): number for number, name in enumerate(self.names)}
        extremes = np.array([(row.min(), row.max()) for row in self])
        self.smallest, self.largest = int(extremes.min()), int(extremes.max())

    def __iter__(self) -> Iterator[Array]:
        return self.take(range(self._count))

    def take(self, numbers: Sequence[int]) -> Iterator[Array]:
        """For each sample, a vector with one label, or with one for each of its rows."""
        for number, labels in zip(numbers, self._stored.take(numbers), strict=True):
            if self._is_one_hot:
                labels = np.asarray(labels.argmax(-1))
            elif self._is_named:
                labels = np.array([self._number_of(each, number) for each in labels.flat])
            if not _are_class_numbers(labels):
                raise InputError(
                    f"{self.origin}: the label of {self._name_of(number)} is not a class number "
                    f"({labels.dtype.name} {format_shape(labels.shape)})",
                    "Labels are whole numbers from 0, one-hot rows or names.",
                )
            yield labels.astype(np.int64).ravel()

    def tally(self, output: str, columns: Sequence[int | str] = ()) -> Tally:
        """An empty one, for an output to be scored against these."""
        return Tally(output, self.largest, columns, smallest_label=self.smallest)

    def check_fit(self, tally: Tally, numbers: Sequence[int]) -> None:
        """Refuses labels that the answers to those samples fit far better when read otherwise."""
        if not self._is_named:
            self._check_first_class(tally)
        if self._is_order_guessed:
            self._check_names(tally)
        if self._files_by_position and len(tally.answers) == len(numbers):
            self._check_order(np.array(tally.answers), list(numbers))

    def _number_of(self, label: object, sample: int) -> int:
        if not (name := _spelled(label)):
            raise InputError(f"{self.origin}: the label of {self._name_of(sample)} is empty")
        if name not in self._numbers:
            raise InputError(
                f"{self.origin}: the label of {self._name_of(sample)} is '{one_line(name)}', "
                "which is none of the model's classes",
                one_line(suggest(name, self.names)),
            )
        return self._numbers[name]

    def _check_names(self, tally: Tally) -> None:
        if self.names and tally.classes not in (None, len(self.names)):
            listing = one_line(", ".join(self.names[:10]) + (", ..." if self.names[10:] else ""))
            raise InputError(
                f"{self.origin}: the labels name {len(self.names):,} classes ({listing}), and "
                f"output '{tally.output}' has {tally.classes:,}, so their numbers are not known",
                CLASSES_HINT,
            )
        # Each name takes its commonest answer that no other name has taken.
        answers: dict[int, int] = {}
        for (label, answer), _ in tally.confusion.most_common():
            if label not in answers and answer not in (NO_ANSWER, *answers.values()):
                answers[label] = answer
        right = sum(tally.confusion[pair] for pair in answers.items())
        shared = sum(tally.confusion[pair] for pair in answers.items() if pair[0] == pair[1])
        disputed = right + tally.right - 2 * shared
        if is_far_better(right, tally.right, disputed, tally.confusion.total()):
            raise InputError(
                f"{self.origin}: the model's classes seem not to be in the order in which their "
                "names sort, so no accuracy is given",
                CLASSES_HINT,
            )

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
            if is_far_better(right, tally.right, right + tally.right, tally.confusion.total()):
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
            if is_far_better(fits.sum(), is_right.sum(), (fits != is_right).sum(), len(numbers)):
                counts[cause] = fits.sum()
        if counts:
            raise InputError(
                f"{self.origin}: the labels seem to be {max(counts, key=counts.__getitem__)}, and "
                "the files are read in another order, so no accuracy is given",
                "Give --labels a .csv file with a line such as "
                f"'{one_line(files[0])},3' for each sample.",
            )


def is_far_better(right: int, rival: int, disputed: int, total: int) -> bool:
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
            f"{held}A file of labels may also be {', '.join(TEXT_SUFFIXES)}.",
        )
    labels = open_dataset(path)
    if UNNAMED not in labels.names():
        raise InputError(f"{path}: it is an archive of arrays, and not one array")
    return labels


def _check_are_distinct(names: Sequence[str], origin: str) -> None:
    """A second spelling would shift the numbers of the classes after it."""
    seen: dict[str, str] = {}
    for name in names:
        plain = normalize("NFKC", name).casefold().strip(".,; ")
        # Capitals may well be classes of their own in an alphabet.
        if len(plain) > 1 and seen.setdefault(plain, name) != name:
            raise InputError(
                f"{origin}: '{one_line(seen[plain])}' and '{one_line(name)}' seem to be one class",
                "Spell them alike or, if they are two, list the classes with --classes.",
            )


def _is_one_hot(label: Array) -> bool:
    if label.dtype.kind not in "biuf" or not label.ndim or label.shape[-1] < 2:
        return False
    return bool(((label == 0) | (label == 1)).all() and (label.sum(-1) == 1).all())


def _spelled(label: object) -> str:
    """A name. Among names, a class called 7 has been read as a number."""
    return normalize("NFC", label).strip() if isinstance(label, str) else f"{label:g}"
