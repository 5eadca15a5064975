"""LinearClassifier and LinearRegressor."""

import numpy as np

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.kernels.scores import TRANSFORMS, Scoring, scored
from deploykit.compiler.operators.classical.features import feature_rows
from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import class_labels, matrix, numbers, sized


def affine(context: Context, node: Node, weights: Array, intercepts: Array) -> Tensor:
    """`weights` has a row for each score."""
    rows = feature_rows(context, node, "float32", weights.shape[1])
    return rows @ Constant(weights.T.astype(np.float32)) + Constant(intercepts.astype(np.float32))


def _raw_scores(context: Context, node: Node, count: int) -> Value:
    weights = matrix(node.attributes, "coefficients", count)
    intercepts = np.zeros(count)
    if node.attributes.get("intercepts"):
        intercepts = sized(node.attributes, count, "intercepts")
    return affine(context, node, weights, intercepts).value


def _regressor(context: Context, node: Node) -> list[Value]:
    count = node.attributes.get("targets", 1)
    how = Scoring(count, transform=node.choice("post_transform", *TRANSFORMS))
    return scored(context, _raw_scores(context, node, count), how)


def _classifier(context: Context, node: Node) -> list[Value]:
    labels, transform = class_labels(node.attributes), node.choice("post_transform", *TRANSFORMS)
    count = len(numbers(node.attributes, "intercepts")) or len(labels)
    if count == len(labels) > 1:
        how = Scoring(count, labels=labels, transform=transform)
    elif count == len(labels):
        how = Scoring(1, labels=np.arange(2), threshold=0, transform=transform)
    elif (count, len(labels)) != (1, 2):
        raise Unsupported(f"it has {count} scores for {len(labels)} classes")
    elif transform == "NONE":
        how = Scoring(1, labels=labels, threshold=0, complement=1)
    else:
        raise Unsupported(f"{transform} is not defined for one score and two classes")
    return scored(context, _raw_scores(context, node, count), how)


FLOAT32_CONVERTERS: dict[str, Converter] = {
    "LinearClassifier": _classifier,
    "LinearRegressor": _regressor,
}
