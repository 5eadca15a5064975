"""The pass of --slide, run by ONNX Runtime, against the model itself on each window."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model_of, normal, saved
from sliding import Network, windows_of

from deploykit import InputError
from deploykit.compiler.sliding.models import slid, sliding_of
from deploykit.data.input_rules import InputRules
from deploykit.data.slides import Slide
from deploykit.frontend.preparation import Model, split_model
from deploykit.frontend.variables import public_inputs, variables_of, with_variables
from deploykit.frontend.windows import add_windows
from deploykit.reference.onnx_runtimes import Reference
from deploykit.reference.streams import ListedStream, reference_outputs
from deploykit.workflows.bundles.compilation import prepared


def assert_slides(model, folder, axis, step):
    """Gives the slid model."""
    path = saved(model, folder / "model.onnx")
    made = prepared(path, {"slide": {"x": (axis, step)}})[0]
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    length, shape[axis] = shape[axis], step * (shape[axis] // step + 4)
    steps = list(windows_of(normal(*shape), length, axis, step))
    stream = ListedStream(({"x": new} for new, _ in steps), InputRules(public_inputs(made.graph)))
    names = [value.name for value in model.graph.output]
    original = Reference(path, names, threads=1)
    answers = reference_outputs(made.source, names, stream)
    for (_, window), actual in zip(steps, answers, strict=True):
        for name, wanted in original.run({"x": window}).items():
            np.testing.assert_allclose(actual[name], wanted, 1e-4, 1e-4, err_msg=name, strict=True)
    return made


def notes_of(made):
    return " ".join(sliding_of(made.graph).notes)


@pytest.mark.parametrize("seed", range(25))
def test_seeded_networks(seed, tmp_path):
    network = Network(seed)
    assert_slides(network.model(), tmp_path, 2, network.step)


ROW_BY_ROW = """
    a = LayerNormalization(x, scale)
    b, c = Split<axis=2, num_outputs=2>(a)
    d = Slice(b, one, end, one)
    e = Slice(c, zero, last, one)
    f = Mul(d, e)
    g = Squeeze(f, zero)
    h = Gemm(g, matrix, bias)
    i = Transpose(h)
    j = MatMul(left, i)
    k = Unsqueeze(j, zero)
    l = BatchNormalization(k, ones, ones, ones, ones)
    m = ReduceSum<keepdims=0>(l, one)
    n = Pad(m, pads, "", one)
    o = STFT(n, hop, taper)
    p = DFT<axis=2>(o)
    y = Gather<axis=1>(p, newest)
    q = Reshape(x, pairs)
    r = ArgMax<axis=2, keepdims=0>(q)
    s = Gather(matrix_of_12, r)
    y2 = Gather<axis=1>(s, newest)
"""


def test_other_operators_keep_only_the_rows_that_they_read(tmp_path):
    stored = {"scale": normal(6), "matrix": normal(3, 5), "bias": normal(5), "left": normal(2, 5)}
    stored |= {"zero": [0], "one": [1], "last": [-1], "end": [99], "pads": [1, 0], "newest": -1}
    stored |= {"ones": np.ones(2, np.float32), "hop": 2, "taper": normal(8), "pairs": [1, -1, 12]}
    model = model_of(ROW_BY_ROW, {"x": normal(1, 40, 6)}, matrix_of_12=normal(12, 2), **stored)
    made = assert_slides(model, tmp_path, 1, 2)
    assert "whole window" not in notes_of(made)
    assert sum(array.size for array in variables_of(made.graph).values()) < 20


@pytest.mark.parametrize(
    ("second", "step", "note"),
    [
        ("y = Conv<pads=[1, 1]>(a, f)", 2, r"from node 'Conv:y' (Conv), which pads along it"),
        ("y = Conv<strides=[2]>(a, f)", 3, "has a stride of 2, and each run brings it 3 new rows"),
        ("y = Softmax(a)", 2, "from node 'Softmax:y' (Softmax), which needs all of it"),
        ("y = Conv<strides=[2]>(a, f)", 2, "kept for the output 'y'"),
    ],
)
def test_it_says_from_where_the_whole_window_is_kept(second, step, note, tmp_path):
    model = model_of(f"a = Conv(x, f) {second}", {"x": normal(1, 2, 20)}, f=normal(2, 2, 3))
    assert note in notes_of(assert_slides(model, tmp_path, 2, step))


def test_an_old_operator_set_and_a_branch_that_reads_the_window(tmp_path):
    body = """
        a = Pad<pads=[0, 0, 2, 0, 1, 0]>(x)
        b = Conv(a, f)
        y = Slice<starts=[-3, 1], ends=[99, 2], axes=[2, 1]>(b)
        total = ReduceSum<keepdims=0>(x)
        rises = Greater(total, zero)
        y2 = If(rises) <
            then_branch = one () => (float[1, 2, 20] c) { c = Neg(x) },
            else_branch = two () => (float[1, 2, 20] d) { d = Abs(x) }
        >
    """
    stored = {"f": normal(2, 3, 3), "zero": np.float32(0)}
    assert_slides(model_of(body, {"x": normal(1, 2, 20)}, 9, **stored), tmp_path, 2, 2)


def test_a_window_may_hold_what_another_gives():
    inputs = {"x": normal(1, 2, 6), "z": normal(1, 2, 5)}
    body = "a = Conv(x, f) b = Conv<strides=[2]>(a, g) c = Conv(z, f) y = Softmax(c)"
    model = model_of(body, inputs, f=normal(2, 2, 3), g=normal(2, 2, 4))
    add_windows(model, {"x": Slide(2, 2), "z": Slide(2, 1)}, {"z": 1})
    del model.graph.input[1]
    model.graph.node.append(onnx.helper.make_node("Identity", ["b"], ["z"]))
    chain = slid(Model(Path("chain"), *split_model(model, {}), model))
    assert sliding_of(chain.graph).fill_steps == 7
    samples = ({"x": normal(1, 2, 2, seed=step)} for step in range(12))
    stream = ListedStream(samples, InputRules(public_inputs(with_variables(chain).graph)))
    actual, wanted = (
        [outputs["y"] for outputs in reference_outputs(source, ["y"], stream)]
        for source in (chain.source, chain.unslid)
    )
    np.testing.assert_allclose(actual, wanted, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("slide", "message"),
    [
        ({"z": "1:2"}, "has no input 'z'"),
        ({"x": "3:2"}, "has no axis 3"),
        ({"x": "1:9"}, "a step of 9 is longer than the window"),
        ({"x": "1:0"}, "a step of at least 1"),
        ({"x": 8}, "not an axis and a step"),
        ({"x": (1, 2.5)}, "not an axis and a step"),
        ({"x": "0:1"}, "needs a fixed size"),
        ("x=1:2", "by name"),
    ],
)
def test_bad_windows_are_refused(slide, message, tmp_path):
    model = model_of("y = Relu(x)", {"x": normal(1, 8, 2)}, symbolic=[("x", 0, "batch")])
    with pytest.raises(InputError, match=message):
        prepared(saved(model, tmp_path / "model.onnx"), {"slide": slide})
