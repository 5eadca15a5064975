"""Splits the cells of a CI file among several machines."""

import re
from collections.abc import Sequence

from deploykit.errors import InputError
from deploykit.workflows.matrix.config import Task


def share_of(tasks: Sequence[Task], shard: str) -> list[Task]:
    """A profile's cells stay together, so that each machine builds few agents."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {shard}: not a share", "Write it as 2/5, counting from 1.")
    number, count = int(match[1]), int(match[2])
    if count > len(tasks):
        raise InputError(f"--shard {shard}: with {len(tasks)} cells, some share would test nothing")
    ordered = sorted(tasks, key=lambda task: task.profile)
    return ordered[(number - 1) * len(tasks) // count : number * len(tasks) // count]
