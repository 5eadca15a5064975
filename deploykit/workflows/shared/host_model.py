"""A model that only this machine's reference runs, and that is never compiled."""

from collections.abc import Mapping

from deploykit.data.input_rules import InputRules
from deploykit.frontend.analysis import index_limits
from deploykit.frontend.inferred_shapes import output_specs
from deploykit.frontend.preparation import Graph
from deploykit.frontend.state_conversion import with_conversions
from deploykit.frontend.state_pairs import named_pairs, states_of


def rules_of(graph: Graph, state: Mapping[str, str]) -> InputRules:
    """What a bundle's manifest would ask of the inputs."""
    pairs = named_pairs(graph, state)
    graph = with_conversions(graph, pairs)
    return InputRules(
        graph.inputs,
        states_of(graph, output_specs(graph), pairs),
        graph.input_aliases,
        graph.frozen_inputs,
        index_limits=index_limits(graph),
        frames=graph.steps.frames,
        sounds=graph.steps.sounds,
    )
