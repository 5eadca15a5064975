"""LLVM's lists of CPUs and features.

LLVM only logs a name that it does not know, and goes on with a generic CPU, so names are checked
here. The answers are cached, because asking means importing TVM, which takes seconds.
"""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from deploykit.errors import InputError, suggest
from deploykit.profile.architectures import Alignment, VectorUnit
from deploykit.profile.schema import SOFT_FLOAT, Profile
from deploykit.profile.triples import parse_triple
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.isolation import ChildCrash, isolated
from deploykit.support.packages import version


def check_cpu(triple: str, cpu: str) -> str:
    """Returns the name in LLVM's letter case."""
    known = _cpu_names(triple)
    cpu = next((name for name in known if name.lower() == cpu.lower()), cpu)
    if cpu not in known:
        raise InputError(f"unknown CPU '{cpu}' for {triple}", suggest(cpu, known))
    features_of(triple, cpu)
    return cpu


def check_feature(triple: str, feature: str) -> None:
    """LLVM offers no list of features, so this sees whether the name takes effect."""
    arch, name = parse_triple(triple).architecture, feature[1:]
    if name in arch.kernel_flags or name in features_of(triple, arch.default_cpu, (f"+{name}",)):
        return
    cpus = [arch.default_cpu, *(cpu for cpu, _ in arch.cpu_signs)]
    known = {SOFT_FLOAT[1:], *arch.kernel_flags}.union(*(features_of(triple, cpu) for cpu in cpus))
    raise InputError(f"unknown feature '{name}' for {triple}", suggest(name, known))


def enabled_features(profile: Profile) -> frozenset[str]:
    """All that the profile's CPU and feature list imply."""
    return features_of(profile.triple, profile.cpu, profile.features)


@functools.cache
def features_of(triple: str, cpu: str, features: tuple[str, ...] = ()) -> frozenset[str]:
    question = ("enabled", triple, cpu, features)
    return frozenset(_remembered(question, lambda: _ask(triple, cpu, features)))


def has_fpu(profile: Profile) -> bool:
    """Whether code may use one. On ARM it may even where arguments go in integer registers."""
    feature = profile.architecture.fpu_feature
    if SOFT_FLOAT in profile.features or (feature and feature not in enabled_features(profile)):
        return False
    return profile.hard_float_abi or bool(profile.architecture.hard_float.elf_flag)


def vector_unit(profile: Profile) -> VectorUnit | None:
    enabled = enabled_features(profile) if has_fpu(profile) else frozenset()
    return next((u for u in profile.architecture.vector_units if u.feature in enabled), None)


def lacks_vector_fma(profile: Profile) -> bool:
    unit = vector_unit(profile)
    return bool(unit and unit.fma_feature and unit.fma_feature not in enabled_features(profile))


def required_alignment(profile: Profile) -> Alignment | None:
    """The rule that loads and stores must keep to, or None if the CPU takes any address."""
    alignment = profile.architecture.alignment
    if alignment is None or alignment.waived_by in enabled_features(profile):
        return None
    return alignment


def host_cpu(machine_fingerprint: str) -> str:
    """LLVM's name for this machine's CPU. The fingerprint keeps a shared cache apart."""
    return _remembered(("host", machine_fingerprint), lambda: [_llvm().llvm_get_system_cpu()])[0]


def _cpu_names(triple: str) -> list[str]:
    default_cpu = parse_triple(triple).architecture.default_cpu
    return _remembered(
        ("cpus", triple),
        lambda: list(_llvm().llvm_get_cpu_archlist(_target(triple, default_cpu, ()))),
    )


def _ask(triple: str, cpu: str, features: Sequence[str]) -> list[str]:
    # LLVM warns of a name that it does not know, and aborts on some that it does.
    llvm = _llvm()
    try:
        return isolated(
            lambda: sorted(map(str, llvm.llvm_get_cpu_features(_target(triple, cpu, features))))
        )
    except ChildCrash as crash:
        named = " ".join([cpu, *features])
        raise InputError(f"LLVM cannot use '{named}' for {triple}: {crash.printed}") from crash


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


def code_features(profile: Profile) -> list[str]:
    """The features to generate code with: the profile's, and the limits that LLVM must be told."""
    features = [feature for feature in profile.features if feature != SOFT_FLOAT]
    withheld = _withheld_features(profile)
    features = [feature for feature in features if feature[1:] not in withheld]
    features += [f"-{name}" for name in withheld]
    if not has_fpu(profile):
        # PowerPC alone names the presence, not the absence.
        names_presence = profile.architecture.fpu_feature == "hard-float"
        features.append("-hard-float" if names_presence else SOFT_FLOAT)
    alignment = required_alignment(profile)
    if alignment and alignment.llvm_feature:
        # Last, and without its opposite: zig lets a removal win wherever it stands.
        name = alignment.llvm_feature[1:]
        features = [feature for feature in features if feature[1:] != name]
        features.append(alignment.llvm_feature)
    return features


def _withheld_features(profile: Profile) -> list[str]:
    """Those that the CPU has, and that LLVM is not to use."""
    architecture, enabled = profile.architecture, enabled_features(profile)
    never = (*architecture.unused_features, *architecture.assembly_features)
    withheld = [name for name in never if name in enabled]
    name = architecture.on_request.get(profile.cpu)
    if name and name in enabled:
        asked_for = features_of(profile.triple, profile.cpu, (f"-{name}", *profile.features))
        if name not in asked_for:
            withheld.append(name)
    return withheld
