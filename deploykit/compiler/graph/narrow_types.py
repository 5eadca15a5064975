"""The pass that carries integers of 2 and 4 bits, and floats of 4 and 8, in standard types.

A weight stays packed, and a kernel unpacks it. Between nodes, such an integer is a byte, and such a
float is the float32 that equals it.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.dequantized_products import dequantizer_of
from deploykit.compiler.graph.editing import DOMAIN, MICROSOFT, attribute, operand
from deploykit.data.tensors import NARROW_BITS, Array, is_float
from deploykit.errors import InputError
from deploykit.frontend.graphs import dtype_name, element_type
from deploykit.frontend.traits import READS_ONLY_SHAPE, movers

# Their results have the type of their first input.
_MOVES = movers("rearranges") | {"Concat", "Expand", "Gather", "Slice", "Split"}
_HINT = "Cast or dequantize it to a standard type first."


def widen_narrow_types(model: ir.Model) -> None:
    _Widening().run(model)


def carrier_of(dtype: str) -> str:
    if is_float(dtype):
        return "float32"
    return "uint8" if dtype.startswith("u") else "int8"


class _Widening:
    def __init__(self) -> None:
        self._types: dict[ir.Value | None, str] = {}
        """What each carried value stands for."""
        self._stored: dict[ir.Value | None, Array] = {}
        self._unpacked: dict[tuple[ir.Value, object], ir.Value] = {}

    def run(self, model: ir.Model) -> None:
        graphs = list(model.graphs())
        for graph in graphs:
            for value in graph.initializers.values():
                self._note_stored(value, value.const_value)
        for node in list(model.graph.all_nodes()):
            self._rewrite(node)
        for value in (value for graph in graphs for value in graph.outputs):
            if value in self._types:
                message = f"output '{value.name}' has the unsupported type {self._types[value]}"
                raise InputError(message, _HINT)
        for value in filter(None, self._stored):
            self._drop(value)

    def _note_stored(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
        if tensor is not None and (dtype := dtype_name(int(tensor.dtype))) in NARROW_BITS:
            self._types[value], self._stored[value] = dtype, tensor.numpy()

    def _drop(self, value: ir.Value) -> None:
        if maker := value.producer():
            assert maker.graph is not None
            maker.graph.remove(maker, safe=True)
        elif value.graph is not None:
            del value.graph.initializers[str(value.name)]

    def _rewrite(self, node: ir.Node) -> None:
        if (node.domain, node.op_type) == ("", "Constant"):
            self._note_stored(node.outputs[0], attribute(node, "value"))
            return
        given = [self._types.get(value) for value in node.inputs]
        made = self._result_type(node)
        if not any(given) and made not in NARROW_BITS:
            return
        if (node.domain, node.op_type) == (MICROSOFT, "GatherBlockQuantized"):
            self._gather_blocks(node)
            return
        known = (
            "Cast",
            "CastLike",
            "DequantizeLinear",
            "QuantizeLinear",
            *_MOVES,
            *READS_ONLY_SHAPE,
        )
        if node.domain or node.op_type not in known:
            raise editing.refusal(node, f"it cannot take {next(filter(None, given))}", _HINT)
        if node.op_type == "DequantizeLinear" and self._multiplies_packed(node):
            return
        for index, value in enumerate(node.inputs):
            if value is not None and value in self._stored:
                node.replace_input_with(index, self._carried(node, value, is_small=index > 0))
        if made in NARROW_BITS:
            self._types.update(dict.fromkeys(node.outputs, made))
            if node.op_type not in _MOVES:
                _narrow(node, made)

    def _result_type(self, node: ir.Node) -> str:
        """Only as far as it may be narrow."""
        if node.domain:
            return ""
        if node.op_type == "Cast":
            return dtype_name(attribute(node, "to", 0))
        if node.op_type == "QuantizeLinear" and operand(node, 2) is None:
            return dtype_name(attribute(node, "output_dtype", 0))
        source = {"CastLike": 1, "QuantizeLinear": 2, **dict.fromkeys(_MOVES, 0)}.get(node.op_type)
        return "" if source is None else self._types.get(operand(node, source), "")

    def _carried(self, reader: ir.Node, value: ir.Value, is_small: bool) -> ir.Value:
        """A scale or a zero point is widened now, so that the compiler can see it."""
        array, dtype = self._stored[value], self._types[value]
        if is_small or array.size <= 1:
            return editing.constant(reader, array.astype(carrier_of(dtype)))
        if (key := (value, reader.graph)) not in self._unpacked:
            bits = NARROW_BITS[dtype]
            data = editing.constant(reader, packed(array.view(np.uint8) & (2**bits - 1), bits))
            options = {"dtype": element_type(dtype), "count": array.shape[-1]}
            self._unpacked[key] = editing.insert_before(reader, "Unpack", [data], options, DOMAIN)
        return self._unpacked[key]

    def _unsigned(self, value: ir.Value | None) -> Array:
        """Stored integers, all moved up so that none is negative."""
        array = self._stored[value]
        return (array.astype(np.int16) - ml_dtypes.iinfo(array.dtype).min).astype(np.uint8)

    def _zero_points(self, data: ir.Value | None, zero: ir.Value | None) -> Array:
        if zero is not None:
            return self._unsigned(zero)
        return np.array(-ml_dtypes.iinfo(self._stored[data].dtype).min, np.uint8)

    def _holds_integers(self, data: ir.Value | None, zero: ir.Value | None) -> bool:
        is_stored = data in self._stored and (zero is None or zero in self._stored)
        return is_stored and not is_float(self._types[data])

    def _gather_blocks(self, node: ir.Node) -> None:
        data, zero = operand(node, 0), operand(node, 3)
        if not self._holds_integers(data, zero) or not self._stored[data].ndim:
            raise editing.refusal(node, "its data must be stored integers")
        array, bits = self._stored[data], NARROW_BITS[self._types[data]]
        blocks = -(-array.shape[-1] // max(1, attribute(node, "block_size", 128)))
        zeros = self._zero_points(data, zero)
        zeros = zeros if zeros.ndim else np.full((*array.shape[:-1], blocks), zeros)
        codes, points = (
            editing.constant(node, packed(a, bits)) for a in (self._unsigned(data), zeros)
        )
        editing.set_inputs(node, [codes, operand(node, 1), operand(node, 2), points])
        editing.set_attributes(node, bits=bits, **{"deploykit.width": array.shape[-1]})

    def _multiplies_packed(self, node: ir.Node) -> bool:
        """Makes a MatMulNBits of a MatMul that alone reads these weights, to unpack as it goes."""
        data, scale, zero = (operand(node, index) for index in range(3))
        uses = list(node.outputs[0].uses())
        if not self._holds_integers(data, zero) or len(uses) != 1 or scale in self._types:
            return False
        (product, position), array = uses[0], self._stored[data]
        is_weight = (product.domain, product.op_type, position) == ("", "MatMul", 1)
        if not is_weight or array.ndim != 2 or not array.size or node.outputs[0].is_graph_output():
            return False
        (depth, columns), bits = array.shape, NARROW_BITS[self._types[data]]
        block, axis = attribute(node, "block_size", 0), attribute(node, "axis", 1) % 2
        runs_along_sum = (axis == 0 and not block * bits % 8) if block else axis == 1
        if (
            not runs_along_sum
            or dequantizer_of(product.inputs[0])
            or attribute(node, "output_dtype")
        ):
            return False
        block = block or depth + -depth % (8 // bits)
        shape = -(-depth // block), columns
        zeros = self._zero_points(data, zero)
        if zeros.size > 1 and zeros.size != shape[0] * columns:
            raise editing.refusal(node, "its zero points do not suit its data")
        zeros = np.broadcast_to(zeros.reshape(shape if zeros.size > 1 else ()), shape)
        codes = np.pad(self._unsigned(data).T, [(0, 0), (0, -depth % block)])
        scales = editing.insert_before(
            product, "Expand", [scale, editing.constant(product, np.array(shape))]
        )
        inputs = [
            product.inputs[0],
            editing.constant(product, packed(codes, bits)),
            editing.insert_before(product, "Transpose", [scales], {"perm": [1, 0]}),
            editing.constant(product, packed(zeros.T, bits)),
        ]
        editing.set_inputs(product, inputs)
        editing.set_attributes(product, K=depth, N=columns, bits=bits, block_size=block)
        editing.set_operator(product, "MatMulNBits", MICROSOFT)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        return True


def _narrow(node: ir.Node, dtype: str) -> None:
    """Makes a Cast or a QuantizeLinear give the values of a narrow type, in its carrier."""
    is_quantizer = node.op_type == "QuantizeLinear"
    if dtype == "float8_e8m0fnu" or not (is_quantizer or is_float(dtype)):
        raise editing.refusal(node, f"converting to {dtype} is not supported")
    if not is_quantizer:
        editing.set_inputs(node, node.inputs[:1])
    editing.set_attributes(node, output_dtype=element_type(dtype))
    editing.set_operator(node, "QuantizeNarrow" if is_quantizer else "CastNarrow", DOMAIN)


def packed(codes: Array, bits: int) -> Array:
    """Along the last axis, the first code in the lowest bits. Each row starts a new byte."""
    per_byte = 8 // bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_byte)])
    shifted = padded.reshape(*codes.shape[:-1], -1, per_byte) << np.arange(
        0, 8, bits, dtype=np.uint8
    )
    return np.asarray(np.bitwise_or.reduce(shifted, axis=-1), np.uint8)
