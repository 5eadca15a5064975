"""Writes what it takes to repeat a fault of the compiler, and nothing else of the user's.

The model is built anew from its operators, types and sizes. It has no weight, name or remark.
"""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx

from deploykit.compiler import stand_ins
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.preparation import Graph
from deploykit.frontend.translated import DETAIL, EXACT, ROUNDS, is_marked
from deploykit.profile.schema import EmulatorSection, Profile, ToolchainSection
from deploykit.profile.writing import profile_yaml
from deploykit.support.cache import cache_path, content_key
from deploykit.support.files import replacing, write_script

# The types of the attributes in which a Constant has its value written out.
_LITERALS = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def write_reproducer(
    graph: Graph, profile: Profile, disabled: Collection[str], values: Sequence[str]
) -> Path:
    """Returns a folder with a `run.sh`. Given `values`, the graph is cut off after them."""
    content = _Copy(graph).model(values).SerializeToString()
    words = ["deploykit", "build", "model.onnx", "--profile", "profile.yaml"]
    for name in sorted(disabled):
        words += ["--disable-pass", name]
    description = profile_yaml(_without_paths(profile))
    folder = cache_path("reproducers", content_key(content.hex(), description, words), "reproducer")
    with replacing(folder) as draft:
        draft.mkdir(parents=True)
        (draft / "model.onnx").write_bytes(content)
        (draft / "profile.yaml").write_text(description, encoding="utf-8")
        write_script(draft / "run.sh", words)
    return folder


def _without_paths(profile: Profile) -> Profile:
    """Kernels are the same whichever toolchain links them."""
    emulator = EmulatorSection(cpu=profile.emulator.cpu)
    update = {"description": "", "toolchain": ToolchainSection(), "emulator": emulator}
    return profile.model_copy(update=update)


class _Copy:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sizes = stand_ins.size_values(graph)
        self._names = {"": ""}

    def model(self, values: Sequence[str]) -> onnx.ModelProto:
        graph, whole = self._graph, self._graph.proto.graph
        made = {name for node in whole.node for name in node.output}
        outputs = [name for name in values if name in made] or graph.output_names
        part = onnx.GraphProto(
            name="reproducer",
            input=map(self._value, whole.input[: len(graph.inputs)]),
            node=map(self._node, graphs.needed_nodes(whole.node, outputs)),
            output=[onnx.ValueInfoProto(name=self._name(name)) for name in outputs],
        )
        for spec in graph.weights:
            part.sparse_initializer.append(_zeros(self._name(spec.name), spec.dtype, spec.shape))
        self._store(whole.initializer, part)
        opsets = graph.proto.opset_import
        return onnx.ModelProto(ir_version=graph.proto.ir_version, opset_import=opsets, graph=part)

    def _subgraph(self, graph: onnx.GraphProto) -> onnx.GraphProto:
        copy = onnx.GraphProto(
            name="body",
            input=map(self._value, graph.input),
            node=map(self._node, graph.node),
            output=map(self._value, graph.output),
            value_info=map(self._value, graph.value_info),
        )
        self._store(graph.initializer, copy)
        return copy

    def _node(self, node: onnx.NodeProto) -> onnx.NodeProto:
        copy = onnx.NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            input=map(self._name, node.input),
            output=map(self._name, node.output),
        )
        for mark in (DETAIL, EXACT, ROUNDS):
            if is_marked(node, mark):
                copy.metadata_props.add(key=mark)
        for item in node.attribute:
            if node.op_type == "Constant":
                tensor = self._tensor(_constant_value(item), node.output[0])
                name = "value" if isinstance(tensor, onnx.TensorProto) else "sparse_value"
                copy.attribute.append(onnx.helper.make_attribute(name, tensor))
            elif item.type == item.GRAPH:
                copy.attribute.append(onnx.helper.make_attribute(item.name, self._subgraph(item.g)))
            else:
                copy.attribute.append(stand_ins.attribute_stand_in(node, item))
        return copy

    def _store(self, tensors: Sequence[onnx.TensorProto], graph: onnx.GraphProto) -> None:
        """Those that a copied node reads."""
        for tensor in tensors:
            if tensor.name in self._names:
                copy = self._tensor(tensor, tensor.name)
                if isinstance(copy, onnx.TensorProto):
                    graph.initializer.append(copy)
                else:
                    graph.sparse_initializer.append(copy)

    def _tensor(
        self, tensor: onnx.TensorProto, name: str
    ) -> onnx.TensorProto | onnx.SparseTensorProto:
        dtype = graphs.dtype_name(tensor.data_type)
        is_short = math.prod(tensor.dims) <= stand_ins.LONGEST_KEPT
        if not is_short and dtype != "string":
            return _zeros(self._name(name), dtype, tensor.dims)
        array = to_array(tensor)
        if name not in self._sizes or dtype == "string":
            array = stand_ins.small_stand_in(array)
        return onnx.numpy_helper.from_array(array, self._name(name))

    def _value(self, value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        copy = onnx.ValueInfoProto(name=self._name(value.name))
        self._copy_type(value.type, copy.type)
        return copy

    def _copy_type(self, source: onnx.TypeProto, copy: onnx.TypeProto) -> None:
        kind = source.WhichOneof("value")
        if kind in ("sequence_type", "optional_type"):
            self._copy_type(getattr(source, kind).elem_type, getattr(copy, kind).elem_type)
        elif kind == "tensor_type":
            spec = graphs.spec_of(onnx.ValueInfoProto(type=source))
            sizes = [self._name(dim) or None if isinstance(dim, str) else dim for dim in spec.shape]
            shape = sizes if source.tensor_type.HasField("shape") else None
            copy.CopyFrom(onnx.helper.make_tensor_type_proto(source.tensor_type.elem_type, shape))

    def _name(self, name: str) -> str:
        return self._names.setdefault(name, f"v{len(self._names)}")


def _constant_value(item: onnx.AttributeProto) -> onnx.TensorProto:
    if item.type == item.TENSOR:
        return item.t
    dtype = _LITERALS[item.name.removesuffix("s")]
    return onnx.numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(item), dtype))


def _zeros(name: str, dtype: str, shape: Sequence[int | str]) -> onnx.SparseTensorProto:
    """The compiler sees only a weight's shape, and sparse zeros take no room."""
    values = onnx.numpy_helper.from_array(np.zeros(0, dtype), name)
    indices = onnx.numpy_helper.from_array(np.zeros(0, np.int64))
    return onnx.helper.make_sparse_tensor(values, indices, [int(dim) for dim in shape])
