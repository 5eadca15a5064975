"""Which translator serves which operator."""

from deploykit.frontend.tflite.call import Translator
from deploykit.frontend.tflite.file import Operator
from deploykit.frontend.tflite.operators import (
    activations,
    arithmetic,
    control,
    convolution,
    dense,
    detection,
    indexing,
    lstm,
    movement,
    normalization,
    pooling,
    recurrent,
    reduction,
    resizing,
    spectral,
)

BUILT_IN: dict[str, Translator] = {
    **activations.TRANSLATORS,
    **arithmetic.TRANSLATORS,
    **control.TRANSLATORS,
    **convolution.TRANSLATORS,
    **dense.TRANSLATORS,
    **detection.TRANSLATORS,
    **indexing.TRANSLATORS,
    **lstm.TRANSLATORS,
    **movement.TRANSLATORS,
    **normalization.TRANSLATORS,
    **pooling.TRANSLATORS,
    **recurrent.TRANSLATORS,
    **reduction.TRANSLATORS,
    **resizing.TRANSLATORS,
    **spectral.TRANSLATORS,
}

EXACT_ON_FLOATS = {
    *movement.TRANSLATORS.keys() - {"RANGE"},
    *("CAST", "DENSIFY", "DEQUANTIZE", "GATHER", "GATHER_ND", "QUANTIZE", "SLICE", "STRIDED_SLICE"),
}
"""Given the same floats, these give the same bits on every machine."""

DECIDING = {
    *("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL", "LOGICAL_AND"),
    *("LOGICAL_OR", "SELECT", "SELECT_V2", "MAXIMUM", "MINIMUM", "EMBEDDING_LOOKUP", "GATHER"),
}
"""These choose between values, so `verify` looks for inputs that reach each."""


def translator_of(operator: Operator) -> Translator | None:
    return (detection.CUSTOM_TRANSLATORS if operator.is_custom else BUILT_IN).get(operator.kind)
