"""Where products of float16 are summed in float16, and how far that may move their results.

The compiler keeps within these figures, `verify` allows for them, and `quantize` judges with them.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from deploykit.frontend.analysis import is_quantized
from deploykit.frontend.preparation import Graph
from deploykit.profile.cpus import enabled_features, vector_unit
from deploykit.profile.schema import Profile

PASS = "Float16"
LONGEST_SUM = 192
"""Terms of one running total. A longer sum is cut into slices, whose totals are added up."""

# The RMS of the relative error of one rounding, over a binade.
_ROUNDING = 0.42 * 2.0**-11
# Winograd's F(2x2) rounds as a direct sum of up to twice the length does, and in its transforms.
_WINOGRAD_LENGTH, _OTHER_ROUNDINGS = 2, 12


def has_half_arithmetic(profile: Profile) -> bool:
    is_aarch64 = profile.architecture.name.startswith("aarch64") and not profile.gpu
    return is_aarch64 and bool(vector_unit(profile)) and "fullfp16" in enabled_features(profile)


def sums_in_float16(profile: Profile, graph: Graph, disabled_passes: Collection[str]) -> bool:
    """A quantized model is verified kernel by kernel, with no room for this rounding."""
    is_allowed = PASS not in disabled_passes and "Schedule" not in disabled_passes
    return has_half_arithmetic(profile) and is_allowed and not is_quantized(graph)


class SumErrors(NamedTuple):
    """A sum is off as if each term, and then the total, had these relative errors (RMS)."""

    of_terms: float
    of_total: float


def errors_of_sum(terms: int) -> SumErrors:
    """Each addition rounds the running total, which climbs to the sum and wanders on the way."""
    length = min(terms, LONGEST_SUM)
    slices = terms / length
    wandering = _WINOGRAD_LENGTH * (length + slices) / 2 + _OTHER_ROUNDINGS
    climbing = (length / slices + slices) / 3
    return SumErrors(_ROUNDING * math.sqrt(wandering), _ROUNDING * math.sqrt(climbing))
