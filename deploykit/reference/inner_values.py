"""Takes the values inside a model from a run of the reference."""

import math
from collections.abc import Collection

import numpy as np

from deploykit.data.tensors import Array, Tensors
from deploykit.reference.interpreter import Compute, Interpreter, Operands, Step

_SAMPLE_SIZE = 1024


def sample(array: Array) -> Array:
    """The same few elements of any array of this size, spread evenly over every axis."""
    if array.size <= _SAMPLE_SIZE:
        return array.ravel()
    stride = round(array.size * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, array.size) != 1:
        stride += 1
    return array.ravel()[np.arange(_SAMPLE_SIZE, dtype=np.int64) * stride % array.size]


def run_watching(
    interpreter: Interpreter,
    inputs: Tensors,
    names: Collection[str],
    whole: bool,
    compute: Compute | None = None,
    forced: Tensors | None = None,
) -> tuple[Tensors, Tensors]:
    """The outputs, and the named values, whole or as samples.

    Later nodes read a `forced` value in place of the one computed, so that no error accumulates.
    """
    found: dict[str, Array] = {}

    def observe(step: Step, operands: Operands, results: list[Array]) -> None:
        for position, name in enumerate(step.outputs):
            if name in names:
                found[name] = results[position] if whole else sample(results[position])
                if forced and name in forced:
                    results[position] = forced[name]

    return interpreter.run(inputs, compute, observe), found
