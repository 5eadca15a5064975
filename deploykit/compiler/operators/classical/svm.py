"""SVMClassifier and SVMRegressor, which hold libsvm's models."""

import numpy as np

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.kernels import svm
from deploykit.compiler.kernels.scores import TRANSFORMS, Scoring, scored
from deploykit.compiler.operators.classical.features import feature_rows
from deploykit.compiler.operators.classical.linear import affine
from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import class_labels, sized
from deploykit.frontend.support_vectors import Machine, pairs_of, read_machine

_LEAST_PROBABILITY = 1e-7


def _decisions(context: Context, node: Node, machine: Machine) -> Tensor:
    """[row, decision]"""
    if machine.kernel == "LINEAR":
        # The vectors add up to one hyperplane for each decision, which also cancels less.
        return affine(context, node, machine.combined(machine.vectors.T).T, machine.intercepts)
    rows = feature_rows(context, node, "float32", machine.vectors.shape[1])
    if machine.kernel == "RBF":
        distances = rows.like(svm.squared_distances(context, rows.value, machine.vectors))
        similarities = (distances * -machine.gamma).apply("Exp")
    else:
        products = rows @ Constant(machine.vectors.T.copy()) * machine.gamma + machine.coef0
        is_polynomial = machine.kernel == "POLY"
        similarities = (
            products.apply("Pow", machine.degree) if is_polynomial else products.apply("Tanh")
        )
    sums = rows.like(
        svm.sums_by_class(context, similarities.value, machine.coefficients, machine.counts)
    )
    flat = sums.reshape(rows.shape[0], sums.shape[1] * sums.shape[2])
    first, *others = (flat.take(rows.like(Constant(places)), 1) for places in machine.terms)
    return (sum(others, first) + Constant(machine.intercepts.astype(np.float64))).astype("float32")


def _regressor(context: Context, node: Node) -> Value:
    raw = _decisions(context, node, read_machine(node.op_type, node.attributes))
    if node.attributes.get("one_class"):
        return raw.like(-1).replaced(raw > 0, 1).value
    return raw.value


def _classifier(context: Context, node: Node) -> list[Value]:
    labels, transform = class_labels(node.attributes), node.choice("post_transform", *TRANSFORMS)
    machine = read_machine(node.op_type, node.attributes)
    decisions = _decisions(context, node, machine)
    if not machine.is_by_pair:
        if len(labels) == 2:
            raise Unsupported("ONNX does not define the label of two classes with no vectors")
        how = Scoring(len(labels), labels=labels, transform=transform)
        return scored(context, decisions.value, how)

    pairs, is_first = _pairs_by_class(decisions, len(labels))
    wins = (decisions > 0).take(pairs, 1).equals(is_first)
    votes = wins.astype("float32").reduce("Sum", [2], keep=False)
    label, _ = scored(context, votes.value, Scoring(len(labels), labels=labels))
    raw = decisions
    if node.attributes.get("prob_a"):
        raw = _probabilities(node, decisions, len(labels))
    if raw.shape[1] > 1:
        how = Scoring(raw.shape[1], transform=transform)
    elif transform == "NONE":
        how = Scoring(1, complement=0)
    else:
        raise Unsupported(f"{transform} is not defined for one score and two classes")
    return [label, *scored(context, raw.value, how)]


def _pairs_by_class(like: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[class, other class]: the number of their pair, and whether the class is its first."""
    others = ~np.eye(count, dtype=bool)
    numbers = _pair_numbers(count)[others].reshape(count, -1)
    is_first = np.triu(others)[others].reshape(count, -1)
    return like.like(Constant(numbers)), like.like(Constant(is_first))


def _pair_numbers(count: int) -> Array:
    first, second = pairs_of(count)
    numbers = np.zeros((count, count), np.int64)
    numbers[first, second] = numbers[second, first] = np.arange(len(first))
    return numbers


def _probabilities(node: Node, decisions: Tensor, count: int) -> Tensor:
    """Platt's sigmoid for each pair, and then the distribution that suits them all best."""
    slopes, offsets = (
        Constant(sized(node.attributes, decisions.shape[1], name, dtype="float32"))
        for name in ("prob_a", "prob_b")
    )
    of_first = (-(decisions * slopes + offsets)).apply("Sigmoid")
    of_first = of_first.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    is_diagonal = decisions.like(Constant(np.eye(count, dtype=bool)))
    is_below = decisions.like(Constant(np.tri(count, k=-1, dtype=bool)))
    spread = of_first.take(decisions.like(Constant(_pair_numbers(count))), 1)
    # [row, i, j]: the probability that i beats j.
    beats = spread.replaced(is_below, 1 - spread).replaced(is_diagonal, 0)
    loses = beats.transpose(0, 2, 1)
    matrices = (-(beats * loses)).replaced(is_diagonal, (loses * loses).reduce("Sum", [2]))
    return decisions.like(svm.coupled_probabilities(decisions.context, matrices.value))


FLOAT32_CONVERTERS: dict[str, Converter] = {
    "SVMClassifier": _classifier,
    "SVMRegressor": _regressor,
}
