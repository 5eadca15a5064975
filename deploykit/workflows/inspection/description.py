"""The half of `inspect` that needs no profile, and compiles nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from deploykit.compiler.graph.passes import run_passes
from deploykit.compiler.operators.registry import unsupported_nodes
from deploykit.compiler.sliding.models import sliding_of
from deploykit.data.max_shapes import bounded_sizes
from deploykit.data.state import GENERATOR
from deploykit.data.tensors import Tensors, TensorSpec
from deploykit.errors import InputError
from deploykit.frontend.contents import Contents, bytes_of, contents_of, elements_of
from deploykit.frontend.data_dependence import DataDependence
from deploykit.frontend.formats import is_tflite
from deploykit.frontend.preparation import Graph
from deploykit.frontend.state_pairs import likely_pairs, state_flags
from deploykit.frontend.variables import variables_of
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.workflows.bundles.compilation import prepared
from deploykit.workflows.inspection.layers import count_layers
from deploykit.workflows.inspection.results import InspectResult
from deploykit.workflows.options import CompileOptions
from deploykit.workflows.results.build import Tensor
from deploykit.workflows.shared.cases import Inputs, cases_by_rules
from deploykit.workflows.shared.host_model import rules_of
from deploykit.workflows.suites.generated_work import asking_for_inputs


def describe_file(
    path: Path, options: CompileOptions, inputs: Inputs | None, dependence: Sequence[str] = ()
) -> InspectResult:
    """`dependence` is what the `inputs` decide of the work, if they were generated."""
    contents = None
    if is_tflite(path):
        from deploykit.frontend.tflite.contents import read_contents

        contents = read_contents(path, options.get("signature"))
        if contents.unsupported:
            return _result(path.name, contents, {})
    model, recorded = prepared(path, options)
    graph, translated = model.graph, contents_of(model.graph)
    if contents:
        # Only the translation knows what --shape and --const have done.
        contents = replace(contents, inputs=translated.inputs, outputs=translated.outputs)
    else:
        contents = replace(translated, unsupported=_unsupported(graph))
    rules = replace(rules_of(graph, recorded.state), specs=contents.inputs)
    names = [spec.name for spec in contents.outputs]
    given = None if inputs is None else cases_by_rules(inputs, rules, names)[0].inputs
    max_sizes = bounded_sizes(contents.inputs, recorded.max_shapes, {})
    result = _result(path.name, contents, recorded.state)
    if given is None:
        dependence = tuple(DataDependence(graph).causes)
    return _with_layers(result, graph, model.weights, given, max_sizes, dependence)


def describe_bundle(
    bundle: Bundle, inputs: Tensors, dependence: Sequence[str] = ()
) -> InspectResult:
    manifest = bundle.manifest
    ends = _tensors(manifest.inputs), _tensors(manifest.outputs)
    if not bundle.has_host_part:
        note = "The bundle has no host part, so its operators and weights are not known."
        return InspectResult(manifest.model, *ends, state=manifest.options.state, notes=(note,))
    graph = Graph(bundle.read_onnx(folder.GRAPH))
    contents = replace(contents_of(graph), outputs=list(manifest.outputs))
    result = _result(manifest.model, contents, manifest.options.state)
    weights = bundle.source_weights() if bundle.has_source_weights else None
    return _with_layers(result, graph, weights, inputs, {}, dependence)


def doubting(result: InspectResult, dependence: Sequence[str]) -> InspectResult:
    """For a result with a figure from a run, whose generated inputs decided that much."""
    if result.data_dependence or not dependence:
        return result
    notes = (*result.notes, *asking_for_inputs(dependence))
    return replace(result, data_dependence=tuple(dependence), notes=notes)


def _unsupported(graph: Graph) -> list[str]:
    try:
        rewritten = run_passes(graph.proto)
    except InputError as refusal:
        return [refusal.message]
    return sorted(unsupported_nodes(rewritten.graph, graph.weights))


def _result(name: str, contents: Contents, state: Mapping[str, str]) -> InspectResult:
    pairs = likely_pairs(contents.inputs, contents.outputs)
    likely = {given: output for given, output in pairs.items() if given not in state}
    return InspectResult(
        model=name,
        inputs=_tensors(contents.inputs),
        outputs=_tensors(contents.outputs),
        operators=dict(contents.operators.most_common()),
        unsupported=tuple(contents.unsupported),
        parameters=sum(map(elements_of, contents.weights)),
        weight_bytes=sum(map(bytes_of, contents.weights)),
        quantized=contents.is_quantized,
        state=dict(state),
        likely_state=likely,
        likely_state_flags=state_flags(likely, contents.inputs, contents.outputs),
    )


def _with_layers(
    result: InspectResult,
    graph: Graph,
    weights: Tensors | None,
    inputs: Tensors | None,
    max_sizes: Mapping[str, int],
    dependence: Sequence[str],
) -> InspectResult:
    counted = count_layers(graph, weights, inputs, max_sizes)
    variables, sliding = variables_of(graph), sliding_of(graph)
    result = replace(
        result,
        macs=counted.macs,
        sizes=counted.sizes,
        layers=counted.layers,
        variables=len(variables.keys() - {GENERATOR, *sliding.histories}),
        draws_random_numbers=GENERATOR in variables,
        notes=(*sliding.notes, *counted.notes),
    )
    if dependence and counted.took_a_run:
        return doubting(replace(result, doubtful=("macs",)), dependence)
    return result


def _tensors(specs: Iterable[TensorSpec]) -> tuple[Tensor, ...]:
    return tuple(Tensor(spec.name, spec.dtype, spec.shape) for spec in specs)
