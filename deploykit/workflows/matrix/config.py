"""The file that says which models `ci` verifies on which profiles."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, FiniteFloat

from deploykit.data.labels import LABEL_SUFFIXES
from deploykit.errors import InputError
from deploykit.profile.lookup import load_profile
from deploykit.support.documents import NO_SWITCH, Document, read_document, section_or
from deploykit.support.durations import parse_milliseconds
from deploykit.support.sizes import parse_size

FORMAT_VERSION = 1
DEFAULT_FILES = ("deploykit-ci.yaml", "configs/big-endian.yaml")

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), NO_SWITCH]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Target(_Section):
    profile: str
    name: str | None = None
    device: str | None = None
    records: str | None = None


_Targets = list[Annotated[_Target, section_or("profile")]]


class _Model(_Section):
    path: str
    name: str | None = None
    inputs: str | None = None
    shapes: dict[str, str | list[int]] = {}
    max_shapes: dict[str, str | list[int]] = {}
    aot: bool | None = None
    signature: str | None = None
    rtol: Amount | None = None
    atol: Amount | None = None
    profiles: Annotated[_Targets, Field(min_length=1)] | None = None
    constants: dict[str, str] = Field({}, validation_alias=AliasChoices("constants", "const"))
    params: str | None = None
    records: str | None = None
    opt_level: Annotated[int, NO_SWITCH] | None = None
    disabled_passes: list[str] = Field(
        [], validation_alias=AliasChoices("disabled_passes", "disable_pass")
    )
    threads: Annotated[int, Field(ge=1), NO_SWITCH] | None = None
    dump: str | None = None
    latency: bool | None = None
    max_latency: str | None = None
    state: dict[str, str] = {}
    slide: dict[str, str | list[int]] = {}
    dataset: str | None = None
    labels: str | None = None
    scores: str | None = None
    classes: str | None = None
    against: str | None = None
    metric: str | None = None
    min_accuracy: Amount | None = None
    min_metric: Annotated[FiniteFloat, NO_SWITCH] | None = None
    max_ram: str | None = None
    max_flash: str | None = None


class _File(_Section):
    version: Literal[1] = 1
    models: Annotated[
        list[Annotated[_Model, section_or("path")]],
        Field(min_length=1),
    ]
    profiles: _Targets = []
    aot: bool | None = None
    instructions: bool = False
    baseline: str | None = None
    slowdown_percent: Amount = 2
    max_drop: Amount = 0.5
    latency: bool = False
    latency_percent: Amount | None = None
    max_latency: str | None = None
    timeout: Annotated[float, Field(gt=0, lt=1e8), NO_SWITCH] | None = None


@dataclass(frozen=True)
class Task:
    model: str
    profile: str
    arguments: list[str]
    """For `deploykit verify`."""
    evaluation: list[str] | None = None
    """For `deploykit evaluate`, if there is something to score the model by."""
    inspection: list[str] | None = None
    """For `deploykit inspect`, if the model has limits."""
    timing: list[str] | None = None
    """For `deploykit bench`, if its latency has a limit or a baseline."""
    keeps_latency: bool = False
    """Whether a baseline holds it."""
    latency_percent: float | None = None
    device: str | None = None
    dump: Path | None = None
    can_be_counted: bool = True
    """Whether QEMU can run its kernels."""


@dataclass(frozen=True)
class Matrix:
    path: Path
    tasks: list[Task]
    files: list[dict[str, Any]]
    """What each task reads, by the keywords of the verbs."""
    instructions: bool
    baseline: Path | None
    slowdown_percent: float
    max_drop: float
    """In points of accuracy."""
    timeout: float | None


def read_matrix(path: Path | None) -> Matrix:
    path = path or next((Path(name) for name in DEFAULT_FILES if Path(name).exists()), None)
    if path is None:
        raise InputError(f"no CI file is named, and there is no {DEFAULT_FILES[0]} here")
    document = read_document(path.absolute(), "CI file")
    document.check_version(FORMAT_VERSION)
    document.refuse_nulls()
    file, tasks, files = document.validate(_File), dict[tuple[str, str], Task](), []
    _check_latency(file.max_latency, document)
    for index, model in enumerate(file.models):
        where = document.where("models", index)
        _check_goals(model, document, index)
        if not (targets := model.profiles or file.profiles):
            raise InputError(f"{where}: the model has no profiles")
        name = model.name or re.sub(r"\.(onnx|tflite|ya?ml)$", "", model.path)
        for target in targets:
            try:
                profile = load_profile(document.profile_reference(target.profile))
            except InputError as error:
                keys = ("models", index, "profiles") if model.profiles else ("profiles",)
                raise InputError(f"{document.where(*keys)}: {error.message}", error.hint) from error
            cell = name, target.name or profile.name
            if cell in tasks:
                hint = "Give each model, and each use of a profile, its own 'name'."
                raise InputError(f"{where}: {cell[0]} on {cell[1]} appears twice", hint)
            task = _task(cell, model, target, file, document)
            tasks[cell] = replace(task, can_be_counted=profile.has_own_runtime)
            files.append(_files(model, target, document))
    baseline = Path(document.beside(file.baseline)) if file.baseline else None
    return Matrix(
        path=path,
        tasks=list(tasks.values()),
        files=files,
        instructions=file.instructions,
        baseline=baseline,
        slowdown_percent=file.slowdown_percent,
        max_drop=file.max_drop,
        timeout=file.timeout,
    )


def _check_goals(model: _Model, document: Document, index: int) -> None:
    """Before any cell runs, and with the line."""
    scored = ("labels", "against", "metric")
    needs = {
        **dict.fromkeys(scored, ("dataset",)),
        **dict.fromkeys(("scores", "classes", "min_metric"), scored),
        "min_accuracy": ("labels",),
    }
    # A dataset's subfolders may be its labels.
    is_folder = bool(model.dataset) and Path(document.beside(model.dataset or "")).is_dir()
    for key, needed in needs.items():
        is_met = any(getattr(model, each) for each in needed) or ("labels" in needed and is_folder)
        if getattr(model, key) is not None and not is_met:
            wanted = " or ".join(f"'{each}'" for each in needed)
            raise InputError(f"{document.where('models', index, key)}: '{key}' needs {wanted}")
    if not model.metric and not 0 <= (model.min_metric or 0) <= 1:
        where = document.where("models", index, "min_metric")
        raise InputError(f"{where}: 'min_metric' must be from 0 to 1", "Write 97% as 0.97.")
    if (model.min_accuracy or 0) > 1:
        where = document.where("models", index, "min_accuracy")
        raise InputError(f"{where}: 'min_accuracy' must be from 0 to 1", "Write 97% as 0.97.")
    for key, size in (("max_ram", model.max_ram), ("max_flash", model.max_flash)):
        if size is not None:
            parse_size(size, f"{document.where('models', index, key)}: {key}:")
    _check_latency(model.max_latency, document, "models", index)


def _check_latency(latency: str | None, document: Document, *section: str | int) -> None:
    if latency is not None:
        parse_milliseconds(latency, f"{document.where(*section, 'max_latency')}: max_latency:")


def _task(
    cell: tuple[str, str], model: _Model, target: _Target, file: _File, document: Document
) -> Task:
    def beside(name: str | None) -> str | None:
        return name and document.beside(name)

    aot = file.aot if model.aot is None else model.aot
    common = _compiling(model, target, document) + ["--aot"] * bool(aot)
    inputs, dataset = flags_of(inputs=beside(model.inputs)), flags_of(dataset=beside(model.dataset))
    threads = flags_of(threads=model.threads)
    dump = Path(document.beside(model.dump), cell[1]) if model.dump else None
    verifying = flags_of(rtol=model.rtol, atol=model.atol, dump=dump)
    arguments = [*common, *(inputs or dataset), *threads, *verifying]
    task = Task(*cell, arguments, device=target.device, dump=dump)
    labels = model.labels
    if labels and (
        labels.lower().endswith(LABEL_SUFFIXES) or Path(document.beside(labels)).is_dir()
    ):
        labels = document.beside(labels)
    goal = flags_of(
        labels=labels,
        against=beside(model.against),
        metric=beside(model.metric),
        scores=model.scores,
        classes=beside(model.classes),
        min_accuracy=model.min_accuracy,
        min_metric=model.min_metric,
    )
    if goal:
        task = replace(task, evaluation=[*common, *dataset, *threads, *goal])
    if limits := flags_of(max_ram=model.max_ram, max_flash=model.max_flash):
        export = ["--sdk"] if aot is False else []
        task = replace(task, inspection=[*common, *inputs, *limits, *export])
    is_kept = file.latency if model.latency is None else model.latency
    limit = flags_of(max_latency=model.max_latency or file.max_latency)
    if is_kept or limit:
        timing = [*common, *inputs, *threads, *limit]
        percent = file.latency_percent
        task = replace(task, timing=timing, keeps_latency=is_kept, latency_percent=percent)
    return task


def _files(model: _Model, target: _Target, document: Document) -> dict[str, Any]:
    names = model.model_dump(
        include={"inputs", "dataset", "labels", "classes", "against", "metric", "params"}
    )
    names |= {"model": model.path, "records": model.records or target.records}
    return {
        **{key: document.beside(name) for key, name in names.items() if name},
        "constants": [document.beside(name) for name in model.constants.values()],
        "profile": document.profile_reference(target.profile),
        "device": target.device,
    }


def _compiling(model: _Model, target: _Target, document: Document) -> list[str]:
    """The arguments that every check of a cell takes."""
    files = {"params": model.params, "records": model.records or target.records}
    words = [
        document.beside(model.path),
        *flags_of(profile=document.profile_reference(target.profile)),
        *flags_of(signature=model.signature, opt_level=model.opt_level),
        *flags_of(**{key: document.beside(name) for key, name in files.items() if name}),
        *(f"--state={name}={output}" for name, output in model.state.items()),
        *(f"--const={name}={document.beside(file)}" for name, file in model.constants.items()),
        *(f"--disable-pass={name}" for name in model.disabled_passes),
    ]
    for name, slide in model.slide.items():
        written = slide if isinstance(slide, str) else ":".join(map(str, slide))
        words.append(f"--slide={name}={written}")
    for flag, shapes in (("--shape", model.shapes), ("--max-shape", model.max_shapes)):
        for name, shape in shapes.items():
            sizes = shape if isinstance(shape, str) else "x".join(map(str, shape))
            words.append(f"{flag}={name}={sizes}")
    return words


def flags_of(**values: object) -> list[str]:
    given = {name: value for name, value in values.items() if value is not None}
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
