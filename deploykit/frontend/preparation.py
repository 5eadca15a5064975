"""Splits an ONNX model into a graph that the compiler reads and the weights that it does not."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import pydantic

from deploykit.data.steps import STEPS, Steps
from deploykit.data.tensors import Array, TensorSpec
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.formats import Source, load_any
from deploykit.frontend.functions import inline_functions
from deploykit.frontend.loading import to_array
from deploykit.frontend.old_opsets import OLDEST_OPSET, lift_opset
from deploykit.frontend.overrides import FROZEN, Overrides
from deploykit.frontend.quantized_ends import find_ends, note_ends
from deploykit.frontend.signature import Shapes, input_specs
from deploykit.frontend.translated import ALIASES, FORMAT, Translated, metadata_of
from deploykit.frontend.weight_selection import is_weight, names_needed_by_value
from deploykit.support.files import PathLike

if TYPE_CHECKING:
    from deploykit.frontend.pipeline.composition import Pipeline

INPUT_COUNT = "deploykit.input_count"


@dataclass(frozen=True)
class Graph:
    """A valid ONNX model whose inputs are the real ones, then the weights."""

    proto: onnx.ModelProto

    @property
    def inputs(self) -> list[TensorSpec]:
        return [graphs.spec_of(value) for value in self.proto.graph.input[: self._input_count]]

    @property
    def weights(self) -> list[TensorSpec]:
        return [graphs.spec_of(value) for value in self.proto.graph.input[self._input_count :]]

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.proto.graph.output]

    @property
    def frozen_inputs(self) -> dict[str, str]:
        """The digest of each input that was made a constant."""
        return dict(json.loads(metadata_of(self.proto).get(FROZEN, "{}")))

    @property
    def input_aliases(self) -> dict[str, str]:
        """The input that each other name stands for."""
        return dict(json.loads(metadata_of(self.proto).get(ALIASES, "{}")))

    @property
    def translated_from(self) -> str | None:
        """The format of the user's file, unless that is ONNX."""
        return metadata_of(self.proto).get(FORMAT)

    @property
    def steps(self) -> Steps:
        text = metadata_of(self.proto).get(STEPS)
        return pydantic.TypeAdapter(Steps).validate_json(text) if text else Steps()

    @property
    def _input_count(self) -> int:
        return next(int(p.value) for p in self.proto.metadata_props if p.key == INPUT_COUNT)


@dataclass(frozen=True)
class Model:
    path: Path
    graph: Graph
    weights: dict[str, Array]
    source: Source
    pipeline: "Pipeline | None" = None
    unslid: Source | None = None
    """If `source` computes only the new rows of a window, the model that computes them all."""

    @property
    def stream_source(self) -> Source:
        """What a stream is compared with."""
        return self.source if self.unslid is None else self.unslid


def prepare_model(
    path: Path,
    shapes: Shapes,
    params: PathLike | None = None,
    constants: Mapping[str, PathLike] | None = None,
    signature: str | None = None,
    keeps_random_nodes: bool = False,
) -> Model:
    """With `keeps_random_nodes` it can be saved as the user's model, but not compiled."""
    params = None if params is None else Path(params)
    overrides = Overrides(shapes, params, constants or {}, signature, keeps_random_nodes)
    loaded = load_any(path, overrides)
    proto, source = loaded.proto, loaded.source
    try:
        if graphs.opsets(proto).get("", OLDEST_OPSET) < OLDEST_OPSET:
            source = proto = _normalised(proto)
        has_its_shapes = isinstance(source, Translated) or loaded.pipeline
        graph, weights = split_model(proto, {} if has_its_shapes else shapes)
        if isinstance(source, Translated):
            note_ends(graph.proto, source.runtime.quantized_ends)
        else:
            note_ends(graph.proto, find_ends(graph.proto, weights))
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error
    return Model(path, graph, weights, source, loaded.pipeline)


def network_of(model: Model) -> Model:
    """A pipeline's model without the steps around it. Any other model is its own."""
    if not model.pipeline:
        return model
    pipeline = model.pipeline
    graph, weights = split_model(pipeline.network, {})
    note_ends(graph.proto, pipeline.ends)
    source = pipeline.translated or pipeline.network
    return replace(model, graph=graph, weights=weights, source=source, pipeline=None)


def split_model(source: onnx.ModelProto, shapes: Shapes) -> tuple[Graph, dict[str, Array]]:
    source = _normalised(source)
    nodes = graphs.needed_nodes(
        graphs.sorted_nodes(source.graph), (value.name for value in source.graph.output)
    )
    stored = {tensor.name: tensor for tensor in source.graph.initializer}
    # Old files list their initializers among the inputs too.
    inputs = input_specs(
        [value for value in source.graph.input if value.name not in stored], shapes, nodes
    )
    stored |= {node.output[0]: node.attribute[0].t for node in nodes if graphs.holds_tensor(node)}
    nodes = [node for node in nodes if not graphs.holds_tensor(node)]

    used = {name for node in nodes for name in graphs.names_read(node)}
    used |= {value.name for value in source.graph.output}
    needed_by_value = names_needed_by_value(nodes)
    constants, weights = [], {}
    for name, tensor in stored.items():
        if name in used and is_weight(tensor) and name not in needed_by_value:
            weights[name] = to_array(tensor)
        elif name in used:
            constants.append(onnx.numpy_helper.from_array(to_array(tensor), name))

    specs = inputs + [TensorSpec(name, w.dtype.name, w.shape) for name, w in weights.items()]
    graph = onnx.helper.make_graph(
        nodes, "prepared", [graphs.value_info(s) for s in specs], source.graph.output, constants
    )
    proto = onnx.ModelProto(
        ir_version=max(source.ir_version, 4), opset_import=source.opset_import, graph=graph
    )
    own = {p.key: p.value for p in source.metadata_props if p.key.startswith("deploykit.")}
    onnx.helper.set_model_props(proto, own | {INPUT_COUNT: str(len(inputs))})
    return Graph(proto), weights


def _normalised(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines functions, lifts the oldest operator sets, names every node, and drops remarks."""
    opset = graphs.opsets(model).get("", OLDEST_OPSET)
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise InputError(
            f"it uses operator set {opset}, and the newest known is {newest}",
            "Export it with an older opset_version.",
        )
    if model.functions:
        model = inline_functions(model)
    for node in graphs.all_nodes(model):
        node.name = node.name or f"{node.op_type}:{''.join(node.output[:1])}"
        if node.domain == "ai.onnx":
            node.domain = ""
    _drop_remarks(model.graph)
    return lift_opset(model) if opset < OLDEST_OPSET else model


def _drop_remarks(top: onnx.GraphProto) -> None:
    """Exporters put stack traces there, whose paths would end up in bundles and dumps."""
    for graph in graphs.all_graphs(top):
        attributes = [item for node in graph.node for item in node.attribute]
        tensors = [*graph.initializer, *(item.t for item in attributes if item.HasField("t"))]
        for item in attributes:
            item.ClearField("doc_string")
        values = [*graph.input, *graph.output, *graph.value_info]
        parts: list[Any] = [graph, *graph.node, *values, *tensors]
        for part in parts:
            part.ClearField("doc_string")
            for entry in [e for e in part.metadata_props if not e.key.startswith("deploykit.")]:
                part.metadata_props.remove(entry)
