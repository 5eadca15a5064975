"""What lies between quantized layers becomes part of them, and changes no bit."""

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from helpers import model_of, normal, saved
from tflite_files import SAME, VALID, Subgraph, run_to_the_bit

from deploykit.compiler.pipeline import lower
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile

STEP = ("int8", 0.05, -20)


def convolved(g, x, channels, filters, size, padding=SAME, stride=1, kind="CONV_2D"):
    """One column's scale is too large for the quick way to requantize."""
    scales = g.random.uniform(0.5, 1, filters) * 0.01 / size / np.sqrt(channels)
    scales[-1] = 0.9
    axis, table = (0, "Conv2D") if kind == "CONV_2D" else (3, "DepthwiseConv2D")
    shape = (filters, size, size, channels) if axis == 0 else (1, size, size, filters)
    operands = x, g.weights("int8", shape, scales, axis=axis)
    bias = g.weights("int32", [filters], scales * x.scale)
    options = {"padding": padding, "strideH": stride, "strideW": stride}
    options |= {"depthMultiplier": 1} if axis else {}
    return g.add(kind, [*operands, bias], ("int8", 0.06, 3), table, hidden=True, **options)


def silu(g, x):
    gate = g.add("LOGISTIC", [x], ("int8", 1 / 256, -128), hidden=True)
    return g.add("MUL", [x, gate], STEP, "Mul", hidden=True)


def channels_of(g, x, start, end):
    bounds = [0, 0, 0, start], [0, 0, 0, end], [1] * 4
    masks = {"beginMask": 7, "endMask": 7}
    return g.add("STRIDED_SLICE", [x, *bounds], STEP, "StridedSlice", hidden=True, **masks)


def padded(g, x):
    return g.add("PAD", [x, [[0, 0], [1, 1], [2, 0], [0, 0]]], STEP, hidden=True)


def yolo_block(batch):
    g = Subgraph()
    x = g.input(STEP[0], (batch, 21, 17, 5), *STEP[1:])
    both = silu(g, convolved(g, padded(g, x), 5, 37, 3, VALID, stride=2))
    left, right = channels_of(g, both, 0, 18), channels_of(g, both, 18, 37)
    inner = silu(g, convolved(g, right, 19, 19, 3))
    total = g.add("SUB", [right, inner], STEP, "Sub", hidden=True)
    joined = g.add("CONCATENATION", [left, right, total], STEP, "Concatenation", True, axis=3)
    mixed = silu(g, convolved(g, joined, 56, 7, 1))
    each = convolved(g, padded(g, mixed), 1, 7, 3, VALID, kind="DEPTHWISE_CONV_2D")
    g.returns(silu(g, g.add("ADD", [each, mixed], STEP, "Add", hidden=True)), total)
    return g


@pytest.mark.parametrize(
    ("profile", "batch"), [("host", -1), ("aarch64-dotprod", 2), ("armeb", 1), ("mips", 1)]
)
def test_a_block_of_yolo_is_one_kernel_for_each_convolution(profile, batch, tmp_path):
    kernels = run_to_the_bit(yolo_block(batch), profile, tmp_path, threads=3)
    # Winograd's method reads its input in place, so a slice stays.
    assert [kinds.replace("STRIDED_SLICE ", "") for kinds in kernels if "CONV" in kinds] == [
        "PAD CONV_2D LOGISTIC MUL",
        "CONV_2D LOGISTIC MUL SUB",
        "CONCATENATION CONV_2D LOGISTIC MUL",
        "PAD DEPTHWISE_CONV_2D ADD LOGISTIC MUL",
    ]
    assert [kinds for kinds in kernels if "CONV" not in kinds] in ([], ["STRIDED_SLICE"])


def test_a_layer_whose_input_is_also_its_residual_does_not_overwrite_it(tmp_path):
    g = Subgraph()
    x = silu(g, g.input(STEP[0], (1, 8, 8, 17), *STEP[1:]))
    x = channels_of(g, x, 0, 16)
    for size in (1, 3, 1):
        x = g.add("ADD", [x, convolved(g, x, 16, 16, size)], STEP, "Add", hidden=True)
    g.returns(x)
    kernels = run_to_the_bit(g, "aarch64-dotprod", tmp_path)
    assert kernels[0] == "LOGISTIC MUL" and kernels[-2:] == ["CONV_2D ADD"] * 2


@pytest.mark.parametrize("profile", ["host", "armeb"])
def test_a_layer_whose_sums_are_scaled_up_is_still_one_kernel(profile, tmp_path):
    """Calibration leaves such scales where a channel hardly moves. Its sums then wrap around."""
    g = Subgraph()
    x = g.input("int8", (1, 5, 6, 70), 1.0, value=g.values("int8", (1, 5, 6, 70), 3))
    scales = np.resize([0.01, 0.02, 1.3, 5.0, 0.7 * 2**20, 0.7 * 2**31, 2.0**40], 70)
    operands = x, g.weights("int8", (1, 3, 3, 70), scales, axis=3, bound=2)
    options = {"padding": SAME, "strideH": 1, "strideW": 1}
    bias = g.weights("int32", [70], scales, bound=5)
    g.add("DEPTHWISE_CONV_2D", [*operands, bias], ("int8", 1.0), "DepthwiseConv2D", **options)
    operands = (
        x,
        g.weights("int8", (9, 1, 1, 70), 2.5, bound=1),
        g.weights("int32", [9], 2.5, bound=5),
    )
    g.add("CONV_2D", operands, ("int8", 1.0), "Conv2D", **options)
    assert run_to_the_bit(g, profile, tmp_path) == ["DEPTHWISE_CONV_2D", "CONV_2D"]


def test_the_same_in_qdq_form(tmp_path):
    def layer(name, source, filters):
        return f"""
            {name}w = DequantizeLinear({filters}, ws)  {name}c = Conv({source}, {name}w)
            {name}q = QuantizeLinear({name}c, t, u)  {name} = DequantizeLinear({name}q, t, u)
        """

    def requantized(name, formula):
        return f"""{name}f = {formula}
            {name}q = QuantizeLinear({name}f, s, z)  {name} = DequantizeLinear({name}q, s, z)
        """

    body = f"""
        a = DequantizeLinear(x, s, z)  {requantized("p", "Pad(a, pads)")}
        {layer("b", "p", "wide")}  g = Sigmoid(b)  {requantized("m", "Mul(b, g)")}
        l, r = Split<axis=1, num_outputs=2>(m)  {layer("c", "r", "narrow")}
        {requantized("e", "Add(r, c)")}  {requantized("j", "Concat<axis=1>(l, e)")}
        {layer("d", "j", "last")}  y = Identity(dq)
    """
    x = np.random.default_rng(0).integers(0, 256, (1, 4, 6, 7), np.uint8)
    shapes = {"wide": (20, 4, 3, 3), "narrow": (10, 10, 1, 1), "last": (9, 20, 1, 1)}
    stored = {name: (normal(*shape) * 30).astype(np.int8) for name, shape in shapes.items()}
    stored |= {"s": np.float32(0.031), "z": np.uint8(90), "t": np.float32(0.043)}
    stored |= {"u": np.uint8(131), "ws": np.float32(0.004), "pads": np.array([0, 0, 1, 1] * 2)}
    model, host = model_of(body, {"x": x}, 21, **stored), load_profile("host")
    graph = prepare_model(saved(model, tmp_path / "m.onnx"), {}).graph
    calls = [call for call, _ in lower(graph, host).description.running]
    assert [call.schedule for call in calls] == ["generic", *["quantized"] * 3, "generic"]
    named = {node.partition(":")[0] for call in calls[1:4] for node in call.nodes}
    assert named >= {"Pad", "Conv", "Sigmoid", "Mul", "Split", "Add", "Concat"}
    fused, apart = (
        outputs_ahead_of_time(host, model, {"x": x}, False, disabled_passes=passes)["y"]
        for passes in ([], ["PackIntegers"])
    )
    assert len(np.unique(fused)) > 20
    np.testing.assert_array_equal(fused, apart)
