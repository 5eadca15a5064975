"""What each operator is, for every package: ONNX's, ONNX Runtime's and our own, by name.

How to compute, fuse or fold an operator is no trait, and stays with the code that does it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

Family = Literal["convolution", "matrix product", "recurrence", "attention", "reduction"]
Movement = Literal["rearranges", "shuffles", "selects", "gathers", "picks extremes", "joins"]
Saturation = Literal[
    "at zero", "at bounds", "probability", "at one", "gate", "exponential", "ramp", "integers"
]


class Quantized(NamedTuple):
    """Where a node takes a quantized operand, its scale and its zero point."""

    values: int
    scale: int | None
    zero_point: int


@dataclass(frozen=True)
class Traits:
    """Numbers are positions among a node's inputs."""

    family: Family | None = None
    weights: int | None = None
    """A convolution's filters, or the right factor of a matrix product."""
    bias: int | None = None
    """Given for the quantized products, where it is not third."""
    quantized: tuple[Quantized, ...] = ()
    repeats_quantized: bool = False
    """Any number of operands like the one in `quantized` follow it."""
    result_scale: int | None = None
    """The result's zero point comes next."""
    rounds: Literal["by a given scale", "by the data's scale"] | None = None
    """How it rounds real numbers to steps, so that their last bit can decide a whole step."""
    moves: Movement | None = None
    """Set if each element of the result is an element of an operand."""
    moved: tuple[int, int | None] = (0, 1)
    """The start and the end of those operands."""
    reads_only_shape: bool = False
    saturates: Saturation | None = None
    """How it is flat over part of its range."""
    is_compound: bool = False
    """It rounds floats along the way, and not only at the end. If its algorithm is stable, the
    result is the exact one of slightly moved operands."""

    def quantized_among(self, count: int) -> tuple[Quantized, ...]:
        """The quantized operands of a node with so many inputs."""
        if self.repeats_quantized:
            return _triples(*range(self.quantized[0].values, count, 3))
        return self.quantized


def _triples(*starts: int) -> tuple[Quantized, ...]:
    return tuple(Quantized(start, start + 1, start + 2) for start in starts)


_NONE = Traits()
_TABLE: dict[str, Traits] = {}


def _rows(names: str, **traits: Any) -> None:
    for name in names.split():
        _TABLE[name] = replace(_TABLE.get(name, _NONE), **traits)


# Operators that only move data. What rearranges or shuffles keeps every element once.
_rows("Flatten Identity Reshape Squeeze Transpose Unsqueeze", moves="rearranges")
_rows("ChannelsFirst ChannelsLast DepthToSpace SpaceToDepth", moves="shuffles")
_rows("Expand Gather Slice Split Tile", moves="selects")
_rows("GatherElements GatherND", moves="gathers")
_rows("GlobalMaxPool MaxPool ReduceMax ReduceMin", moves="picks extremes")
_rows("Concat", moves="joins", moved=(0, None))
_rows("Where", moves="joins", moved=(1, 3))
_rows("Shape Size", reads_only_shape=True)

# Layers and other sums.
_rows(
    "CausalConvWithState Conv ConvInteger ConvTranspose DeformConv FusedConv QLinearConv",
    family="convolution",
    weights=1,
    is_compound=True,
)
_rows(
    """DynamicQuantizeMatMul FusedGemm FusedMatMul Gemm GroupedMatMul MatMul MatMulInteger
    MatMulInteger16 MatMulIntegerToFloat MatMulNBits QGemm QLinearMatMul TransposeMatMul""",
    family="matrix product",
    weights=1,
    is_compound=True,
)
_rows("DynamicQuantizeLSTM GRU LSTM RNN", family="recurrence", is_compound=True)
_rows(
    "Attention FlexAttention GroupQueryAttention LinearAttention MultiHeadAttention QAttention",
    family="attention",
    is_compound=True,
)
_rows("ReduceL1 ReduceL2 ReduceMax ReduceMin ReduceProd", family="reduction")
_rows(
    "ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum ReduceSumSquare",
    family="reduction",
    is_compound=True,
)
_rows(
    """AveragePool CumSum DFT Einsum GlobalAveragePool LogCumSumExp LogSoftmax STFT Softmax
    SoftmaxCrossEntropyLoss QLinearAveragePool QLinearGlobalAveragePool QLinearReduceMean
    QLinearSoftmax BatchNormalization EmbedLayerNormalization GroupNormalization
    InstanceNormalization LayerNormalization LpNormalization MeanVarianceNormalization
    RMSNormalization SimplifiedLayerNormalization SkipLayerNormalization
    SkipSimplifiedLayerNormalization""",
    is_compound=True,
)

# Quantized operands and results.
_rows("DequantizeLinear", quantized=_triples(0))
_rows("QuantizeLinear", result_scale=1)
_rows(
    """QLinearAveragePool QLinearGlobalAveragePool QLinearLeakyRelu QLinearReduceMean
    QLinearSigmoid QLinearSoftmax""",
    quantized=_triples(0),
    result_scale=3,
)
_rows("QLinearAdd QLinearMul", quantized=_triples(0, 3), result_scale=6)
_rows("QLinearMatMul", quantized=_triples(0, 3), weights=3, result_scale=6)
_rows("QLinearConv", quantized=_triples(0, 3), weights=3, result_scale=6, bias=8)
_rows("QGemm", quantized=_triples(0, 3), weights=3, bias=6, result_scale=7)
_rows("QLinearWhere", quantized=_triples(1, 4), result_scale=7)
_rows("QLinearConcat", quantized=_triples(2), repeats_quantized=True, result_scale=0)
_rows("ConvInteger MatMulInteger", quantized=(Quantized(0, None, 2), Quantized(1, None, 3)))
_rows("MatMulIntegerToFloat", quantized=(Quantized(0, 2, 4), Quantized(1, 3, 5)))
_rows("QAttention", quantized=(Quantized(0, 3, 6), Quantized(1, 4, 7)))
_rows("DynamicQuantizeMatMul", quantized=_triples(1))
_rows("DynamicQuantizeLSTM", quantized=(Quantized(1, 8, 9), Quantized(2, 10, 11)))
_rows(
    " ".join(name for name, traits in _TABLE.items() if traits.result_scale is not None),
    rounds="by a given scale",
)
_rows(
    "DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul", rounds="by the data's scale"
)

# Activations, and what else is flat somewhere.
_rows("Relu Shrink ThresholdedRelu", saturates="at zero")
_rows("Clip Max Min", saturates="at bounds")
_rows("Sigmoid Softmax", saturates="probability")
_rows("Erf Tanh", saturates="at one")
_rows("Gelu HardSwish", saturates="gate")
_rows("Celu Elu Mish Selu", saturates="exponential")
_rows("HardSigmoid", saturates="ramp")
_rows("QGemm QLinearConv QLinearMatMul QuantizeLinear Requantize", saturates="integers")


def traits_of(op_type: str) -> Traits:
    return _TABLE.get(op_type, _NONE)


def operators_where(test: Callable[[Traits], object]) -> frozenset[str]:
    return frozenset(name for name, traits in _TABLE.items() if test(traits))


def movers(*kinds: Movement) -> frozenset[str]:
    """The operators that only move data, in one of these ways."""
    return operators_where(lambda traits: traits.moves in kinds)


READS_ONLY_SHAPE = operators_where(lambda traits: traits.reads_only_shape)
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
"""ONNX's own convolutions and matrix products of floats, which QDQ form quantizes."""
