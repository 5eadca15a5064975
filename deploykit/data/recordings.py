"""WAV and FLAC files, read a step at a time as the int16 samples of one channel."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.data.input_rules import InputRules
from deploykit.data.steps import Sound
from deploykit.data.tensors import Array, TensorSpec
from deploykit.errors import InputError, ToolError
from deploykit.support.files import check_readable

SOUND_SUFFIXES = (".wav", ".flac")

_FULL_SCALE = 2**15
# A float file may overshoot a little. Far beyond that, it counts in another unit.
_LOUDEST = 8


class Recordings:
    """Files that are heard one after another. Silence completes the last step of each."""

    def __init__(self, paths: Sequence[Path], sound: Sound) -> None:
        self.paths, self.sound = paths, sound
        self.lengths = [_length_of(path, sound) for path in paths]
        """In samples."""
        counts = (-(-length // sound.step) for length in self.lengths)
        self._starts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def steps_of(self, file: int) -> range:
        return range(self._starts[file], self._starts[file + 1])

    def file_of(self, number: int) -> int:
        return bisect.bisect_right(self._starts, number) - 1

    def first_sample(self, number: int) -> int:
        """Of that step, within its file."""
        return (number - self._starts[self.file_of(number)]) * self.sound.step

    def take(self, numbers: Sequence[int]) -> Iterator[Array]:
        for file, within in itertools.groupby(numbers, self.file_of):
            with _opened(self.paths[file]) as opened:
                for start in map(self.first_sample, within):
                    if opened.tell() != start:
                        opened.seek(start)
                    yield self._read(opened, file, min(self.sound.step, self.lengths[file] - start))

    def _read(self, opened: Any, file: int, count: int) -> Array:
        real, path = opened.read(count, always_2d=True), self.paths[file]
        if len(real) < count:
            raise InputError(f"{path}: it is truncated")
        if not (peak := np.abs(real).max()) <= _LOUDEST:
            raise InputError(f"{path}: it has a sample of {peak:g}, and full scale is 1")
        samples = np.zeros(self.sound.step, np.int16)
        samples[:count] = np.rint(real.mean(axis=1) * _FULL_SCALE).clip(-_FULL_SCALE, 2**15 - 1)
        return samples


def sound_taken(spec: TensorSpec, rules: InputRules, origin: str) -> Sound:
    if spec.name not in rules.sounds:
        raise InputError(
            f"{origin}: it holds sound, and nothing says how input {spec} is made of that",
            "Name the model in a pipeline file, with 'audio: {rate: 16000}' under that input.",
        )
    return rules.sounds[spec.name]


def _length_of(path: Path, sound: Sound) -> int:
    with _opened(path) as opened:
        rate, length = opened.samplerate, int(opened.frames)
    if rate != sound.rate:
        raise InputError(
            f"{path}: its sample rate is {rate} Hz, and the model takes {sound.rate} Hz",
            f"Resample it, as with: sox IN -r {sound.rate} OUT",
        )
    if not length:
        raise InputError(f"{path}: it holds no samples")
    return length


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise ToolError(
            "reading sound needs soundfile, which is not installed",
            "Run: pip install soundfile\nOr, in deploykit's folder: pip install '.[audio]'",
        ) from error
    check_readable(path, "recording")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as opened:
            yield opened
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path}: not a sound file, or a damaged one: {error.error_string}"
        ) from error
