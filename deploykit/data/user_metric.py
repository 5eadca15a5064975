"""The function of `--metric`, which scores a whole dataset's outputs."""

import contextlib
import math
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from deploykit.data.columns import UNNAMED
from deploykit.data.spool import Spool
from deploykit.data.tensors import Array, Tensors
from deploykit.errors import InputError, suggest
from deploykit.support.files import check_readable

Function = Callable[[Sequence[Any], Sequence[Any]], float]
MetricSource = str | Function

_CALL = "It is called once, as FUNCTION(outputs, expected), and each has an item for each sample."


class UserMetric:
    def __init__(self, source: MetricSource) -> None:
        if callable(source):
            self.name, self._function = getattr(source, "__name__", "metric"), source
            return
        file, _, self.name = str(source).rpartition(":")
        if not file or not self.name.isidentifier():
            raise InputError(f"--metric: '{source}' is not of the form FILE.py:FUNCTION")
        check_readable(Path(file), "file of --metric")
        # As when it is run, it may import the files beside it.
        sys.path.insert(0, folder := str(Path(file).absolute().parent))
        try:
            with _users_code(f"{file} cannot be loaded", None):
                defined = runpy.run_path(file, run_name=Path(file).stem)
        finally:
            sys.path.remove(folder)
        if not callable(defined.get(self.name)):
            functions = [name for name, value in defined.items() if callable(value)]
            hint = suggest(self.name, functions) if functions else None
            raise InputError(f"--metric: {file} has no function '{self.name}'", hint)
        self._function = defined[self.name]

    def __call__(self, outputs: Spool, expected: Spool) -> float:
        with _users_code(f"{self.name} failed", _CALL):
            result = np.asarray(self._function(_Items(outputs), _Items(expected)))
        if result.size != 1 or result.dtype.kind not in "biuf" or math.isnan(result.item()):
            found = repr(result.item()) if result.size == 1 else f"{result.size:,} values"
            raise InputError(f"--metric: {self.name} must return one number, not {found}", _CALL)
        return float(result.item())


class _Items(Sequence[Tensors | Array]):
    """Each is read when it is asked for."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def __len__(self) -> int:
        return len(self._spool)

    @overload
    def __getitem__(self, index: int) -> Tensors | Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensors | Array]: ...
    def __getitem__(self, index: int | slice) -> Tensors | Array | list[Tensors | Array]:
        numbers = range(len(self))
        if isinstance(index, slice):
            return [self[number] for number in numbers[index]]
        item = self._spool[numbers[index]]
        return item.get(UNNAMED, item)


@contextlib.contextmanager
def _users_code(failure: str, hint: str | None) -> Iterator[None]:
    try:
        # What it prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if f.filename not in (__file__, contextlib.__file__)]
        own = next((f for f in theirs if not f.filename.startswith("<frozen")), None)
        where = f" at {own.filename}:{own.lineno}" if own else ""
        message = f"--metric: {failure}{where}: {type(error).__name__}: {error}"
        raise InputError(message, hint) from error
