"""The rule for quantized models passes rounding, and fails faults that are no larger."""

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import scalar
from deploykit.compiler.graph.editing import users_nodes
from deploykit.compiler.operators import quantization, registry
from deploykit.data.params import read_params, write_params
from deploykit.data.tensors import is_float
from deploykit.frontend import transform
from deploykit.package.bundle import folder

X = {"x": normal(64, 96)}


@pytest.fixture(scope="module", params=["QDQ", "QOperator", "dynamic"])
def model(request, tmp_path_factory):
    from onnxruntime import quantization as tools

    class Calibration(tools.CalibrationDataReader):
        sets = iter([X])

        def get_next(self):
            return next(self.sets, None)

    place = tmp_path_factory.mktemp("quantized")
    layers = (
        f"[m{i}] a{i} = MatMul(x{i or ''}, w{i}) b{i} = Tanh(a{i}) x{i + 1} = Add(b{i}, x{i or ''})"
        for i in range(12)
    )
    weights = {f"w{i}": normal(96, 96, seed=i) / 9 for i in range(12)}
    plain = model_of(f"{' '.join(layers)} y = Neg(x12)", X, **weights)
    plain.graph.output[0].type.tensor_type.elem_type = 1
    paths = saved(plain, place / "float.onnx"), place / "quantized.onnx"
    if request.param == "dynamic":
        tools.quantize_dynamic(*paths)
    else:
        form, kind = tools.QuantFormat[request.param], tools.QuantType.QUInt8
        tools.quantize_static(*paths, Calibration(), form, activation_type=kind)
    return paths[1]


def nudge_rounding(monkeypatch, shift):
    """Where floats are quantized, and where sums are."""
    real, real_fixed_point = quantization.quantized, transform._OWN_STEPS[transform.FIXED_POINT]

    def fixed_point(*operands, **options):
        bias, multiplier, bits, offset = real_fixed_point(*operands, **options)
        return [bias, (multiplier * (1 - shift / 30)).astype(np.int32), bits, offset]

    def quantized(context, steps, *rest):
        return real(context, context.apply("Add", steps, scalar(shift, steps.dtype)), *rest)

    monkeypatch.setattr(quantization, "quantized", quantized)
    monkeypatch.setitem(transform._OWN_STEPS, transform.FIXED_POINT, fixed_point)


def test_a_difference_in_the_last_bits_passes(model, monkeypatch, tmp_path):
    nudge_rounding(monkeypatch, 4e-5)
    result = deploykit.verify(model, profile="host")
    assert result.passed
    assert any("each kernel agrees with ONNX Runtime" in note for note in result.notes)
    assert not deploykit.verify(model, profile="host", atol=1e-4).passed
    assert deploykit.verify(
        deploykit.build(model, profile="host", output=tmp_path / "b").bundle
    ).passed


def test_on_big_endian(model):
    assert deploykit.verify(model, profile="armeb").passed


def test_rounding_at_the_wrong_place_fails_though_the_outputs_barely_move(model, monkeypatch):
    nudge_rounding(monkeypatch, 0.03)
    result = deploykit.verify(model, profile="host")
    assert (result.passed, result.diagnosis.side) == (False, "compiler")


def test_a_fault_in_one_layer_fails_there(model, monkeypatch):
    real = registry.convert

    def convert(context, node):
        results = real(context, node)
        if "Tanh:b7" not in users_nodes(node.proto) or node.op_type == "Constant":
            return results
        tensor = Tensor(context, results[0])
        if is_float(tensor.dtype):
            return [(tensor * 1.003).value]
        # The top quarter of its table's range is one step low.
        return [tensor.replaced(tensor.apply("Greater", 191), tensor - 1).value]

    monkeypatch.setattr(registry, "convert", convert)
    result = deploykit.verify(model, profile="host")
    assert not result.passed
    assert "Tanh:b7" in result.diagnosis.kernel.nodes


@pytest.mark.parametrize("rows", [1, 64])
def test_a_bundle_with_one_channel_off_by_four_steps_fails(tmp_path, rows):
    """Rounding in the earlier layers can move an output by more than that."""
    count, scale = 6, np.float32(1 / 32)
    layers = (
        f"q{i} = QLinearConv(q{i - 1}, s, z, w{i}, ws, wz, s, z, b{i})" for i in range(1, count + 1)
    )
    body = f"q0 = QuantizeLinear(x, s, z) {' '.join(layers)} y = DequantizeLinear(q{count}, s, z)"
    stored = {"s": scale, "z": np.uint8(128), "ws": np.float32(1 / 250), "wz": np.int8(0)}
    for i in range(1, count + 1):
        stored[f"w{i}"] = (normal(96, 96, 1, 1, seed=i) * 30).astype(np.int8)
        stored[f"b{i}"] = (normal(96, seed=i) * 300).astype(np.int32)
    path = saved(model_of(body, {"x": normal(1, 96, rows, 1)}, **stored), tmp_path / "m.onnx")
    bundle = folder.open_bundle(deploykit.build(path, profile="host", output=tmp_path / "b").bundle)
    assert deploykit.verify(bundle.path).passed
    weights = {name: w.copy() for name, w in read_params(bundle.path / folder.PARAMS).items()}
    # Each layer's packed columns start with its bias, and hold its multipliers.
    *_, columns = (w for w in weights.values() if w.dtype == np.int32 and w.max() >= 2**30)
    columns.flat[5] += 4 * 250
    write_params(bundle.path / folder.PARAMS, weights)
    folder.seal(bundle.path, bundle.manifest)
    assert not deploykit.verify(bundle.path).passed
