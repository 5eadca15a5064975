"""Walks a TFLite file's operators, and hands each to its translator."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.tensors import DLPACK_CODES, Array, Tensors, TensorSpec, is_float
from deploykit.errors import InputError, Unsupported
from deploykit.frontend import graphs, translated
from deploykit.frontend.tails import Step, cutting_advice, values_before_tail
from deploykit.frontend.tflite.builder import Builder, Node, Value
from deploykit.frontend.tflite.call import Call, Complex, Handle, Operand
from deploykit.frontend.tflite.file import DAMAGED_HINT, File, Operator, Signature, Subgraph, Tensor
from deploykit.frontend.tflite.fixed_point import ACTIVATION_RANGES
from deploykit.frontend.tflite.operators.control import subgraphs_called
from deploykit.frontend.tflite.operators.table import (
    DECIDING,
    LAYERS,
    MOVING,
    UNBOUNDED,
    translator_of,
)
from deploykit.frontend.tflite.serialization import model_of
from deploykit.support.terminal import one_line

MAX_NESTING = 16
MAX_NODES = 200_000
"""Of the translation. Subgraphs that each call the next twice double it at every level."""

_ACTIVATIONS = ("Clip", "Elu", "Gelu", "HardSwish", "Requantize")
_CONVERTING_HINT = "Convert the model without them, and compute that part in your program."
_LARGEST_MODERATE = 2.0**32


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
        hint = cutting_advice(_values_before_unsupported(file.subgraph(start), unsupported))
        raise InputError(f"unsupported operators:{listing}", hint or _CONVERTING_HINT)


def _values_before_unsupported(subgraph: Subgraph, refused: Mapping[str, list[str]]) -> list[str]:
    names = {name for listed in refused.values() for name in listed}
    steps = [
        Step(
            [t.name for t in op.inputs if t],
            [t.name for t in op.outputs],
            op.name in names,
            op.kind in LAYERS,
        )
        for op in subgraph.operators
    ]
    return values_before_tail(
        steps, *([t.name for t in side] for side in (subgraph.inputs, subgraph.outputs))
    )


class _Walk:
    def __init__(self, file: File) -> None:
        self.file = file
        self.builder = Builder()
        self.state: dict[Handle | Tensor, Value] = {}
        self.tables: dict[Operator, Array | None] = {}
        self._initial: dict[Handle | Tensor, Value] = {}
        self._exact = set[Tensor]()
        self._moderate = set[Tensor]()
        self._makers: dict[Tensor, Call | None] = {}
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
        outputs = {builder.unique_name(name): t for name, t in signature.outputs.items()}
        self._reserved = {tensor: name for name, tensor in outputs.items()}
        values: dict[Tensor, Operand] = {t: given[name] for name, t in signature.inputs.items()}
        self._exact.update(values)
        self._translate_all(subgraph, values)
        builder.body.outputs = [self._output(name, t, values) for name, t in outputs.items()]
        if not builder.body.outputs:
            raise InputError("it has no outputs", DAMAGED_HINT)
        state = list(self._variables())
        model = model_of(builder, [graphs.value_info(spec) for spec in inputs])
        aliases = {t.name: name for name, t in signature.inputs.items() if t.name not in given}
        names = {name: t.name for name, t in (*signature.inputs.items(), *outputs.items())}
        metadata = {
            translated.FORMAT: "TFLite",
            translated.ALIASES: json.dumps(aliases),
            translated.TENSOR_NAMES: json.dumps(names),
            translated.SIGNATURE: json.dumps(signature.key),
            translated.STATE: json.dumps(state),
        }
        onnx.helper.set_model_props(model, metadata)
        return Translation(model, {name: t.index for name, t in outputs.items()}, self._results)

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

    def is_moderate(self, tensor: Tensor) -> bool:
        if not _holds_floats(tensor):
            return True
        if tensor.data is None:
            return tensor in self._moderate
        return float(np.abs(tensor.data).max(initial=0)) < _LARGEST_MODERATE

    def maker(self, tensor: Tensor) -> Call | None:
        return self._makers.get(tensor)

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
        call = Call(self, operator, operands)
        _check_packed_types(call)
        made = translator(call)
        results = made if isinstance(made, Sequence) else [made]
        if len(results) != len(operator.outputs):
            raise Unsupported(f"it has {len(operator.outputs)} outputs, and makes {len(results)}")
        for tensor, result in zip(operator.outputs, results, strict=True):
            # What is written over may have been made from itself.
            self._makers[tensor] = None if tensor in values or tensor.is_variable else call
            values[tensor] = result
            if isinstance(result, Value):
                self._describe(tensor, result, nodes[start:])
        for node in nodes[start:]:
            if _is_users(node, call, results):
                node.metadata.pop(translated.DETAIL, None)
        if _keeps_moderate(call):
            self._moderate.update(operator.outputs)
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
        has_floats = any(map(_holds_floats, (*tensors, *operator.outputs)))
        return not has_floats or operator.kind in MOVING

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
        # LiteRT cannot hand over a packed tensor.
        if not self._depth and not tensor.is_packed:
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

    def _output(self, name: str, tensor: Tensor, values: dict[Tensor, Operand]) -> Value:
        value = self._operand(tensor, values)
        if not isinstance(value, Value) or tensor.is_packed:
            raise InputError(f"output '{name}' has the unsupported type {tensor.stored_type}")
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


def _holds_floats(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) or "complex" in tensor.dtype


def _check_packed_types(call: Call) -> None:
    """Only signed weights may be packed where there is arithmetic."""
    is_unsigned = any(t and t.stored_type == "uint4" for t in call.operator.inputs)
    if (is_unsigned or any(t.is_packed for t in call.operator.outputs)) and call.kind not in MOVING:
        raise call.unsupported_types()


def _keeps_moderate(call: Call) -> bool:
    if call.kind in LAYERS:
        weights = (t for t in call.operator.inputs if t and t.data is not None)
        return all(map(call.context.is_moderate, weights))
    return call.is_moderate and call.kind not in UNBOUNDED and not subgraphs_called(call.operator)


def _is_users(node: Node, call: Call, results: Sequence[Operand]) -> bool:
    """Whether the node is a choice or an activation that the file itself has."""
    if call.kind == "SOFTMAX":
        # A quantized one is flat for most classes. Its logits are compared instead.
        return node.op_type == "Softmax"
    if call.kind in ("MAXIMUM", "MINIMUM"):
        return node.op_type in ("Max", "Min")
    if node.op_type == "Clip" and call.activation == "NONE" and call.kind not in ACTIVATION_RANGES:
        # It only keeps floats finite.
        return False
    return call.kind in DECIDING or (node.op_type in _ACTIVATIONS and node.outputs[0] in results)


def _reset_value(tensor: Tensor) -> Array:
    """As LiteRT resets a variable tensor: int8 to its zero point, and all else to zero bits."""
    if min(tensor.shape, default=0) < 0 or np.prod(tensor.shape, dtype=object) > 2**28:
        raise Unsupported(f"its variable '{tensor.name}' has the shape {list(tensor.shape)}")
    fill = tensor.zero_point if tensor.dtype == "int8" else 0
    return np.full(tensor.shape, fill).astype(tensor.dtype)
