"""Softmax, resizing, ArgMax and conversions of bytes: LiteRT's bits, from integer instructions."""

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from helpers import model_of, saved
from tflite_files import Subgraph, run_to_the_bit, schema

from deploykit.compiler.graph.passes import run_passes
from deploykit.compiler.pipeline import lower
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile, shipped_profiles
from deploykit.reference.onnx_runtimes import Reference

PROFILES = ["host", "armeb", "mips"]


def assert_computes_no_floats(path):
    """A float may be loaded, stored and reinterpreted, which takes no helper."""
    program = lower(prepare_model(path, {}).graph, load_profile("mips"))
    text = program.module.script()
    assert 'Cast("float' not in text and "T.float32(" not in text
    assert not program.description.notes


@pytest.mark.parametrize("profile", PROFILES)
def test_a_softmax_is_one_kernel(profile, tmp_path):
    g = Subgraph()
    for dtype, shape, scale, result in [
        ("int8", (40, 3, 16), 0.11, ("int8", 1 / 256, -128)),
        ("uint8", (-1 if profile == "host" else 3, 1001), 0.2, ("uint8", 1 / 256, 0)),
        ("int8", (300, 2), 0.02, ("int16", 1 / 65536, -32768)),
    ]:
        x = g.values(dtype, [abs(size) for size in shape]) // 2
        x[..., :9:4] |= 0x70
        # A sum that is a power of two has a reciprocal that saturates.
        x[0, ..., 1:] = x[0, ..., :1] if shape[-1] <= 16 else x[0, 1:]
        g.add("SOFTMAX", [g.input(dtype, shape, scale, value=x)], result, "Softmax", beta=1.0)
    assert run_to_the_bit(g, profile, tmp_path, least_values=3) == ["SOFTMAX"] * 3


@pytest.mark.parametrize("profile", PROFILES)
def test_bilinear_resizing_and_the_arg_max_after_it(profile, tmp_path):
    g = Subgraph()
    for dtype, size, options in [
        ("uint8", (33, 65), {"alignCorners": True}),
        ("uint8", (24, 80), {"halfPixelCenters": True}),
        ("int8", (6, 10), {"halfPixelCenters": True}),
        ("int8", (7, 3), {}),
    ]:
        x, kind = g.input(dtype, (2, 3, 5, 21), 0.1), (dtype, 0.1)
        g.add("RESIZE_BILINEAR", [x, size], kind, "ResizeBilinear", **options)
    for kind, table in ("ARG_MAX", "ArgMax"), ("ARG_MIN", "ArgMin"):
        x = g.input("uint8", (1, 3, 3, 21), 0.1, value=g.values("uint8", (1, 3, 3, 21)) // 64)
        options = {"alignCorners": True, "hidden": True}
        large = g.add("RESIZE_BILINEAR", [x, (33, 33)], ("uint8", 0.1), "ResizeBilinear", **options)
        g.add(kind, [large, 3], "int64", table, outputType=schema.TensorType.INT64)
    run_to_the_bit(g, profile, tmp_path, least_values=3)
    if profile == "mips":
        assert_computes_no_floats(tmp_path / "model.tflite")


def test_a_gpu_gets_a_softmax_that_its_threads_can_share(tmp_path):
    g = Subgraph()
    g.add("SOFTMAX", [g.input("int8", (40, 16), 0.1)], ("int8", 1 / 256, -128), "Softmax", beta=1.0)
    graph = prepare_model(g.save(tmp_path / "m.tflite"), {}).graph
    gpu = next(p for p in map(load_profile, shipped_profiles()) if p.gpu)
    for profile, is_one_kernel in (gpu, False), (load_profile("host"), True):
        operators = {node.op_type for node in run_passes(graph.proto, profile=profile).graph.node}
        assert ("SoftmaxOfBytes" in operators) == is_one_kernel


def test_the_place_of_an_extreme_byte():
    random = np.random.default_rng(0)
    inputs = {
        "a": random.integers(-128, -124, (5, 256, 19), np.int8),
        "b": random.integers(250, 256, (3, 257), np.uint8),
    }
    body = " ".join(
        f"y{name}{last}{x} = Arg{name}<axis=1, select_last_index={last}, keepdims={last}>({x})"
        for name in ("Max", "Min")
        for last in (0, 1)
        for x in inputs
    )
    model = model_of(body, inputs)
    actual = outputs_ahead_of_time(load_profile("host"), model, inputs, emulated=False)
    for name, wanted in Reference(model, list(actual)).run(inputs).items():
        np.testing.assert_array_equal(actual[name], wanted, name, strict=True)


def floats_around_steps(scale):
    """The floats nearest to every tie and to every step, and those at the ends of the range."""
    halves = (np.arange(-600, 601) * 0.5 * scale).astype(np.float32)
    near = (halves.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    ends = np.float32([0, -0.0, 1e-45, -1e-38, 1e-9 * scale, 1e4 * scale, -1e4 * scale])
    return np.concatenate([near[np.isfinite(near)], ends])


SCALES = np.float32([1 / 255, 0.25, 0.0186584, 3.1e-12, 7.7e9])


def test_onnx_quantizes_and_dequantizes_with_no_fpu(tmp_path):
    extremes = np.float32([np.inf, -np.inf, np.nan, -np.nan, 3e38, -3e38])
    inputs = {f"x{i}": np.append(floats_around_steps(s), extremes) for i, s in enumerate(SCALES)}
    zeros = np.uint8(0), np.int8(3), np.uint8(255), np.int8(-128), np.uint8(114)
    stored = {f"s{i}": s for i, s in enumerate(SCALES)} | {f"z{i}": z for i, z in enumerate(zeros)}
    body = " ".join(
        f"yq{i} = QuantizeLinear(x{i}, s{i}, z{i})  yd{i} = DequantizeLinear(yq{i}, s{i}, z{i})"
        for i in range(len(SCALES))
    )
    model = model_of(body, inputs, 21, **stored)
    assert_computes_no_floats(saved(model, tmp_path / "m.onnx"))
    without, with_fpu = (
        outputs_ahead_of_time(load_profile(name), model, inputs, name != "host")
        for name in ("mips", "host")
    )
    for name, wanted in with_fpu.items():
        assert len(np.unique(wanted)) == 256
        assert without[name].tobytes() == wanted.tobytes(), name


def test_tflite_needs_no_fpu_for_the_floats_that_converters_leave(tmp_path):
    """As at the end of MoveNet."""
    g = Subgraph()

    def real(x):
        return g.add("DEQUANTIZE", [x], "float32", hidden=True)

    for scale, zero in zip(SCALES, (-128, 0, 5, 127, -77), strict=True):
        x = floats_around_steps(scale)
        g.add("QUANTIZE", [g.input("float32", x.shape, value=x)], ("int8", scale, zero))
    picture = g.add("CAST", [g.input("uint8", (1, 20, 30, 3))], "float32", hidden=True)
    picture = g.add("QUANTIZE", [picture], ("int8", 1.0, -128), hidden=True)
    means = g.constant([[[[127, 95, 12]]]], "int8", 0.5, -128)
    g.add("SUB", [picture, means], ("int8", 1.1, -9), "Sub")
    counts = g.input("int32", (200,), value=np.arange(-100, 100))
    g.add("QUANTIZE", [g.add("CAST", [counts], "float32", hidden=True)], ("int8", 0.4, -100))
    a, b = g.input("int8", (50, 40), 0.004, -128), g.input("int8", (40,), 9.0, -128)
    root = g.add("SQRT", [real(b)], "float32", hidden=True)
    steps = g.add("QUANTIZE", [root], ("int8", 0.2, -128), hidden=True)
    raised = g.add("ADD", [steps, g.constant(127, "int8", 0.007, -128)], ("int8", 0.2, -128), "Add")
    ratio = g.add("DIV", [real(a), real(raised)], "float32", "Div", hidden=True)
    g.add("DEQUANTIZE", [g.add("QUANTIZE", [ratio], ("int8", 0.001, -128))], "float32")
    run_to_the_bit(g, "mips", tmp_path)
    assert_computes_no_floats(tmp_path / "model.tflite")
