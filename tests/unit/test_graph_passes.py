"""Each graph pass on its own. Where it keeps to standard operators, ONNX Runtime is the judge."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from deploykit import InputError
from deploykit.compiler.failures import CompilerError
from deploykit.compiler.graph import editing, passes
from deploykit.compiler.graph.dequantized_products import LHS, RHS, match_dequantized_products
from deploykit.compiler.graph.opsets import to_latest_opset
from deploykit.compiler.graph.qlinear import qlinear_to_qdq
from deploykit.compiler.graph.tunable_nodes import SITE, mark_tunable_nodes
from deploykit.reference.onnx_runtimes import Reference

X = np.random.default_rng(0).standard_normal((1, 2, 4, 4)).astype(np.float32)
SCALES = "<float s = {0.05}, float t = {0.1}, uint8 z = {120}, int8[4, 1] w = {1, -2, 3, 4}>"


def parsed(body, opset=18, stored=""):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(
        f"{header} g (float[1, 2, 4, 4] x) => (float[] y) {stored} {{ {body} }}"
    )
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def after(run, proto):
    model = ir.serde.deserialize_model(proto)
    run(model)
    passes.check_graph(model.graph)
    return ir.serde.serialize_model(model)


def result_of(model):
    # Nodes that stand for one of the user's share its name, which ONNX Runtime refuses.
    for node in model.graph.node:
        node.name = ""
    return Reference(model, ["y"]).run({"x": X})["y"]


@pytest.mark.parametrize(
    "body",
    [
        "y = Clip<max=0.5>(x)",
        "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5>(x)",
        "y = Slice<starts=[1], ends=[3], axes=[2]>(x)",
        "y = ReduceMax<axes=[1], keepdims=0>(x)",
        "y, rest = Split<axis=2>(x)",
        "y, places = TopK<k=2>(x)",
        "u = Unsqueeze<axes=[2]>(x) y = Squeeze<axes=[0]>(u)",
        "y = Dropout<ratio=0.2>(x)",
    ],
)
def test_a_lifted_node_computes_the_same_in_a_new_operator_set(body):
    old = parsed(body, opset=9)
    new = after(to_latest_opset, old)
    new.opset_import[0].version = 21
    np.testing.assert_array_equal(result_of(new), result_of(old), strict=True)


def test_an_old_softmax_is_no_longer_taken_for_the_new_one():
    (node,) = after(to_latest_opset, parsed("y = Softmax(x)", opset=11)).graph.node
    assert (node.domain, node.op_type, node.attribute[0].i) == ("deploykit", "FlatSoftmax", 1)
    assert editing.describe(node) == "node 'y' (Softmax)"


@pytest.mark.parametrize(
    "operator",
    [
        "QLinearAdd(q, s, z, q, t, z, t, z)",
        "QLinearMul(q, s, z, q, t, z, t)",
        "QLinearLeakyRelu<alpha=0.3>(q, s, z, t, z)",
        "QLinearConcat<axis=1>(t, z, q, s, z, q, t, z)",
    ],
)
def test_qlinear_operators_become_qdq_and_keep_their_names(operator):
    body = f"q = QuantizeLinear(x, s, z) [mine] r = com.microsoft.{operator} y = Cast<to=1>(r)"
    fused = parsed(body, stored=SCALES)
    apart = after(qlinear_to_qdq, fused)
    assert {node.domain for node in apart.graph.node} == {""}
    assert {node.name for node in apart.graph.node[1:-1]} == {"mine"}
    np.testing.assert_allclose(result_of(apart), result_of(fused), atol=1)


QDQ = "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear<axis=0>(w, t)"


def test_a_product_of_dequantized_values_gets_their_integers():
    model = after(match_dequantized_products, parsed(f"{QDQ} y = MatMul(a, b)", stored=SCALES))
    node = model.graph.node[-1]
    assert (node.op_type, node.attribute[0].i) == ("DequantizedMatMul", 0)
    assert (node.input[LHS:RHS], node.input[RHS:]) == (["q", "s", "z"], ["w", "t"])
    half = parsed(f"{QDQ} y = MatMul(x, b)", stored=SCALES)
    assert after(match_dequantized_products, half).graph.node[-1].op_type == "MatMul"


def test_sites_are_named_as_stored_records_name_them():
    body = f"{QDQ} m = MatMul(a, b) y = MaxPool<kernel_shape=[1, 1]>(m)"
    nodes = after(mark_tunable_nodes, parsed(body, stored=SCALES)).graph.node
    sites = [editing.metadata(node, SITE) for node in nodes]
    assert sites == [None, None, None, "MatMul dequantized", "MaxPool"]


def test_a_pass_that_breaks_the_graph_is_named(monkeypatch):
    def reverse(model):
        first, second = model.graph
        second.append(first)

    monkeypatch.setattr(passes, "PASSES", (reverse,))
    with pytest.raises(CompilerError, match=r"graph pass reverse failed.*reads 'a'"):
        passes.run_passes(parsed("a = Neg(x) y = Abs(a)"))


def test_a_value_that_is_made_twice_is_the_model_s_fault():
    with pytest.raises(InputError, match="its graph is not valid"):
        passes.run_passes(parsed("y = Neg(x) y = Abs(x)"))


def test_the_graph_is_dumped_after_each_pass(tmp_path):
    passes.run_passes(parsed("y = Softmax(x)", opset=11), tmp_path)
    texts = [path.read_text() for path in sorted(tmp_path.iterdir())]
    count = len(passes.PASSES) - len(passes.INTEGER_ONLY)
    assert ["FlatSoftmax" in text for text in texts] == [False] + [True] * count
