"""Finds where a model's work depends on the values of its inputs, and not only on their shapes."""

from collections.abc import Iterable, Sequence

import onnx

from deploykit.data.state import GENERATOR
from deploykit.frontend import graphs
from deploykit.frontend.preparation import Graph
from deploykit.frontend.traits import READS_ONLY_SHAPE

# The operands whose values decide how large a result is, or how many steps it takes.
_SIZE_OPERANDS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("NonZero", "Unique"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "Compress", "DFT", "Expand"), (1,)),
    **dict.fromkeys(("OneHot", "Pad", "Split", "SplitToSequence", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (4,)),
    "GroupQueryAttention": (5,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
    "Upsample": (1,),
}


class DataDependence:
    def __init__(self, graph: Graph) -> None:
        self.values = {spec.name for spec in graph.inputs} - {GENERATOR}
        """Those that the inputs' values can change, in subgraphs too."""
        self.causes: dict[str, None] = {}
        """What they decide, such as "the branch of node 'a' (If)", in order of running."""
        self._follow(graph.proto.graph)

    def _follow(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            if node.op_type == "If":
                self._follow_branches(node)
            elif graphs.subgraphs(node):
                self._follow_loop(node)
            elif node.op_type not in READS_ONLY_SHAPE and self._reads_data(node.input):
                self.values.update(filter(None, node.output))
                positions = _SIZE_OPERANDS.get(node.op_type, ())
                if self._reads_data(name for i, name in enumerate(node.input) if i in positions):
                    self._decides("the size of", node)

    def _follow_branches(self, node: onnx.NodeProto) -> None:
        if self._reads_data(node.input):
            self._decides("the branch of", node)
            self.values.update(filter(None, node.output))
        for branch in graphs.subgraphs(node):
            self._follow(branch)
            self._hand_on(_names(branch.output), node.output)

    def _follow_loop(self, node: onnx.NodeProto) -> None:
        body = graphs.subgraphs(node)[0]
        taken, made = _names(body.input), _names(body.output)
        if node.op_type == "Loop":
            # Its first operand is a count, and its body's first result a flag.
            given, taken, results = node.input[1:], taken[1:], made[1:]
            carried = taken
        else:
            given, results = node.input[:], made
            scanned = graphs.attributes(node).get("num_scan_inputs", len(taken))
            carried = taken[: len(taken) - scanned]
        self._hand_on(given, taken)
        self._follow(body)
        while self._hand_on(made, carried):
            self._follow(body)
        self._hand_on(results, node.output)
        if node.op_type == "Loop" and self._reads_data([*node.input[:2], *made[:1]]):
            self._decides("the number of steps of", node)
            self.values.update(filter(None, node.output))

    def _hand_on(self, sources: Iterable[str], targets: Iterable[str]) -> bool:
        """Says whether any target was not yet known to depend on the data."""
        pairs = zip(sources, targets, strict=False)
        new = {target for source, target in pairs if source in self.values} - self.values - {""}
        self.values |= new
        return bool(new)

    def _reads_data(self, names: Iterable[str]) -> bool:
        return not self.values.isdisjoint(names)

    def _decides(self, what: str, node: onnx.NodeProto) -> None:
        self.causes[f"{what} {graphs.describe(node)}"] = None


def _names(values: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return [value.name for value in values]
