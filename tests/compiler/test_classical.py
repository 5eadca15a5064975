"""Models as skl2onnx writes them, against scikit-learn itself, and trees that are not sound."""

import re
import warnings

import numpy as np
import onnx
import pytest
import tvm
from differential.runner import Runner
from helpers import assert_matches, model_of, saved
from skl2onnx import to_onnx
from sklearn import compose, datasets, ensemble, linear_model, naive_bayes, preprocessing, svm
from sklearn.pipeline import make_pipeline

import deploykit
from deploykit.compiler.pipeline import lower
from deploykit.compiler.target import llvm_target
from deploykit.frontend.preparation import prepare_model
from deploykit.package.bundle.folder import open_bundle
from deploykit.profile.lookup import load_profile

# Wine's features run from 0.1 to 1,700, so numbers near 0 say little of a model of it.
FEATURES, CLASSES = datasets.load_wine(return_X_y=True)
FEATURES = FEATURES.astype(np.float32)
NAMES = np.array(['*/ "barolo"', "<b>grignolino", "barbera\x1b[0m é"])


def exported(estimator, folder, targets=CLASSES, features=FEATURES):
    with warnings.catch_warnings(action="ignore"):
        model = to_onnx(estimator.fit(features, targets), features[:1])
    return saved(model, folder / "model.onnx")


def scaled(estimator):
    return make_pipeline(preprocessing.StandardScaler(), estimator)


ESTIMATORS = {
    "forest": lambda: ensemble.RandomForestClassifier(11, random_state=0),
    "boosted": lambda: ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
    "svm": svm.SVC,
    "logistic": lambda: scaled(linear_model.LogisticRegression()),
    "bayes": naive_bayes.GaussianNB,
}


@pytest.mark.parametrize("kind", ["forest", "boosted", "svm", "logistic"])
def test_generated_inputs_reach_every_leaf_and_class(kind, tmp_path):
    result = deploykit.verify(exported(ESTIMATORS[kind](), tmp_path), profile="armeb")
    assert (result.passed, result.unexercised) == (True, ())


@pytest.mark.parametrize(
    ("kind", "class_count"),
    [("forest", 2), ("forest", 3), ("boosted", 2), ("svm", 2), ("logistic", 3), ("bayes", 2)],
)
def test_names_and_scores_are_scikit_learn_s(kind, class_count, tmp_path):
    estimator = ESTIMATORS[kind]()
    path = exported(estimator, tmp_path, NAMES[CLASSES % class_count])
    bundle = deploykit.build(path, profile="host", output=tmp_path / "b", inputs={"X": FEATURES})
    outputs = deploykit.run(bundle.bundle, inputs={"X": FEATURES}).outputs
    classes = open_bundle(bundle.bundle).manifest.classes
    assert classes == dict.fromkeys(outputs, tuple(estimator.classes_))
    labels = np.array(classes["output_label"])[outputs["output_label"]]
    np.testing.assert_array_equal(labels, estimator.predict(FEATURES))
    if kind != "svm":
        expected = estimator.predict_proba(FEATURES)
        np.testing.assert_allclose(outputs["output_probability"], expected, atol=2e-5)


def test_an_unscaled_linear_svm_is_judged_in_float64(tmp_path):
    """Its sums cancel, so that ONNX Runtime's own scores are off."""
    estimator = svm.SVC(kernel="linear")
    path = exported(estimator, tmp_path, CLASSES > 0)
    result = deploykit.verify(path, profile="host")
    assert result.passed
    assert any("The reference is the less exact side" in note for note in result.notes)


def test_inputs_pass_an_encoder_that_refuses_unknown_categories(tmp_path):
    ports = np.column_stack([np.array([22, 443, 8080])[CLASSES], FEATURES[:, 12]])
    columns = [("port", preprocessing.OneHotEncoder(), [0]), ("size", "passthrough", [1])]
    forest = ensemble.RandomForestClassifier(3, max_depth=3, random_state=0)
    estimator = make_pipeline(compose.ColumnTransformer(columns), forest)
    path = exported(estimator, tmp_path, features=ports.astype(np.float32))
    result = deploykit.verify(path, profile="host")
    assert (result.passed, result.unexercised) == (True, ())
    with Runner("host") as runner, pytest.raises(deploykit.DeviceError, match="unknown category"):
        runner.outputs(onnx.load(path), {"X": np.float32([[23, 500]])})


def test_a_regressor_of_float64(tmp_path):
    estimator, features = ensemble.RandomForestRegressor(3, random_state=0), FEATURES.astype(float)
    path = exported(estimator, tmp_path, FEATURES[:, 0], features)
    assert deploykit.verify(path, profile="host").passed


def tree(nodes, weights=None, op_type="TreeEnsembleRegressor", **attributes):
    """`nodes` are (mode, feature, threshold, if true, if false), or None for a leaf."""
    rows = [node or ("LEAF", 0, 0.0, 0, 0) for node in nodes]
    names = ("modes", "featureids", "values", "truenodeids", "falsenodeids")
    lists = {
        f"nodes_{name}": column for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    leaves = [number for number, node in enumerate(nodes) if node is None]
    lists |= {
        "nodes_treeids": [0] * len(nodes),
        "nodes_nodeids": list(range(len(nodes))),
        "target_treeids": [0] * len(leaves),
        "target_nodeids": leaves,
        "target_ids": [0] * len(leaves),
        "target_weights": weights or [float(leaf) for leaf in leaves],
        "n_targets": 1,
    }
    node = onnx.helper.make_node(op_type, ["x"], ["y"], domain="ai.onnx.ml", **lists | attributes)
    x, y = (onnx.helper.make_tensor_value_info(name, 1, ["n", 1]) for name in "xy")
    imports = [onnx.helper.make_opsetid("ai.onnx.ml", 3), onnx.helper.make_opsetid("", 18)]
    graph = onnx.helper.make_graph([node], "tree", [x], [y])
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)


STUMP = [("BRANCH_LEQ", 0, 0.5, 1, 2), None, None]


@pytest.mark.parametrize("nan_is_true", [0, 1])
def test_every_comparison_at_every_edge(profile, nan_is_true):
    """A tree for each mode and threshold, whose leaves set one bit of one target."""
    thresholds = [0.0, -0.0, 1.5, -1.5, np.inf, -np.inf, np.nan]
    modes = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    tests = [(mode, 0, value, 1, 2) for mode in modes for value in thresholds]
    model = tree(
        [node for test in tests for node in (test, None, None)],
        [weight for _ in modes for bit in range(len(thresholds)) for weight in (2.0**bit, 0.0)],
        nodes_treeids=np.repeat(range(len(tests)), 3).tolist(),
        nodes_nodeids=[0, 1, 2] * len(tests),
        nodes_missing_value_tracks_true=[nan_is_true] * 3 * len(tests),
        target_treeids=np.repeat(range(len(tests)), 2).tolist(),
        target_nodeids=[1, 2] * len(tests),
        target_ids=np.repeat(range(len(modes)), 2 * len(thresholds)).tolist(),
        n_targets=len(modes),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    exact = np.float32([*thresholds, -np.nan])
    x = np.concatenate(
        [exact, np.nextafter(exact, np.float32(9)), np.nextafter(exact, np.float32(-9))]
    )
    assert_matches(profile, model, {"x": x[:, None]}, tolerance=0)


def test_a_leaf_that_nothing_can_reach_is_reported(tmp_path):
    nodes = [("BRANCH_LEQ", 0, 500.0, 1, 2), ("BRANCH_LEQ", 0, 900.0, 3, 4), None, None, None]
    result = deploykit.verify(saved(tree(nodes), tmp_path / "m.onnx"), profile="host")
    assert result.passed
    assert [gap.partition(") ")[2] for gap in result.unexercised] == [
        "reached only 2 of its 3 leaves"
    ]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (tree([("BRANCH_LEQ", 0, 0.5, 1, 2), ("BRANCH_LT", 0, 0.1, 0, 2), None]), "has a cycle"),
        (tree([("BRANCH_LEQ", 0, 0.5, 1, 7), None, None]), "refers to node 7"),
        (tree([("BRANCH_LEQ", 1, 0.5, 1, 2), None, None]), "reads feature 1, and its input has 1"),
        (tree([("BRANCH_LEQ", -1, 0.5, 1, 2), None, None]), "reads feature -1"),
        (tree([("BRANCH_ODD", 0, 0.5, 1, 2), None, None]), "unknown mode"),
        (tree(STUMP, target_ids=[0, 3]), "a weight for target 3, of 1"),
        (tree(STUMP, nodes_nodeids=[0, 1, 1]), "two nodes with the id 1"),
        (tree(STUMP, nodes_values=[0.5]), "'nodes_values' has 1 entries, not 3"),
        (tree(STUMP, n_targets=2**40), "may have 1 to 65,536"),
    ],
)
def test_a_damaged_tree_is_refused(model, cause):
    with Runner("host") as runner, pytest.raises(deploykit.InputError, match=cause):
        runner.outputs(model, {"x": np.zeros((1, 1), np.float32)})


def test_a_cpu_without_an_fpu_chooses_leaves_with_no_float_helper(tmp_path):
    profile = load_profile("mips")
    graph = prepare_model(saved(tree(STUMP), tmp_path / "m.onnx"), {"x": (1, 1)}).graph
    kernel = lower(graph, profile).module["trees"].with_attr("global_symbol", "trees")
    code = tvm.tirx.build(kernel, llvm_target(profile)).inspect_source("asm")
    # The one sum of a leaf's weight shows that such helpers would be seen.
    helpers = set(re.findall(r"__[a-z]+sf[a-z]*\d?", code))
    # TVM defines two conversions of float16 in every module.
    assert helpers - {"__truncsfhf2", "__extendhfsf2"} == {"__addsf3"}


def test_a_target_that_no_leaf_scores_has_its_base_value():
    """Neither reference can tell: ONNX Runtime gives 0, and onnx.reference the largest float."""
    tree = """
        n_targets=2, base_values=[0.5, -2.0], nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_featureids=[0, 0, 0],
        nodes_values=[0.0, 0.0, 0.0], nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0],
        target_treeids=[0, 0], target_nodeids=[1, 2], target_ids=[0, 1], target_weights=[3.0, -4.0]
    """
    body = " ".join(
        f'y_{kind} = ai.onnx.ml.TreeEnsembleRegressor<aggregate_function="{kind}", {tree}>(x)'
        for kind in ("SUM", "AVERAGE", "MIN", "MAX")
    )
    inputs = {"x": np.float32([[-1], [1]])}
    model = model_of(body, inputs)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    with Runner("host") as runner:
        outputs = runner.outputs(model, inputs)
    assert [y.tolist() for y in outputs.values()] == [[[3.5, -2], [0.5, -6]]] * 4
