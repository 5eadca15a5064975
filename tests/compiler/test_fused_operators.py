"""Files as ONNX Runtime's own optimiser and quantizer write them."""

import numpy as np
import onnx
from helpers import DIGITS, assert_matches, model_of, normal, saved

import deploykit
from deploykit.reference.onnx_runtimes import import_onnx_runtime


def optimised(path, level="ORT_ENABLE_EXTENDED"):
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(result := path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return result


def operators_of(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_fused_layers_are_tuned_and_verified_as_plain_ones(tmp_path):
    path = optimised(saved(onnx.load(DIGITS), tmp_path / "m.onnx"))
    assert "FusedConv" in operators_of(path)
    assert deploykit.verify(path, profile="armeb").passed
    plain, fused = (
        deploykit.build(model, profile="host", output=tmp_path / "b").kernels
        for model in (DIGITS, path)
    )
    assert [kernel.schedule for kernel in fused] == [kernel.schedule for kernel in plain]


def test_a_dynamically_quantized_recurrent_model(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    body = """
        h = LSTM<hidden_size=24, direction="bidirectional">(x, w, r, b)
        p = MatMul(h, v) y = Add(p, c)
    """
    weights = {"w": normal(2, 96, 10) / 3, "r": normal(2, 96, 24) / 4, "b": normal(2, 192) / 4}
    weights |= {"v": normal(24, 7), "c": normal(7)}
    model = model_of(body, {"x": normal(9, 2, 10)}, 18, [("x", 0, "t")], **weights)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["t", 2, 2, 7]))
    quantize_dynamic(saved(model, tmp_path / "m.onnx"), tmp_path / "q.onnx")
    path = optimised(tmp_path / "q.onnx")
    assert operators_of(path) >= {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
    assert deploykit.verify(path, profile="armeb").passed


def test_grouped_attention_on_a_padded_prompt_and_then_on_a_token():
    body = """
        y, y_keys, y_values = vendor.GroupQueryAttention
            <num_heads=2, kv_num_heads=1, do_rotary=1>
            (qkv, "", "", keys, values, lasts, total, cosines, sines)
    """

    def step(length, past, lengths):
        cache = {name: normal(2, 1, past, 16, seed=len(name)) for name in ("keys", "values")}
        sizes = {"lasts": np.int32(lengths) - 1, "total": np.array(past + length, np.int32)}
        return {"qkv": normal(2, length, 64), **cache, **sizes}

    sets = [step(1, 6, [7, 3]), step(6, 0, [6, 2])]
    symbolic = [("qkv", 1, "new"), ("keys", 2, "past"), ("values", 2, "past")]
    tables = {"cosines": np.cos(normal(9, 8)), "sines": np.sin(normal(9, 8))}
    model = model_of(body, sets[0], 18, symbolic, **tables)
    model.opset_import[1].domain = model.graph.node[0].domain = "com.microsoft"
    assert_matches("host", model, *sets)
