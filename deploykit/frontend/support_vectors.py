"""Reads SVMClassifier and SVMRegressor into one form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import Attributes, class_labels, matrix, numbers, sized

MACHINES = ("SVMClassifier", "SVMRegressor")
MAX_CLASSES = 1024
_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")


@dataclass(frozen=True)
class Machine:
    kernel: str
    gamma: float
    coef0: float
    degree: float
    vectors: Array
    """[vector, feature], class after class."""
    counts: Sequence[int]
    """Of each class's vectors."""
    coefficients: Array
    """[k, vector]. With each row, the similarities of each class's vectors make one sum."""
    terms: Sequence[Array]
    """Each holds, for every decision, a sum that it adds: its place in a flat [class, k]."""
    intercepts: Array
    is_by_pair: bool = False
    """Whether each decision is between two classes, in the order of `pairs_of`."""

    def without_signs(self) -> "Machine":
        return replace(self, coefficients=np.abs(self.coefficients))

    def combined(self, similarities: Array) -> Array:
        """From [row, vector] to [row, decision] in float64, without the intercepts."""
        ends = np.cumsum(self.counts)[:-1]
        factors = np.split(self.coefficients.astype(np.float64), ends, axis=1)
        parts = zip(np.split(similarities, ends, axis=1), factors, strict=True)
        sums = np.hstack([values @ rows.T for values, rows in parts])
        return np.asarray(sum(sums[:, places] for places in self.terms))


def pairs_of(class_count: int) -> tuple[Array, ...]:
    """The first and the second class of each pair."""
    return np.triu_indices(class_count, 1)


def read_machine(op_type: str, attributes: Attributes) -> Machine:
    """Raises Unsupported unless its lists suit each other."""
    is_classifier = op_type == "SVMClassifier"
    class_count = len(class_labels(attributes)) if is_classifier else 1
    if is_classifier and not 2 <= class_count <= MAX_CLASSES:
        raise Unsupported(f"it has {class_count:,} classes, and may have 2 to {MAX_CLASSES:,}")
    counts = numbers(attributes, "vectors_per_class", "n_supports", dtype="int64").tolist()
    if not any(counts):
        return _hyperplanes(attributes, class_count)
    if len(counts) != class_count or min(counts) < 0:
        raise Unsupported(f"it must say how many vectors each of its {class_count} classes has")
    kernel = attributes.get("kernel_type", "LINEAR")
    if kernel not in _KERNELS:
        raise Unsupported(f"its 'kernel_type' is not one of {', '.join(_KERNELS)}")
    parameters = [0.0] * 3
    if attributes.get("kernel_params"):
        parameters = sized(attributes, 3, "kernel_params").tolist()
    terms, row_count = [np.zeros(1, np.int64)], 1
    if is_classifier:
        # A class's vectors have a row of coefficients for each other class.
        (first, second), row_count = pairs_of(class_count), class_count - 1
        terms = [first * row_count + second - 1, second * row_count + first]
    coefficients = sized(attributes, row_count * sum(counts), "coefficients", dtype="float32")
    gamma, coef0, degree = parameters
    return Machine(
        kernel,
        gamma,
        coef0,
        degree,
        vectors=matrix(attributes, "support_vectors", sum(counts)),
        counts=counts,
        coefficients=coefficients.reshape(row_count, -1),
        terms=terms,
        intercepts=sized(attributes, len(terms[0]), "rho", dtype="float32"),
        is_by_pair=is_classifier,
    )


def _hyperplanes(attributes: Attributes, count: int) -> Machine:
    """With no vectors, the coefficients are a hyperplane for each class, as in liblinear."""
    rho = numbers(attributes, "rho", dtype="float32")
    if not len(rho):
        raise Unsupported("it has no 'rho'")
    return Machine(
        "LINEAR",
        gamma=0,
        coef0=0,
        degree=0,
        vectors=matrix(attributes, "coefficients", count),
        counts=[1] * count,
        coefficients=np.ones((1, count), np.float32),
        terms=[np.arange(count)],
        intercepts=np.full(count, rho[0]),
    )
