"""Brings a float model to the form that is calibrated and quantized."""

import re
import tempfile
from pathlib import Path
from typing import Any

import onnx

from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.old_opsets import at_opset
from deploykit.frontend.overrides import FROZEN
from deploykit.frontend.preparation import Model
from deploykit.frontend.runner import import_onnx_runtime
from deploykit.frontend.translated import ALIASES, metadata_of
from deploykit.quantization.rewriting import (
    drop_boundless_clips,
    fold_transposed_biases,
    inline_settled_branches,
    scale_by_products,
)
from deploykit.support.isolation import ChildCrash, isolated

PER_CHANNEL_OPSET = 13
INT16_OPSET = 21


def simplified(model: Model) -> onnx.ModelProto:
    """With constants folded, BatchNorm and biases inside their layers, and values' types known."""
    whole = onnx.ModelProto()
    whole.CopyFrom(model.graph.proto)
    del whole.graph.input[len(model.graph.inputs) :]
    whole.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in model.weights.items()
    )
    inline_settled_branches(whole)
    drop_boundless_clips(whole)
    _make_node_names_unique(whole.graph)
    result = onnx.shape_inference.infer_shapes(_optimised(at_opset(whole, PER_CHANNEL_OPSET)))
    values = (*result.graph.input, *result.graph.value_info, *result.graph.output)
    types = {value.name: value.type.tensor_type for value in values}
    scale_by_products(
        result, {n: len(t.shape.dim) for n, t in types.items() if t.HasField("shape")}
    )
    for node in result.graph.node:
        node.name = re.sub(r"/MatMulAddFusion/?$", "", node.name)
    used = {"", *(node.domain for node in graphs.all_nodes(result))}
    imports = [entry for entry in result.opset_import if entry.domain in used]
    del result.opset_import[:]
    result.opset_import.extend(imports)
    frozen = {FROZEN: metadata_of(whole)[FROZEN]} if model.graph.frozen_inputs else {}
    aliases = {ALIASES: metadata_of(whole)[ALIASES]} if model.graph.input_aliases else {}
    onnx.helper.set_model_props(result, {**_users_metadata(model), **frozen, **aliases})
    _make_node_names_unique(result.graph)
    fold_transposed_biases(result)
    _drop_unread_constants(result.graph)
    _declare_floats(result)
    return result


def _optimised(model: onnx.ModelProto) -> onnx.ModelProto:
    """By ONNX Runtime's basic level, which makes only standard operators.

    Its folding fails or crashes on some nested Ifs, so it runs apart, and then again without that.
    """
    onnxruntime = import_onnx_runtime()

    def optimise(path: Path, disabled: list[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        _session(model, options, disabled)

    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        path = Path(scratch, "simplified.onnx")
        try:
            isolated(lambda: optimise(path, []))
        except (ChildCrash, InputError):
            isolated(lambda: optimise(path, ["ConstantFolding"]))
        return onnx.load_model_from_string(path.read_bytes())


def _make_node_names_unique(graph: onnx.GraphProto) -> None:
    """ONNX Runtime refuses a graph in which two nodes have one name."""
    seen = set[str]()
    for node in graph.node:
        if not node.name or node.name in seen:
            node.name = f"{node.name or node.op_type}:{node.output[0]}"
        seen.add(node.name)


def _drop_unread_constants(graph: onnx.GraphProto) -> None:
    read = {name for node in graph.node for name in graphs.names_read(node)}
    read.update(value.name for value in graph.output)
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in read:
            del graph.initializer[position]


def _declare_floats(model: onnx.ModelProto) -> None:
    """Only declared values are calibrated, and ONNX infers none past a vendor's node."""
    declared = {value.name for value in (*model.graph.value_info, *model.graph.output)}
    made = [name for node in model.graph.node for name in node.output if name]
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    exposed.graph.output.extend(onnx.ValueInfoProto(name=n) for n in made if n not in declared)
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None)
        for value in _session(exposed, options, []).get_outputs()
        if value.type == "tensor(float)" and value.name not in declared
    )


def _session(model: onnx.ModelProto, options: Any, disabled: list[str]) -> Any:
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        return import_onnx_runtime().InferenceSession(
            model.SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=disabled,
        )
    except Exception as error:  # It has no common base class for its errors.
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"ONNX Runtime, which calibrates, cannot load it: {cause}") from error


def _users_metadata(model: Model) -> dict[str, str]:
    source = model.source
    if isinstance(source, Path):
        source = onnx.load_model_from_string(source.read_bytes())
    return dict(metadata_of(source)) if isinstance(source, onnx.ModelProto) else {}
