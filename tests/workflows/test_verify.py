"""verify passes what is right, and blames the right side for what is not."""

import numpy as np
import onnx
import pytest
from helpers import DIGITS, model_of, normal, saved

import deploykit
from deploykit.compiler.operators import registry
from deploykit.data.params import read_params
from deploykit.device.runners.vm import VmModel
from deploykit.package.bundle.folder import open_bundle

X = {"x": normal(3, 40)}
REAL_MODELS = "resnet18 resnet18-qdq resnet18-qoperator minilm minilm-int8 lstm"


def verify(tmp_path, model, profile="host", **options):
    return deploykit.verify(saved(model, tmp_path / "model.onnx"), profile=profile, **options)


def spoil_first_run(monkeypatch, spoil):
    """The device runs before the host twin."""
    real, models = VmModel.run, []

    def run(self, inputs):
        models.append(self)
        outputs = real(self, inputs)
        return {n: spoil(a) for n, a in outputs.items()} if self is models[0] else outputs

    monkeypatch.setattr(VmModel, "run", run)


@pytest.mark.parametrize(
    "spoil",
    [np.ndarray.byteswap, lambda a: a * np.nan, lambda a: a * 1.001, lambda a: a[:, :-1]],
    ids=["swapped", "NaN", "slightly off", "shape"],
)
def test_a_wrong_device_is_the_target_s_fault(monkeypatch, spoil):
    spoil_first_run(monkeypatch, spoil)
    result = deploykit.verify(DIGITS, profile="host")
    assert (result.passed, result.fault) == (False, "target")


def test_a_wrong_converter_is_the_compiler_s_fault(monkeypatch):
    real = registry.convert

    def convert(context, node):
        return [node[0]] if node.proto.op_type == "Relu" else real(context, node)

    monkeypatch.setattr(registry, "convert", convert)
    result = deploykit.verify(DIGITS, profile="armeb")
    assert (result.passed, result.fault) == (False, "compiler")


def test_nan_on_every_side_is_not_a_pass(tmp_path):
    result = verify(tmp_path, model_of("a = Exp(x) b = Neg(a) y = Sqrt(b)", X))
    assert (result.passed, result.fault) == (False, "nothing compared")


def test_generated_inputs_keep_to_a_logarithm_s_domain(tmp_path):
    result = verify(tmp_path, model_of("y = Log(x)", X))
    assert result.passed
    assert {c.compared for check in result.checks for c in check.comparisons} == {120}


def test_generated_token_ids_are_in_their_table(tmp_path):
    ids = {"ids": np.zeros((2, 5), np.int64)}
    model = model_of("y = Gather(table, ids)", ids, symbolic=[("ids", 1, "n")], table=normal(3, 9))
    assert verify(tmp_path, model, "armeb").passed
    with pytest.raises(deploykit.InputError, match="table of 3 entries"):
        verify(tmp_path, model, inputs={"ids": ids["ids"] + 3})


def test_onnx_reference_stands_in_where_onnx_runtime_cannot_load(tmp_path):
    result = verify(tmp_path, model_of("y = Acosh(x)", {"x": normal(9, dtype="bfloat16")}, 22))
    assert (result.passed, result.reference) == (True, "onnx.reference")


def test_without_a_reference_build_succeeds_and_verify_does_not_pass(tmp_path):
    model = model_of("y = vendor.BiasGelu(x, bias)", {"x": normal(2, 4, dtype="float64")})
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4), "bias"))
    model.graph.node[0].domain = model.opset_import[1].domain = "com.microsoft"
    built = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="host", output=tmp_path / "b"
    )
    assert (built.reference, "No reference" in built.notes[0]) == (None, True)
    assert deploykit.verify(built.bundle).fault == "nothing compared"


def test_published_outputs_are_compared(tmp_path):
    model, folder = model_of("y = Neg(x)", X), tmp_path / "test_data_set_0"
    folder.mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(X["x"]), folder / "input_0.pb")
    for sign, fault in ((-1, None), (1, "published")):
        onnx.save_tensor(onnx.numpy_helper.from_array(sign * X["x"]), folder / "output_0.pb")
        assert verify(tmp_path, model, inputs=folder).fault == fault


def test_a_bundle_is_verified_three_ways_against_its_recorded_cases(digits_bundle):
    result = deploykit.verify(digits_bundle)
    assert (result.checks[0].case, result.unexercised) == ("recorded", ())
    assert len(result.checks) > 1
    for check in result.checks:
        assert [comparison.passed for comparison in check.comparisons] == [True] * 3


def test_weights_stay_apart_from_code(digits_bundle):
    library = (digits_bundle / "model.so").read_bytes()
    largest = max(read_params(digits_bundle / "model.params").values(), key=np.size).ravel()
    assert largest.size >= 2560
    assert largest[:4].tobytes() not in library
    assert largest[:4].byteswap().tobytes() not in library


def test_the_twin_of_a_kernel_with_x86_instructions_needs_none(tmp_path):
    inputs, weight = {"x": np.zeros((5, 40), np.uint8)}, (normal(40, 9) * 30).astype(np.int8)
    assert verify(
        tmp_path, model_of("y = MatMulInteger(x, w)", inputs, w=weight), "x86-64-v2"
    ).passed


def test_kernels_remember_their_nodes_though_equal_layers_share_code(tmp_path):
    body = " ".join(
        f"[mul{i}] m{i} = MatMul(x{i}, w{i}) [act{i}] x{i + 1} = Relu(m{i})" for i in (0, 1)
    )
    weights = {f"w{i}": normal(40, 40, seed=i) for i in (0, 1)}
    model = model_of(f"{body} [soft] y = Softmax(x2)", {"x0": X["x"]}, **weights)
    built = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="host", output=tmp_path / "b"
    )
    kernels = open_bundle(built.bundle).manifest.kernels
    assert [kernel.nodes for kernel in kernels] == [("mul0", "act0"), ("mul1", "act1"), ("soft",)]
    assert kernels[0].name == kernels[1].name


@pytest.mark.parametrize(
    "name", ["mnist-8/model.onnx", *(f"{name}.onnx" for name in REAL_MODELS.split())]
)
def test_real_models_on_big_endian(shared_model, name):
    model = shared_model(name)
    published = model.parent if (model.parent / "test_data_set_0").is_dir() else None
    assert deploykit.verify(model, profile="armeb", inputs=published).passed
