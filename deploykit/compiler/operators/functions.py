"""Operators that the ONNX standard itself defines in terms of others."""

from typing import Any

import onnx

from deploykit.compiler.building.context import Context, Node
from deploykit.compiler.building.inference import type_of
from deploykit.compiler.building.values import Value
from deploykit.errors import Unsupported
from deploykit.frontend import graphs


def has_definition(node: onnx.NodeProto) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, node.domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def convert_by_definition(context: Context, node: Node) -> list[Value]:
    proto = node.proto
    opset = node.opset
    if not onnx.defs.has(proto.op_type, opset, proto.domain):
        raise Unsupported(f"operator set {opset} does not have it")
    schema = onnx.defs.get_schema(proto.op_type, opset, proto.domain)
    function = _definition(schema, node, opset)
    attributes = {
        name: a.default_value for name, a in schema.attributes.items() if a.default_value.name
    }
    attributes |= {item.name: item for item in proto.attribute}
    for step in graphs.nested_nodes(function.node):
        for item in [item for item in step.attribute if item.ref_attr_name]:
            step.attribute.remove(item)
            if item.ref_attr_name in attributes:
                step.attribute.append(attributes[item.ref_attr_name])
                step.attribute[-1].name = item.name
    wanted = [inner for inner, outer in zip(function.output, proto.output, strict=False) if outer]
    needed = graphs.needed_nodes(function.node, wanted)
    body = onnx.FunctionProto(
        input=function.input, output=wanted, node=needed, opset_import=function.opset_import
    )
    results = iter(context.convert_function(body, node.inputs))
    # An output that nobody reads needs only a stand-in.
    return [next(results) if name else node[0] for name in proto.output]


def _definition(schema: Any, node: Node, opset: int) -> onnx.FunctionProto:
    if schema.has_context_dependent_function:
        types = [type_of(value) if value else onnx.TypeProto() for value in node.inputs]
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        arguments = node.proto.SerializeToString(), [kind.SerializeToString() for kind in types]
        content = schema.get_context_dependent_function_with_opset_version(version, *arguments)
    else:
        content = schema.get_function_with_opset_version(
            _nearest(schema.function_opset_versions, opset)
        )
    function = onnx.FunctionProto.FromString(content)
    if not function.node:
        raise Unsupported("ONNX gives no definition for it with these inputs and attributes")
    return function


def _nearest(versions: list[int], opset: int) -> int:
    if not (usable := [version for version in versions if version <= opset]):
        raise Unsupported(f"it needs a newer operator set than {opset}", "Export the model again.")
    return max(usable)
