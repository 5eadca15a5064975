"""What a verb acts on: a bundle, or a model and a profile."""

import functools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from deploykit.data.datasets import Dataset
from deploykit.data.tensors import Tensors
from deploykit.device.counting import NoPlugins, count_instructions
from deploykit.device.selection import DeviceRequest
from deploykit.device.session import Program
from deploykit.errors import InputError
from deploykit.frontend.foreign_files import refuse_foreign_file
from deploykit.package.bounds import bounded_bundle
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.package.runners import runner_of_bundle
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.support.files import PathLike, check_readable
from deploykit.workflows.options import CompileOptions, split_options
from deploykit.workflows.results.build import Tensor
from deploykit.workflows.shared.cases import Case, Inputs


@dataclass(frozen=True)
class Subject:
    source: Bundle | Path
    profile: Profile
    compile_options: CompileOptions
    request: DeviceRequest

    @contextmanager
    def as_bundle(self, inputs: Inputs | Dataset | None) -> Iterator[Bundle]:
        # The imports are here, so that a bundle does not wait for ONNX and TVM.
        if isinstance(self.source, Bundle) and (params := self.compile_options.get("params")):
            from deploykit.workflows.shared.reweighting import reweight

            with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
                yield reweight(self.source, Path(params), Path(scratch) / "bundle")
            return
        if isinstance(self.source, Bundle):
            yield self.source
            return
        from deploykit.workflows.shared.compilation import compiled_for_now

        with compiled_for_now(self.source, self.profile, self.compile_options, inputs) as compiled:
            yield compiled.bundle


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
        return Subject(bundle, bundle.manifest.profile, compile_options, request)
    check_readable(path, "model or bundle")
    return Subject(path, profile_for(profile, request), compile_options, request)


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


def program_of(bundle: Bundle) -> Program:
    names = bundle.manifest.argument_names, bundle.manifest.output_names
    kernel_nodes: dict[str, list[str]] = {}
    for call in bundle.manifest.kernels:
        kernel_nodes.setdefault(call.name, []).extend(call.nodes)
    return Program(
        bundle.path / folder.LIBRARY,
        bundle.path / folder.PARAMS,
        bundle.manifest.files[folder.PARAMS],
        *names,
        bundle.manifest.profile,
        functools.partial(runner_of_bundle, bundle),
        bundle.manifest.state,
        bundle.initial_state(),
        kernel_nodes=kernel_nodes,
    )


def counted(bundle: Bundle, case: Case, request: DeviceRequest, notes: list[str]) -> int | None:
    """The instructions of one run under QEMU. If it cannot count, that goes into `notes`."""
    if not bundle.manifest.profile.has_own_runtime:
        notes.append("QEMU cannot run this profile's kernels, so instructions are not counted.")
        return None
    try:
        return count_instructions(
            bundle.manifest.profile, program_of(bundle), case.inputs, request.timeout, request.aot
        )
    except NoPlugins as error:
        notes.append(f"{error.message}.")
        return None


def describe_tensors(tensors: Tensors) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, array.dtype.name, array.shape) for name, array in tensors.items())


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(f"--threads must be from 1 to 1024, not {threads}")
