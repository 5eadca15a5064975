"""The model that `quantize` is given, in any format, and the files that it writes for it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir

from deploykit.compiler.graph.fused_activations import split_fused_activations
from deploykit.data.distance import Distance
from deploykit.data.tensors import Tensors
from deploykit.errors import InputError, ToolError
from deploykit.frontend import graphs
from deploykit.frontend.analysis import has_quantized_values
from deploykit.frontend.formats import is_pipeline
from deploykit.frontend.old_opsets import at_opset
from deploykit.frontend.own_operators import has_own_operators, in_standard_operators
from deploykit.frontend.preparation import Graph, Model, network_of
from deploykit.frontend.translated import Translated
from deploykit.frontend.variables import variable_pairs
from deploykit.quantization.simplification import simplified
from deploykit.support.files import replacing
from deploykit.workflows.paths import check_paths

# The pass that splits fused layers writes that operator.
_CAST_LIKE_OPSET = 15
_LEAST_TRANSLATED_SNR_DB = 50
_PIPELINE_SUFFIXES = (".yaml", ".yml")


def check_destination(path: Path, destination: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: quantize takes a model's file, and not a folder or a bundle")
    suffixes = [".onnx", *(_PIPELINE_SUFFIXES if is_pipeline(path) else ())]
    if destination.suffix.lower() not in suffixes or destination.is_dir():
        others = " or a pipeline's .yaml" if suffixes[1:] else ""
        raise InputError(f"{destination}: -o must name an .onnx file{others}")
    check_paths({"float_model": path, "output": destination.with_suffix(".onnx")})


class FloatModel:
    def __init__(self, whole: Model) -> None:
        self.whole, self.pipeline, self.network = whole, whole.pipeline, network_of(whole)
        source = self.network.source
        if has_quantized_values(self.network.graph):
            raise InputError(f"{whole.path}: it is quantized already", "Give the float model.")
        if isinstance(source, Translated) and variable_pairs(source.model):
            raise InputError(
                f"{whole.path}: it keeps state in variables, which an ONNX file cannot hold",
                "Convert it with its state as inputs and outputs, and give --state.",
            )

    def plain(self) -> onnx.ModelProto:
        """The bare model, in the form that is calibrated."""
        model, proto = self.network, self.network.graph.proto
        try:
            if has_own_operators(proto):
                proto = in_standard_operators(proto)
            # One that ONNX Runtime saved has layers under names of its own.
            if any(node.op_type.startswith("Fused") for node in graphs.all_nodes(proto)):
                edited = onnx_ir.serde.deserialize_model(at_opset(proto, _CAST_LIKE_OPSET))
                split_fused_activations(edited)
                proto = onnx_ir.serde.serialize_model(edited)
            return simplified(replace(model, graph=Graph(proto)))
        except InputError as error:
            raise InputError(f"{model.path}: {error.message}", error.hint) from error

    def check_translation(self, steps: Iterator[Tensors]) -> None:
        """The goal is held against the translation, so the file's own runtime must confirm that."""
        if not isinstance(self.network.source, Translated):
            return
        values, runtime = next(steps), self.network.source.runtime
        answers = runtime.run({spec.name: values[spec.name] for spec in self.network.graph.inputs})
        for name in self.network.graph.output_names:
            distance = Distance()
            distance.add(values[name], answers[name])
            if distance.whole.snr_db < _LEAST_TRANSLATED_SNR_DB:
                raise ToolError(
                    f"{self.whole.path}: in ONNX, output '{name}' is not what {runtime.name} gives",
                    "This is a fault in deploykit, not in the model.",
                )

    def finished(self, network: onnx.ModelProto) -> onnx.ModelProto:
        """With any pipeline's settings in it."""
        return self.pipeline.embedded_in(network) if self.pipeline else network

    def write(self, network: onnx.ModelProto, destination: Path) -> None:
        """A pipeline file gets its model beside it."""
        if not self.pipeline or destination.suffix.lower() not in _PIPELINE_SUFFIXES:
            with replacing(destination) as draft:
                draft.write_bytes(self.finished(network).SerializeToString())
            return
        beside = destination.with_suffix(".onnx")
        with replacing(destination) as text, replacing(beside) as draft:
            text.write_text(self.pipeline.text_for(beside, destination.parent), encoding="utf-8")
            draft.write_bytes(self.finished(network).SerializeToString())

    def stored_bytes(self) -> int:
        """With any external data."""
        path = self.pipeline.file.model_path if self.pipeline else self.whole.path
        if isinstance(self.network.source, Translated):
            return path.stat().st_size
        proto, weights = onnx.load_model_from_string(path.read_bytes()), self.network.weights
        stored = (t for graph in graphs.all_graphs(proto.graph) for t in graph.initializer)
        outside = [t.name for t in stored if t.data_location == onnx.TensorProto.EXTERNAL]
        return path.stat().st_size + sum(weights[n].nbytes for n in outside if n in weights)
