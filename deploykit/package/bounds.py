"""Applies --max-shape to a model or to a bundle."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from deploykit.data.aliases import by_own_name
from deploykit.data.max_shapes import MaxShapes, bounded_sizes
from deploykit.errors import InputError, suggest
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest


def by_own_names(
    max_shapes: MaxShapes, aliases: Mapping[str, str], values: Collection[str]
) -> dict[str, tuple[int, ...]]:
    """Checks that each name is that of an input, or of a value that the model computes."""
    found = {}
    for name, shape in by_own_name(max_shapes, aliases, "--max-shape").items():
        if name not in values:
            hint = suggest(name, values)
            raise InputError(f"--max-shape: the model has no input or value '{name}'", hint)
        found[name] = tuple(map(int, shape))
    return found


def with_bounds(manifest: Manifest) -> Manifest:
    """The manifest with the limits on inputs that follow from its options."""
    max_sizes = bounded_sizes(manifest.inputs, manifest.options.max_shapes, manifest.max_sizes)
    return manifest.model_copy(update={"max_sizes": max_sizes})


def bounded_bundle(bundle: Bundle, max_shapes: MaxShapes | None) -> Bundle:
    """The bundle as if it had been built with these bounds too. Its files stay as they are."""
    if not max_shapes:
        return bundle
    manifest = bundle.manifest
    values = {*manifest.input_names, *manifest.output_names}
    if bundle.has_host_part:
        from deploykit.frontend.graphs import all_nodes

        nodes = all_nodes(bundle.read_onnx(folder.GRAPH))
        values |= {name for node in nodes for name in node.output}
    given = by_own_names(max_shapes, manifest.input_aliases, values)
    for dim, size in bounded_sizes(manifest.inputs, given, {}).items():
        if size > manifest.max_sizes.get(dim, size):
            raise InputError(
                f"--max-shape: in {bundle.path}, dimension '{dim}' is at most "
                f"{manifest.max_sizes[dim]}",
                "Build the model again with the larger bound.",
            )
    # The earlier bounds of inputs are in `max_sizes` already.
    earlier = manifest.options.max_shapes
    kept = {name: shape for name, shape in earlier.items() if name not in manifest.input_names}
    options = manifest.options.model_copy(update={"max_shapes": kept | given})
    return replace(bundle, manifest=with_bounds(manifest.model_copy(update={"options": options})))
