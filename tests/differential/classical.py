"""Recipes for ai.onnx.ml."""

import itertools

import numpy as np
import onnx

from differential.graph import ML
from differential.oracle import Kind, Rejected
from differential.recipes import has_nan, is_finite, recipe

NUMBERS = ["float32", "float32", "float64", "int32", "int64"]
MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
# ONNX Runtime's logistic function is only so exact.
SLACK = 3e-7


def floats(g, *shape, scale=1.0):
    return (g.random.standard_normal(shape) * scale).ravel().tolist()


def labels(g, count):
    return g.pick(list(range(count)), g.random.permutation(50)[:count].tolist())


def tame_rows(g, types=NUMBERS):
    rows = g.random.standard_normal((g.size(), g.size())) * 2
    return g.given(rows.astype(g.pick(*types)))


def random_trees(g, x, modes):
    """A node is None, for a leaf, or (mode, feature, values, whether NaN is true, true, false)."""
    # Values that the input holds, so that some rows lie on a threshold.
    pool = [*x.array.ravel()[:40].astype(np.float32).tolist(), 0.0, -0.0, np.inf, -np.inf]
    pool = [value for value in pool if not np.isnan(value)]
    modes = g.pick(modes, [g.pick(*modes)])

    def tree(depth):
        if not depth:
            return None
        children = (tree(g.pick(0, depth - 1, depth - 1)) for _ in range(2))
        values = [g.pick(*pool) for _ in range(g.integer(1, 5))]
        return g.pick(*modes), g.integer(0, x.shape[-1] - 1), values, g.flag(), *children

    return [tree(g.integer(1, 5)) for _ in range(g.pick(1, 3, 8, 19))]


def tree_input(g, op, types):
    x = g.data(op, [2], types)
    if not x.array.size:
        raise Rejected
    return x


def weight(g, is_signed=True):
    """Sums of these are exact."""
    return g.integer(-8 * is_signed, 8) / 8


def by_id(g, trees, prefix, targets_of_leaf, is_signed=True):
    nodes, entries = [], []
    for number, root in enumerate(trees):
        ids = itertools.count()
        pending = [(next(ids), root)]
        while pending:
            own, node = pending.pop(0)
            if node is None:
                nodes.append((number, own, "LEAF", 0, 0.0, 0, 0, 0))
                entries += [(number, own, k, weight(g, is_signed)) for k in targets_of_leaf()]
                continue
            mode, feature, values, nan_is_true, *children = node
            links = next(ids), next(ids)
            nodes.append((number, own, mode, feature, values[0], nan_is_true, *links))
            pending += zip(links, children, strict=True)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "falsenodeids")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*entries, strict=True))
    return dict(zip(names, map(list, columns), strict=True))


def some_targets(g, count):
    width = g.pick(1, count, g.integer(1, count))
    return lambda: g.random.permutation(count)[:width].tolist()


def add_trees(g, op, x, transform, **options):
    """Unless something rounds, the result must be exact, on a threshold too."""
    if transform != "NONE" or options.get("aggregate_function") in ("AVERAGE", 0):
        g.kind, options["slack"] = Kind.ROUNDS, SLACK
        g.settings.add(x)
    code = TRANSFORMS.index(transform) if op == "TreeEnsemble" else transform
    g.add(op, x, domain=ML, post_transform=code, **options)


@recipe(Kind.JUMPS, "TreeEnsembleRegressor")
def tree_regressor(g, op):
    x, count = tree_input(g, op, ["float32", "float64"]), g.pick(1, 1, 2, 7)
    base = g.pick(None, [weight(g) for _ in range(count)])
    transform, targets = g.pick("NONE", "NONE", *TRANSFORMS), some_targets(g, count)
    # ONNX Runtime leaves out the base value of a target that no leaf names, and onnx.reference,
    # which adds it, has no transforms, and leaves such a target's MIN or MAX at the largest float.
    aggregate = g.pick(None, "SUM", "AVERAGE", "MIN", "MAX")
    if base and (transform != "NONE" or aggregate in ("MIN", "MAX")):
        targets = list(range(count)).copy
    options = by_id(g, random_trees(g, x, MODES[:-1]), "target", targets)
    options |= {"base_values": base, "disputed": bool(base)}
    add_trees(g, op, x, transform, n_targets=count, aggregate_function=aggregate, **options)


@recipe(Kind.JUMPS, "TreeEnsembleClassifier")
def tree_classifier(g, op):
    x, count = tree_input(g, op, NUMBERS), g.pick(2, 2, 3, 7)
    classes, targets = labels(g, count), some_targets(g, count)
    base = g.pick(None, [weight(g) for _ in range(count if count > 2 else 1)])
    if count == 2:
        scored = g.pick([0], [0], [1], [0, 1])
        targets = scored.copy
        if scored != [0]:
            classes, base = [0, 1], None
    options = by_id(g, random_trees(g, x, MODES[:-1]), "class", targets, g.chance())
    options |= {"classlabels_int64s": classes, "base_values": base, "outputs": 2}
    add_trees(g, op, x, g.pick("NONE", *TRANSFORMS), **options)


@recipe(Kind.JUMPS, "TreeEnsemble")
def tree_ensemble(g, op):
    x, count = tree_input(g, op, ["float32", "float64"]), g.pick(1, 2, 5)
    nodes, leaves = [], []

    def add(node):
        if node is None:
            leaves.append((g.integer(0, count - 1), weight(g)))
            return len(leaves) - 1, 1
        number = len(nodes)
        nodes.append(None)
        nodes[number] = (*node[:4], *add(node[4]), *add(node[5]))
        return number, 0

    roots = [add(tree)[0] for tree in random_trees(g, x, MODES)]
    modes, features, values, *others = map(list, zip(*nodes, strict=True))
    names = "missing_value_tracks_true truenodeids trueleafs falsenodeids falseleafs"
    options = {f"nodes_{name}": given for name, given in zip(names.split(), others, strict=True)}
    sets = [[*v, np.nan] for mode, v in zip(modes, values, strict=True) if mode == MODES[-1]]

    def tensor(entries, dtype=x.dtype):
        return onnx.numpy_helper.from_array(np.array(entries, dtype))

    options |= {
        "nodes_modes": tensor([MODES.index(mode) for mode in modes], "uint8"),
        "nodes_featureids": features,
        "nodes_splits": tensor([v[0] for v in values]),
        "membership_values": tensor(np.concatenate(sets)) if sets else None,
        "leaf_targetids": [target for target, _ in leaves],
        "leaf_weights": tensor([value for _, value in leaves]),
        "aggregate_function": g.integer(0, 3),
    }
    transform = g.pick("NONE", "NONE", "SOFTMAX_ZERO") if x.dtype == "float32" else "NONE"
    add_trees(g, op, x, transform, tree_roots=roots, n_targets=count, **options)


@recipe(Kind.SUMS, "LinearClassifier LinearRegressor")
def linear(g, op):
    x, count = tame_rows(g, NUMBERS if op == "LinearClassifier" else ["float32"]), g.pick(1, 2, 5)
    options = {
        "coefficients": floats(g, count, x.shape[1], scale=0.2),
        "intercepts": floats(g, count),
        "post_transform": g.pick(*TRANSFORMS),
    }
    if op == "LinearRegressor":
        options["targets"] = count
    else:
        options |= {"classlabels_ints": labels(g, max(2, count)), "outputs": 2}
        if count == 1:
            options["post_transform"] = "NONE"
    g.add(op, x, domain=ML, slack=1e-5, **options)


@recipe(Kind.SUMS, "SVMClassifier SVMRegressor")
def svm(g, op):
    is_classifier = op == "SVMClassifier"
    x = tame_rows(g, NUMBERS if is_classifier else ["float32"])
    counts = g.integers(g.pick(2, 3, 5) if is_classifier else 1, 1, 6)
    decisions = max(1, len(counts) * (len(counts) - 1) // 2)
    options = {
        "kernel_type": g.pick("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.3 / x.shape[1], g.pick(0.0, 0.5), g.pick(2.0, 3.0, 4.0)],
        "support_vectors": floats(g, sum(counts), x.shape[1]),
        "coefficients": floats(g, max(1, len(counts) - 1), sum(counts), scale=0.3),
        "rho": floats(g, decisions),
    }
    if not is_classifier:
        options |= {"n_supports": counts[0], "one_class": g.pick(0, 0, 1)}
    else:
        options |= {"vectors_per_class": counts, "classlabels_ints": labels(g, len(counts))}
        options |= {"outputs": 2, "post_transform": g.pick(*TRANSFORMS) if counts[2:] else "NONE"}
        if g.chance():
            options |= {"prob_a": floats(g, decisions), "prob_b": floats(g, decisions)}
    g.add(op, x, domain=ML, slack=1e-5, **options)


@recipe(Kind.ROUNDS, "Scaler")
def scaler(g, op):
    x = g.data(op, [1, 2], NUMBERS)
    if not x.array.size:
        raise Rejected
    count = g.pick(1, x.shape[-1])
    g.add(op, x, domain=ML, offset=floats(g, count), scale=floats(g, count))


@recipe(Kind.SUMS, "Normalizer")
def normalizer(g, op):
    x = g.data(op, [1, 2], NUMBERS)
    if not is_finite(x):
        raise Rejected("ONNX Runtime's largest skips NaN")
    g.add(op, x, domain=ML, norm=g.pick("MAX", "L1", "L2"))


@recipe(Kind.JUMPS, "Imputer")
def imputer(g, op):
    x = tree_input(g, op, ["float32", "int64"])
    count, present = g.pick(1, x.shape[1]), x.array.flat[0].item()
    if x.dtype == "int64":
        options = {
            "imputed_value_int64s": g.integers(count, -9, 9),
            "replaced_value_int64": present,
        }
    else:
        options = {"imputed_value_floats": floats(g, count)}
        options["replaced_value_float"] = g.pick(np.nan, present)
    g.add(op, x, domain=ML, **options)


@recipe(Kind.JUMPS, "Binarizer")
def binarizer(g, op):
    x = g.data(op, range(1, 4), ["float32"])
    if has_nan(x):
        raise Rejected("ONNX Runtime stops at it")
    g.add(op, x, domain=ML, threshold=g.pick(None, 0.5, -1.0))


@recipe(Kind.MOVES, "ArrayFeatureExtractor")
def array_feature_extractor(g, op):
    x = g.data(op, range(1, 4), NUMBERS)
    if not x.array.size:
        raise Rejected
    indices = g.random.integers(0, x.shape[-1], g.pick((), (3,), (2, 2)))
    g.add(op, x, g.given(indices), domain=ML)


@recipe(Kind.JUMPS, "FeatureVectorizer")
def feature_vectorizer(g, op):
    x = tree_input(g, op, NUMBERS)
    parts = [x, *(g.fresh((x.shape[0], g.size()), x.dtype) for _ in range(g.integer(0, 2)))]
    widths = [g.pick(part.shape[1], g.size()) for part in parts]
    g.add(op, *parts, domain=ML, inputdimensions=widths)


@recipe(Kind.JUMPS, "OneHotEncoder")
def one_hot_encoder(g, op):
    values = g.random.integers(-4, 5, g.shape(g.integer(1, 2))) * g.pick(1, 1.5)
    x = g.given(values.astype(g.pick("float32", "float64", "int64")))
    categories = (g.random.permutation(13) - 6)[: g.pick(1, 4, 13)].tolist()
    g.add(op, x, domain=ML, cats_int64s=categories, zeros=int(len(categories) < 13))


@recipe(Kind.JUMPS, "LabelEncoder")
def label_encoder(g, op):
    x = g.data(op, range(1, 4), ["float32", "int64"])
    keys = g.random.permutation(np.unique(np.append(x.array, np.zeros(1, x.dtype))))[: g.size()]
    options = {"keys_int64s" if x.dtype == "int64" else "keys_floats": keys.tolist()}
    if g.chance():
        options |= {"values_int64s": g.integers(len(keys), -9, 9), "default_int64": g.pick(None, 7)}
    else:
        options |= {"values_floats": floats(g, len(keys)), "default_float": g.pick(None, 0.5)}
    g.add(op, x, domain=ML, **options)


@recipe(Kind.JUMPS, "TfIdfVectorizer")
def tf_idf(g, op):
    x = g.given(g.random.integers(0, 3, g.shape(g.integer(1, 2))).astype(g.pick("int32", "int64")))
    pool, starts, count = [], [], 0
    for length in (1, 2, 3):
        grams = g.random.permutation(list(itertools.product(range(3), repeat=length)))
        grams = grams[: g.integer(length == 3, 9)]
        starts.append(len(pool))
        pool, count = pool + grams.ravel().tolist(), count + len(grams)
    shortest = g.integer(1, 3)
    options = {"min_gram_length": shortest, "max_gram_length": g.integer(shortest, 3)}
    options |= {"ngram_indexes": g.random.permutation(count).tolist(), "ngram_counts": starts}
    options |= {"mode": g.pick("TF", "IDF", "TFIDF"), "max_skip_count": g.integer(0, 3)}
    weights = g.pick(None, [weight(g) for _ in range(count)])
    g.add(op, x, pool_int64s=pool, weights=weights, **options)
