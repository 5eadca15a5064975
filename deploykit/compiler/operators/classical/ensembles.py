"""TreeEnsemble, TreeEnsembleClassifier and TreeEnsembleRegressor."""

from collections.abc import Sequence
from dataclasses import replace

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.values import Value
from deploykit.compiler.kernels.scores import TRANSFORMS, Scoring
from deploykit.compiler.kernels.trees import walk_forest
from deploykit.compiler.operators.classical.features import feature_rows
from deploykit.compiler.tir import dims
from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import class_labels, numbers
from deploykit.frontend.trees import Forest, comparison_type, read_forest

# In the order of TreeEnsemble's codes.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


def _walked(
    context: Context, node: Node, forest: Forest, how: Scoring, aggregate: str = "SUM"
) -> list[Value]:
    rows = feature_rows(context, node, comparison_type(node[0].dtype))
    last = int(forest.features.max(initial=0))
    if dims.provably(rows.shape[1] <= last):
        raise Unsupported(f"a branch reads feature {last}, and its input has {rows.shape[1]}")
    if not dims.is_static(rows.shape[1]):
        # The device checks that there are enough.
        rows = rows.cut(1, 0, last + 1)
        rows = rows.like(context.emit.assume_shape(rows.value, (rows.shape[0], last + 1)))
    if aggregate == "AVERAGE":
        aggregate, how = "SUM", replace(how, divisor=len(forest.roots))
    return walk_forest(context, rows.value, forest, aggregate, how)


def _base_values(node: Node, *counts: int) -> Array:
    base = numbers(node.attributes, "base_values", "base_values_as_tensor")
    if len(base) not in (0, *counts):
        raise Unsupported(f"its 'base_values' has {len(base)} entries, not {counts[0]}")
    return base


def _regressor(context: Context, node: Node) -> list[Value]:
    forest = read_forest(node.op_type, node.attributes, node[0].dtype)
    count, transform = forest.target_count, node.choice("post_transform", *TRANSFORMS)
    how = Scoring(count, base=_base_values(node, count), transform=transform)
    aggregate = node.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    return _walked(context, node, forest, how, aggregate)


def _coded(node: Node, name: str, choices: Sequence[str], default: int) -> str:
    code = node.attributes.get(name, default)
    if code not in range(len(choices)):
        raise Unsupported(f"its '{name}' is not from 0 to {len(choices) - 1}")
    return str(choices[code])


def _ensemble(context: Context, node: Node) -> list[Value]:
    forest = read_forest(node.op_type, node.attributes, node[0].dtype)
    transform = _coded(node, "post_transform", TRANSFORMS, 0)
    if transform in ("SOFTMAX", "LOGISTIC"):
        raise Unsupported(
            "ONNX and ONNX Runtime disagree on the codes of SOFTMAX and LOGISTIC",
            "Set its post_transform to 0, and add a Softmax or a Sigmoid node.",
        )
    how = Scoring(forest.target_count, transform=transform, dtype=comparison_type(node[0].dtype))
    return _walked(context, node, forest, how, _coded(node, "aggregate_function", _AGGREGATES, 1))


def _classifier(context: Context, node: Node) -> list[Value]:
    forest = read_forest(node.op_type, node.attributes, node[0].dtype)
    count, transform = forest.target_count, node.choice("post_transform", *TRANSFORMS)
    how = Scoring(count, labels=class_labels(node.attributes), transform=transform)
    if count == 2:
        return _two_classes(context, node, forest, how)
    base = _base_values(node, count)
    if len(base) or len(_always_scored(forest)) == count:
        return _walked(context, node, forest, replace(how, base=base))
    # A class that none of a row's leaves names cannot be its label, so those leaves are counted.
    counting = [(*leaf, *((count + k, 1.0) for k, _ in leaf)) for leaf in forest.leaves]
    forest = replace(forest, leaves=counting, target_count=2 * count)
    return _walked(context, node, forest, replace(how, has_counts=True))


def _two_classes(context: Context, node: Node, forest: Forest, how: Scoring) -> list[Value]:
    """Exporters give weights to the first class only, and mean the score of the second.

    That is a probability if no weight is negative, and otherwise a margin.
    """
    base = _base_values(node, 1, 2)
    entries = {entry for leaf in forest.leaves for entry in leaf}
    scored = {target for target, _ in entries}
    is_probability = len(scored) == 1 and all(weight >= 0 for _, weight in entries)
    how = replace(how, threshold=0.5 if is_probability else 0)
    if 1 not in scored and len(base) < 2:
        if how.transform == "PROBIT":
            raise Unsupported("PROBIT is not defined for one score and two classes")
        if how.transform != "LOGISTIC":
            how = replace(how, complement=int(is_probability), transform="NONE")
        how = replace(how, count=1, base=base, complement=how.complement or 0)
        return _walked(context, node, replace(forest, target_count=1), how)
    # With both scores, ONNX Runtime gives a label of 0 or 1, and mixes up the base values.
    has_other_labels = 0 in scored and class_labels(node.attributes).tolist() != [0, 1]
    if len(base) or has_other_labels or 1 not in _always_scored(forest):
        raise Unsupported(
            "ONNX and ONNX Runtime disagree on two classes with such weights, labels or bases",
            "Give weights to the first class only, and one base value, as skl2onnx does.",
        )
    return _walked(context, node, forest, how)


def _always_scored(forest: Forest) -> set[int]:
    """Targets that get a weight for any row, since some tree names them in every leaf."""
    of_leaves = [frozenset(target for target, _ in leaf) for leaf in forest.leaves]
    of_branches: list[frozenset[int]] = []

    def below(link: int) -> frozenset[int]:
        return of_leaves[~link] if link < 0 else of_branches[link]

    for left, right in forest.children.tolist():
        of_branches.append(below(left) & below(right))
    return set().union(*map(below, forest.roots.tolist()))


FLOAT32_CONVERTERS: dict[str, Converter] = {
    "TreeEnsemble": _ensemble,
    "TreeEnsembleClassifier": _classifier,
    "TreeEnsembleRegressor": _regressor,
}
