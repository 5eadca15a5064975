"""What a pipeline chooses its answers from: every anchor's box and scores, or every class's."""

import onnx

from deploykit.data.tensors import Array, Tensors
from deploykit.frontend import graphs
from deploykit.frontend.pipeline.decoders.classes import RANKED
from deploykit.frontend.pipeline.decoders.detection import CANDIDATE_BOXES, CANDIDATE_SCORES
from deploykit.frontend.pipeline.heads import CANDIDATES
from deploykit.frontend.pipeline.settings import real_inputs
from deploykit.frontend.pipeline.splicing import part_of
from deploykit.frontend.runner import ReferenceFailure
from deploykit.frontend.translated import is_marked
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.onnx_runtimes import Reference
from deploykit.reference.rounding import nudged


class CandidateReference:
    """The pipeline up to its choices, with no row left out for a low score."""

    def __init__(self, pipeline: onnx.ModelProto) -> None:
        made = {name for node in pipeline.graph.node for name in node.output}
        self._names = [n for n in (CANDIDATE_BOXES, CANDIDATE_SCORES, RANKED) if n in made]
        self._model = part_of(pipeline, real_inputs(pipeline), self._names)
        graph = self._model.graph
        for node in [node for node in graph.node if is_marked(node, CANDIDATES)]:
            passes, own, fails = (node.output[0] + end for end in ("", "/own", "/fails"))
            node.output[0] = own
            graph.node.append(onnx.helper.make_node("Not", [own], [fails]))
            graph.node.append(onnx.helper.make_node("Or", [own, fails], [passes]))
        ordered = onnx.GraphProto(node=graphs.sorted_nodes(graph))
        del graph.node[:]
        graph.MergeFrom(ordered)
        self._references: dict[int, Reference] = {}

    def run(self, inputs: Tensors, lean: int = 0) -> dict[str, Array]:
        """With every rounding leaning up for 1, and down for -1. Raises ReferenceFailure."""
        if lean not in self._references:
            model = nudged(self._model, lean) if lean else self._model
            self._references[lean] = Reference(model, self._names, threads=1)
        return self._references[lean].run(inputs)

    def in_float64(self, inputs: Tensors) -> dict[str, Array]:
        if missing := [value.name for value in self._model.graph.input if value.name not in inputs]:
            raise ReferenceFailure(f"there is no value for '{missing[0]}'")
        return Float64Reference(self._model, self._names).run(inputs)
