"""Shares a run among threads, by the library's `parallel_for`."""

from __future__ import annotations

import ctypes
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Callable

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)
_ParallelFor = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _Task, ctypes.c_void_p, ctypes.c_int)


class _Options(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int),
        ("parallel_for", _ParallelFor),
        ("pool", ctypes.c_void_p),
        ("observer", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


class Threads:
    def __init__(self, count: int) -> None:
        leader, helpers = ThreadPoolExecutor(1), ThreadPoolExecutor(count - 1)
        errors: list[BaseException] = []

        def parallel_for(pool: int, task: Callable[..., None], closure: int, tasks: int) -> None:
            shares = []
            try:
                for number in range(1, tasks):
                    shares.append(helpers.submit(task, closure, number))
                task(closure, 0)
            except BaseException as error:
                errors.append(error)
            wait(shares)

        self._leader, self._errors = leader, errors
        self.options = ctypes.byref(_Options(count, _ParallelFor(parallel_for)))

    def lead(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """ctypes drops a callback's exception, so none runs where Ctrl-C could raise one."""
        result = self._leader.submit(run, *arguments).result()
        if self._errors:
            raise self._errors.pop()
        return result
