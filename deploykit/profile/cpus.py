"""LLVM's lists of CPUs and features.

LLVM only logs a name that it does not know, and goes on with a generic CPU, so names are checked
here. The answers are cached, because asking means importing TVM, which takes seconds.
"""

import functools
import json
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deploykit.errors import InputError, suggest
from deploykit.profile.architectures import VectorUnit
from deploykit.profile.schema import Profile
from deploykit.support.cache import cache_path, content_key, ensure_cached


def check_cpu(triple: str, cpu: str) -> None:
    known = _cpu_names(triple)
    if cpu not in known:
        raise InputError(f"unknown CPU '{cpu}' for {triple}", suggest(cpu, known))


def check_feature(triple: str, feature: str) -> None:
    known = _remembered(
        ("features", triple),
        lambda: sorted({name for cpu in _cpu_names(triple) for name in _ask(triple, cpu, ())}),
    )
    if feature[1:] not in known:
        raise InputError(
            f"unknown feature '{feature[1:]}' for {triple}", suggest(feature[1:], known)
        )


def enabled_features(profile: Profile) -> frozenset[str]:
    """All that the profile's CPU and feature list imply."""
    return features_of(profile.triple, profile.cpu, profile.features)


@functools.cache
def features_of(triple: str, cpu: str, features: tuple[str, ...] = ()) -> frozenset[str]:
    question = ("enabled", triple, cpu, features)
    return frozenset(_remembered(question, lambda: _ask(triple, cpu, features)))


def vector_unit(profile: Profile) -> VectorUnit | None:
    enabled = enabled_features(profile)
    return next((u for u in profile.architecture.vector_units if u.feature in enabled), None)


def host_cpu(machine_fingerprint: str) -> str:
    """LLVM's name for this machine's CPU. The fingerprint keeps a shared cache apart."""
    return _remembered(("host", machine_fingerprint), lambda: [_llvm().llvm_get_system_cpu()])[0]


def _cpu_names(triple: str) -> list[str]:
    return _remembered(
        ("cpus", triple),
        lambda: list(_llvm().llvm_get_cpu_archlist(_target(triple, "generic", ()))),
    )


def _ask(triple: str, cpu: str, features: Sequence[str]) -> list[str]:
    target = _target(triple, cpu, features)
    return sorted(_llvm().llvm_get_cpu_features(target))


def _target(triple: str, cpu: str, features: Sequence[str]) -> Any:
    from tvm.target import Target

    return Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": list(features)})


def _llvm() -> Any:
    from tvm.target import codegen

    return codegen


def _remembered(question: object, ask: Callable[[], list[str]]) -> list[str]:
    def write_answer(scratch: Path) -> Path:
        answer = scratch / "answer"
        answer.write_text(json.dumps([str(name) for name in ask()]))
        return answer

    path = cache_path("llvm", content_key(version("apache-tvm"), question), "answer.json")
    names: list[str] = json.loads(ensure_cached(path, write_answer).read_text())
    return names
