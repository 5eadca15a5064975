"""The step of the weight transform that packs int8 weights for x86's PMADDUBSW.

That adds two products of a uint8 by an int8, and saturates at 16 bits. It cannot if the two weights
add up to 128 at most in magnitude. So in each chunk of a panel, the channels are paired to keep
within that. What the rare pair has in excess is listed, for the kernel to add one by one.

Bundles store calls of the step, so what it gives for the same operands must never change.
"""

import itertools

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.quantized_weights import panel_columns

CHUNK = 16
ALIGNMENT = 32
"""Each panel is filled with zeros to a multiple of so many bytes."""
UNPAIRED = -1
"""In place of a list's length: it had no room, so the panel is packed for PMADDWD."""
ENTRY = 3
"""The int32 of an entry in a list: its channel, its lane of the panel, and its weight."""

_LIMIT = 128
_CHUNKS_AT_ONCE = 4096


def pack_unsaturated(weights: Array, width: int, groups: int, room: int) -> list[Array]:
    """From [depth, column], the packed panels, and for each a list: its length and `room` entries.

    A panel is [step, lane, 4], and then the channel of each step within its chunk. A last chunk
    that is not whole keeps its order. An unpaired panel is [step, lane, 2], as it was given.
    """
    padded = np.pad(weights, [(0, -len(weights) % 4), (0, 0)])
    panels = padded[:, panel_columns(weights.shape[1], width, groups)].transpose(1, 0, 2)
    count, depth, _ = panels.shape
    whole = depth - depth % CHUNK
    chunks = panels[:, :whole].reshape(-1, CHUNK, width)
    within = np.tile(np.arange(depth) % CHUNK, (count, 1))
    if whole:
        batches = np.array_split(chunks, -(-len(chunks) // _CHUNKS_AT_ONCE))
        within[:, :whole] = np.vstack([_best_order(each) for each in batches]).reshape(count, -1)
    packed, lists = [], np.zeros((count, 1 + ENTRY * room), np.int32)
    for panel, order, listed in zip(panels, within, lists, strict=True):
        channels = np.arange(depth) // CHUNK * CHUNK + order
        kept, excess = _split(panel[channels])
        steps, lanes = np.nonzero(excess)
        if len(steps) > room:
            listed[0], arranged = UNPAIRED, panel.reshape(-1, 2, width)
        else:
            listed[0], arranged = len(steps), kept.reshape(-1, 4, width)
            entries = np.stack([channels[steps], lanes, excess[steps, lanes]], axis=1)
            listed[1 : 1 + entries.size] = entries.ravel()
        packed.append(np.hstack([arranged.transpose(0, 2, 1).ravel(), order]).astype(np.int8))
    return [np.pad(np.stack(packed), [(0, 0), (0, -depth % ALIGNMENT)]), lists]


def _split(panel: Array) -> tuple[Array, Array]:
    """As two terms, of which the first has no pair beyond the limit."""
    totals = panel[::2].astype(np.int16) + panel[1::2]
    excess = np.zeros(panel.shape, np.int16)
    excess[::2] = totals - np.clip(totals, -_LIMIT, _LIMIT)
    return panel - excess, excess


def _best_order(chunks: Array) -> Array:
    """For each of [chunk, channel, lane], an order in which few neighbours exceed the limit."""
    wide = np.ascontiguousarray(chunks.transpose(2, 1, 0), np.int16)
    costs = np.zeros((CHUNK, CHUNK, len(chunks)), np.int16)
    for lane in wide:
        costs += np.abs(lane[:, None] + lane) > _LIMIT
    costs = costs.transpose(2, 0, 1)
    order = _greedy_order(costs)
    unsolved = np.flatnonzero(_cost(costs, order[:, ::2], order[:, 1::2]).any(axis=1))
    for _ in range(2):
        order[unsolved] = _with_partners_swapped(costs[unsolved], order[unsolved])
    return order


def _cost(costs: Array, first: Array, second: Array) -> Array:
    return costs[np.arange(len(costs))[:, None], first, second]


def _greedy_order(costs: Array) -> Array:
    """The channel that clashes with most others goes first, with the hardest that suits it."""
    each, clashes = np.arange(len(costs)), (costs > 0).sum(axis=2)
    is_free, order = np.ones(clashes.shape, bool), []
    for _ in range(CHUNK // 2):
        first = np.where(is_free, clashes, -1).argmax(axis=1)
        is_free[each, first] = False
        merits = clashes - 2 * CHUNK * costs[each, first].astype(np.int64)
        second = np.where(is_free, merits, np.iinfo(np.int64).min).argmax(axis=1)
        is_free[each, second] = False
        order += [first, second]
    return np.stack(order, axis=1)


def _with_partners_swapped(costs: Array, order: Array) -> Array:
    """Between any two pairs that gain by it."""
    for one, other in itertools.combinations(range(0, CHUNK, 2), 2):
        for taken, left in ((other, other + 1), (other + 1, other)):
            a, b, c, d = (order[:, [place]] for place in (one, one + 1, taken, left))
            gains = _cost(costs, a, c) + _cost(costs, b, d) < _cost(costs, a, b) + _cost(
                costs, c, d
            )
            order[:, [one + 1]], order[:, [taken]] = np.where(gains, c, b), np.where(gains, b, c)
    return order
