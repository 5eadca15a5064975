"""Keeps the day's machine code, since a model is verified, timed and built within minutes.

The key is the scheduled IR itself, so other weights or another graph with those kernels find it.
"""

import hashlib
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tvm

from deploykit.errors import DeploykitError
from deploykit.profile.schema import Profile
from deploykit.support.cache import cache_path, content_key, pruning_held_off
from deploykit.support.cache_entries import SCRATCH
from deploykit.support.files import replacing
from deploykit.support.packages import generator_versions, source_digest


def compiled_once(
    path: Path,
    compile_: Callable[[], object],
    module: tvm.IRModule,
    target: tvm.target.Target,
    profile: Profile,
    settings: object = None,
) -> Path:
    """`compile_` writes `path`. The other arguments must be all that decides its bytes."""
    day = content_key(time.strftime("%F"), source_digest(), generator_versions())
    ir = hashlib.sha256(tvm.ir.save_json(module).encode()).hexdigest()
    key = content_key(ir, str(target), profile.model_dump_json(), settings)
    with suppress(OSError, DeploykitError):
        shutil.copyfile(cache_path(SCRATCH, day, key), path)
        return path
    compile_()
    # A cache that is read-only or full costs only time.
    with (
        suppress(OSError, DeploykitError),
        pruning_held_off(),
        replacing(cache_path(SCRATCH, day, key)) as draft,
    ):
        shutil.copyfile(path, draft)
    return path
