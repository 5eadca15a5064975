"""Generated inputs reach each branch and move each output, and what they miss is named."""

import numpy as np
import pytest
from helpers import model_of, normal

from deploykit.frontend.analysis import index_limits
from deploykit.frontend.preparation import split_model
from deploykit.package.bundle.manifest import Manifest
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.suites.planning import plan

X = {"x": normal(4, 16)}
INTEGERS = {"n": np.array(1), "m": np.array(1)}
FLAGS = {"p": np.array(True), "q": np.array(True), "r": np.array(True)}
W = normal(16, 10)
RARE = 777


def planned(body, inputs, given=None, symbolic=(), **initializers):
    """The cases that verify would use. Nothing is compiled."""
    model = model_of(body, inputs, symbolic=symbolic, **initializers)
    graph, _ = split_model(model, {})
    manifest = Manifest.model_construct(
        inputs=graph.inputs,
        outputs=model.graph.output,
        index_limits=index_limits(graph),
        max_sizes={},
        precisions={},
    )
    return plan(model, graph, manifest, given and [Case("given", given)], [])


def branches(condition, first, second, name="y"):
    then = f"g () => (float[] {name}1) {{ {first.replace('@', f'{name}1')} }}"
    other = f"g () => (float[] {name}2) {{ {second.replace('@', f'{name}2')} }}"
    return f"{name} = If({condition}) <then_branch={then}, else_branch={other}>"


def rare_if(condition):
    return branches(condition, "@ = Max(rare, rare)", "@ = ReduceSum<keepdims=0>(x)")


def took_both(suite):
    is_rare = [(case.reference["y"] == RARE).any() for case in suite.cases]
    return any(is_rare) and not all(is_rare)


@pytest.mark.parametrize(
    ("condition", "constants"),
    [
        ("c = Equal(n, k)", {"k": 44100}),
        ("c = Equal(k, n)", {"k": -7}),
        ("c = Greater(n, k)", {"k": 10**9}),
        ("c = Less(n, k)", {"k": 0}),
        ("c = LessOrEqual(n, k)", {"k": 5000}),
        ("f = Cast<to=1>(n) c = Equal(f, k)", {"k": np.float32(22050)}),
        ("a = Div(n, d) b = Add(a, d) c = Equal(b, k)", {"d": 1000, "k": 1048}),
        ("a = Mod(n, d) c = Equal(a, k)", {"d": 8000, "k": 0}),
        ("a = Cast<to=9>(n) c = Not(a)", {}),
        ("a = Equal(n, k) b = Equal(m, j) c = And(a, b)", {"k": 300, "j": 4000}),
        ("a = Greater(n, k) b = Less(n, j) c = And(a, b)", {"k": 300, "j": 302}),
        ("a = Less(n, k) b = Less(m, k) o = Or(a, b) c = Not(o)", {"k": 99}),
        ("a = And(p, q) b = Not(r) d = And(a, b) e = Equal(n, k) c = And(d, e)", {"k": 64}),
        ("a = ReduceMean<keepdims=0>(x) c = Greater(a, k)", {"k": np.float32(30)}),
        ("a = Mul(x, x) b = ReduceSum<keepdims=0>(a) c = Less(b, k)", {"k": np.float32(1e-4)}),
        (
            "a = ReduceMax<keepdims=0>(x) b = Greater(a, k) d = Less(a, j) c = And(b, d)",
            {"k": np.float32(80), "j": np.float32(81)},
        ),
    ],
)
@pytest.mark.parametrize("choice", [rare_if("c"), "y = Where(c, rare, x)"], ids=["If", "Where"])
def test_both_sides_of_a_condition_are_taken(condition, constants, choice):
    suite = planned(
        f"{condition} {choice}", X | INTEGERS | FLAGS, rare=np.float32(RARE), **constants
    )
    assert took_both(suite)
    assert not suite.unexercised


@pytest.mark.parametrize(
    "choice",
    [
        branches("a", rare_if("b").replace("y", "@"), "@ = ReduceMax<keepdims=0>(x)"),
        "i = Where(b, rare, x) y = Where(a, i, x)",
        "f = Cast<to=1>(b) g = Cast<to=1>(a) h = Mul(f, g) y = Mul(h, rare)",
    ],
    ids=["If", "Where", "product"],
)
def test_a_branch_within_a_branch_is_taken(choice):
    body = f"a = Equal(n, k) b = Greater(m, k) {choice}"
    assert took_both(planned(body, X | INTEGERS, rare=np.float32(RARE), k=512))


def test_a_branch_on_a_symbolic_size_is_taken():
    body = f"s = Shape<start=1>(x) c = Greater(s, k) {rare_if('c')}"
    suite = planned(body, X, symbolic=[("x", 1, "length")], rare=np.float32(RARE), k=[300])
    assert took_both(suite)


def test_a_condition_on_a_fixed_size_is_no_branch():
    body = f"s = Shape<start=1>(x) c = Greater(s, k) {rare_if('c')}"
    options = {"symbolic": [("x", 0, "batch")], "rare": np.float32(RARE), "k": [300]}
    assert not planned(body, X, **options).unexercised
    assert not planned(body, X, X, **options).unexercised


def test_a_branch_that_no_input_takes_is_named():
    body = f"a = Abs(n) c = Less(a, k) [pick] {rare_if('c')}"
    suite = planned(body, X | INTEGERS, rare=np.float32(RARE), k=0)
    assert suite.unexercised == ["the then_branch of node 'pick' (If) never ran"]


def test_given_inputs_are_not_added_to_but_their_gaps_are_named():
    body = "c = Equal(n, k) [pick] y = Where(c, rare, x)"
    suite = planned(body, X | INTEGERS, X | INTEGERS, rare=np.float32(RARE), k=16000)
    assert [case.name for case in suite.cases] == ["given"]
    assert suite.unexercised == ["node 'pick' (Where) never picked its first value"]


@pytest.mark.parametrize(
    ("ending", "shift"),
    [
        ("y = Relu(b)", -80),
        ("y = Relu(b)", -1e6),
        ("y = Sigmoid(b)", 60),
        ("y = Sigmoid(b)", -300),
        ("y = Tanh(b)", -45),
        ("y = Clip(b, low, high)", 70),
        ("y = HardSigmoid(b)", 50),
        ("c = Relu(b) y = Add(c, x0)", -80),
        ("c = Mul(a, shift) y = Softmax(c)", 1e4),
        ("y = Greater(b, high)", -90),
    ],
)
def test_inputs_are_found_that_make_the_weights_matter(ending, shift):
    body = f"a = MatMul(x, w) b = Add(a, shift) x0 = MatMul(x, v) {ending}"
    constants = {"shift": np.float32(shift), "low": np.float32(0), "high": np.float32(6), "v": W}
    suite = planned(body, X, w=W, **constants)
    for case in suite.cases:
        (other,) = planned(body, X, case.inputs, w=W * 0.9, **constants).cases
        if not np.allclose(other.reference["y"], case.reference["y"], 1e-3, 1e-3):
            return
    pytest.fail("no case shows a change in the weights")


def test_the_first_case_is_one_whose_output_says_something():
    suite = planned("a = MatMul(x, w) b = Sub(a, k) y = Relu(b)", X, w=W, k=np.float32(80))
    assert suite.cases[0].reference["y"].any()


def test_an_output_that_nothing_moves_is_named():
    suite = planned("a = Abs(x) b = Neg(a) [dead] y = Relu(b)", X)
    assert suite.unexercised == [
        "output 'y' was always 0",
        "node 'dead' (Relu) never left its flat range",
    ]


def test_an_output_that_no_input_can_change_is_not_a_gap():
    assert not planned("y = Neg(x) y2 = Shape(x) y3 = Abs(w)", X, w=np.ones(9, "f")).unexercised


@pytest.mark.parametrize(
    "body",
    [
        "a = Sub(x, k) y = Sqrt(a)",
        "a = Neg(x) y = Log(a)",
        "a = Mul(x, k) y = Acos(a)",
        "a = Greater(hz, low) b = Less(hz, high) c = And(a, b) d = Where(c, x, no) y = Softmax(d)",
    ],
)
def test_other_inputs_are_tried_where_the_model_gives_nan(body):
    inputs = X | {"low": np.float32(0), "high": np.float32(0)}
    constants = {"k": np.float32(9), "no": np.float32(-np.inf), "hz": np.arange(16, dtype="f") + 70}
    suite = planned(body, {name: np.asarray(a) for name, a in inputs.items()}, **constants)
    assert len(suite.cases) >= 2
    assert not any(np.isnan(case.reference["y"]).any() for case in suite.cases)


def test_the_search_keeps_clear_of_what_cpus_may_differ_on():
    body = "a = Mul(x, k) y = Cast<to=3>(a) b = Sub(x, far) y2 = Relu(b)"
    suite = planned(body, X, k=np.float32(20), far=np.float32(50))
    assert all(np.abs(case.inputs["x"]).max() * 20 < 128 for case in suite.cases)
    assert "output 'y2' was always 0" in suite.unexercised
