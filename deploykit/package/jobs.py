"""The compiler's job for a bundle."""

from deploykit.compiler.driver import Job
from deploykit.frontend.preparation import Graph
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import BuildOptions
from deploykit.profile.schema import Profile


def job_for(graph: Graph, profile: Profile, options: BuildOptions) -> Job:
    disabled = frozenset(options.disabled_passes)
    return Job(graph, profile, disabled, choices=options.choices, max_shapes=options.max_shapes)


def job_of(bundle: Bundle) -> Job:
    """What compiles the bundle's graph again, as it was. It needs the host part."""
    graph = Graph(bundle.read_onnx(folder.GRAPH))
    return job_for(graph, bundle.manifest.profile, bundle.manifest.options)
