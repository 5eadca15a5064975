"""Walks a TFLite file's operators, and hands each to its translator."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.tensors import DLPACK_CODES, Array, Tensors, TensorSpec, is_float
from deploykit.errors import InputError, Unsupported
from deploykit.frontend import graphs, translated
from deploykit.frontend.tflite.builder import Builder, Node, Value
from deploykit.frontend.tflite.call import Call, Complex, Handle, Operand
from deploykit.frontend.tflite.file import DAMAGED_HINT, File, Operator, Signature, Subgraph, Tensor
from deploykit.frontend.tflite.operators.control import subgraphs_called
from deploykit.frontend.tflite.operators.table import DECIDING, EXACT_ON_FLOATS, translator_of
from deploykit.frontend.tflite.serialization import model_of
from deploykit.support.terminal import one_line

MAX_NESTING = 16
MAX_NODES = 200_000
"""Of the translation. Subgraphs that each call the next twice double it at every level."""

_ACTIVATIONS = ("Clip", "Elu", "Gelu", "HardSwish", "Requantize")


@dataclass(frozen=True)
class Translation:
    model: onnx.ModelProto
    outputs: dict[str, int]
    """The index in the file of each output, by its name in the translation."""
    results: dict[str, int]
    """Likewise, the results of the top-level operators."""


def translate(
    file: File, signature: Signature, inputs: Sequence[TensorSpec], frozen: Tensors
) -> Translation:
    """Each of the signature's inputs is among `inputs`, or is `frozen`."""
    _check_supported(file, signature.subgraph)
    return _Walk(file).run(signature, inputs, frozen)


def _check_supported(file: File, start: int) -> None:
    """Names every unsupported operator at once, so that nobody finds them one build at a time."""
    unsupported: dict[str, list[str]] = defaultdict(list)
    reached = [start]
    for number in reached:
        for operator in file.subgraph(number).operators:
            reached += [other for other in subgraphs_called(operator) if other not in reached]
            if not translator_of(operator):
                kind = f"{operator.kind} (custom)" if operator.is_custom else operator.kind
                unsupported[one_line(kind)].append(one_line(operator.name))
    if unsupported:
        listing = "".join(
            f"\n  {kind}: '{names[0]}'" + (f" and {len(names) - 1} more" if names[1:] else "")
            for kind, names in sorted(unsupported.items())
        )
        raise InputError(
            f"unsupported operators:{listing}",
            "Convert the model without them, and compute that part in your program.",
        )


class _Walk:
    def __init__(self, file: File) -> None:
        self.file = file
        self.builder = Builder()
        self.state: dict[Handle | Tensor, Value] = {}
        self._initial: dict[Handle | Tensor, Value] = {}
        self._exact = set[Tensor]()
        self._depth = 0
        self._calls = 0
        self._results: dict[str, int] = {}
        self._reserved: dict[Tensor, str] = {}
        """The names that the outputs are to have."""

    def run(
        self, signature: Signature, inputs: Sequence[TensorSpec], frozen: Tensors
    ) -> Translation:
        builder, subgraph = self.builder, self.file.subgraph(signature.subgraph)
        given = {name: builder.constant(array) for name, array in frozen.items()}
        for spec in inputs:
            shape = tuple(size if isinstance(size, int) else None for size in spec.shape)
            given[spec.name] = builder.unknown(spec.dtype, shape)
            given[spec.name].name = builder.unique_name(spec.name)
        self._reserved = {t: builder.unique_name(name) for name, t in signature.outputs.items()}
        values: dict[Tensor, Operand] = {t: given[name] for name, t in signature.inputs.items()}
        self._exact.update(values)
        self._translate_all(subgraph, values)
        builder.body.outputs = [self._output(tensor, values) for tensor in self._reserved]
        if not builder.body.outputs:
            raise InputError("it has no outputs", DAMAGED_HINT)
        state = list(self._variables())
        model = model_of(builder, [graphs.value_info(spec) for spec in inputs])
        aliases = {t.name: name for name, t in signature.inputs.items() if t.name not in given}
        metadata = {
            translated.FORMAT: "TFLite",
            translated.ALIASES: json.dumps(aliases),
            translated.STATE: json.dumps(state),
        }
        onnx.helper.set_model_props(model, metadata)
        outputs = {name: tensor.index for tensor, name in self._reserved.items()}
        return Translation(model, outputs, self._results)

    def call(self, subgraph: int, arguments: Sequence[Operand]) -> list[Operand]:
        callee = self.file.subgraph(subgraph)
        if len(arguments) != len(callee.inputs):
            raise Unsupported(f"subgraph {subgraph} takes {len(callee.inputs)} inputs")
        if self._depth == MAX_NESTING:
            raise InputError(f"its subgraphs call each other more than {MAX_NESTING} deep")
        values, origin = dict(zip(callee.inputs, arguments, strict=True)), self.builder.origin
        self._depth += 1
        self._translate_all(callee, values)
        self._depth -= 1
        self.builder.origin = origin
        return [self._operand(tensor, values) for tensor in callee.outputs]

    def declare(self, variable: Handle | Tensor, initial: Array) -> None:
        if variable not in self._initial:
            self._initial[variable] = self.builder.store(f"{variable.name}/initial", initial)
        self.state[variable] = self._initial[variable]

    def initial(self, variable: Handle | Tensor) -> Value:
        if variable not in self._initial:
            raise Unsupported(f"nothing gives the variable '{variable.name}' an initial value")
        return self._initial[variable]

    def is_exact(self, tensor: Tensor) -> bool:
        return tensor.data is not None or tensor.is_variable or tensor in self._exact

    def _translate_all(self, subgraph: Subgraph, values: dict[Tensor, Operand]) -> None:
        for operator in subgraph.operators:
            self._calls += 1
            if max(self._calls, self.builder.node_count) > MAX_NODES:
                raise InputError(f"its operators come to more than {MAX_NODES:,} nodes")
            try:
                self._translate(operator, values)
            except Unsupported as refusal:
                message = f"cannot compile operator '{one_line(operator.name)}': {refusal.message}"
                raise InputError(message, refusal.hint) from refusal

    def _translate(self, operator: Operator, values: dict[Tensor, Operand]) -> None:
        self.builder.origin = operator.name, operator.kind
        nodes = self.builder.body.nodes
        start = len(nodes)
        operands = [self._operand(tensor, values) if tensor else None for tensor in operator.inputs]
        translator = translator_of(operator)
        assert translator
        made = translator(Call(self, operator, operands))
        results = made if isinstance(made, Sequence) else [made]
        if len(results) != len(operator.outputs):
            raise Unsupported(f"it has {len(operator.outputs)} outputs, and makes {len(results)}")
        for tensor, result in zip(operator.outputs, results, strict=True):
            values[tensor] = result
            if isinstance(result, Value):
                self._describe(tensor, result, nodes[start:])
        for node in nodes[start:]:
            if _is_users(node, operator, results):
                node.metadata.pop(translated.DETAIL, None)
        if self._is_exact_operator(operator, operands):
            self._exact.update(operator.outputs)
            for node in nodes[start:]:
                node.metadata[translated.EXACT] = ""

    def _is_exact_operator(self, operator: Operator, operands: Sequence[Operand | None]) -> bool:
        tensors = [tensor for tensor in operator.inputs if tensor]
        if subgraphs_called(operator) or not all(map(self.is_exact, tensors)):
            return False
        if operator.kind == "READ_VARIABLE":
            # What was assigned earlier in the run may be anything.
            (handle,) = operands
            return isinstance(handle, Handle) and self.state[handle] is self._initial.get(handle)
        types = [tensor.dtype for tensor in (*tensors, *operator.outputs)]
        has_floats = any(is_float(dtype) or "complex" in dtype for dtype in types)
        return not has_floats or operator.kind in EXACT_ON_FLOATS

    def _describe(self, tensor: Tensor, value: Value, nodes: Sequence[Node]) -> None:
        """Gives an operator's result the sizes and the name that the file has for it."""
        if value.dtype != tensor.dtype:
            raise Unsupported(f"it is not supported with a result of type {tensor.dtype}")
        if value.name or not any(value in node.outputs for node in nodes):
            return
        # A plain shape is only that of the run that the converter saw, but its rank holds.
        if tensor.signature or tensor.shape:
            value.refine(tensor.signature or (None,) * len(tensor.shape))
        name = self._reserved.get(tensor)
        value.name = name if name and not self._depth else self.builder.unique_name(tensor.name)
        if not self._depth:
            self._results[value.name] = tensor.index

    def _operand(self, tensor: Tensor, values: dict[Tensor, Operand]) -> Operand:
        if tensor in values:
            return values[tensor]
        if tensor.is_variable and tensor.dtype in DLPACK_CODES:
            if tensor not in self.state:
                self.declare(tensor, _reset_value(tensor))
            return self.state[tensor]
        if tensor.data is None and 0 in tensor.shape and tensor.dtype in DLPACK_CODES:
            return self.builder.constant(np.zeros(tensor.shape), tensor.dtype)
        if tensor.data is None:
            raise Unsupported(f"nothing gives the {tensor.dtype} tensor '{tensor.name}' a value")
        if tensor.dtype == "complex64":
            return Complex(*map(self.builder.constant, (tensor.data.real, tensor.data.imag)))
        values[tensor] = constant = self.builder.constant(tensor.data)
        constant.name = tensor.name
        return constant

    def _output(self, tensor: Tensor, values: dict[Tensor, Operand]) -> Value:
        name, value = self._reserved[tensor], self._operand(tensor, values)
        if not isinstance(value, Value):
            raise InputError(f"output '{name}' has the unsupported type {tensor.dtype}")
        if value.name != name or value.array is not None:
            self.builder.origin = f"output:{name}", "output"
            value = self.builder.copy(value)
            value.name = name
        return value

    def _variables(self) -> Iterator[dict[str, str]]:
        for variable, initial in self._initial.items():
            self.builder.origin = f"variable:{variable.name}", "variable"
            final = self.builder.copy(self.state.get(variable, initial))
            final.name = self.builder.unique_name(f"{variable.name}/final")
            yield {"name": variable.name, "initial": initial.name, "final": final.name}


def _is_users(node: Node, operator: Operator, results: Sequence[Operand]) -> bool:
    """Whether the node is a choice or an activation that the file itself has."""
    if operator.kind == "SOFTMAX":
        # A quantized one is flat for most classes. Its logits are compared instead.
        return node.op_type == "Softmax"
    return operator.kind in DECIDING or (
        node.op_type in _ACTIVATIONS and node.outputs[0] in results
    )


def _reset_value(tensor: Tensor) -> Array:
    """As LiteRT resets a variable tensor: int8 to its zero point, and all else to zero bits."""
    if min(tensor.shape, default=0) < 0 or np.prod(tensor.shape, dtype=object) > 2**28:
        raise Unsupported(f"its variable '{tensor.name}' has the shape {list(tensor.shape)}")
    fill = tensor.zero_point if tensor.dtype == "int8" else 0
    return np.full(tensor.shape, fill).astype(tensor.dtype)
