"""What LiteRT defines at the edges: infinities, NaN, overflow, ties and rare types."""

import itertools

import numpy as np
import pytest
from tflite_files import (
    ACTIVATIONS,
    Subgraph,
    assert_on_device,
    assert_same,
    assert_translated,
    schema,
)
from tflite_recipes import filters

from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.preparation import prepare_model
from deploykit.reference.interpreter import Interpreter

SPECIAL = [np.nan, np.inf, -np.inf, 3e38, -3e38, 0, 1, -2.5]
STRIDES = {"strideH": 1, "strideW": 1}


def given(g, dtype, values, *quantization):
    return g.input(dtype, np.shape(values), *quantization, value=values)


def pairs(g, dtype, values):
    return [given(g, dtype, grid.ravel()) for grid in np.meshgrid(values, values)]


def casts(g):
    near_limits = [sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63) for sign in (1, -1)]
    values = np.float32([*SPECIAL, -0.9, 254.5, *near_limits])
    x = given(g, "float32", np.append(values, np.nextafter(values, np.float32(0))))
    for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"):
        g.add("CAST", [x], dtype)
    g.add("CAST", [given(g, "float16", [np.nan, np.inf, -300, 65504])], "int16")
    g.add("CAST", [given(g, "float64", [2.0**31 - 0.5, 2.0**31, -(2.0**31) - 1])], "int32")
    g.add("CAST", [g.constant([-7, 300, np.nan], "float32")], "uint8")


def infinities(g):
    a, b = pairs(g, "float32", SPECIAL)
    for name in ("Add", "Sub", "Mul", "Div"):
        g.add(name.upper(), [a, b], "float32", name)
    g.add("MUL", [a, b], "float32", "Mul", fusedActivationFunction=ACTIVATIONS.RELU)
    g.add("ADD", pairs(g, "float16", [np.inf, 60000, -60000, 1]), "float16", "Add")
    for name in ("ADD_N", "ATAN2", "MAXIMUM", "MINIMUM"):
        g.add(name, [a, b], "float32")
    masked = g.add(
        "ADD", [g.input("float32", [3]), g.constant([-np.inf] * 3, "float32")], "float32"
    )
    g.add("SOFTMAX", [masked], "float32", "Softmax", beta=1.0)


def infinities_in_layers(g):
    """A logarithm of 0 brings one in after the first layer."""
    x = given(g, "float32", np.reshape(SPECIAL, (1, 2, 4, 1)))
    weights, bias = g.constant([[[[2]]]], "float32"), g.constant([0], "float32")
    hidden = g.add("CONV_2D", [x, weights, bias], "float32", "Conv2D", **STRIDES)
    logarithms = g.add("LOG", [hidden], "float32")
    operands = logarithms, g.constant([[1]], "float32"), None
    g.add("FULLY_CONNECTED", operands, "float32", "FullyConnected")
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        g.add(name, [x], "float32", "Pool2D", filterHeight=1, filterWidth=2, **STRIDES)


def comparisons_with_nan(g):
    nan, inf = np.nan, np.inf
    x = given(g, "float32", [[nan, 1, 2], [3, nan, -1], [nan] * 3, [-inf] * 3, [inf] * 3])
    for name in ("REDUCE_MAX", "REDUCE_MIN"):
        g.add(name, [x, [1]], "float32", "Reducer")
    g.add("ARG_MAX", [x, 1], "int32", "ArgMax", outputType=schema.TensorType.INT32)
    g.add("ARG_MIN", [x, 1], "int32", "ArgMin", outputType=schema.TensorType.INT32)
    g.add("TOPK_V2", [x, 3], ["float32", "int32"])
    g.add("UNSORTED_SEGMENT_MAX", [x, [0, 0, 1, 1, 2], 3], "float32")
    g.add("FAKE_QUANT", [x], "float32", "FakeQuant", min=-1.0, max=2.0, numBits=8)


def integer_overflow(g):
    a, b = pairs(g, "int32", [-(2**31), 2**31 - 1, -1, 3, -7])
    g.add("DIV", [a, b], "int32", "Div")
    g.add("FLOOR_DIV", [a, b], "int32")
    g.add("FLOOR_DIV", pairs(g, "int8", [-128, -1, 7]), "int8")
    operands = pairs(g, "int16", [-32768, 32767, -3])
    for name in ("Add", "Mul"):
        g.add(name.upper(), operands, "int16", name, fusedActivationFunction=ACTIVATIONS.RELU)


def odd_scales(g):
    steps = given(g, "int8", [0, 1, 2, 3, -1, -2, 9, 100, -128], 1.0)
    for exponent in (26, 31, 32, 101):
        result = "int8", 1.3 * 2.0**-exponent, 3
        g.add("MUL", [steps, g.constant([1], "int8", 1.0)], result, "Mul")
    fine = [given(g, "int16", values, 1e-5) for values in ([1, 2, 3], [2, 2, 2])]
    counts = np.arange(-4000, 4000, 100)
    near_ties = [given(g, "int16", 7 * counts, 1e-5), given(g, "int16", counts, 7e-5)]
    for name in ("LESS", "GREATER_EQUAL", "EQUAL"):
        g.add(name, fine, "bool")
        g.add(name, near_ties, "bool")
    wide = g.input("int16", [64], 2e-4)
    g.add("LEAKY_RELU", [wide], ("int16", 2e-4, 0), "LeakyRelu", alpha=-0.25)
    g.add("MUL", [wide, g.input("int16", [64], 1e-3)], ("int8", 0.05, 3), "Mul")


def rare_products(g):
    x = g.input("int16", (5, 8), 1e-4)
    for scale, dtype in [(1e-4, "int64"), ([1e-4, 2e-5, 3e-4], "int32")]:
        bias = g.weights(dtype, [3], np.multiply(scale, 1e-4))
        options = {"quantizedBiasType": getattr(schema.TensorType, dtype.upper())}
        operands = x, g.weights("int16", (3, 8), scale), bias
        g.add("FULLY_CONNECTED", operands, ("int16", 1e-3, 0), "FullyConnected", **options)
    x = g.input("int8", (512, 16), 0.02, 3)
    for scale in (0.01, g.random.uniform(0.005, 0.01, 8)):
        operands = x, in_one_block_a_row(g, 8, scale), None
        g.add("FULLY_CONNECTED", operands, ("int8", 0.0317, 0), "FullyConnected")
    operands = g.input("int8", (5, 16), 0.02), g.weights("int8", (16, 2), 0.01)
    g.add("BATCH_MATMUL", operands, "int32", "BatchMatMul")
    image = g.input("int8", (1, 3, 3, 2), 0.02, 3)
    operands = image, g.weights("int8", (1, 2, 2, 2), 0.01, 9), g.weights("int32", [2], 2e-4)
    g.add("DEPTHWISE_CONV_2D", operands, ("int8", 0.05, 0), "DepthwiseConv2D", **STRIDES)


def in_one_block_a_row(g, rows, scale):
    kinds, vector = schema.DimensionType, schema.SparseIndexVector.Int32Vector
    segments, indices = schema.Int32VectorT(list(range(rows + 1))), schema.Int32VectorT([0] * rows)
    levels = [
        schema.DimensionMetadataT(kinds.DENSE, rows),
        schema.DimensionMetadataT(kinds.SPARSE_CSR, 0, vector, segments, vector, indices),
        schema.DimensionMetadataT(kinds.DENSE, 16),
    ]
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    data = g.values("int8", (rows, 16), bound=127)
    return g.tensor("int8", data.shape, scale, data=data, sparsity=sparsity)


def dynamic_range(g):
    x, scales = g.input("float32", (1, 4, 4, 4)), [0.001, 0.01, 0.1]
    rows = g.input("float32", (1, 3, 4))
    for shape, axis in [((4, 3), 1), ((3, 4), 0)]:
        weights = g.weights("int8", shape, scales, axis=axis, bound=127)
        g.add("BATCH_MATMUL", [rows, weights], "float32", "BatchMatMul", adjY=axis == 0)
    grouped = g.weights("int8", (4, 3, 3, 2), [0.01] * 4, bound=127), g.weights("float32", [4])
    g.add("CONV_2D", [x, *grouped], "float32", "Conv2D", **STRIDES)
    operands = rows, *filters(g, "hybrid", (3, 4), 0, rows)
    options = {"fusedActivationFunction": ACTIVATIONS.TANH}
    g.add("FULLY_CONNECTED", operands, "float32", "FullyConnected", **options)
    # Rows that were clipped at both ends have their zero point on a tie.
    limits = g.random.uniform(0.5, 6, (200, 1))
    clipped = given(g, "float32", limits * [-1, 0.3, 0.61, 1])
    operands = clipped, *filters(g, "hybrid", (3, 4), 0, clipped)
    g.add("FULLY_CONNECTED", operands, "float32", "FullyConnected", asymmetricQuantizeInputs=True)


def rare_types(g):
    x = g.input("float32", (2, 4))
    for dtype, zero_point in [("uint4", 8), ("int4", -1)]:
        stored = g.tensor(dtype, (4, 2), 0.5, zero_point, data=g.values("uint8", [4]))
        turned = g.add("TRANSPOSE", [stored, [1, 0]], (dtype, 0.5, zero_point), hidden=True)
        g.add("ADD", [x, g.add("DEQUANTIZE", [turned], "float32")], "float32", "Add")
        steps = g.add("QUANTIZE", [x], (dtype, 0.1, zero_point), hidden=True)
        g.add("DEQUANTIZE", [steps], "float32")
    table = g.weights("int8", (3, 4), [0.1, 0.2, 0.3])
    g.add("EMBEDDING_LOOKUP", [given(g, "int32", [2, 0]), table], "float16")
    g.add("RESHAPE", [x, g.add("CONCATENATION", [4, 2], "int32", "Concatenation")], "float32")
    image = g.input("int8", (1, 2, 2, 1))
    g.add("AVERAGE_POOL_2D", [image], "int8", "Pool2D", filterHeight=2, filterWidth=2, **STRIDES)


def counting(g):
    for bounds in [(0, 0.3, 0.1), (1000, 1000.5, 0.0001)]:
        g.add("RANGE", [given(g, "float32", bound) for bound in bounds], "float32")
    boxes = given(g, "float32", [[0, 0, 1, 2], [0, 0, 1, 1], [5, 5, 6, 6]])
    scores, floor = given(g, "float32", [0.9, 0.8, 0.7]), g.constant(0, "float32")
    for threshold in (g.constant(0.5, "float32"), given(g, "float32", 0), given(g, "float32", 0.6)):
        g.add("NON_MAX_SUPPRESSION_V4", [boxes, scores, 3, threshold, floor], ["int32", "int32"])


EDGES = [
    *(casts, infinities, infinities_in_layers, comparisons_with_nan, integer_overflow, odd_scales),
    *(rare_products, dynamic_range, rare_types, counting),
]


@pytest.mark.parametrize("add_to", EDGES)
def test_the_translation_gives_what_litert_does(add_to, tmp_path):
    add_to(g := Subgraph())
    assert_translated(g, tmp_path)


def test_the_device_gives_what_litert_does(tmp_path):
    """Where ONNX leaves the result open, ONNX Runtime does not speak for the device."""
    g = Subgraph()
    for add_to in (casts, infinities, infinities_in_layers, comparisons_with_nan):
        add_to(g)
    for add_to in (integer_overflow, odd_scales, counting):
        add_to(g)
    assert_on_device(g, "armeb", tmp_path)


@pytest.mark.parametrize("size", [4, -1])
def test_slices_from_every_start_to_every_end(size, tmp_path):
    g = Subgraph()
    x = g.input("float32", [size])
    bounds = [-9, -5, -4, -3, -1, 0, 2, 4, 9]
    for begin, end, stride in itertools.product(bounds, bounds, [-2, -1, 2]):
        part = g.add(
            "STRIDED_SLICE", [x, [begin], [end], [stride]], "float32", "StridedSlice", True
        )
        # LiteRT cannot hand over an empty tensor.
        g.add("PAD", [part, [[1, 0]]], "float32")
    begin = given(g, "int32", [-9])
    part = g.add("STRIDED_SLICE", [x, begin, [-20], [-1]], "float32", "StridedSlice", True)
    g.add("PAD", [part, [[1, 0]]], "float32")
    g.add("STRIDED_SLICE", [x, [2], [-2], [-1]], "float32", "StridedSlice", offset=True)
    fixed = g.input("float32", [4])
    g.add("STRIDED_SLICE", [fixed, begin, [0], [1]], "float32", "StridedSlice", shrinkAxisMask=1)
    assert_translated(g, tmp_path)


def test_sums_after_a_layer_pay_nothing_for_infinities(tmp_path):
    g = Subgraph()
    y = g.input("float32", (1, 4))
    for _ in range(3):
        operands = y, g.weights("float32", (4, 4)), None
        hidden = g.add("FULLY_CONNECTED", operands, "float32", "FullyConnected")
        y = g.add("ADD", [hidden, hidden], "float32", "Add")
    nodes = prepare_model(g.save(tmp_path / "model.tflite"), {}).source.model.graph.node
    assert [node.name for node in nodes if node.op_type == "Clip"] == ["FULLY_CONNECTED:0"]


def test_an_output_keeps_each_of_its_names(tmp_path):
    g = Subgraph()
    x = given(g, "float32", [-1, 2])
    y = g.add("RELU", [x], "float32")
    g.sign("serving_default", {"x": x}, {"a": y, "b": y, "same": x})
    source = prepare_model(g.save(tmp_path / "model.tflite"), {}).source
    feeds = {"x": np.float32([-1, 2])}
    expected = {"a": np.float32([0, 2]), "b": np.float32([0, 2]), "same": feeds["x"]}
    assert_same(source.runtime.run(feeds), expected)
    assert_same(Interpreter(source.model).run(feeds), expected)


def test_the_first_channels_scale_never_stands_for_the_others(tmp_path):
    g = Subgraph()
    operands = g.input("int8", [2], 0.1), g.constant([1, 1], "int8", [0.1, 0.2], name="gains")
    g.add("MUL", operands, ("int8", 0.1, 0), "Mul")
    with pytest.raises(InputError, match="'gains' has a scale for each channel"):
        prepare_model(g.save(tmp_path / "model.tflite"), {})


def test_raw_sums_of_bytes_never_pass_over_a_zero_point(tmp_path):
    g = Subgraph()
    operands = g.input("int8", (5, 16), 0.02, 3), g.weights("int8", (16, 2), 0.01)
    g.add("BATCH_MATMUL", operands, "int32", "BatchMatMul")
    with pytest.raises(InputError, match="zero points must be 0"):
        prepare_model(g.save(tmp_path / "model.tflite"), {})


@pytest.mark.parametrize("skipped", [1, 2])
def test_a_row_written_into_a_tensor_list_leaves_its_size_known(skipped, tmp_path):
    """With two rows skipped it is another operation, whose result is shorter."""
    g = Subgraph()
    rows, i = g.input("float32", (5, 2)), given(g, "int32", 2)

    def followed_by(index, rest):
        first = g.add("RESHAPE", [index, [1]], "int32", hidden=True)
        return g.add("CONCATENATION", [first, [rest]], "int32", "Concatenation", hidden=True)

    after = g.add("ADD", [i, skipped], "int32", "Add", hidden=True)
    head = g.add("SLICE", [rows, [0, 0], followed_by(i, -1)], "float32", hidden=True)
    tail = g.add("SLICE", [rows, followed_by(after, 0), [-1, -1]], "float32", hidden=True)
    g.add("CONCATENATION", [head, g.input("float32", (1, 2)), tail], "float32", "Concatenation")
    assert_translated(g, tmp_path)
    (output,) = prepare_model(tmp_path / "model.tflite", {}).source.model.graph.output
    assert (graphs.spec_of(output).shape == (5, 2)) == (skipped == 1)
