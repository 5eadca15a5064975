"""What each layer of a model costs on any target: its multiply-adds and its weights."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from deploykit.data.generation import candidate_inputs, seeded_inputs
from deploykit.data.tensors import Tensors
from deploykit.frontend import graphs
from deploykit.frontend.analysis import index_limits
from deploykit.frontend.contents import operator_by_node, weight_bytes_by_node
from deploykit.frontend.preparation import Graph
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.traits import traits_of
from deploykit.frontend.variables import variables_of
from deploykit.reference import multiply_adds
from deploykit.workflows.inspection.results import LayerCost

_MOST_ATTEMPTS = 12


@dataclass(frozen=True)
class Counted:
    macs: int | None
    sizes: dict[str, int]
    layers: tuple[LayerCost, ...]
    notes: tuple[str, ...]
    took_a_run: bool
    """Whether the shapes alone did not give `macs`."""


def count_layers(
    graph: Graph, weights: Tensors | None, given: Tensors | None, max_sizes: Mapping[str, int]
) -> Counted:
    """At the sizes of the `given` inputs, or else at `max_sizes` and at usual ones."""
    sizes: dict[str, int] = {}
    macs: Counter[str] | None = None
    notes, took_a_run = [], False
    if given is None and not any(isinstance(d, str) for spec in graph.inputs for d in spec.shape):
        macs = multiply_adds.by_inference(graph, {})
    if macs is None:
        attempts = _generated(graph, max_sizes) if given is None else [given]
        try:
            macs, sizes, took_a_run = _first_count(graph, weights, attempts)
        except ReferenceFailure as failure:
            advice = " Give real inputs with --inputs." if given is None else ""
            notes.append(f"Multiply-adds are not counted. {str(failure).rstrip('.')}.{advice}")
    nodes = list(graphs.nested_nodes(graph.proto.graph.node))
    attentions = (node for node in nodes if traits_of(node.op_type).family == "attention")
    others = {node.op_type for node in attentions if not multiply_adds.is_counted(node)}
    notes += [f"The multiply-adds of {kind} are not counted." for kind in sorted(others)]
    kinds, stored = operator_by_node(graph), weight_bytes_by_node(graph)
    layers = [
        LayerCost(name, kinds[name], macs[name] if macs else 0, stored[name])
        for name in kinds
        if stored[name] or (macs and macs[name])
    ]
    layers.sort(key=lambda layer: (-layer.macs, -layer.weight_bytes))
    total = None if macs is None else macs.total()
    return Counted(total, sizes, tuple(layers), tuple(notes), took_a_run)


def _generated(graph: Graph, max_sizes: Mapping[str, int]) -> Iterator[Tensors]:
    specs = [spec.with_sizes(max_sizes) for spec in graph.inputs]
    return itertools.islice(candidate_inputs(specs, index_limits(graph), {}, 0), _MOST_ATTEMPTS)


def _first_count(
    graph: Graph, weights: Tensors | None, attempts: Iterable[Tensors]
) -> tuple[Counter[str], dict[str, int], bool]:
    """Also the sizes, and whether it took a run."""
    failures = []
    for attempt in attempts:
        inputs = {**attempt, **variables_of(graph)}
        sizes = {
            dim: size
            for spec in graph.inputs
            for dim, size in zip(spec.shape, inputs[spec.name].shape, strict=True)
            if isinstance(dim, str)
        }
        if (macs := multiply_adds.by_inference(graph, sizes)) is not None:
            return macs, sizes, False
        if weights is None:
            # A bundle keeps only packed ones, and their values decide no shape.
            weights = seeded_inputs(graph.weights, {}, {}, [0], tameness=1)
        try:
            return multiply_adds.by_running(graph, {**inputs, **weights}), sizes, True
        except ReferenceFailure as failure:
            failures.append(failure)
    raise failures[0]
