"""Figures from generated inputs, for a model whose work depends on the data."""

import json

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.frontend.data_dependence import DataDependence
from deploykit.frontend.preparation import split_model
from deploykit.package.bundle import folder
from deploykit.report.inspection import inspect_text
from deploykit.workflows.suites.generated_work import dependence_of_recorded_case

MARK = "(on generated inputs; depends on the data)"
INPUTS = {"x": normal(1, 4), "count": np.array([300])}
CAUSE = "the size of node 'repeat' (Tile)"
# The first loop's count and the first branch follow the shapes alone.
KINDS = """
    shape = Shape(x)  size = Size(x)  y_same = Expand(x, shape)  is_wide = Greater(size, three)
    y_by_shape = If(is_wide) <then_branch = t () => (a) { a = Neg(x) },
                              else_branch = e () => (b) { b = Abs(x) }>
    steps, y_fixed = Loop("", yes, zero, x) <body = f (i, on, n, v) => (go, m, w) {
        m = Add(n, three)  go = Less(m, size)  w = Neg(v)
    }>
    y_steps = Range(zero, steps, three)
    [found] found = NonZero(x)  found_shape = Shape(found)  y_found = ConstantOfShape(found_shape)
    [late] y_late, y_other = Loop(three, yes, zero, count) <body = g (j, up, p, q) => (more, r, s) {
        more = Less(p, three)  r = Identity(q)  s = Identity(q)
    }>
    is_long = Greater(count, three)
    [choice] y_by_value = If(is_long) <
        then_branch = t () => (c) { [inner] c = Range(zero, count, three) },
        else_branch = e () => (d) { d = Identity(shape) }>
"""


def test_only_what_the_values_decide_is_found():
    stored = {"zero": np.array(0), "three": np.array(3), "yes": np.array(True)}
    model = model_of(KINDS, {"x": normal(4), "count": np.array(2)}, 18, [("x", 0, "n")], **stored)
    assert list(DataDependence(split_model(model, {})[0]).causes) == [
        "the size of node 'found' (NonZero)",
        "the number of steps of node 'late' (Loop)",
        "the branch of node 'choice' (If)",
        "the size of node 'inner' (Range)",
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    body = """
        n = Abs(count)  times = Concat<axis = 0>(n, one)
        [repeat] rows = Tile(x, times)  y = MatMul(rows, w)
    """
    proto = model_of(body, INPUTS, one=np.array([1]), w=normal(4, 8))
    return saved(proto, tmp_path_factory.mktemp("dependent") / "m.onnx")


@pytest.fixture(scope="module")
def bundle(model):
    return deploykit.build(model, profile="host", output=model.with_name("bundle")).bundle


def test_multiply_adds_are_marked_until_inputs_are_given(model):
    generated, given = deploykit.inspect(model), deploykit.inspect(model, inputs=INPUTS)
    assert (generated.doubtful, generated.data_dependence) == (("macs",), (CAUSE,))
    assert f"{generated.macs:,} {MARK}" in inspect_text(generated)
    assert "Give real inputs with --inputs" in generated.notes[-1]
    assert (given.macs, given.doubtful, given.notes) == (300 * 32, (), ())


def test_no_limit_passes_on_the_ram_of_generated_inputs(bundle, cli, tmp_path):
    outcome = cli("inspect", bundle, "--sdk", "--max-ram", "1G", "--html", "r.html")
    assert outcome.status == 1
    for report in (outcome.out, (tmp_path / "r.html").read_text()):
        assert report.count(MARK) == 2
        assert "FAILED. With the SDK" in report
    assert deploykit.inspect(bundle, aot=False, max_ram="1G", inputs=INPUTS).passed


def test_bench_marks_its_figures(bundle, cli, tmp_path):
    result = json.loads(cli("bench", bundle, "--json", "--html", "r.html").out)
    assert result["data_dependence"] == [CAUSE]
    assert "Give real inputs with --inputs" in result["warnings"][0]
    assert MARK in (tmp_path / "r.html").read_text()


def test_a_bundle_knows_whether_its_case_was_given(bundle, model, tmp_path):
    real = deploykit.build(model, profile="host", output=tmp_path / "real", inputs=INPUTS).bundle
    for path, causes in ((bundle, (CAUSE,)), (real, ())):
        opened = folder.open_bundle(path)
        unrecorded = opened.manifest.model_copy(update={"data_dependence": None})
        assert dependence_of_recorded_case(opened) == causes
        assert dependence_of_recorded_case(folder.Bundle(path, unrecorded)) == causes


def test_ci_fails_a_limit_on_such_a_figure(model, tmp_path):
    config = tmp_path / "ci.yaml"
    entry = {"path": str(model), "max_ram": "1G"}
    config.write_text(json.dumps({"version": 1, "profiles": ["host"], "models": [entry]}))
    (cell,) = deploykit.ci(config).cells
    assert cell.status == "failed"
    assert "Its RAM cannot be held to the limit" in cell.summary
