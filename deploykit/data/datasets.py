"""A dataset: samples in order, read one at a time."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from deploykit.data.array_files import read_arrays, read_stored_inputs
from deploykit.data.columns import UNNAMED, ArrayColumn, Column, read_columns
from deploykit.data.file_order import in_order
from deploykit.data.input_rules import InputRules
from deploykit.data.tensors import Array, Tensors, TensorSpec
from deploykit.errors import InputError
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.support.terminal import one_line

DatasetSource = PathLike | Mapping[str, Array]

_SAMPLE_SUFFIXES = (".npy", ".npz", ".safetensors", ".pb")
_TEST_DATA_SET = re.compile(r"test_data_set_\d+")


class Dataset(ABC):
    """The samples as they are stored, which no model has looked at."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.notes: list[str] = []
        self.files: Sequence[str] = ()
        """The name of each sample, if it is a folder."""
        self._fitted: tuple[InputRules, Samples] | None = None

    @abstractmethod
    def names(self) -> Collection[str]:
        """Of its arrays."""

    @abstractmethod
    def count(self, names: Sequence[str]) -> int:
        """How many samples those arrays hold."""

    @abstractmethod
    def rows(self, names: Sequence[str], numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        """Those arrays of each sample. `numbers` must ascend."""

    def name_of(self, number: int) -> str:
        return f"sample {number}"

    @property
    def is_uniform(self) -> bool:
        """Whether all samples have the first one's types and shapes."""
        return True

    def samples(self, rules: InputRules) -> "Samples":
        """Its samples as a model takes them, every one of which has been checked."""
        if not self._fitted or self._fitted[0] != rules:
            self._fitted = rules, Samples(self, rules)
        return self._fitted[1]


class Samples:
    def __init__(self, dataset: Dataset, rules: InputRules) -> None:
        self.dataset = dataset
        self.rules = rules
        self._specs = _specs_by_array(dataset, rules)
        self._count = dataset.count(list(self._specs))
        if not self._count:
            raise InputError(f"{dataset.origin}: it holds no samples")
        is_first_enough = dataset.is_uniform and not rules.index_limits
        if is_first_enough:
            next(self.take([0]))
            return
        with progress.step("Checking the samples", self._count) as advance:
            for _ in self:
                advance(1)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return self.take(range(self._count))

    def take(self, numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        """`numbers` must ascend."""
        for number, row in zip(numbers, self.dataset.rows(list(self._specs), numbers), strict=True):
            arrays = {self._specs[n].name: _with_batch(a, self._specs[n]) for n, a in row.items()}
            yield self.rules.checked(arrays, f"{self.dataset.origin}, {self.name_of(number)}")

    def name_of(self, number: int) -> str:
        return self.dataset.name_of(number)

    @property
    def arrays_used(self) -> list[str]:
        return list(self._specs)

    def spread(self, most: int) -> list[int]:
        """The numbers of so many samples, from the first to the last."""
        return sorted(set(np.linspace(0, self._count - 1, most).round().astype(int).tolist()))

    def notes(self, used: Collection[str] = ()) -> list[str]:
        """Says what was ignored. `used` names arrays that served as something else than inputs."""
        names = [f"'{n}'" for n in self.dataset.names() if n not in self._specs and n not in used]
        note = f"These arrays of the dataset were ignored: {one_line(', '.join(names))}."
        return [*self.dataset.notes, note] if names else list(self.dataset.notes)


def open_dataset(source: DatasetSource, beside: PathLike | None = None) -> Dataset:
    """`beside` is a file that is no sample, though it may lie among them."""
    if isinstance(source, Mapping):
        return _Arrays("dataset", {n: ArrayColumn(np.asarray(a)) for n, a in source.items()})
    path = Path(source)
    if path.is_dir():
        return _Folder(path, None if beside is None else Path(beside).resolve())
    return _Arrays(str(path), read_columns(path))


class _Arrays(Dataset):
    def __init__(self, origin: str, columns: Mapping[str, Column]) -> None:
        super().__init__(origin)
        self._columns = columns

    def names(self) -> Collection[str]:
        return self._columns.keys()

    def count(self, names: Sequence[str]) -> int:
        columns = {name: self._columns[name] for name in names}
        if objects := [name for name, column in columns.items() if column.dtype.hasobject]:
            raise InputError(f"{self.origin}: '{objects[0]}' is not a plain array")
        lengths = {name: column.shape[0] for name, column in columns.items() if column.shape}
        if not lengths:
            raise InputError(f"{self.origin}: no array has a first axis that counts samples")
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"'{name}' has {count:,}" for name, count in lengths.items())
            raise InputError(f"{self.origin}: the arrays differ in number of samples: {listing}")
        return next(iter(lengths.values()))

    def rows(self, names: Sequence[str], numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        for row in zip(*(self._columns[name].rows(numbers) for name in names), strict=True):
            yield dict(zip(names, row, strict=True))


class _Folder(Dataset):
    """A file for each sample."""

    def __init__(self, path: Path, beside: Path | None) -> None:
        super().__init__(str(path))
        self._path = path
        try:
            names = [entry.name for entry in path.iterdir() if not entry.name.startswith(".")]
        except OSError as error:
            raise InputError(f"{path}: cannot read the dataset: {error.strerror}") from error
        if beside and beside.parent == path.resolve() and beside.name in names:
            names.remove(beside.name)
        self.files = in_order(list(filter(_is_sample, names)))
        if not self.files:
            raise InputError(f"{path}: it has no {', '.join(_SAMPLE_SUFFIXES)} files")
        if others := sorted(name for name in names if not _is_sample(name)):
            more = f" and {len(others) - 1:,} more" if others[1:] else ""
            self.notes.append(f"'{one_line(others[0])}'{more} in the dataset's folder: ignored.")
        self._names = list(self._read(0))

    @property
    def is_uniform(self) -> bool:
        return False

    def names(self) -> Collection[str]:
        return self._names

    def name_of(self, number: int) -> str:
        return one_line(self.files[number])

    def count(self, names: Sequence[str]) -> int:
        return len(self.files)

    def rows(self, names: Sequence[str], numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        for number in numbers:
            arrays = self._read(number)
            if missing := [name for name in names if name not in arrays]:
                path = self._path / self.files[number]
                raise InputError(f"{path}: it has no array '{missing[0]}', as the first sample has")
            yield {name: arrays[name] for name in names}

    def _read(self, number: int) -> Tensors:
        path = self._path / self.files[number]
        if not path.is_dir():
            return read_arrays(path, [UNNAMED])
        inputs = read_stored_inputs(path)
        return {UNNAMED: inputs[0][1]} if len(inputs) == 1 else dict(inputs)


def _is_sample(name: str) -> bool:
    return name.lower().endswith(_SAMPLE_SUFFIXES) or bool(_TEST_DATA_SET.fullmatch(name.lower()))


def _specs_by_array(dataset: Dataset, rules: InputRules) -> dict[str, TensorSpec]:
    """The input that each of the dataset's arrays feeds. Others are left out."""
    wanted = {spec.name: spec for spec in rules.streamed}
    if not wanted:
        raise InputError(f"{dataset.origin}: the model has no input that a dataset could feed")
    found = {}
    for name in dataset.names():
        if (own_name := rules.aliases.get(name, name)) in wanted:
            found[name] = wanted.pop(own_name)
    if not found and len(wanted) == 1 and UNNAMED in dataset.names():
        return {UNNAMED: wanted.popitem()[1]}
    if wanted:
        held = ", ".join(f"'{name}'" for name in dataset.names()) or "nothing"
        held = "one unnamed array" if list(dataset.names()) == [UNNAMED] else one_line(held)
        raise MissingInputs(
            f"{dataset.origin}: no samples for input {', '.join(map(str, wanted.values()))}",
            f"It holds {held}. Arrays go by the model's names.",
        )
    return found


class MissingInputs(InputError):
    """A dataset lacks an input, which may be state that the user has not declared."""


def _with_batch(array: Array, spec: TensorSpec) -> Array:
    """A batch axis of 1, or a free one, may be left out of a dataset."""
    can_be_one = bool(spec.shape) and (spec.shape[0] == 1 or isinstance(spec.shape[0], str))
    return array[np.newaxis] if can_be_one and array.ndim == len(spec.shape) - 1 else array
