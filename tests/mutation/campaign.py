"""Mutates a model's bundle again and again, and has verify judge each mutant that matters."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import numpy as np

import deploykit
from deploykit.compiler.driver import attempt
from deploykit.frontend import graphs
from deploykit.package import recompiling
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.workflows.bundles import twins
from mutation.damage import MUTATIONS, Damage
from mutation.oracle import Oracle

Fate = Literal["caught", "named", "missed", "harmless"]
_ORACLE_INPUTS = 200


@dataclass(frozen=True)
class Mutant:
    model: str
    kind: str
    description: str
    fate: Fate


def mutants(model: Path, profile: str, rounds: int, seed: int, scratch: Path) -> Iterator[Mutant]:
    """Each round tries every kind of mutation once. A repeat of an earlier mutant is left out."""
    built = deploykit.build(model, profile=profile, output=scratch / "sound").bundle
    bundle, copy = folder.open_bundle(built), scratch / "mutant"
    oracle = Oracle(bundle, profile, _ORACLE_INPUTS, seed)
    random = np.random.default_rng(seed)
    seen = [bundle.manifest.files]
    with _without_repeated_work():
        sound = deploykit.verify(built)
        assert sound.passed, f"{model.stem} fails unchanged: {sound.summary}"
        for kind, mutate in [*MUTATIONS.items()] * rounds:
            shutil.copytree(built, copy, dirs_exist_ok=True)
            damage = mutate(bundle, copy, random)
            # New hashes, so that they do not give it away.
            mutant = Bundle(copy, folder.seal(copy, bundle.manifest))
            if damage and mutant.manifest.files not in seen:
                seen.append(mutant.manifest.files)
                yield Mutant(model.stem, kind, damage.description, _fate(mutant, damage, oracle))


def _fate(mutant: Bundle, damage: Damage, oracle: Oracle) -> Fate:
    if not (changed := oracle.changed_outputs(mutant)):
        return "harmless"
    try:
        result = deploykit.verify(mutant.path, timeout=30)
    except deploykit.DeviceError:
        return "caught"
    if not result.passed:
        return "caught"
    return "named" if _is_named(result.unexercised, mutant, damage, changed) else "missed"


def _is_named(gaps: Sequence[str], mutant: Bundle, damage: Damage, changed: set[str]) -> bool:
    """Only an output that changed counts, or a node between the damage and such an output."""
    nodes = list(mutant.read_onnx(folder.GRAPH).graph.node)
    relevant = {f"output '{name}'" for name in changed}
    reached = {damage.value}
    for node in graphs.needed_nodes(nodes, changed):
        if reached.intersection([*graphs.names_read(node), *node.output]):
            reached.update(node.output)
            relevant.add(f"node '{node.name}'")
    return any(relevant.intersection(re.findall(r"\w+ '[^']*'", gap)) for gap in gaps)


@contextmanager
def _without_repeated_work() -> Iterator[None]:
    """Saves time, and changes no verdict.

    Twins are compiled from the bundle's graph, which no mutation touches, so they are compiled
    once. The diagnosis only explains a failure, so it is left out.
    """
    compiled = {}

    def compile_once(job):
        key = tuple(job.graph.output_names)
        if key not in compiled:
            compiled[key] = attempt(job), job.twin.read_bytes()
        description, library = compiled[key]
        job.twin.write_bytes(library)
        return description

    with ExitStack() as stack:
        stack.enter_context(patch.object(twins, "attempt", compile_once))
        stack.enter_context(patch.object(recompiling, "compile_graph", compile_once))
        stack.enter_context(patch("deploykit.workflows.verify.diagnose", return_value=None))
        yield
