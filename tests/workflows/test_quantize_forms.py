"""What `quantize` does to convolutions before it rounds, and a float TFLite file."""

import importlib

import numpy as np
import onnx
import pytest
from helpers import model_of, normal
from tflite_files import Subgraph

import deploykit
from deploykit.quantization.compensation import compensated_weights
from deploykit.quantization.cross_layer import with_even_channels
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows.evaluation.costs import Costs

BRANCHES = """
    a = Conv<pads = [1, 1, 1, 1]>(x, wa, ba)
    r = Relu(a)
    d = Conv<group = 4, pads = [1, 1, 1, 1]>(r, wd)
    p = Pad(r, pads)
    e = Conv(d, we)
    s = Add(p, e)
    m = MaxPool<kernel_shape = [1, 1]>(s)
    f = Conv(x, wf)
    t = Tanh(f)
    j = Concat<axis = 1>(t, m, d)
    y = Conv<group = 2>(j, wy)
"""


def watcher(model, samples):
    def watch(names):
        exposed = onnx.ModelProto.FromString(model.SerializeToString())
        inner = [name for name in dict.fromkeys(names) if name not in ("x", "y")]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        reference = Reference(exposed, [*inner, "y"])
        return ({"x": x, **reference.run({"x": x})} for x in samples)

    return watch


def test_channels_are_evened_and_the_outputs_stay():
    sizes, samples = np.float32([1, 0.1, 0.03, 0.3]), normal(4, 1, 2, 6, 6)
    model = model_of(
        BRANCHES,
        {"x": samples[0]},
        wa=normal(4, 2, 3, 3) * sizes.reshape(4, 1, 1, 1),
        ba=sizes,
        wd=normal(4, 1, 3, 3),
        pads=np.array([0, 1, 0, 0, 0, 1, 0, 0]),
        we=normal(6, 4, 1, 1) / 100,
        wf=normal(2, 2, 1, 1) / 10,
        wy=normal(2, 6, 1, 1),
    )
    model = onnx.shape_inference.infer_shapes(model)
    evened = with_even_channels(model, watcher(model, samples))
    before, after = (next(watcher(each, samples)(["r", "t"])) for each in (model, evened))
    np.testing.assert_allclose(after["y"], before["y"], rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(after["t"], before["t"])
    peaks = [each["r"].max((0, 2, 3)) for each in (before, after)]
    assert peaks[1].max() == peaks[0].max() and peaks[1][1] > 4 * peaks[0][1]


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("pads = [1, 0, 1, 2], strides = [2, 1]", (8, 4, 3, 3)),
        ('group = 4, auto_pad = "SAME_UPPER"', (8, 1, 5, 5)),
        ("group = 2, dilations = [2]", (8, 2, 7)),
    ],
)
def test_compensated_weights_err_less_than_the_nearest_on_other_samples(attributes, shape):
    size = (1, 4, 24, 24)[: len(shape)]
    samples = normal(40, *size).cumsum(-1).cumsum(2) + 20
    weights = normal(*shape)

    def layer(w):
        return model_of(f"y = Conv<{attributes}>(x, w)", {"x": samples[0]}, w=np.float32(w))

    def error(w):
        return np.std([each["y"] for each in watcher(layer(w - weights), samples[20:])([])])

    rounded = compensated_weights(layer(weights), watcher(layer(weights), samples[:20]))["y"]
    scales = np.abs(weights).max(tuple(range(1, len(shape))), keepdims=True) / 127
    np.testing.assert_allclose(
        rounded / scales, np.rint(rounded / scales).clip(-127, 127), atol=1e-3
    )
    assert error(rounded) < error(np.rint(weights / scales) * scales) / 2


def test_a_float_tflite_file_becomes_integers_throughout(tmp_path, monkeypatch):
    module = importlib.import_module("deploykit.workflows.quantize")
    monkeypatch.setattr(module, "costs_of", lambda *_: Costs())
    graph, samples = Subgraph(), normal(40, 1, 6, 6, 3)
    x, results = graph.input("float32", [1, 6, 6, 3], name="x"), []
    for shape in ((4, 3, 3, 3), (2, 1, 1, 4)):
        weights = [graph.constant(normal(*each), "float32") for each in (shape, shape[:1])]
        x = graph.add("CONV_2D", [x, *weights], "float32", "Conv2D", strideH=1, strideW=1)
        results.append(x)
    graph.returns(results[-1])
    path = graph.save(tmp_path / "m.tflite")
    result = deploykit.quantize(path, dataset={"x": samples}, output=tmp_path / "q.onnx")
    assert (result.int8_layers, result.left_in_float, result.before.file_bytes) == (
        2,
        {},
        path.stat().st_size,
    )
    operators = {node.op_type for node in onnx.load(result.output).graph.node}
    assert operators == {"Conv", "Transpose", "QuantizeLinear", "DequantizeLinear"}
    found = deploykit.evaluate(result.output, profile="host", dataset={"x": samples}, against=path)
    assert found.errors[0].snr_db > 25
