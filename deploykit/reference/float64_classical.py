"""SVMs and linear models in float64. ONNX Runtime computes them in float32, whatever it is given.

On features that were never scaled, their sums cancel, and its result may have few right digits.
"""

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.ml_attributes import Attributes, numbers
from deploykit.frontend.support_vectors import MACHINES, Machine, read_machine

_LINEAR = ("LinearClassifier", "LinearRegressor")
OPERATORS = (*MACHINES, *_LINEAR)


def exact_scores(op_type: str, attributes: Attributes, rows: Array) -> tuple[Array, Array] | None:
    """The scores, and for each the size of the terms that it sums. None if they are transformed."""
    is_transformed = attributes.get("post_transform", "NONE") != "NONE"
    if is_transformed or attributes.get("prob_a") or attributes.get("one_class"):
        return None
    rows = np.atleast_2d(rows).astype(np.float64)
    if op_type in _LINEAR:
        weights = numbers(attributes, "coefficients", dtype="float64").reshape(-1, rows.shape[1])
        intercepts = np.resize(numbers(attributes, "intercepts"), len(weights))
        return rows @ weights.T + intercepts, np.abs(rows) @ np.abs(weights.T) + np.abs(intercepts)
    machine = read_machine(op_type, attributes)
    similarities, sizes = _similarities(machine, rows)
    scores = machine.combined(similarities) + machine.intercepts
    sizes = machine.without_signs().combined(sizes) + np.abs(machine.intercepts)
    if machine.is_by_pair and scores.shape[1] == 1:
        return np.hstack([-scores, scores]), np.hstack([sizes, sizes])
    return scores, sizes


def _similarities(machine: Machine, rows: Array) -> tuple[Array, Array]:
    """[row, vector], and what the rounding of each is in proportion to."""
    vectors = machine.vectors.astype(np.float64)
    if machine.kernel == "RBF":
        powers = machine.gamma * np.array([np.square(vectors - row).sum(1) for row in rows])
        return np.exp(-powers), np.exp(-powers) * (1 + np.abs(powers))
    products, sizes = rows @ vectors.T, np.abs(rows) @ np.abs(vectors.T)
    if machine.kernel == "LINEAR":
        return products, sizes
    products = machine.gamma * products + machine.coef0
    sizes = abs(machine.gamma) * sizes + abs(machine.coef0)
    if machine.kernel == "POLY":
        return products**machine.degree, sizes**machine.degree * max(1, machine.degree)
    result = np.tanh(products)
    return result, np.abs(result) + (1 - result**2) * sizes
