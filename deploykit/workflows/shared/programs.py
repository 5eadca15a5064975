"""What a session is handed for a bundle."""

from deploykit.device.session import Program
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle


def program_of(bundle: Bundle) -> Program:
    manifest = bundle.manifest
    kernel_nodes: dict[str, list[str]] = {}
    for call in manifest.kernels:
        kernel_nodes.setdefault(call.name, []).extend(call.nodes)
    return Program(
        bundle.path / folder.LIBRARY,
        bundle.path / folder.PARAMS,
        manifest.files[folder.PARAMS],
        manifest.argument_names,
        manifest.output_names,
        manifest.profile,
        bundle.static_library,
        manifest.state,
        bundle.initial_state(),
        kernel_nodes=kernel_nodes,
    )
