"""Which converter serves which operator.

None of TVM's own converters is used: too many are wrong for some attribute, type or operator set.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from deploykit.compiler.building.context import Context, Converter, Node, cast
from deploykit.compiler.building.inference import declared_dtypes
from deploykit.compiler.building.values import Value
from deploykit.compiler.graph.editing import DOMAIN, MICROSOFT
from deploykit.compiler.operators import (
    attention,
    attention_patterns,
    block_quantized,
    control,
    convolution,
    cumulative,
    determinant,
    einsum,
    elementwise,
    fixed_point,
    frames,
    fusions,
    generators,
    gguf,
    indexing,
    matmul,
    movement,
    narrow_types,
    normalization,
    padding,
    patches,
    pooling,
    quantization,
    quantized_lstm,
    recurrent,
    reduction,
    regions,
    resizing,
    sampling,
    scattering,
    selection,
    sequences,
    signal,
    slicing,
    spectral,
    suppression,
    transposed_convolution,
    unique,
)
from deploykit.compiler.operators.classical import ensembles, linear, n_grams, preprocessing, svm
from deploykit.compiler.operators.functions import convert_by_definition, has_definition
from deploykit.compiler.operators.quantized import table as quantized
from deploykit.data.tensors import TensorSpec, is_float, is_half
from deploykit.errors import InputError, Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.constants import can_fold
from deploykit.frontend.ml_attributes import ML
from deploykit.frontend.tails import Step, cutting_advice, values_before_tail
from deploykit.frontend.traits import traits_of
from deploykit.support.terminal import one_line


def _in_float32(convert: Converter) -> Converter:
    """Widens 16-bit floats for the whole of an operator, so that only its results are rounded."""

    def widened(context: Context, node: Node) -> Value | Sequence[Value]:
        halves = [value for value in node.inputs if value and is_half(value.dtype)]
        if not halves:
            return convert(context, node)
        inputs = [cast(context, v, "float32") if v in halves else v for v in node.inputs]
        results = _as_list(convert(context, replace(node, inputs=inputs)))
        declared = declared_dtypes(node)
        usual = next(value.dtype for value in node.inputs if value and is_float(value.dtype))
        return [
            cast(context, value, declared.get(name, usual)) if value.dtype == "float32" else value
            for name, value in zip(node.proto.output, results, strict=False)
        ]

    return widened


def _table(domain: str, *families: dict[str, Converter]) -> dict[tuple[str, str], Converter]:
    return {(domain, name): convert for family in families for name, convert in family.items()}


_CONVERTERS = _table(
    "",
    control.CONVERTERS,
    convolution.CONVERTERS,
    elementwise.CONVERTERS,
    generators.CONVERTERS,
    gguf.CONVERTERS,
    indexing.CONVERTERS,
    matmul.CONVERTERS,
    movement.CONVERTERS,
    n_grams.CONVERTERS,
    padding.CONVERTERS,
    pooling.CONVERTERS,
    quantization.CONVERTERS,
    quantized.CONVERTERS,
    selection.CONVERTERS,
    suppression.CONVERTERS,
    sequences.CONVERTERS,
    slicing.CONVERTERS,
    transposed_convolution.CONVERTERS,
)
_CONVERTERS |= _table(
    MICROSOFT,
    quantization.MICROSOFT_CONVERTERS,
    quantized.MICROSOFT_CONVERTERS,
    quantized_lstm.MICROSOFT_CONVERTERS,
)
_CONVERTERS |= _table(
    DOMAIN,
    attention_patterns.OWN_DOMAIN_CONVERTERS,
    control.OWN_DOMAIN_CONVERTERS,
    fixed_point.OWN_DOMAIN_CONVERTERS,
    frames.OWN_DOMAIN_CONVERTERS,
    fusions.OWN_DOMAIN_CONVERTERS,
    narrow_types.OWN_DOMAIN_CONVERTERS,
    quantization.OWN_DOMAIN_CONVERTERS,
    quantized.OWN_DOMAIN_CONVERTERS,
    signal.OWN_DOMAIN_CONVERTERS,
)

_FLOAT32_CONVERTERS = _table(
    "",
    cumulative.FLOAT32_CONVERTERS,
    determinant.FLOAT32_CONVERTERS,
    einsum.FLOAT32_CONVERTERS,
    elementwise.FLOAT32_CONVERTERS,
    generators.FLOAT32_CONVERTERS,
    normalization.FLOAT32_CONVERTERS,
    patches.FLOAT32_CONVERTERS,
    pooling.FLOAT32_CONVERTERS,
    recurrent.FLOAT32_CONVERTERS,
    reduction.FLOAT32_CONVERTERS,
    regions.FLOAT32_CONVERTERS,
    resizing.FLOAT32_CONVERTERS,
    sampling.FLOAT32_CONVERTERS,
    scattering.FLOAT32_CONVERTERS,
    selection.FLOAT32_CONVERTERS,
    spectral.FLOAT32_CONVERTERS,
    unique.FLOAT32_CONVERTERS,
)
_FLOAT32_CONVERTERS |= _table(
    MICROSOFT,
    attention.FLOAT32_CONVERTERS,
    block_quantized.FLOAT32_CONVERTERS,
    fusions.FLOAT32_CONVERTERS,
)
_FLOAT32_CONVERTERS |= _table(
    ML,
    ensembles.FLOAT32_CONVERTERS,
    linear.FLOAT32_CONVERTERS,
    preprocessing.FLOAT32_CONVERTERS,
    svm.FLOAT32_CONVERTERS,
)
_FLOAT32_CONVERTERS |= _table(DOMAIN, reduction.OWN_DOMAIN_CONVERTERS)
_CONVERTERS |= {key: _in_float32(convert) for key, convert in _FLOAT32_CONVERTERS.items()}

_ONE_CPUS_LAYOUT = "com.microsoft.nchwc"
_TAKE_SEQUENCES = {"Identity", "Loop", "SequenceMap", *sequences.CONVERTERS}


def convert(context: Context, node: Node) -> Sequence[Value]:
    if not _has_converter(node.proto):
        raise Unsupported("it is supported only on constants")
    has_sequence = any(value and value.dtype == "sequence" for value in node.inputs)
    if has_sequence and node.op_type not in _TAKE_SEQUENCES:
        raise Unsupported("it takes tensors, and is given a sequence")
    converter = _CONVERTERS.get((node.proto.domain, node.op_type))
    return _as_list((converter or _in_float32(convert_by_definition))(context, node))


def _as_list(result: Value | Sequence[Value]) -> Sequence[Value]:
    return result if isinstance(result, Sequence) else [result]


def unsupported_nodes(
    graph: onnx.GraphProto, weights: Sequence[TensorSpec]
) -> dict[str, list[str]]:
    """Their names, by operator."""
    static = {spec.name for spec in weights}
    unsupported: dict[str, list[str]] = defaultdict(list)
    for part in graphs.all_graphs(graph):
        static.update(tensor.name for tensor in part.initializer)
        for node in part.node:
            is_static = static.issuperset(graphs.names_read(node))
            if not _has_converter(node) and not (is_static and can_fold(node)):
                operator = one_line(f"{node.domain}.{node.op_type}".lstrip("."))
                unsupported[operator].append(one_line(node.name))
            elif is_static:
                static.update(node.output)
    return unsupported


def check_supported(graph: onnx.GraphProto, weights: Sequence[TensorSpec]) -> None:
    """Names every unsupported operator at once, so that nobody finds them one build at a time."""
    if unsupported := unsupported_nodes(graph, weights):
        listing = "".join(
            f"\n  {op}: node '{nodes[0]}'" + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
            for op, nodes in sorted(unsupported.items())
        )
        hint = cutting_advice(_values_before_unsupported(graph, weights, unsupported))
        hint = hint or "Export the model without them, and compute that part in your program."
        if any(operator.startswith(_ONE_CPUS_LAYOUT) for operator in unsupported):
            hint = "ONNX Runtime laid it out for one CPU. Save it again with ORT_ENABLE_EXTENDED."
        raise InputError(f"unsupported operators:{listing}", hint)


def _values_before_unsupported(
    graph: onnx.GraphProto, weights: Sequence[TensorSpec], refused: Mapping[str, list[str]]
) -> list[str]:
    names = {name for listed in refused.values() for name in listed}
    steps = [
        Step(
            graphs.names_read(node),
            list(node.output),
            any(one_line(inner.name) in names for inner in graphs.nested_nodes([node])),
            traits_of(node.op_type).weights is not None or "rhs_axis" in graphs.attributes(node),
        )
        for node in graph.node
    ]
    inputs = {value.name for value in graph.input} - {spec.name for spec in weights}
    found = values_before_tail(steps, inputs, [value.name for value in graph.output])
    # A value that a pass made has no name in the user's file.
    return [] if any(name.startswith(f"{DOMAIN}:") for name in found) else found


def is_defined_by_others(node: onnx.NodeProto) -> bool:
    """Whether the node is converted by the definition that ONNX gives it in other operators."""
    if (node.domain, node.op_type) in _CONVERTERS:
        return False
    return has_definition(node)


def _has_converter(node: onnx.NodeProto) -> bool:
    # The walk over the graph follows an If itself.
    if (node.domain, node.op_type) == ("", "If"):
        return True
    return (node.domain, node.op_type) in _CONVERTERS or is_defined_by_others(node)
