"""Tables and sums of bytes, which become steps of the layer before them where they can."""

from typing import Any

import numpy as np

from deploykit.compiler.building.broadcasting import mapped
from deploykit.compiler.building.context import Context, Node
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.recipes import Joined
from deploykit.compiler.building.values import (
    Computed,
    Constant,
    Value,
    in_memory_order,
    order_of,
)
from deploykit.compiler.graph.integer_only.neighbours import is_sole_reader
from deploykit.compiler.kernels.quantized.definition import BYTES
from deploykit.compiler.kernels.quantized.finishing import Addition, Table
from deploykit.compiler.kernels.quantized.fused import ends_a_layer, with_step
from deploykit.compiler.kernels.quantized.lookup import lookup_in_vectors
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.operators.fixed_point import looked_up, requantization_of
from deploykit.compiler.tir import dims
from deploykit.frontend.weighted_sums import WeightedSum


def lookup(context: Context, node: Node) -> Value:
    codes, table, first = node[0], node[1], node.attributes["first"]
    are_bytes = codes.dtype in BYTES and table.dtype in BYTES and table.shape == (256,)
    if are_bytes and isinstance(codes, Computed) and isinstance(table, Constant):
        by_bits = np.roll(table.array, first)
        if _can_join_layer(context, node, 0):
            return with_step(context, codes, Table(table.dtype), Constant(np.pad(by_bits, (0, 1))))
        if result := lookup_in_vectors(context, codes, Constant(by_bits)):
            return result
    return looked_up(context, codes, table, first)


def lookup_at_position(context: Context, node: Node) -> Value:
    """Its positions are made of bytes. So they need no check, and are computed in the same loop."""
    if not isinstance(node[0], Computed):
        return lookup(context, node)
    order, first = node[0].order, node.attributes["first"]

    def definition(positions: View, table: View) -> Any:
        def element(*index: Any) -> Any:
            return table(positions(*index) - first)

        return define(positions.shape, element, "lookup", order)

    fusion = Fusion.AS_BROADCAST
    return context.emit.kernel("lookup", definition, *node.operands, order=order, fusion=fusion)


def weighted_sum(context: Context, node: Node) -> Value:
    given = node.attributes
    weights = WeightedSum(tuple(given["multipliers"]), given["offset"], given["shift"])
    return added(context, node, weights, requantization_of(node))


def added(context: Context, node: Node, weights: WeightedSum, how: Requantization) -> Value:
    """The node's first two inputs, which are bytes."""
    shapes = node[0].shape, node[1].shape
    are_alike = len(shapes[0]) == len(shapes[1]) and all(map(dims.same, *shapes))
    for own, other in ((1, 0), (0, 1)):
        if are_alike and how.dtype in BYTES and _can_join_layer(context, node, own):
            multipliers = weights.multipliers[own], weights.multipliers[other]
            reordered = WeightedSum(multipliers, weights.offset, weights.shift)
            term = context.emit.arranged(node[other], order_of(node[own]))
            tensor, first_channel = _without_slice(context, term)
            return with_step(context, node[own], Addition(reordered, how, first_channel), tensor)
    return mapped(context, "add", Addition(weights, how).of, node[0], node[1])


def _can_join_layer(context: Context, node: Node, index: int) -> bool:
    return is_sole_reader(node.proto, index) and ends_a_layer(context, node[index])


def _without_slice(context: Context, term: Computed) -> tuple[Computed, int]:
    """A tensor that holds the term, and at which of its channels that starts."""
    recipe = context.emit.recipe_of(term)
    if not isinstance(recipe, Joined) or len(recipe.spans) > 1:
        return in_memory_order(term), 0
    context.emit.follow_recipe(term)
    return recipe.spans[0].tensor, recipe.spans[0].first
