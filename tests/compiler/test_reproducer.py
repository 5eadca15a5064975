"""What leaves the user's machine holds nothing that they did not mean to hand over."""

import numpy as np
import onnx
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler.pipeline import lower
from deploykit.compiler.reproducer import write_reproducer
from deploykit.frontend import graphs
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import ToolchainSection

SECRET = "secret"
REAL, WHOLE, BYTES = 0.7391, 987_654_321, np.int8([101, -77, 93, 55])
BODY = f"""
    [secret_node] a = MatMul(x, secret_weight)  b = Add(a, sparse)  c = Mul(b, scalar)
    literal = Constant<value_floats = [{REAL}, 1.0, 1.0, 1.0]>()  d = Add(c, literal)
    sizes = Shape(x)  filled = ConstantOfShape<value = float[1] {{{REAL}}}>(sizes)
    e = Add(d, filled)  f = LeakyRelu<alpha = {REAL}>(e)  g = vendor.scaled(f)
    small = DequantizeLinear(bytes, scalar)  h = Add(g, small)
    y_shaped = Reshape(h, shape)
    total = ReduceSum<keepdims = 0>(h)  is_large = Greater(total, scalar)
    y_branch = If(is_large) <
        then_branch = secret_branch () => (i) <float[4] inner = {{{REAL}, 1, 2, 3}}> {{
            i = Add(x, inner)
        }},
        else_branch = other () => (k) {{
            j = Constant<value = float[4] {{1, {REAL}, 2, 3}}>()  k = Mul(x, j)
        }}>
    scaled = ai.onnx.ml.Scaler<offset = [{REAL}], scale = [{REAL}]>(x)
    y_linear = ai.onnx.ml.LinearRegressor<coefficients = [{REAL}, 1.0, 2.0, 3.0],
                                          intercepts = [{REAL}]>(scaled)
    y_svm = ai.onnx.ml.SVMRegressor<kernel_type = "RBF", kernel_params = [{REAL}, 0.0, 3.0],
        n_supports = 1, support_vectors = [{REAL}, 1.0, 2.0, 3.0], coefficients = [{REAL}],
        rho = [{REAL}]>(x)
    class, y_tree = ai.onnx.ml.TreeEnsembleClassifier<
        nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [3, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [{REAL}, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
        class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [2, 0],
        class_weights = [{REAL}, 1.0], classlabels_int64s = [{WHOLE}, 5, 6]>(x)
    encoded = ai.onnx.ml.LabelEncoder<keys_int64s = [{WHOLE}, 5], values_int64s = [1, {WHOLE}],
                                      default_int64 = {WHOLE}>(class)
    y_offset = Add(encoded, offset)
    y_name, y_scores = ai.onnx.ml.LinearClassifier<
        coefficients = [{REAL}, 1., 2., 3., 4., 5., 6., 7.],
        intercepts = [0.0, 0.0], classlabels_strings = ["secret class", "other"]>(x)
    y_words = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
        max_skip_count = 0, ngram_counts = [0], ngram_indexes = [1, 0],
        pool_int64s = [{WHOLE}, 5]>(class)
"""
FUNCTION = f"""
    <domain: "vendor", opset_import: ["": 18]>
    scaled (x) => (y) {{ k = Constant<value_float = {REAL}>()  y = Mul(x, k) }}
"""


def with_remarks(model):
    for graph in graphs.all_graphs(model.graph):
        for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
            part.doc_string = f"/home/{SECRET}/train.py"
            part.metadata_props.add(key=f"trace{len(part.metadata_props)}", value=part.doc_string)
    return model


def holding(folder, *planted):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(each in path.read_bytes() for each in planted)]


def test_the_reproducer_compiles_alike_and_holds_nothing_planted(tmp_path):
    stored = {"secret_weight": np.full((4, 4), REAL, np.float32), "scalar": np.float32(REAL)}
    stored |= {"bytes": BYTES, "shape": np.array([2, -1, 2]), "offset": np.array([WHOLE])}
    model = model_of(BODY, {"x": normal(2, 4)}, symbolic=[("x", 0, "secret_size")], **stored)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    model.functions.append(onnx.parser.parse_function(FUNCTION))
    values = onnx.numpy_helper.from_array(np.float32([REAL]), "sparse")
    indices = onnx.numpy_helper.from_array(np.array([2]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    path = saved(with_remarks(model), tmp_path / "m.onnx")
    as_varint = onnx.AttributeProto(i=WHOLE).SerializeToString()[1:]
    planted = [np.float32(REAL).tobytes(), np.int64(WHOLE).tobytes(), as_varint, BYTES.tobytes()]
    planted.append(SECRET.encode())
    assert all(each in path.read_bytes() for each in planted)

    graph, host = prepare_model(path, {}).graph, load_profile("host")
    private = {"description": SECRET, "toolchain": ToolchainSection(sysroot=f"/home/{SECRET}")}
    folder = write_reproducer(graph, host.model_copy(update=private), (), ())
    assert not holding(folder, *planted)
    copy = prepare_model(folder / "model.onnx", {}).graph
    outputs = (lower(each, host).description.outputs for each in (graph, copy))
    for original, copied in zip(*outputs, strict=True):
        sizes = ([d for d in spec.shape if isinstance(d, int)] for spec in (original, copied))
        assert (original.dtype, next(sizes)) == (copied.dtype, next(sizes))


def test_no_bundle_or_export_holds_a_remark_or_a_path(tmp_path):
    place = tmp_path / SECRET
    place.mkdir()
    model = model_of("y = MatMul(x, w)", {"x": normal(1, 4)}, w=normal(4, 4))
    path = saved(with_remarks(model), place / "m.onnx")
    bundle = deploykit.build(path, profile="host", output=place / "bundle").bundle
    assert not holding(bundle, SECRET.encode())
    for aot in (False, True):
        export = deploykit.export(bundle, output=place / f"export-{aot}", aot=aot).folder
        assert not holding(export, SECRET.encode())
