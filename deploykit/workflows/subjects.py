"""What a verb acts on: a bundle, or a model and a profile."""

from pathlib import Path

from deploykit.bundle import folder
from deploykit.bundle.folder import Bundle, open_bundle
from deploykit.device.session import Program
from deploykit.errors import InputError
from deploykit.model.signature import Shapes
from deploykit.model.tensors import Tensors
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.support.files import PathLike, check_readable
from deploykit.workflows.results import Tensor


def resolve_subject(
    source: PathLike, profile: PathLike | None, shapes: Shapes | None
) -> tuple[Bundle | Path, Profile]:
    path = Path(source)
    if path.is_dir():
        if shapes:
            raise InputError(f"{path}: a bundle's shapes are fixed; --shape applies to a model")
        bundle = open_bundle_for(path, profile)
        return bundle, bundle.manifest.profile
    check_readable(path, "model or bundle")
    if profile is None:
        raise InputError(
            f"{path}: a model needs a target", "Add --profile; see 'deploykit profiles'."
        )
    return path, load_profile(profile)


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
    names = bundle.manifest.input_names, bundle.manifest.output_names
    return Program(bundle.path / folder.LIBRARY, bundle.path / folder.PARAMS, *names)


def describe_tensors(tensors: Tensors) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, array.dtype.name, array.shape) for name, array in tensors.items())


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(f"--threads must be from 1 to 1024, not {threads}")
