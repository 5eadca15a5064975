"""Works out what a step should give, and how far rounding may take it from that.

ONNX Runtime gives the value. The allowance is how far that moves when the step's inputs move by
their own allowance and a few units in the last place, so it is tight where the step is well
conditioned. The float64 value is right too.
"""

import functools
from contextlib import suppress
from enum import Enum

import ml_dtypes
import numpy as np

from deploykit.data.tensors import is_float, is_half
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.onnx_runtimes import ONNX_REFERENCE, ONNX_RUNTIME, Reference
from differential.graph import Graph, Tensor

_ULPS = 8
# With SAME_LOWER it drops a window, and it rounds the constants of a float64 LRN to float32.
_REFERENCE_IS_OFF = ("LRN", "MaxPool")


class Kind(Enum):
    MOVES = "It copies elements, so their allowances go with them."
    JUMPS = "Its result is exact, and may jump at the least change of an input."
    ROUNDS = "Each element is a smooth function of a few others."
    SUMS = "It adds up many terms in some order, so it must not overflow on the way."
    STEPS = "It rounds a sum to whole steps, and may be off by one."


class Rejected(Exception):
    """The step is not valid ONNX, or nothing can say what it gives."""


def answer(step, opset, kind, settings, disputed=False, slack=0):
    """Fills in the step's outputs.

    `settings` are the inputs that act as attributes. Where the step is `disputed`, ONNX Runtime is
    known to depart from onnx.reference, and either will do. `slack` is an absolute error that ONNX
    Runtime is known to make.
    """
    names = [tensor.name for tensor in step.outputs]
    arrays = {tensor.name: tensor.array for tensor in step.inputs}
    halves = {a.dtype for a in arrays.values() if is_half(a.dtype.name)}
    # Operators on 16-bit floats are held to float32 arithmetic with one rounding at the end.
    widens = len(halves) == 1 and kind in (Kind.ROUNDS, Kind.SUMS)
    if widens:
        arrays = {n: a.astype(np.float32) if a.dtype in halves else a for n, a in arrays.items()}
    model = _model_of(step, opset, arrays)
    try:
        reference = Reference(model, names, threads=1)
        results = reference.run(arrays)
    except ReferenceFailure as failure:
        raise Rejected(failure) from failure
    if reference.name != ONNX_RUNTIME and not _reference_is_trusted(step, opset):
        raise Rejected("only onnx.reference can run it")
    trials = _shaken_results(reference, step, arrays, kind, settings)
    for tensor in step.outputs:
        result = results[tensor.name]
        dtype = next(iter(halves)) if widens and result.dtype == np.float32 else result.dtype
        tensor.array = result.astype(dtype)
        tensor.noise = _noise(result, dtype, [trial[tensor.name] for trial in trials], kind)
        if slack and tensor.noise is not None:
            tensor.noise = tensor.noise + slack
    if kind in (Kind.ROUNDS, Kind.SUMS):
        with suppress(ReferenceFailure):
            _admit(Float64Reference(model, names), results, step, arrays, kind, settings)
    if disputed:
        with suppress(ReferenceFailure):
            _admit(Reference(model, names, ONNX_REFERENCE), results, step, arrays, kind, settings)


def _model_of(step, opset, arrays):
    given = [Tensor(name, array) for name, array in arrays.items()]
    alone = type(step)(step.nodes, given, step.outputs)
    return Graph(opset, [alone], step.outputs, frozenset(), {}).model()


def _reference_is_trusted(step, opset):
    """It ignores the rules of older operator sets."""
    if any(node.op_type in _REFERENCE_IS_OFF for node in step.nodes):
        return False
    return opset >= 18 and not any(node.domain for node in step.nodes)


def _shaken_results(reference, step, arrays, kind, settings):
    is_exact = kind in (Kind.MOVES, Kind.JUMPS, Kind.STEPS)
    if is_exact and all(tensor.noise is None for tensor in step.inputs):
        return []
    random, trials = np.random.default_rng(0), []
    by_chance = functools.partial(random.choice, [-1, 1])
    # Each direction once for all, which no sum of like signs cancels. Then neighbours against each
    # other, which chance may miss in a small group.
    for pattern in (np.ones, lambda shape: -np.ones(shape), by_chance, by_chance, _checkered):
        shaken = dict(arrays)
        for tensor in step.inputs:
            array = arrays[tensor.name]
            if tensor in settings or not is_float(tensor.dtype):
                continue
            wide = array.astype(np.float64)
            reach = 0 if tensor.noise is None else tensor.noise
            if not is_exact:
                reach = reach + _ULPS * float(ml_dtypes.finfo(array.dtype).eps) * np.abs(wide)
            sides = pattern(array.shape)
            moved = np.where(np.isfinite(wide) & (reach > 0), wide + sides * reach, wide)
            shaken[tensor.name] = np.asarray(moved.astype(array.dtype))
        try:
            trials.append(reference.run(shaken))
        except ReferenceFailure as failure:
            raise Rejected(failure) from failure
    return trials


def _checkered(shape):
    return 1 - 2 * (np.indices(shape).sum(0) % 2)


def _noise(result, dtype, trials, kind):
    if kind is Kind.STEPS and not is_float(result.dtype.name):
        return np.ones(result.shape)
    if not trials or not is_float(result.dtype.name):
        return None
    noise = np.max([distance(trial, result) for trial in trials], axis=0)
    if kind is Kind.MOVES:
        return noise
    limits, size = (
        ml_dtypes.finfo(dtype),
        np.nan_to_num(np.abs(result.astype(np.float64)), posinf=0),
    )
    working = float(ml_dtypes.finfo(result.dtype).eps)
    noise = 2 * noise + (_ULPS * working + float(limits.eps)) * size
    if kind is Kind.SUMS:
        noise = noise + _ULPS * working * size.max(initial=0)
    # Some CPUs make zero of a denormal float32, and so does the vector exp of what is near one.
    least = float(limits.smallest_subnormal) if dtype == np.float16 else 4 * float(limits.tiny)
    return noise + least


def _admit(second, first_results, step, arrays, kind, settings):
    """Adds a second right answer, where that is not within the first's allowance.

    It has an allowance of its own, since the first answer may be flat where this one is not.
    """
    results, trials = second.run(arrays), None
    for tensor in step.outputs:
        name, dtype = tensor.name, tensor.array.dtype
        other = results[name].astype(dtype)
        if other.shape != tensor.shape or not _is_beyond(other, tensor.array, tensor.noise).any():
            continue
        trials = trials or _shaken_results(second, step, arrays, kind, settings)
        working = first_results[name].dtype
        shaken = [trial[name].astype(working) for trial in trials]
        noise = _noise(results[name].astype(working), dtype, shaken, kind)
        tensor.alternatives.append((other, noise))


def distance(first, second):
    """0 between equal values, NaN included, and infinite between a number and what is none."""
    if not is_float(first.dtype.name):
        high, low = (pick(first, second).astype(np.uint64) for pick in (np.maximum, np.minimum))
        return (high - low).astype(np.float64)
    first, second = first.astype(np.float64), second.astype(np.float64)
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(same, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def _is_beyond(actual, expected, noise):
    return np.asarray(distance(actual, expected) > (0 if noise is None else noise))


def difference(tensor, actual):
    """What is wrong with `actual`, or None."""
    if (actual.dtype, actual.shape) != (tensor.array.dtype, tensor.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {tensor.dtype}{list(tensor.shape)}"
    answers = [(tensor.array, tensor.noise), *tensor.alternatives]
    wrong = np.all([_is_beyond(actual, *each) for each in answers], axis=0)
    if not wrong.any():
        return None
    place = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"at {list(place)} is {actual[place]}, not {tensor.array[place]} "
        f"({wrong.sum()} of {wrong.size} differ)"
    )
