"""Which converter serves each quantized operator, and what happens where none can."""

from collections.abc import Sequence

from deploykit.compiler.building.context import Context, Converter, Node, reshaped
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, scalar
from deploykit.compiler.graph import editing
from deploykit.compiler.graph.integer_only import fusion
from deploykit.compiler.kernels.softmax import softmax_of_bytes
from deploykit.compiler.operators import quantization
from deploykit.compiler.operators.quantized import arithmetic, averages, products, softmax, steps
from deploykit.compiler.operators.quantized.fused import NeedsFloats, operands_of, result_of
from deploykit.compiler.operators.quantized.interpolation import interpolate
from deploykit.compiler.operators.quantized.thresholds import quantize_floats
from deploykit.frontend.traits import PRODUCTS

_IN_INTEGERS: dict[str, Converter] = {
    "Add": arithmetic.add,
    "AveragePool": averages.average_pool,
    "Conv": products.convolution,
    "ConvTranspose": products.transposed,
    "FlatSoftmax": softmax.softmax,
    "Gemm": products.matmul,
    "GlobalAveragePool": averages.reduce,
    "Identity": arithmetic.rescale,
    "MatMul": products.matmul,
    "Mul": arithmetic.multiply,
    "PRelu": arithmetic.prelu,
    "ReduceMean": averages.reduce,
    "ReduceSum": averages.reduce,
    "Resize": averages.resize,
    "Softmax": softmax.softmax,
    "Sub": arithmetic.add,
}


def _either(in_integers: Converter, in_floats: Converter) -> Converter:
    def convert(context: Context, node: Node) -> Value | Sequence[Value]:
        try:
            with context.emit.attempt():
                return in_integers(context, node)
        except NeedsFloats as cause:
            note = f"The quantized {editing.describe(node.proto)} falls back to floats: {cause}."
            context.emit.scope.notes.append(note)
            return in_floats(context, node)

    return convert


def _in_integers(context: Context, node: Node) -> Value | Sequence[Value]:
    return _IN_INTEGERS[node.attributes["operator"]](context, node)


def _in_floats(context: Context, node: Node) -> Value:
    """As the model itself has it."""
    operator, result, inputs = node.attributes["operator"], result_of(node), list(node.inputs)
    for index, x in enumerate(operands_of(context, node)):
        inputs[index] = (x.centred.astype("float32") * x.scale).value
    bias = None
    if operator in PRODUCTS:
        rhs = node[1], node[fusion.RHS_SCALE], node.optional(fusion.RHS_ZERO_POINT)
        inputs[1] = context.apply("DequantizeLinear", *rhs, axis=node.attributes["rhs_axis"])
        del inputs[fusion.RHS_SCALE :]
        bias = inputs.pop() if operator == "MatMul" else None
    own = {name: value for name, value in node.attributes.items() if name not in fusion.ATTRIBUTES}
    domain = editing.DOMAIN if operator == "FlatSoftmax" else ""
    real = Tensor(context, context.apply(operator, *inputs, domain=domain, **own))
    how = result.requantization
    steps = (real + bias if bias else real) / result.scale
    codes = quantization.quantized(context, steps.value, scalar(how.zero_point, "int32"), how.dtype)
    return real.like(codes).clip(how.low, how.high).value


def _qoperator(in_floats: Converter) -> Converter:
    def convert(context: Context, node: Node) -> Value | Sequence[Value]:
        has_real_result = node.op_type == "QGemm" and not node.optional(8)
        if has_real_result or not context.backend.is_integer_only:
            return in_floats(context, node)
        return _either(products.qoperator, in_floats)(context, node)

    return convert


def _at_least_rank(context: Context, node: Node) -> Value:
    shape = node[0].shape
    missing = node.attributes["rank"] - len(shape)
    return reshaped(context, node[0], (1,) * missing + shape) if missing > 0 else node[0]


CONVERTERS: dict[str, Converter] = {
    "QLinearConv": _qoperator(quantization.qlinear_convolution),
    "QLinearMatMul": _qoperator(quantization.qlinear_matmul),
}
MICROSOFT_CONVERTERS: dict[str, Converter] = {"QGemm": _qoperator(quantization.qgemm)}
OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {
    "AtLeastRank": _at_least_rank,
    "Interpolate": interpolate,
    "Lookup": steps.lookup,
    "Quantized": _either(_in_integers, _in_floats),
    "LookupAtPosition": steps.lookup_at_position,
    "QuantizeFloats": quantize_floats,
    "RequantizedConv": products.requantized_product,
    "RequantizedMatMul": products.requantized_product,
    "SoftmaxOfBytes": softmax_of_bytes,
    "WeightedSum": steps.weighted_sum,
}
