"""A dataset: samples in order, read one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from deploykit.data.columns import UNNAMED, ArrayColumn, Column, read_columns
from deploykit.data.conforming import conformed
from deploykit.data.input_rules import InputRules
from deploykit.data.pictures import Placement, picture_size
from deploykit.data.recordings import Recordings, sound_taken
from deploykit.data.sample_files import (
    ARRAYS,
    PICTURES,
    SOUNDS,
    Listing,
    list_samples,
    read_sample_arrays,
)
from deploykit.data.table_inputs import columns_by_input, order_notes, row_input
from deploykit.data.tensors import Array, TensorSpec
from deploykit.data.text_tables import TABLE_SUFFIXES, Table
from deploykit.errors import InputError
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.support.terminal import one_line

DatasetSource = PathLike | Mapping[str, Array]


class Dataset(ABC):
    """The samples as they are stored, which no model has looked at."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.notes: list[str] = []
        self.folder = Path()
        self.files: Sequence[str] = ()
        """The name of each sample, if it is a folder."""
        self.kind = ARRAYS
        self.labels_name: str | None = None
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

    def path_of(self, number: int) -> Path:
        return self.folder / self.files[number]

    def feeds(self, rules: InputRules) -> dict[str, TensorSpec]:
        """The input that each of its arrays feeds. Others are left out."""
        wanted, found = {spec.name: spec for spec in rules.streamed}, {}
        for name in self.names():
            if (own_name := rules.aliases.get(name, name)) in wanted:
                found[name] = wanted.pop(own_name)
        spare = [name for name in self.names() if name != self.labels_name]
        if not found and len(wanted) == 1 and (len(spare) == 1 or UNNAMED in spare):
            return {UNNAMED if UNNAMED in spare else spare[0]: wanted.popitem()[1]}
        if wanted:
            held = ", ".join(f"'{name}'" for name in self.names()) or "nothing"
            held = "one unnamed array" if list(self.names()) == [UNNAMED] else one_line(held)
            raise MissingInputs(
                f"{self.origin}: no samples for input {', '.join(map(str, wanted.values()))}",
                f"It holds {held}. Several arrays go by the model's names.",
            )
        return found

    def inputs(self, rules: InputRules, numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        """Those samples' arrays, by the model's names and not yet checked."""
        specs = self.feeds(rules)
        for row in self.rows(list(specs), numbers):
            yield {specs[name].name: array for name, array in row.items()}

    def notes_for(self, rules: InputRules) -> list[str]:
        return list(self.notes)

    def name_for(self, given: str) -> str | None:
        """The array that the user means. Case counts only where it tells two apart."""
        if given in self.names():
            return given
        alike = [name for name in self.names() if name.casefold() == given.casefold()]
        return alike[0] if len(alike) == 1 and not Path(given).is_file() else None

    def check(self, samples: "Samples", advance: Callable[[int], None]) -> None:
        for _ in samples:
            advance(1)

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
        if not rules.streamed:
            raise InputError(f"{dataset.origin}: the model has no input that a dataset could feed")
        self._specs = dataset.feeds(rules)
        self._count = dataset.count(list(self._specs))
        if not self._count:
            raise InputError(f"{dataset.origin}: it holds no samples")
        is_first_enough = dataset.is_uniform and not rules.index_limits
        if is_first_enough:
            next(self.take([0]))
            return
        with progress.step("Checking the samples", self._count) as advance:
            dataset.check(self, advance)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return self.take(range(self._count))

    def take(self, numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        """`numbers` must ascend."""
        specs = {spec.name: spec for spec in self.rules.streamed}
        for number, given in zip(numbers, self.dataset.inputs(self.rules, numbers), strict=True):
            origin = f"{self.dataset.origin}, {self.name_of(number)}"
            arrays = {name: conformed(array, specs[name], origin) for name, array in given.items()}
            yield self.rules.checked(arrays, origin)

    def name_of(self, number: int) -> str:
        return self.dataset.name_of(number)

    def picture(self, number: int) -> Path | None:
        return self.dataset.path_of(number) if self.dataset.kind is PICTURES else None

    def placement(self, number: int) -> Placement:
        """Of a sample in the model's frame. One that is no picture is a frame already."""
        if len(self.rules.frames) != 1:
            raise InputError("boxes and masks are measured in a frame, and the model takes none")
        (frame,), path = self.rules.frames.values(), self.picture(number)
        return Placement.of(picture_size(path) if path else (frame.width, frame.height), frame)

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
        notes = self.dataset.notes_for(self.rules)
        return [*notes, note] if names else notes


def open_dataset(source: DatasetSource, labels: object = None) -> Dataset:
    """What `labels` names is no sample and no input, though it may lie among them."""
    labels_name = str(labels) if isinstance(labels, str | Path) else None
    dataset: Dataset
    if isinstance(source, Mapping):
        dataset = _Arrays("dataset", {n: ArrayColumn(np.asarray(a)) for n, a in source.items()})
    elif (path := Path(source)).is_dir():
        beside = Path(labels_name).resolve() if labels_name else None
        listing = list_samples(path, beside)
        dataset = Sounds(path, listing) if listing.kind is SOUNDS else _Folder(path, listing)
    elif path.suffix.lower() in SOUNDS.suffixes:
        dataset = Sounds(path, None)
    elif path.suffix.lower() in TABLE_SUFFIXES:
        dataset = _Table(path)
    else:
        dataset = _Arrays(str(path), read_columns(path))
    dataset.labels_name = labels_name and (dataset.name_for(labels_name) or labels_name)
    return dataset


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


class _Table(Dataset):
    """A line for each sample. Its columns are its arrays, and several may feed one input."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._table = Table(path)

    @property
    def is_uniform(self) -> bool:
        return False

    def names(self) -> Collection[str]:
        return self._table.header

    def count(self, names: Sequence[str]) -> int:
        return self._table.count

    def rows(self, names: Sequence[str], numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        columns = {name: self._table.header.index(name) for name in names}
        for row in self._table.take(numbers):
            yield {name: np.array(self._table.text(row, i)) for name, i in columns.items()}

    def feeds(self, rules: InputRules) -> dict[str, TensorSpec]:
        found = columns_by_input(self._table, rules, self.labels_name)
        return {self._table.header[i]: spec for spec, columns in found.items() for i in columns}

    def notes_for(self, rules: InputRules) -> list[str]:
        return [*self.notes, *order_notes(self._table, rules, self.labels_name)]

    def inputs(self, rules: InputRules, numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        found = columns_by_input(self._table, rules, self.labels_name)
        for row in self._table.take(numbers):
            yield {s.name: row_input(self._table, row, columns, s) for s, columns in found.items()}


class _Folder(Dataset):
    """A file for each sample."""

    def __init__(self, path: Path, listing: Listing) -> None:
        super().__init__(str(path))
        self.folder, self.files, self.kind = path, listing.files, listing.kind
        self.notes += _ignored(listing)
        self._medium = listing.kind.medium
        self._names = [UNNAMED] if self._medium else list(read_sample_arrays(self.path_of(0)))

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
        for path in map(self.path_of, numbers):
            arrays = read_sample_arrays(path)
            if missing := [name for name in names if name not in arrays]:
                raise InputError(f"{path}: it has no array '{missing[0]}', as the first sample has")
            yield {name: arrays[name] for name in names}

    def inputs(self, rules: InputRules, numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        if not self._medium:
            return super().inputs(rules, numbers)
        decode, spec = self._medium.decode, self.feeds(rules)[UNNAMED]
        return ({spec.name: decode(path, spec, rules)} for path in map(self.path_of, numbers))

    def check(self, samples: Samples, advance: Callable[[int], None]) -> None:
        if not self._medium:
            super().check(samples, advance)
            return
        next(samples.take([0]))
        for number in range(len(self.files)):
            self._medium.check(self.path_of(number))
            advance(1)


class Sounds(Dataset):
    """A recording, or a folder of them as one stream. Each sample is a step of the model's."""

    def __init__(self, path: Path, listing: Listing | None) -> None:
        super().__init__(str(path))
        self.kind, self._path, self._listing = SOUNDS, path, listing
        self._paths = [path / name for name in listing.files] if listing else [path]
        self.recordings: Recordings
        """Once a model has been fitted."""
        self.notes += _ignored(listing) if listing else []
        if len(self._paths) > 1:
            self.notes.append(
                "The recordings were heard as one stream, with no reset between them."
            )

    def by_file(self) -> "Clips":
        clips = Clips(self._path, self._listing)
        clips.labels_name = self.labels_name
        return clips

    @property
    def is_folder(self) -> bool:
        return self._listing is not None

    def names(self) -> Collection[str]:
        return [UNNAMED]

    def feeds(self, rules: InputRules) -> dict[str, TensorSpec]:
        others = [str(spec) for spec in rules.streamed if spec.name not in rules.sounds]
        if others and rules.sounds:
            raise MissingInputs(
                f"{self.origin}: it holds only sound, and the model also takes {', '.join(others)}",
                "--const gives an input one value for every run.",
            )
        found = super().feeds(rules)
        sound = sound_taken(found[UNNAMED], rules, self.origin)
        if not hasattr(self, "recordings") or self.recordings.sound != sound:
            self.recordings = Recordings(self._paths, sound)
        return found

    def count(self, names: Sequence[str]) -> int:
        return len(self.recordings)

    def name_of(self, number: int) -> str:
        name = self._paths[self.recordings.file_of(number)].relative_to(self._path)
        time = f"{self.recordings.first_sample(number) / self.recordings.sound.rate:.2f} s"
        return f"{one_line(str(name))} at {time}" if self._listing else f"the step at {time}"

    def rows(self, names: Sequence[str], numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        return ({UNNAMED: step} for step in self.recordings.take(numbers))


class Clips(Sounds):
    """Recordings that have a label each. So a sample is a file, which its last step stands for."""

    def __init__(self, path: Path, listing: Listing | None) -> None:
        super().__init__(path, listing)
        self.folder, self.files = (path, listing.files) if listing else (path.parent, [path.name])
        self.notes = _ignored(listing) if listing else []

    def count(self, names: Sequence[str]) -> int:
        return len(self.files)

    def name_of(self, number: int) -> str:
        return one_line(self.files[number])

    def rows(self, names: Sequence[str], numbers: Sequence[int]) -> Iterator[dict[str, Array]]:
        return super().rows(names, [self.recordings.steps_of(number)[-1] for number in numbers])


def _ignored(listing: Listing) -> list[str]:
    others = listing.ignored
    more = f" and {len(others) - 1:,} more" if others[1:] else ""
    return [f"'{one_line(others[0])}'{more} in the dataset's folder: ignored."] if others else []


class MissingInputs(InputError):
    """A dataset lacks an input, which may be state that the user has not declared."""
