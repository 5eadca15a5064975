"""Finds a profile by name or path, and resolves what it extends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploykit.errors import InputError, suggest
from deploykit.profile import cpus, host
from deploykit.profile.schema import (
    FORMAT_VERSION,
    NATIVE,
    EmulatorSection,
    GpuSection,
    Profile,
    ProfileFile,
    ToolchainSection,
)
from deploykit.profile.target_strings import refuse_target_string
from deploykit.profile.triples import parse_triple
from deploykit.support.documents import Document, read_document
from deploykit.support.files import PathLike

MAX_EXTENDS = 32


@dataclass(frozen=True)
class _Layer:
    document: Document
    file: ProfileFile


def shipped_profiles() -> dict[str, Path]:
    packaged = Path(__file__).with_name("shipped")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[2] / "toolchains"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def load_profile(name_or_path: PathLike | None) -> Profile:
    """Loads a shipped profile by name, or any other by its path."""
    if name_or_path is None:
        raise InputError("no target is named", "Add --profile; see 'deploykit profiles'.")
    layers = _read_chain(_locate(os.fspath(name_or_path), Path()))
    own = layers[0]

    layers, triple_layer = _layers_of_one_architecture(layers)
    triple = _triple_of(triple_layer)
    cpu, features = parse_triple(triple).architecture.default_cpu, dict[str, str]()
    program, emulated_cpu, board = None, None, dict[str, Any]()
    for layer in reversed(layers):
        file = layer.file
        if file.cpu is not None:
            with _blaming(layer, "cpu"):
                new_cpu, hidden = _resolve_cpu(triple, file.cpu.lower())
            if new_cpu != cpu:
                # These described the CPU that is being replaced.
                features, emulated_cpu, board = {}, None, {}
            cpu = new_cpu
            features |= {feature[1:]: feature for feature in hidden}
        for index, feature in enumerate(file.features):
            with _blaming(layer, "features", index):
                cpus.check_feature(triple, feature)
            # LLVM applies the list in order, so a repeated name moves to the end.
            features.pop(feature[1:], None)
            features[feature[1:]] = feature
        board = _with_board_of(file, board)
        program = _program_at(layer, file.emulator.program) or program
        emulated_cpu = file.emulator.cpu or emulated_cpu

    profile = Profile(
        name=own.document.path.stem,
        description=own.file.description or "",
        triple=triple,
        cpu=cpu,
        features=tuple(features.values()),
        toolchain=_toolchain_of(layers),
        emulator=EmulatorSection(program=program, cpu=emulated_cpu),
        gpu=_gpu_of(layers),
        **board,
    )
    needed = profile.architecture.needed_feature
    if needed and needed not in cpus.enabled_features(profile):
        raise InputError(f"{own.document.path}: without {needed}, floats would round differently")
    return profile


def profile_files(name_or_path: PathLike) -> list[Path]:
    """A profile's file, and those that it extends."""
    layers = _read_chain(_locate(os.fspath(name_or_path), Path()))
    return [layer.document.path for layer in layers]


def _locate(reference: str, folder: Path) -> Path:
    refuse_target_string(reference)
    shipped = shipped_profiles()
    if reference.lower() in shipped:
        return shipped[reference.lower()]
    path = folder / Path(reference).expanduser()
    if os.path.lexists(path) or "/" in reference or path.suffix.lower() in (".yaml", ".yml"):
        return path
    raise InputError(
        f"unknown profile '{reference}'",
        f"{suggest(reference, shipped)} A path to a YAML file works too.",
    )


def _read_chain(path: Path) -> list[_Layer]:
    """The file and all that it extends, nearest first."""
    layers = [_read_layer(path)]
    while (parent := layers[-1].file.extends) is not None:
        with _blaming(layers[-1], "extends"):
            path = _locate(parent, layers[-1].document.path.parent)
            chain = [layer.document.path for layer in layers]
            if path.resolve() in (link.resolve() for link in chain):
                raise InputError(
                    f"'extends' forms a cycle: {' -> '.join(map(str, [*chain, path]))}"
                )
            if len(layers) > MAX_EXTENDS:
                raise InputError(f"more than {MAX_EXTENDS} profiles extend one another")
            layers.append(_read_layer(path))
    return layers


def _read_layer(path: Path) -> _Layer:
    document = read_document(path, "profile")
    document.check_version(FORMAT_VERSION)
    for key in ("target", "triple", "cpu"):
        refuse_target_string(document.values.get(key), f"{document.where(key)}: ")
    return _Layer(document, document.validate(ProfileFile))


def _layers_of_one_architecture(layers: list[_Layer]) -> tuple[list[_Layer], _Layer]:
    """Drops ancestors for another architecture, whose CPU and emulator cannot apply."""
    with_triple = [layer for layer in layers if layer.file.triple]
    if not with_triple:
        raise InputError(
            f"{layers[0].document.path}: the profile has no 'triple'",
            "Add one, or start from a shipped profile with 'extends: armeb'.",
        )
    architecture = parse_triple(_triple_of(with_triple[0])).architecture
    for index, layer in enumerate(with_triple[1:]):
        if parse_triple(_triple_of(layer)).architecture != architecture:
            return layers[: layers.index(with_triple[index]) + 1], with_triple[0]
    return layers, with_triple[0]


def _triple_of(layer: _Layer) -> str:
    text = layer.file.triple or ""
    with _blaming(layer, "triple"):
        return host.native_triple() if text.lower() == NATIVE else str(parse_triple(text))


def _resolve_cpu(triple: str, cpu: str) -> tuple[str, tuple[str, ...]]:
    if cpu != NATIVE:
        return cpus.check_cpu(triple, cpu), ()
    if parse_triple(triple).architecture != parse_triple(host.native_triple()).architecture:
        raise InputError(f"'native' is this machine's CPU, which cannot run {triple}")
    return host.native_cpu()


def _with_board_of(file: ProfileFile, inherited: dict[str, Any]) -> dict[str, Any]:
    """The clock, cores, caches and memory. Each figure that the file gives overrides one."""
    board = inherited | file.model_dump(include={"clock_mhz", "cores"}, exclude_none=True)
    for key, section in (("caches", file.caches), ("memory", file.memory)):
        board[key] = inherited.get(key, {}) | section.model_dump(exclude_none=True)
    return board


def _toolchain_of(layers: list[_Layer]) -> ToolchainSection:
    """Keys merge down the chain, until a file names another compiler."""
    merged: dict[str, object] = {}
    for layer in reversed(layers):
        section = layer.file.toolchain
        given = section.model_dump(exclude_unset=True)
        paths = {
            key: layer.document.beside(given[key]) for key in ("sdk", "sysroot") if given.get(key)
        }
        if prefix := _program_at(layer, section.prefix):
            paths["prefix"] = prefix
        merged = {**({} if "kind" in given else merged), **given, **paths}
    toolchain = ToolchainSection.model_validate(merged)
    nearest = next((layer for layer in layers if "toolchain" in layer.document.values), layers[0])
    with _blaming(nearest, "toolchain"):
        toolchain.check_keys()
    return toolchain


def _program_at(layer: _Layer, program: str | None) -> str | None:
    return layer.document.beside(program) if program and "/" in program else program


def _gpu_of(layers: list[_Layer]) -> GpuSection | None:
    merged: dict[str, object] | None = None
    given = [layer for layer in reversed(layers) if "gpu" in layer.document.values]
    for layer in given:
        section = layer.file.gpu
        merged = {**(merged or {}), **section.model_dump(exclude_unset=True)} if section else None
    if merged is not None and "arch" not in merged:
        raise InputError(
            f"{given[-1].document.where('gpu')}: the GPU has no 'arch'", "Add one, such as sm_87."
        )
    return None if merged is None else GpuSection.model_validate(merged)


@contextmanager
def _blaming(layer: _Layer, *keys: str | int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{layer.document.where(*keys)}: {error.message}", error.hint) from error
