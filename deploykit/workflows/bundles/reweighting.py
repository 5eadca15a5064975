"""Gives a bundle new weights, by their ONNX names. Its code stays as it is."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from deploykit.compiler.sliding.models import restarted
from deploykit.data.params import read_params, write_params
from deploykit.data.tensors import Array, Tensors
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.preparation import Graph, Model
from deploykit.frontend.transform import apply_transform
from deploykit.frontend.variables import whole_model
from deploykit.frontend.weight_files import check_weights, read_weights
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import FORMAT_VERSION
from deploykit.workflows.bundles.self_tests import needs_twin, with_twins_choices
from deploykit.workflows.bundles.twins import compile_twin
from deploykit.workflows.shared.cases import Case, Inputs, given_cases
from deploykit.workflows.suites.planning import plan
from deploykit.workflows.suites.recording import MOST_RECORDED, record_all, recorded_suite
from deploykit.workflows.suites.stream_recording import record_state
from deploykit.workflows.suites.suite import Suite


def reweight(
    bundle: Bundle, params: Path, output: Path, inputs: Inputs | None = None, answered: bool = True
) -> Bundle:
    """The recorded outputs are computed again, if it is to be `answered` and every weight is known.

    Otherwise they are dropped.
    """
    if not bundle.has_host_part:
        raise InputError(f"{bundle.path}: without its host folder, it cannot pack new weights")
    graph, given = Graph(bundle.read_onnx(folder.GRAPH)), read_weights(params)
    if graph.translated_from:
        message = f"{bundle.path}: a {graph.translated_from} model's bundle takes no new weights"
        raise InputError(message, "Build the model itself with --params.")
    for tensor in graph.proto.graph.initializer:
        if tensor.name in given and not np.array_equal(given.pop(tensor.name), to_array(tensor)):
            hint = "Build the model itself with --params."
            raise InputError(f"{params}: '{tensor.name}' is part of the bundle's code", hint)
    check_weights(given, {spec.name: spec for spec in graph.weights}, params)
    known = {**bundle.source_weights(), **given} if bundle.has_source_weights else given
    packed = read_params(bundle.path / folder.PARAMS)
    packed |= _repacked(bundle.read_onnx(folder.TRANSFORM), known, params)
    is_whole = len(known) == len(graph.weights)
    graph = restarted(graph, known)
    source = whole_model(graph, known) if is_whole and answered else None
    suite = _with_new_answers(bundle, graph, source, inputs)
    with folder.drafting(output) as draft:
        for name in (folder.LIBRARY, folder.TRANSFORM):
            shutil.copyfile(bundle.path / name, draft / name)
        (draft / folder.GRAPH).write_bytes(graph.proto.SerializeToString())
        write_params(draft / folder.PARAMS, packed)
        manifest = bundle.manifest.model_copy(update={"model_sha256": ""})
        if inputs is not None:
            manifest = manifest.model_copy(update={"data_dependence": ()})
        if is_whole:
            ordered = {spec.name: known[spec.name] for spec in graph.weights}
            write_params(draft / folder.SOURCE_WEIGHTS, ordered)
            manifest = manifest.model_copy(update={"format_version": FORMAT_VERSION})
        if source is not None and needs_twin(model := Model(bundle.path, graph, known, source)):
            suite = _with_twins_choices(suite, model, bundle, draft / folder.PARAMS)
        manifest = record_all(draft, manifest, suite)
        manifest = folder.seal(draft, record_state(draft, manifest, graph, suite, source))
    return Bundle(output, manifest)


def _with_twins_choices(suite: Suite, model: Model, bundle: Bundle, params: Path) -> Suite:
    """`params` has the new weights, packed as the bundle's own are."""
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        twin = compile_twin(bundle, Path(scratch))
        if not twin or twin.program.params != bundle.path / folder.PARAMS:
            return suite
        program = replace(twin.program, params=params, params_hash=None)
        return with_twins_choices(suite, model, program)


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


def _with_new_answers(
    bundle: Bundle, graph: Graph, source: onnx.ModelProto | None, inputs: Inputs | None
) -> Suite:
    """Generated cases are searched for again, since other weights sleep and wake elsewhere."""
    old = recorded_suite(bundle)
    cases = [Case(case.name, case.inputs) for case in old.cases]
    if inputs is not None:
        cases = given_cases(inputs, bundle.manifest)[:MOST_RECORDED]
    if source is None:
        return Suite(cases[:1], None)
    if inputs is not None:
        return plan(source, graph, bundle.manifest, cases, old.inner)
    try:
        return plan(source, graph, bundle.manifest, None if old.generated else cases, old.inner)
    except InputError:
        return Suite(cases[:1], None)
