"""Spreads the generation of code over this machine's cores. LLVM itself uses one."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from deploykit.compiler.failures import compiler_fault, compiler_step
from deploykit.support.isolation import ChildCrash, forked
from deploykit.support.processes import usable_cores

Result = TypeVar("Result")


def in_parallel(step: str, tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Each task's result. With several, each runs in a forked process, so must be picklable."""

    def run(task: Callable[[], Result]) -> Result:
        with compiler_step(step):
            return task()

    if len(tasks) < 2:
        return list(map(run, tasks))
    results: list[Result] = []
    running = deque[Callable[[], Result]]()
    try:
        with ExitStack() as stack:
            for task in tasks:
                if len(running) == usable_cores():
                    results.append(running.popleft()())
                running.append(stack.enter_context(forked(functools.partial(run, task))))
            return results + [wait() for wait in running]
    except ChildCrash as crash:
        raise compiler_fault(step, f"it crashed ({crash.cause}) {crash.printed}") from crash
