"""Tells whether this release of deploykit built a bundle."""

from deploykit.package.bundle.manifest import Manifest
from deploykit.support.packages import generator_versions, source_digest


def is_of_this_release(manifest: Manifest) -> bool:
    return (
        manifest.source_digest == source_digest()
        and generator_versions().items() <= manifest.versions.items()
    )
