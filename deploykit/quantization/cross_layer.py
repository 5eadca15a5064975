"""Cross-layer equalization: a narrow channel is scaled up by the convolutions that make it, and
down again by those that read it, so that it uses more of the 8 bits that all channels share.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.traits import READS_ONLY_SHAPE
from deploykit.quantization import heads
from deploykit.quantization.calibration import Channels, Watch, channels_seen

# For these, f(s * x) = s * f(x) if s is positive.
_HOMOGENEOUS = (
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"),
    *("Identity", "LeakyRelu", "PRelu", "Relu", "Resize"),
)
# A channel that was quiet in calibration may not stay so. Below 1, this leaves it headroom.
_STRENGTH = 0.75
_LARGEST_FACTOR = 16
_FIXED = 0
"""The set of the channels that must keep their scale."""


def with_even_channels(model: onnx.ModelProto, watch: Watch) -> onnx.ModelProto:
    """A model with the same outputs. It is `model` itself if no channel can be scaled."""
    if sum(node.op_type == "Conv" for node in model.graph.node) < 2:
        return model
    names = heads.float_values(model)
    sets = _ChannelSets(model, channels_seen(names, watch(names)))
    factors = sets.factors()
    if all((each == 1).all() for each in factors.values()):
        return model
    result = onnx.ModelProto.FromString(model.SerializeToString())
    stored = {tensor.name: tensor for tensor in result.graph.initializer}

    def rewrite(node: onnx.NodeProto, index: int, array: Array) -> None:
        # Another layer may share the original.
        node.input[index] = f"{node.output[0]}/{'weight' if index == 1 else 'bias'}.evened"
        tensor = onnx.numpy_helper.from_array(array.astype(np.float32), node.input[index])
        result.graph.initializer.append(tensor)

    for node in filter(sets.is_convolution, result.graph.node):
        weights = to_array(stored[node.input[1]]).astype(np.float64)
        groups = graphs.attributes(node).get("group", 1)
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        read, made = factors[node.input[0]], factors[node.output[0]]
        grouped = grouped * made.reshape(groups, -1, 1, 1) / read.reshape(groups, 1, -1, 1)
        rewrite(node, 1, grouped.reshape(weights.shape))
        if any(node.input[2:]):
            rewrite(node, 2, to_array(stored[node.input[2]]) * made)
    return result


class _ChannelSets:
    """Union-find over channels. Those that are added together, or moved, share one factor."""

    def __init__(self, model: onnx.ModelProto, seen: Mapping[str, Channels]) -> None:
        self._seen = seen
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._parents = [_FIXED]
        self._members = {name: [_FIXED] * len(each.sizes) for name, each in seen.items()}
        self._readers = defaultdict(list)
        for node in graphs.sorted_nodes(model.graph):
            read = graphs.names_read(node)
            for name in read:
                self._readers[name].append(node.op_type)
            if self.is_convolution(node):
                self._members[node.output[0]] = self._fresh(len(self._members[node.output[0]]))
            elif (members := self._passed_on(node)) is not None:
                self._members[node.output[0]] = members
            elif node.op_type not in READS_ONLY_SHAPE:
                self._fix(read)
        self._fix(value.name for value in model.graph.output)

    def is_convolution(self, node: onnx.NodeProto) -> bool:
        return (
            (node.domain, node.op_type) == ("", "Conv")
            and all(name in self._stored for name in node.input[1:] if name)
            and {node.input[0], node.output[0]} <= self._seen.keys()
        )

    def factors(self) -> dict[str, Array]:
        """For each channel of each value. None grows past the widest channel beside it."""
        roots = {name: [self._root(m) for m in each] for name, each in self._members.items()}
        room = np.full(len(self._parents), np.inf)
        for name, channels in self._seen.items():
            # What only a Relu reads is never stored.
            if self._readers[name] != ["Relu"]:
                sizes = channels.sizes
                ratios = np.divide(sizes.max(), sizes, np.full(len(sizes), np.inf), where=sizes > 0)
                np.minimum.at(room, roots[name], ratios)
        room[_FIXED] = 1
        factors = np.where(np.isfinite(room), np.minimum(room**_STRENGTH, _LARGEST_FACTOR), 1)
        return {name: factors[each] for name, each in roots.items()}

    def _passed_on(self, node: onnx.NodeProto) -> list[int] | None:
        """The channels of a node's result, if it keeps the scales of its operands' channels."""
        if node.domain or not node.input or not {node.input[0], *node.output} <= self._seen.keys():
            return None
        first, count = self._members[node.input[0]], len(self._members[node.output[0]])
        others = [self._members[name] for name in node.input[1:] if name in self._seen]
        rank = self._seen[node.output[0]].rank
        if any(self._seen[name].rank != rank for name in node.input if name in self._seen):
            return None
        if node.op_type in _HOMOGENEOUS and len(first) == count and not others:
            is_plain = not graphs.attributes(node).get("extrapolation_value")
            return first if is_plain else None
        if node.op_type == "Pad" and (before := self._zeros_before_channels(node)) is not None:
            return [*self._fresh(before), *first, *self._fresh(count - before - len(first))]
        if len(others) != len(node.input) - 1:
            return None
        if node.op_type == "Concat" and graphs.attributes(node)["axis"] % rank == 1:
            return [member for each in (first, *others) for member in each]
        if node.op_type in ("Add", "Sub") and len(first) == len(others[0]):
            for pair in zip(first, others[0], strict=True):
                self._unite(*pair)
            return first
        return None

    def _zeros_before_channels(self, node: onnx.NodeProto) -> int | None:
        """None unless the Pad only adds zeros."""
        operands = [name for name in node.input[1:] if name]
        if any(node.input[3:]) or not all(name in self._stored for name in operands):
            return None
        pads, *value = (to_array(self._stored[name]) for name in operands)
        is_constant = graphs.attributes(node).get("mode", "constant") == "constant"
        return int(pads[1]) if is_constant and pads.min() >= 0 and not np.any(value) else None

    def _fresh(self, count: int) -> list[int]:
        members = list(range(len(self._parents), len(self._parents) + count))
        self._parents += members
        return members

    def _fix(self, names: Iterable[str]) -> None:
        for name in names:
            for member in self._members.get(name, ()):
                self._unite(member, _FIXED)

    def _unite(self, one: int, other: int) -> None:
        low, high = sorted((self._root(one), self._root(other)))
        self._parents[high] = low

    def _root(self, member: int) -> int:
        while self._parents[member] != member:
            member = self._parents[member]
        return member
