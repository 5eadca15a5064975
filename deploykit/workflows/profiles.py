"""The profiles verb."""

from deploykit.profile.lookup import load_profile, shipped_profiles
from deploykit.profile.writing import profile_yaml
from deploykit.support.files import PathLike
from deploykit.workflows.results.machines import ProfileInfo


def profiles(name: PathLike | None = None) -> list[ProfileInfo]:
    """The shipped profiles or, given a name or a path, that one, with `extends` resolved."""
    names: list[PathLike] = list(shipped_profiles()) if name is None else [name]
    return [
        ProfileInfo(
            name=profile.name,
            description=profile.description,
            triple=profile.triple,
            cpu=profile.cpu,
            features=profile.features,
            byte_order=profile.architecture.byte_order,
            toolchain=profile.toolchain.kind,
            emulator=profile.emulator.program,
            emulator_cpu=profile.emulator.cpu,
            yaml=profile_yaml(profile),
        )
        for profile in map(load_profile, names)
    ]
