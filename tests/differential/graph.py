"""A random graph, with the value that each of its tensors should have."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from deploykit.frontend.graphs import element_type

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"


@dataclass(eq=False)
class Tensor:
    name: str
    array: np.ndarray
    noise: np.ndarray | None = None
    """How far rounding may move each element. None if it must be exact."""
    alternatives: list = field(default_factory=list)
    """Other right answers, each with its noise. A tensor that has any feeds no node."""

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype.name


@dataclass(eq=False)
class Step:
    """One node, or a few whose inner values are not plain tensors."""

    nodes: list
    inputs: list
    outputs: list


@dataclass
class Graph:
    opset: int
    steps: list
    outputs: list
    stored: frozenset
    """The tensors that are initializers. The others that no step makes are inputs."""
    symbols: dict
    """Names of dimensions, by tensor and axis."""
    inside: str | None = None
    """If or Loop, to run the whole in a branch or in a single iteration."""

    @property
    def given(self):
        made = {tensor for step in self.steps for tensor in step.outputs}
        read = (tensor for step in self.steps for tensor in step.inputs)
        return [tensor for tensor in dict.fromkeys(read) if tensor not in made]

    @property
    def inputs(self):
        arrays = {tensor.name: tensor.array for tensor in self.given if tensor not in self.stored}
        return arrays | ({"once": np.array(1)} if self.inside else {})

    @property
    def output_names(self):
        return [tensor.name + "_out" * bool(self.inside) for tensor in self.outputs]

    def model(self):
        inputs, initializers = [], []
        for tensor in self.given:
            if tensor in self.stored:
                initializers.append(onnx.numpy_helper.from_array(tensor.array, tensor.name))
                continue
            shape = [self.symbols.get((tensor, axis), n) for axis, n in enumerate(tensor.shape)]
            kind = element_type(tensor.dtype)
            inputs.append(onnx.helper.make_tensor_value_info(tensor.name, kind, shape))
        nodes = [node for step in self.steps for node in step.nodes]
        outputs = [onnx.ValueInfoProto(name=tensor.name) for tensor in self.outputs]
        top = nodes
        if self.inside:
            inputs.append(onnx.helper.make_tensor_value_info("once", element_type("int64"), []))
            top = _wrapped(self.inside, nodes, [tensor.name for tensor in self.outputs])
            outputs = [onnx.ValueInfoProto(name=name) for name in self.output_names]
        graph = onnx.helper.make_graph(top, "random", inputs, outputs, initializers)
        imports = [onnx.helper.make_opsetid("", self.opset)]
        if any(node.domain == MICROSOFT for node in nodes):
            imports.append(onnx.helper.make_opsetid(MICROSOFT, 1))
        if classical := {node.op_type for node in nodes if node.domain == ML}:
            # The operator set that brought TreeEnsemble took the older ones away.
            imports.append(onnx.helper.make_opsetid(ML, 5 if "TreeEnsemble" in classical else 4))
        return onnx.ModelProto(ir_version=10, opset_import=imports, graph=graph)

    def needed_for(self, outputs):
        """The steps that lead to those tensors."""
        wanted, steps = set(outputs), []
        for step in reversed(self.steps):
            if wanted.intersection(step.outputs):
                wanted.update(step.inputs)
                steps.append(step)
        return steps[::-1]


def _wrapped(op_type, nodes, names):
    """Nodes that give each of `names` with "_out" after it."""
    make_node, results = onnx.helper.make_node, [f"{name}_out" for name in names]

    def body(inputs, outputs):
        sides = ([onnx.ValueInfoProto(name=name) for name in side] for side in (inputs, outputs))
        return onnx.helper.make_graph(nodes, "body", *sides)

    if op_type == "If":
        branches = {"then_branch": body([], names), "else_branch": body([], names)}
        test = make_node("Cast", ["once"], ["taken"], to=element_type("bool"))
        return [test, make_node("If", ["taken"], results, **branches)]
    stacks = [f"{name}_rows" for name in names]
    return [
        make_node("Loop", ["once", ""], stacks, body=body(["number", "on"], ["on", *names])),
        make_node("Sub", ["once", "once"], ["first"]),
        *(make_node("Gather", [s, "first"], [r]) for s, r in zip(stacks, results, strict=True)),
    ]
