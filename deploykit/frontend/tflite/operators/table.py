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
    mediapipe,
    movement,
    normalization,
    pooling,
    recurrent,
    reduction,
    resizing,
    signal,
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

CUSTOM: dict[str, Translator] = {
    **detection.CUSTOM_TRANSLATORS,
    **mediapipe.TRANSLATORS,
    **signal.TRANSLATORS,
}

MOVING = {
    *movement.TRANSLATORS.keys() - {"RANGE"},
    *("CAST", "DENSIFY", "DEQUANTIZE", "GATHER", "GATHER_ND", "QUANTIZE", "SLICE", "STRIDED_SLICE"),
}
"""These only move or convert elements, so they give the same bits on every machine."""

LAYERS = {*convolution.TRANSLATORS, *dense.TRANSLATORS, "Convolution2DTransposeBias"}

UNBOUNDED = {
    *("DIV", "EXP", "FLOOR_DIV", "FLOOR_MOD", "LOG", "POW", "READ_VARIABLE", "REDUCE_PROD"),
    *("RSQRT", "SQRT", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_MIN", "UNSORTED_SEGMENT_PROD"),
}
"""From usual values, these may give an infinity, a NaN or the largest float."""

DECIDING = {
    *("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL", "LOGICAL_AND"),
    *("LOGICAL_OR", "SELECT", "SELECT_V2", "EMBEDDING_LOOKUP", "GATHER"),
}
"""These choose between values, so `verify` looks for inputs that reach each."""


def translator_of(operator: Operator) -> Translator | None:
    return (CUSTOM if operator.is_custom else BUILT_IN).get(operator.kind)
