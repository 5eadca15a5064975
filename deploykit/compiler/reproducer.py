"""Writes what it takes to repeat a fault of the compiler. It holds none of the model's weights."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx

from deploykit.data.tensors import TensorSpec
from deploykit.frontend import graphs
from deploykit.frontend.preparation import Graph
from deploykit.profile.schema import Profile
from deploykit.profile.writing import profile_yaml
from deploykit.support.cache import cache_path, content_key
from deploykit.support.files import replacing, write_script


def write_reproducer(
    graph: Graph, profile: Profile, disabled: Collection[str], values: Sequence[str]
) -> Path:
    """Returns a folder with a `run.sh`. Given `values`, the graph is cut off after them."""
    content = _model(graph, values).SerializeToString()
    words = ["deploykit", "build", "model.onnx", "--profile", "profile.yaml"]
    for name in sorted(disabled):
        words += ["--disable-pass", name]
    description = profile_yaml(profile)
    folder = cache_path("reproducers", content_key(content.hex(), description, words), "reproducer")
    with replacing(folder) as draft:
        draft.mkdir(parents=True)
        (draft / "model.onnx").write_bytes(content)
        (draft / "profile.yaml").write_text(description, encoding="utf-8")
        write_script(draft / "run.sh", words)
    return folder


def _model(graph: Graph, values: Sequence[str]) -> onnx.ModelProto:
    whole = graph.proto.graph
    made = {name for node in whole.node for name in node.output}
    outputs = [name for name in values if name in made] or graph.output_names
    part = onnx.helper.make_graph(
        graphs.needed_nodes(whole.node, outputs),
        "reproducer",
        [graphs.value_info(spec) for spec in graph.inputs],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        whole.initializer,
        sparse_initializer=[_zeros(spec) for spec in graph.weights],
    )
    return onnx.ModelProto(
        ir_version=graph.proto.ir_version, opset_import=graph.proto.opset_import, graph=part
    )


def _zeros(spec: TensorSpec) -> onnx.SparseTensorProto:
    """The compiler sees only a weight's shape, and sparse zeros take no room."""
    values = onnx.numpy_helper.from_array(np.zeros(0, spec.dtype), spec.name)
    indices = onnx.numpy_helper.from_array(np.zeros(0, np.int64))
    return onnx.helper.make_sparse_tensor(values, indices, [int(dim) for dim in spec.shape])
