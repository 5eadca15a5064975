"""Asks ONNX whether a node is valid for its inputs, and what its results will be."""

import onnx

from deploykit.compiler.building.context import Node
from deploykit.compiler.building.values import Constant, Listed, Ragged, Value
from deploykit.data.tensors import TensorSpec
from deploykit.errors import Unsupported
from deploykit.frontend import graphs

# No longer input can be a shape or a list of axes.
_LONGEST_SHAPE_DATA = 1024


def infer_results(node: Node, opset: int) -> list[TensorSpec | None]:
    """One for each output, or None where its shape is not fixed. Refuses an invalid node."""
    inferred = _infer(node, opset)
    return [_fixed_spec(name, inferred.get(name)) for name in node.proto.output]


def declared_dtypes(node: Node) -> dict[str, str]:
    """The types of those outputs for which ONNX can tell."""
    try:
        inferred = _infer(node, node.opset)
    except Unsupported:
        return {}
    kinds = {name: kind.tensor_type.elem_type for name, kind in inferred.items()}
    return {name: graphs.dtype_name(kind) for name, kind in kinds.items() if kind}


def _infer(node: Node, opset: int) -> dict[str, onnx.TypeProto]:
    proto = node.proto
    if not onnx.defs.has(proto.op_type, opset, proto.domain):
        raise Unsupported(f"operator set {opset} does not have it")
    given = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if value}
    types = {name: type_of(value) for name, value in given.items()}
    data = {
        name: onnx.numpy_helper.from_array(value.array)
        for name, value in given.items()
        if isinstance(value, Constant) and value.array.size <= _LONGEST_SHAPE_DATA
    }
    schema = onnx.defs.get_schema(proto.op_type, opset, proto.domain)
    imports = [onnx.helper.make_opsetid(proto.domain, opset)]
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, proto, types, data, opset_imports=imports
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise Unsupported(f"it is not valid ONNX: {cause}") from error


def type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, Listed | Ragged):
        element = graphs.element_type(value.element_dtype)
        return onnx.helper.make_sequence_type_proto(
            onnx.helper.make_tensor_type_proto(element, None)
        )
    shape = [dim if isinstance(dim, int) else None for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(graphs.element_type(value.dtype), shape)


def _fixed_spec(name: str, kind: onnx.TypeProto | None) -> TensorSpec | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    spec = graphs.spec_of(onnx.helper.make_value_info(name, kind))
    return None if any(isinstance(dim, str) for dim in spec.shape) else spec
