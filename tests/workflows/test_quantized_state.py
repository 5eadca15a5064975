"""State whose two ends are quantized apart: it starts at the zero point, and is rescaled."""

import subprocess

import numpy as np
import pytest
from helpers import model_of, normal, saved, sh
from tflite_files import Subgraph, by_litert

import deploykit
from deploykit.reference.onnx_runtimes import Reference

X = normal(6, 2, 4) / 2
# The type, scale and zero point of each state's input, and then of its output.
ENDS = {
    "bytes": (("uint8", 0.021, 100), ("int8", 0.033, -7)),
    "shorts": (("int16", 1.3e-4, 300), ("int16", 3.1e-4, -20)),
    "channels": (("int8", [0.02, 0.03, 0.05, 0.07], 9), ("int8", 0.041, 9)),
    "narrowed": (("int8", 0.027, -30), ("float32", 1, 0)),
    "widened": (("float32", 1, 0), ("uint8", 0.029, 128)),
    "linear": (("uint8", 0.023, 60), ("uint8", 0.037, 140)),
    "alike": (("int8", 0.02, -128), ("int8", 0.02, -128)),
    "cache": (("int8", 0.019, 5), ("int8", 0.013, -3)),
}
BODY = """
    a = DequantizeLinear(bytes, bytes_s, bytes_z)  a2 = Add(a, x)
    y_bytes = QuantizeLinear(a2, y_bytes_s, y_bytes_z)
    b = com.microsoft.DequantizeLinear(shorts, shorts_s, shorts_z)  b2 = Add(b, x)
    y_shorts = com.microsoft.QuantizeLinear(b2, y_shorts_s, y_shorts_z)
    c = DequantizeLinear(channels, channels_s, channels_z)  c2 = Add(c, x)
    y_channels = QuantizeLinear(c2, y_channels_s, y_channels_z)
    d = DequantizeLinear(narrowed, narrowed_s, narrowed_z)  y_narrowed = Add(d, x)
    e = Add(widened, x)  y_widened = QuantizeLinear(e, y_widened_s, y_widened_z)
    f = QLinearMatMul(linear, linear_s, linear_z, w, one, w_z, y_linear_s, y_linear_z)
    y_linear = Identity(f)
    g = QuantizeLinear(x, alike_s, alike_z)  g2 = Concat<axis = 1>(alike, g)
    y_alike = Slice(g2, two, six, last)  g3 = DequantizeLinear(g2, alike_s, alike_z)
    h = DequantizeLinear(cache, cache_s, cache_z)  h2 = Concat<axis = 1>(h, x)
    y_cache = QuantizeLinear(h2, y_cache_s, y_cache_z)
    all = Concat<axis = 1>(a2, b2, c2, y_narrowed, e, g3, h2)
    linear_real = DequantizeLinear(f, y_linear_s, y_linear_z)
    sum = ReduceSum(all, last)  y = Add(sum, linear_real)
"""
STATE = {name: f"y_{name}" for name in ENDS}


def rescaled(array, source, target):
    real = (array.astype(np.float64) - source[2]) * np.float32(source[1])
    if target[0] == "float32":
        return real.astype(np.float32)
    limits = np.iinfo(target[0])
    steps = np.rint(real / np.float32(target[1])) + target[2]
    return np.clip(steps, limits.min, limits.max).astype(target[0])


def initial_state(batch, cached=0):
    sizes = dict.fromkeys(ENDS, 4) | {"cache": cached}
    return {n: np.full((batch, sizes[n]), zero, dtype) for n, ((dtype, _, zero), _) in ENDS.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    stored = {"two": [2], "six": [6], "last": [1], "one": np.float32(1), "w_z": np.uint8(0)}
    stored["w"] = np.eye(4, dtype=np.uint8)
    for name, ends in ENDS.items():
        for end, (dtype, scale, zero) in zip((name, f"y_{name}"), ends, strict=True):
            stored[f"{end}_s"] = np.float32(scale)
            stored[f"{end}_z"] = np.full(np.shape(scale), zero, dtype)
    inputs = {"x": X[0], **initial_state(2, 1)}
    symbolic = [*((name, 0, "batch") for name in inputs), ("cache", 1, "length")]
    proto = model_of(BODY, inputs, symbolic=symbolic, **stored)
    proto.opset_import[1].domain = "com.microsoft"
    return saved(proto, tmp_path_factory.mktemp("quantized") / "m.onnx")


@pytest.fixture(scope="module")
def expected(model):
    """Every output of every step, but for the cache."""
    reference, state, steps = Reference(model, ["y", *STATE.values()]), initial_state(2), []
    for x in X:
        steps.append(reference.run({"x": x, **state}))
        state = {n: rescaled(steps[-1][f"y_{n}"], out, into) for n, (into, out) in ENDS.items()}
    return {name: np.stack([s[name] for s in steps]) for name in steps[0] if name != "y_cache"}


@pytest.fixture(scope="module")
def bundle(model):
    options = {"state": STATE, "max_shapes": {"x": (3, 4), "cache": (3, 40)}}
    inputs = {"x": X[0]}
    output = model.with_name("bundle")
    return deploykit.build(model, profile="host", output=output, inputs=inputs, **options).bundle


def assert_stream(found, expected):
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name], wanted, 0, 1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize("aot", [False, True])
def test_every_kind_of_pair_is_carried_and_reset(bundle, expected, aot):
    with deploykit.load(bundle, aot=aot) as loaded:
        for _ in range(2):
            steps = [loaded.run({"x": x}) for x in X]
            assert_stream({n: np.stack([step[n] for step in steps]) for n in steps[0]}, expected)
            loaded.reset()


def test_verify_holds_the_device_to_the_reference(model):
    result = deploykit.verify(model, profile="host", state=STATE, dataset={"x": X})
    assert (result.passed, result.stream.samples) == (True, len(X))


def test_the_reference_carries_them_by_itself(bundle, model):
    result = deploykit.evaluate(bundle, dataset={"x": X}, against=model)
    assert len(result.errors) == len(ENDS)
    assert max(error.max_abs_error for error in result.errors) < 1e-4


SDK_PROGRAM = """
#include <deploykit.h>
#include <stdio.h>
int main(int count, char** words) {
  const int64_t shape[] = {2, 4};
  deploykit_tensor x = {"x", "float32", 2, shape, NULL, 32}, y;
  deploykit_model* model;
  float data[8];
  if (deploykit_open(words[count - 1], &model)) return 1;
  for (x.data = data; fread(data, 32, 1, stdin); fwrite(y.data, y.bytes, 1, stdout)) {
    if (deploykit_set_input(model, &x) || deploykit_run(model)) return 2;
    if (deploykit_get_output(model, "y", &y)) return 3;
  }
  return 0;
}
"""
# It has no argument for any state's output, whether that is rescaled or not.
AOT_PROGRAM = """
#include <m_model.h>
#include <stdio.h>
static char workspace[M_MODEL_WORKSPACE_BYTES];
int main(void) {
  int64_t shape[] = {2, 4}, y_shape[2];
  float x[8], y[M_MODEL_OUTPUT0_COUNT];
  m_model_state state;
  for (m_model_reset(&state); fread(x, 32, 1, stdin); fwrite(y, 32, 1, stdout)) {
    if (m_model_run(x, shape, y, y_shape, &state, workspace)) return 2;
  }
  return 0;
}
"""


@pytest.mark.parametrize("aot", [False, True])
def test_both_exports_start_a_whole_batch_at_the_zero_point(bundle, expected, tmp_path, aot):
    export = deploykit.export(bundle, output=tmp_path / "export", aot=aot)
    source, program = tmp_path / "main.c", tmp_path / "main"
    source.write_text(AOT_PROGRAM if aot else SDK_PROGRAM)
    words = [export.folder / "bin/cc", "-I", export.folder / "include", source, export.library]
    sh(*words, "-o", program)
    done = subprocess.run([program, bundle], input=X.tobytes(), capture_output=True, check=True)
    found = np.frombuffer(done.stdout, np.float32).reshape(X.shape)
    np.testing.assert_allclose(found, expected["y"], atol=1e-4)


def test_a_tflite_file(tmp_path):
    """One output has its input's name in the signature, and so another in the translation."""
    ends = {
        "h": (("int8", 0.02, -100), ("int8", 0.047, 3)),
        "c": (("int16", 2e-4, 0), ("int16", 3.317e-4, 0)),
    }
    graph, inputs, outputs = Subgraph(), {}, {}
    for name, ((dtype, scale, zero), result) in ends.items():
        for each in (name, f"x{name}"):
            inputs[each] = graph.input(dtype, [4], scale, zero, name=each)
        outputs[name] = graph.add("ADD", [inputs[name], inputs[f"x{name}"]], result, "Add")
    graph.sign("serving_default", inputs, {"h": outputs["h"], "next_c": outputs["c"]})
    path = graph.save(tmp_path / "m.tflite")
    samples = {
        "xh": graph.values("int8", (5, 4), 20) - 80,
        "xc": graph.values("int16", (5, 4), 3000),
    }

    state = {name: np.full(4, zero, dtype) for name, ((dtype, _, zero), _) in ends.items()}
    steps = []
    for xh, xc in zip(*samples.values(), strict=True):
        steps.append(list(by_litert(path, {"xh": xh, "xc": xc, **state})[0].values()))
        state = {n: rescaled(a, *ends[n][::-1]) for n, a in zip(ends, steps[-1], strict=True)}

    names = [tensor.name for tensor in deploykit.inspect(path).outputs]
    pairs = dict(zip(ends, names, strict=True))
    kept = deploykit.build(path, profile="armeb", output=tmp_path / "bundle", state=pairs).bundle
    found = deploykit.run(kept, dataset=samples).outputs
    assert list(found) == names
    for position, name in enumerate(names):
        np.testing.assert_array_equal(found[name], [step[position] for step in steps])
    result = deploykit.verify(kept)
    assert (result.passed, result.stream.samples, result.stream.max_abs_error) == (True, 8, 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "a, b = Split<num_outputs = 2>(h)  c = DequantizeLinear(a, s, z) "
            "d = DequantizeLinear(b, s, zero)  e = Concat<axis = 0>(c, d)",
            "'h' has no single scale",
        ),
        ("a = MatMulInteger(h, w, zero)  e = Cast<to = 1>(a)", "'h' has no single scale"),
    ],
)
def test_a_pair_that_cannot_be_related_is_refused(tmp_path, body, message):
    stored = {"s": np.float32(0.1), "z": np.int8(3), "zero": np.int8(0), "w": np.eye(4, dtype="i1")}
    proto = model_of(f"{body} y = QuantizeLinear(e, s, z)", {"h": np.zeros(4, np.int8)}, **stored)
    with pytest.raises(deploykit.InputError, match=message):
        deploykit.inspect(saved(proto, tmp_path / "m.onnx"), state={"h": "y"})
