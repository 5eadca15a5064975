"""What a verb acts on: a bundle, or a model and a profile."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from deploykit.data.datasets import Dataset
from deploykit.device.counting import count_instructions
from deploykit.device.emulation.plugins import NoPlugins
from deploykit.device.estimating import estimate_run
from deploykit.device.selection import DeviceRequest
from deploykit.errors import InputError
from deploykit.estimate.cores import find_core
from deploykit.frontend.foreign_files import refuse_foreign_file
from deploykit.package.bounds import bounded_bundle
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.package.kept_libraries import with_static_library
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.support import progress
from deploykit.support.files import PathLike, check_readable
from deploykit.workflows.bundles.other_releases import check_if_of_another_release
from deploykit.workflows.options import CompileOptions, split_options
from deploykit.workflows.shared.cases import Case, Inputs
from deploykit.workflows.shared.programs import program_of


@dataclass(frozen=True)
class Subject:
    source: Bundle | Path
    profile: Profile
    compile_options: CompileOptions
    request: DeviceRequest
    board: Profile
    """To estimate for: `profile`, with the figures of another board that was named for a bundle."""

    @contextmanager
    def as_bundle(self, inputs: Inputs | Dataset | None) -> Iterator[Bundle]:
        """Ready to run as the request says. One of another release has passed its check."""
        if not isinstance(self.source, Bundle):
            # Imported here, so that a bundle does not wait for ONNX and TVM.
            from deploykit.workflows.bundles.compilation import temporary_bundle

            arguments = self.source, self.profile, self.compile_options, inputs
            with temporary_bundle(*arguments, aot=self.request.aot) as compiled:
                yield compiled.bundle
            return
        check_if_of_another_release(self.source, self.request)
        with self.unchecked_bundle(answered=False) as (bundle, place):
            yield with_static_library(bundle, place) if self.request.aot else bundle

    @contextmanager
    def unchecked_bundle(self, answered: bool = True) -> Iterator[tuple[Bundle, Path | None]]:
        """The source, which is a bundle. With --params, a temporary one and a folder beside it."""
        assert isinstance(self.source, Bundle)
        if not (params := self.compile_options.get("params")):
            yield self.source, None
            return
        from deploykit.workflows.bundles.reweighting import reweight

        with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
            output = Path(scratch, "bundle")
            yield reweight(self.source, Path(params), output, answered=answered), Path(scratch)


def resolve_subject(
    source: PathLike, profile: PathLike | None, options: Mapping[str, object]
) -> Subject:
    path, (compile_options, device_options) = Path(source), split_options(options)
    request = DeviceRequest(**device_options)
    refuse_foreign_file(path)
    if path.is_dir():
        max_shapes = compile_options.pop("max_shapes", None)
        check_options_suit_bundle(path, compile_options)
        bundle = bounded_bundle(open_bundle_for(path, profile), max_shapes)
        built_for = bundle.manifest.profile
        board = _on_board(built_for, profile or request.default_profile)
        return Subject(bundle, built_for, compile_options, request, board)
    check_readable(path, "model or bundle")
    target = profile_for(profile, request)
    return Subject(path, target, compile_options, request, target)


def _on_board(built_for: Profile, named: PathLike | None) -> Profile:
    """A bundle suits every board that runs its code."""
    board = load_profile(named) if named else built_for
    figures = {key: getattr(board, key) for key in ("clock_mhz", "cores", "caches", "memory")}
    if not board.has_same_code_as(built_for) or built_for.model_copy(update=figures) == built_for:
        return built_for
    return built_for.model_copy(update={"name": board.name, **figures})


def check_options_suit_bundle(path: Path, options: CompileOptions) -> None:
    if others := options.keys() - {"params"}:
        raise InputError(
            f"{path}: a bundle is already compiled; '{min(others)}' applies to a model"
        )


def profile_for(profile: PathLike | None, request: DeviceRequest) -> Profile:
    return load_profile(profile or request.default_profile)


def open_bundle_for(path: Path, profile: PathLike | None) -> Bundle:
    bundle = open_bundle(path)
    built_for = bundle.manifest.profile
    if profile is not None and not (wanted := load_profile(profile)).has_same_code_as(built_for):
        raise InputError(
            f"{path}: the bundle is for {built_for.describe_target()}, "
            f"not {wanted.describe_target()}",
            "Leave --profile out, or build the model again for that profile.",
        )
    return bundle


class Counts(NamedTuple):
    instructions: int | None = None
    cycles: int | None = None


def counted(
    bundle: Bundle,
    case: Case,
    request: DeviceRequest,
    notes: list[str],
    board: Profile | None = None,
) -> Counts:
    """Of one run on one thread, under QEMU. If it cannot count, that goes into `notes`.

    There are cycles only for a `board` whose core has a model.
    """
    if not bundle.manifest.profile.has_own_runtime:
        notes.append("QEMU cannot run this profile's kernels, so instructions are not counted.")
        return Counts()
    run = program_of(bundle), case.inputs, request.timeout, request.aot
    try:
        if board and find_core(board):
            with progress.step("Estimating cycles"):
                estimate = estimate_run(board, *run)
            return Counts(estimate.instructions, estimate.cycles)
        return Counts(count_instructions(bundle.manifest.profile, *run))
    except NoPlugins as error:
        notes.append(f"Instructions were not counted: {error.message}.")
        return Counts()


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(f"--threads must be from 1 to 1024, not {threads}")
