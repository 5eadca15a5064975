"""Gives a bundle new weights, by their ONNX names. Its code stays as it is."""

import shutil
from pathlib import Path

import numpy as np
import onnx

from deploykit.bundle import folder
from deploykit.bundle.folder import Bundle
from deploykit.errors import InputError
from deploykit.model import graphs
from deploykit.model.loading import to_array
from deploykit.model.params import read_params, write_params
from deploykit.model.preparation import Graph
from deploykit.model.reference import Reference, ReferenceFailure
from deploykit.model.rounding import rounding_noise
from deploykit.model.tensors import Array, Tensors
from deploykit.model.transform import apply_transform
from deploykit.model.weight_files import check_weights, read_weights


def reweight(bundle: Bundle, params: Path, output: Path) -> Bundle:
    """The recorded outputs are computed again or, unless every weight is given, dropped."""
    if not bundle.has_host_part:
        raise InputError(f"{bundle.path}: without its host folder, it cannot pack new weights")
    graph, given = Graph(bundle.read_onnx(folder.GRAPH)), read_weights(params)
    for tensor in graph.proto.graph.initializer:
        if tensor.name in given and not np.array_equal(given.pop(tensor.name), to_array(tensor)):
            hint = "Build the model itself with --params."
            raise InputError(f"{params}: '{tensor.name}' is part of the bundle's code", hint)
    check_weights(given, {spec.name: spec for spec in graph.weights}, params)
    packed = read_params(bundle.path / folder.PARAMS)
    packed |= _repacked(bundle.read_onnx(folder.TRANSFORM), given, params)
    inputs = read_params(bundle.path / folder.TEST_INPUTS)
    reference, outputs = _answers(graph, given, inputs)
    noise = bundle.manifest.rounding_noise
    if reference and noise:
        (noise,) = rounding_noise(graph.proto, [({**inputs, **given}, outputs)])
    with folder.drafting(output) as draft:
        for name in (folder.LIBRARY, folder.TEST_INPUTS, folder.GRAPH, folder.TRANSFORM):
            shutil.copyfile(bundle.path / name, draft / name)
        write_params(draft / folder.PARAMS, packed)
        if reference:
            write_params(draft / folder.TEST_OUTPUTS, outputs)
        answers = {"reference": reference, "rounding_noise": noise}
        manifest = folder.seal(draft, bundle.manifest.model_copy(update=answers))
    return Bundle(output, manifest)


def _repacked(transform: onnx.ModelProto, given: Tensors, params: Path) -> dict[str, Array]:
    graph, sources = transform.graph, {v.name: {v.name} for v in transform.graph.input}
    for node in graph.node:
        sources |= dict.fromkeys(
            node.output, set().union(*(sources.get(n, ()) for n in node.input))
        )
    changed = [v for v in graph.output if sources.get(v.name, set()) & given.keys()]
    for value in changed:
        if missing := sources[value.name] - given.keys():
            other = min(sources[value.name] & given.keys())
            raise InputError(
                f"{params}: '{other}' is packed together with {', '.join(sorted(missing))}",
                "Give those too, or build the model itself with --params.",
            )
    nodes = graphs.needed_nodes(graph.node, (value.name for value in changed))
    part = onnx.helper.make_graph(nodes, graph.name, [], changed, graph.initializer)
    return apply_transform(onnx.ModelProto(opset_import=transform.opset_import, graph=part), given)


def _answers(graph: Graph, weights: Tensors, inputs: Tensors) -> tuple[str | None, Tensors]:
    if len(weights) < len(graph.weights):
        return None, {}
    try:
        reference = Reference(graph.proto, graph.output_names)
        return reference.name, reference.run({**inputs, **weights})
    except ReferenceFailure:
        return None, {}
