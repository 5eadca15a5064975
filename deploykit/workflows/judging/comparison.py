"""The rule by which two arrays agree. docs/verify.md states it for users."""

import math
from dataclasses import dataclass, replace

import numpy as np

from deploykit.data.noise import ChannelNoise, Exact, channel_means
from deploykit.data.tensors import Array, format_shape, is_float
from deploykit.errors import InputError
from deploykit.frontend.analysis import coarsest
from deploykit.workflows.results.verify import Comparison

# rtol, and atol as a share of the output's scale.
_DEFAULTS = {
    "float64": (1e-9, 1e-11),
    "float32": (1e-4, 1e-5),
    "float16": (1e-2, 2e-3),
    "bfloat16": (5e-2, 2e-2),
}
# How many times the measured rounding noise a quantized model's errors may be.
RMS_MARGIN, LARGEST_MARGIN = 2, 3
_MEAN_MARGIN = 5
"""And so many standard errors the mean error of one of its channels."""
ROUNDING_ROOM = 3
"""Within a model, rounding alone can put a sum that cancels so many tolerances off."""
# Rounding swamps a tensor if it can move this share of it by this share of its largest value.
_SWAMPED = 0.05
# Where a kernel rounds to integers, this share of its results may go either way.
_RARE_FLIPS = 0.001
# More may, by one step, where ties are the rule, as in an average of four integers.
_FLIPS_OF_TIES = 0.15


@dataclass(frozen=True)
class Tolerance:
    """What the user asked for. None takes the default."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise InputError(f"--{name} must be a finite number that is not negative")

    def resolve(self, expected: Array, precision: str | None) -> tuple[float, float]:
        dtype = expected.dtype.name
        if not is_float(dtype):
            return 0.0, 0.0 if dtype == "bool" else self.atol or 0.0
        rtol, share = _DEFAULTS[coarsest(dtype, precision or dtype)]
        return (
            rtol if self.rtol is None else self.rtol,
            share * scale_of(expected) if self.atol is None else self.atol,
        )


def scale_of(values: Array) -> float:
    """The largest magnitude, unless that dwarfs the rest: a mask of -1e9 must not hide errors."""
    magnitudes = np.abs(values.astype(np.float64))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if not magnitudes.size:
        return 0.0
    small = float(np.quantile(magnitudes, 0.05, method="lower"))
    return min(float(magnitudes.max()), max(1.0, 100 * small))


def compare(
    sides: tuple[str, str],
    actual: Array,
    expected: Array,
    rtol: float,
    atol: float,
    allowance: Array | None = None,
) -> Comparison:
    """An element also passes if its error is within its `allowance`."""
    if (actual.dtype.name, actual.shape) != (expected.dtype.name, expected.shape):
        found, wanted = (f"{a.dtype.name} {format_shape(a.shape)}" for a in (actual, expected))
        return Comparison(*sides, False, rtol, atol, problem=f"it is {found}, not {wanted}")
    with np.errstate(all="ignore"):
        errors, sizes, strays = _differences(actual.ravel(), expected.ravel())
        beyond_rtol = errors - rtol * sizes
        relative = errors[sizes > 0] / sizes[sizes > 0]
    mismatched = int(np.count_nonzero(beyond_rtol > atol)) + strays
    if allowance is not None:
        beyond = np.abs(_signed_errors(actual, expected)) > allowance
        mismatched = int(np.count_nonzero(beyond & outliers(actual, expected, rtol, atol))) + strays
    adjustable = not strays and (actual.dtype.name != "bool" or not mismatched)
    return Comparison(
        *sides,
        passed=not mismatched,
        rtol=rtol,
        atol=atol,
        compared=errors.size + strays,
        mismatched=mismatched,
        max_abs_error=float(errors.max(initial=0)),
        max_rel_error=float(relative.max(initial=0)),
        atol_needed=float(beyond_rtol.max(initial=0)) if adjustable else None,
        problem=f"{strays} values are NaN or infinite on one side only" if strays else None,
    )


def compare_within_noise(
    sides: tuple[str, str],
    actual: Array,
    expected: Array,
    limits: tuple[float, float],
    noise: ChannelNoise,
) -> Comparison:
    """The rule for a quantized model's outputs."""
    plain = compare(sides, actual, expected, *limits)
    if plain.passed or plain.problem:
        return plain
    rtol, atol = limits
    wide = compare(sides, actual, expected, rtol, atol + LARGEST_MARGIN * noise.largest)
    with np.errstate(all="ignore"):
        errors, sizes, _ = _differences(actual.ravel(), expected.ravel())
    rms = float(np.sqrt(np.square(np.maximum(errors - rtol * sizes - atol, 0)).mean()))
    if wide.passed and rms > RMS_MARGIN * noise.rms:
        problem = f"its RMS error is {rms:.2g}, and rounding explains {RMS_MARGIN * noise.rms:.2g}"
        return replace(wide, passed=False, problem=problem)
    if wide.passed and (drift := _channel_drift(actual, expected, limits, noise)):
        return replace(wide, passed=False, problem=drift)
    return wide


def _channel_drift(
    actual: Array, expected: Array, limits: tuple[float, float], noise: ChannelNoise
) -> str | None:
    """Rounding errors average out over a channel's rows. A wrong bias or scale does not."""
    errors = np.where(outliers(actual, expected, *limits), _signed_errors(actual, expected), 0)
    for axis, means in enumerate(channel_means(errors)):
        rows = errors.size // means.size
        measured = LARGEST_MARGIN * noise.drift[axis] if noise.drift else RMS_MARGIN * noise.rms
        by_chance = max(_MEAN_MARGIN * noise.rms / math.sqrt(rows), 2 * noise.largest / rows)
        allowed = max(measured, by_chance)
        if abs(means[channel := int(np.abs(means).argmax())]) > allowed:
            return (
                f"channel {channel} is off by {means[channel]:.2g} on average, "
                f"and rounding explains {allowed:.2g}"
            )
    return None


def is_swamped(exact: Exact, limits: tuple[float, float]) -> bool:
    """Whether rounding can move so much of a tensor so far that to be within that says little."""
    sizes = np.abs(exact.values.astype(np.float64))
    if is_float(exact.values.dtype.name):
        far = np.maximum(
            limits_of(exact.values, *limits), _SWAMPED * sizes[np.isfinite(sizes)].max(initial=0)
        )
        return bool(np.count_nonzero(exact.allowance > far) > _SWAMPED * sizes.size)
    return bool(np.count_nonzero(exact.allowance >= 1) > _SWAMPED * sizes.size)


def outliers(actual: Array, expected: Array, rtol: float, atol: float) -> Array:
    """Where two arrays of one shape both hold numbers, and break the rule."""
    return np.asarray(np.abs(_signed_errors(actual, expected)) > limits_of(expected, rtol, atol))


def limits_of(expected: Array, rtol: float, atol: float) -> Array:
    """The error that the rule allows in each element."""
    sizes = np.abs(expected.astype(np.float64))
    return np.asarray(atol + rtol * np.where(np.isfinite(sizes), sizes, 0))


def _signed_errors(actual: Array, expected: Array) -> Array:
    """Zero where either is not a finite number."""
    if not is_float(expected.dtype.name):
        distances = _differences(actual.ravel(), expected.ravel())[0].reshape(expected.shape)
        return np.where(actual < expected, -distances, distances)
    with np.errstate(all="ignore"):
        errors = actual.astype(np.float64) - expected.astype(np.float64)
    return np.where(np.isfinite(actual) & np.isfinite(expected), errors, 0)


def excess(actual: Array, expected: Array, rtol: float, atol: float) -> Array:
    """Each error as a multiple of what is allowed. The arrays have one shape and dtype."""
    with np.errstate(all="ignore"):
        errors, sizes, strays = _differences(actual.ravel(), expected.ravel())
        return np.append(np.where(errors > 0, errors / (atol + rtol * sizes), 0), [np.inf] * strays)


def severity(actual: Array, expected: Array, precision: str, may_flip: bool) -> float:
    """A kernel's worst error, as a multiple of the tolerance. `may_flip` if it rounds to steps."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    multiples = excess(actual, expected, *Tolerance().resolve(expected, precision))
    worst, wrong = float(multiples.max(initial=0)), int(np.count_nonzero(multiples > 1))
    if not (may_flip and wrong) or (is_float(expected.dtype.name) and worst == math.inf):
        return worst
    step = np.diff(np.unique(expected).astype(float)).min(initial=math.inf)
    by_one_step = np.abs(actual.astype(float) - expected.astype(float)).max() <= 1.01 * step
    allowed = max(1, (_FLIPS_OF_TIES if by_one_step else _RARE_FLIPS) * expected.size)
    shares = channel_means(np.asarray(actual != expected, float))
    has_wrong_channel = any(share.max() == 1 for share in shares)
    return 0 if wrong <= allowed and (by_one_step or not has_wrong_channel) else worst


def _differences(actual: Array, expected: Array) -> tuple[Array, Array, int]:
    """Errors and expected magnitudes where both are numbers, and how many disagree about that."""
    if not is_float(expected.dtype.name):
        # In 64-bit integers, because a float64 cannot tell large neighbours apart.
        high, low = (pick(actual, expected).astype(np.uint64) for pick in (np.maximum, np.minimum))
        return (high - low).astype(np.float64), np.abs(expected.astype(np.float64)), 0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    comparable = finite | (actual == expected)
    strays = ~comparable & ~(np.isnan(actual) & np.isnan(expected))
    errors, sizes = (
        np.where(finite, np.abs(actual - expected), 0),
        np.where(finite, np.abs(expected), 0),
    )
    return errors[comparable], sizes[comparable], int(np.count_nonzero(strays))
