"""Finds the values whose parts differ too much in size to share one scale."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from deploykit.data.distance import Distance
from deploykit.data.tensors import Tensors
from deploykit.quantization import heads
from deploykit.quantization.calibration import Range

# Rounding alone leaves a tensor of like values 35 to 50 dB.
_LEAST_SNR_DB = 25
_LARGEST_SCORE_ERROR = 0.01
_WIDE_RATIO = 16


def suspects(model: onnx.ModelProto) -> list[str]:
    """At a model's ends, values have the user's units. Between them, training has evened them."""
    ends = heads.raw_values(model) | heads.head_values(model)
    return [name for name in heads.float_values(model) if name in ends]


def mixed_values(
    model: onnx.ModelProto, ranges: Mapping[str, Range], steps: Iterable[Tensors]
) -> set[str]:
    """Those of the suspects that lose a part when they are rounded to 8 bits in those steps."""
    makers = heads.makers_of(model)
    distances = {
        name: Distance(bool(heads.score_makers(makers, name)))
        for name in suspects(model)
        if 0 < _span(ranges[name]) < math.inf
    }
    for values in steps:
        for name, distance in distances.items():
            scale = _span(ranges[name]) / 255
            distance.add(np.rint(values[name] / scale) * scale, values[name])
    joined = {name for name in heads.head_values(model) if joins_unlike(makers[name], ranges)}
    return joined | {name for name, distance in distances.items() if _loses_a_part(distance)}


def joins_unlike(node: onnx.NodeProto, ranges: Mapping[str, Range]) -> bool:
    """Whether it is a Concat of values with widely different ranges."""
    if node.op_type != "Concat":
        return False
    spans = [span for name in node.input if name in ranges and (span := _span(ranges[name]))]
    return bool(spans) and max(spans) >= _WIDE_RATIO * min(spans)


def _loses_a_part(distance: Distance) -> bool:
    if (distance.score_error or 0) > _LARGEST_SCORE_ERROR:
        return True
    return any(part.snr_db < _LEAST_SNR_DB for part in distance.parts() if not part.is_scores)


def _span(bounds: Range) -> float:
    return bounds[1] - bounds[0]
