"""Joins ONNX graphs and takes them apart, by the names of their values."""

from collections.abc import Mapping, Sequence

import onnx

from deploykit.data.tensors import TensorSpec
from deploykit.frontend import graphs
from deploykit.frontend.old_opsets import OLDEST_OPSET, at_opset, lift_opset
from deploykit.frontend.variables import list_variables, variable_pairs

LEAST_OPSET = 11
"""In which the steps can be written."""

# The operator set in which the axes of each became an input.
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceSum": 13}


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    return result


def opset_of(model: onnx.ModelProto) -> int:
    return graphs.opsets(model).get("", LEAST_OPSET)


def lifted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """A copy, in that operator set or in its own later one."""
    is_oldest = opset_of(model) < OLDEST_OPSET
    result = copy_of(at_opset(lift_opset(model) if is_oldest else model, opset))
    result.ir_version = max(result.ir_version, 4)
    if "" not in graphs.opsets(result):
        result.opset_import.add(domain="", version=opset)
    return result


def names_in(model: onnx.ModelProto) -> set[str]:
    """Of all its values."""
    names = set[str]()
    for graph in graphs.all_graphs(model.graph):
        names.update(value.name for value in graph.input)
        names.update(tensor.name for tensor in graph.initializer)
        names.update(name for node in graph.node for name in node.output if name)
    return names


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    for graph in graphs.all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in graph.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for node in graph.node:
            for listed in (node.input, node.output):
                listed[:] = [names.get(name, name) for name in listed]
    pairs = variable_pairs(model).items()
    list_variables(model, {names.get(a, a): names.get(b, b) for a, b in pairs})


def splice(model: onnx.ModelProto, other: onnx.ModelProto) -> None:
    """Adds the other's nodes, which read and make values by the names that they have."""
    model.graph.node.extend(other.graph.node)
    model.graph.initializer.extend(other.graph.initializer)
    model.functions.extend(other.functions)
    list_variables(model, variable_pairs(model) | variable_pairs(other))
    domains = graphs.opsets(model)
    model.opset_import.extend(
        entry for entry in other.opset_import if entry.domain not in (*domains, "ai.onnx")
    )
    model.ir_version = max(model.ir_version, other.ir_version)


def spell_for_opset(model: onnx.ModelProto, opset: int) -> None:
    """Takes the builder's nodes back to an earlier operator set, in the few ways that they need."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Reshape":
            del node.attribute[:]
        elif opset < _AXES_AS_INPUT.get(node.op_type, 0):
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()])
            node.attribute.append(onnx.helper.make_attribute("axes", axes.tolist()))


def part_of(
    model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[str]
) -> onnx.ModelProto:
    """What makes those outputs from those inputs, with the variables that it reads."""
    given = {value.name for value in inputs}
    nodes = [node for node in model.graph.node if not given.intersection(node.output)]
    variables: dict[str, str] = {}
    while True:
        wanted = [*outputs, *variables.values()]
        needed = graphs.needed_nodes(nodes, wanted)
        read = {*wanted, *(name for node in needed for name in graphs.names_read(node))} - given
        reached = {name: final for name, final in variable_pairs(model).items() if name in read}
        if reached == variables:
            break
        variables = reached
    stored = [tensor for tensor in model.graph.initializer if tensor.name in read]
    declared = {value.name: value for value in (*inputs, *model.graph.output)}
    ends = [declared.get(name) or onnx.ValueInfoProto(name=name) for name in outputs]
    part = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.helper.make_graph(needed, "part", inputs, ends, stored),
    )
    list_variables(part, variables)
    return part


def is_fixed(spec: TensorSpec) -> bool:
    return bool(spec.shape) and all(isinstance(size, int) for size in spec.shape)
