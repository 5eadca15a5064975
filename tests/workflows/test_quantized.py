"""The rule for quantized models passes rounding, and fails faults that are no larger."""

import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler.operators import quantization, registry
from deploykit.compiler.values import scalar

X = {"x": normal(64, 96)}


@pytest.fixture(scope="module", params=["QDQ", "QOperator", "dynamic"])
def model(request, tmp_path_factory):
    from onnxruntime import quantization as tools

    class Calibration(tools.CalibrationDataReader):
        sets = iter([X])

        def get_next(self):
            return next(self.sets, None)

    folder = tmp_path_factory.mktemp("quantized")
    layers = (
        f"[m{i}] a{i} = MatMul(x{i or ''}, w{i}) b{i} = Tanh(a{i}) x{i + 1} = Add(b{i}, x{i or ''})"
        for i in range(12)
    )
    weights = {f"w{i}": normal(96, 96, seed=i) / 9 for i in range(12)}
    plain = model_of(f"{' '.join(layers)} y = Neg(x12)", X, **weights)
    plain.graph.output[0].type.tensor_type.elem_type = 1
    paths = saved(plain, folder / "float.onnx"), folder / "quantized.onnx"
    if request.param == "dynamic":
        tools.quantize_dynamic(*paths)
    else:
        form, kind = tools.QuantFormat[request.param], tools.QuantType.QUInt8
        tools.quantize_static(*paths, Calibration(), form, activation_type=kind)
    return paths[1]


def nudge_rounding(monkeypatch, shift):
    real = quantization.quantized

    def quantized(context, steps, *rest):
        return real(context, context.apply("Add", steps, scalar(shift, steps.dtype)), *rest)

    monkeypatch.setattr(quantization, "quantized", quantized)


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
        if node.proto.output[0] != "b7":
            return results
        return [context.apply("Mul", results[0], scalar(1.003, "float32"))]

    monkeypatch.setattr(registry, "convert", convert)
    result = deploykit.verify(model, profile="host")
    assert not result.passed
    assert "Tanh:b7" in result.diagnosis.kernel.nodes
