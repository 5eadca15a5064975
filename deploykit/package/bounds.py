"""Applies --max-shape to a model or to a bundle."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from deploykit.data.aliases import by_own_name
from deploykit.data.max_shapes import MaxShapes, bounded_sizes
from deploykit.data.wildcards import is_pattern, matches, merged
from deploykit.errors import InputError, suggest
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest


def by_own_names(
    max_shapes: MaxShapes,
    inputs: Sequence[str],
    aliases: Mapping[str, str],
    values: Collection[str],
) -> dict[str, tuple[int, ...]]:
    """Checks that each name is that of an input, or of a value that the model computes.

    One with a * stands for the inputs that fit it or, if none does, for such values.
    """
    shapes = {name: tuple(map(int, shape)) for name, shape in max_shapes.items()}
    by_pattern = {}
    for pattern in [name for name in shapes if is_pattern(name, {*values, *aliases})]:
        fitting = matches(pattern, inputs) or matches(pattern, aliases)
        if not (fitting := fitting or matches(pattern, sorted(values))):
            hint = suggest(pattern, inputs)
            raise InputError(f"--max-shape: no input or value is like '{pattern}'", hint)
        names = [aliases.get(name, name) for name in fitting]
        by_pattern[pattern] = dict.fromkeys(names, shapes.pop(pattern))
    found = merged(by_own_name(shapes, aliases, "--max-shape"), by_pattern, "--max-shape")
    for name in found:
        if name not in values:
            hint = suggest(name, values)
            raise InputError(f"--max-shape: the model has no input or value '{name}'", hint)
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
    given = by_own_names(max_shapes, manifest.input_names, manifest.input_aliases, values)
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
