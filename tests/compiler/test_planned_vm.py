"""The VM runs a static plan in one call, wherever the inputs' sizes decide all others."""

import numpy as np
import pytest
from helpers import DIGITS, model_of, normal, open_session, parse_model, saved

import deploykit
from deploykit.device.counting import count_instructions
from deploykit.device.stepping import replayed, stepped
from deploykit.package.bundle.folder import open_bundle
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows.shared.programs import program_of

# It has scratch for each thread, a kernel that works in place, a branch, a loop that collects
# rows, and outputs that are an input, a weight and another output.
BODY = """
    a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Softmax<axis = 1>(a)  y = Mul(b, b)
    total = ReduceSum<keepdims = 0>(x)  is_bright = Greater(total, zero)
    y_either = If(is_bright) <then_branch = t () => (p) { p = Sin(b) },
                              else_branch = e () => (q) { q = Cos(b) }>
    means = GlobalAveragePool(a)
    y_last, y_rows = Loop(count, "", means) <body = s (int64 i, bool on, h) => (go, u, row) {
        go = Identity(on)  u = Tanh(h)  row = Neg(u)
    }>
    y_input = Identity(x)  y_weight = Identity(w)  y_again = Identity(y)
"""
CONSTANTS = {"w": normal(32, 32, 3, 3) / 9, "zero": np.float32(0), "count": np.array(300)}
DIGIT = {"image": normal(1, 1, 8, 8)}
FREE = [("x", 0, "n"), ("x", 2, "height"), ("x", 3, "width")]


def is_planned(bundle):
    return b"run_plan" in (bundle / "model.so").read_bytes()


@pytest.mark.parametrize(("profile", "symbolic"), [("host", []), ("armeb", FREE)])
def test_a_plan_is_right_and_shows_the_kernels_that_it_runs(tmp_path, profile, symbolic):
    first = {"x": normal(2, 32, 9, 8)}
    path = saved(model_of(BODY, first, symbolic=symbolic, **CONSTANTS), tmp_path / "m.onnx")
    built = deploykit.build(path, profile=profile, output=tmp_path / "b", inputs=first)
    assert is_planned(built.bundle)
    reference = Reference(path, [output.name for output in built.outputs])
    cases = [first, {"x": -first["x"]}]
    if symbolic:
        cases += [{"x": normal(1, 32, 3, 14)}, {"x": normal(3, 32, 1, 1)}]
    with open_session(profile) as session:
        session.use_threads(3)
        model = session.load(program_of(open_bundle(built.bundle)))
        for inputs in cases:
            actual = model.run(inputs)
            for name, wanted in reference.run(inputs).items():
                np.testing.assert_allclose(actual[name], wanted, 1e-4, 1e-5, strict=True)
        calls = {call.kernel: call for call in stepped(model, first)}
        assert len(calls) > 6
        for call in calls.values():
            # So what it showed as inputs were those, though the kernel wrote over them.
            again = replayed(model, call, 1).arguments[-1]
            np.testing.assert_array_equal(again, call.arguments[-1], call.kernel)


def test_a_plan_refuses_tensors_that_it_was_not_made_for(tmp_path):
    model = parse_model("(float[n, 4] x, float[n, 4] z) => (y) { y = Add(x, z) }")
    built = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="host", output=tmp_path / "b"
    )
    with open_session("host") as session:
        loaded = session.load(program_of(open_bundle(built.bundle)))
        for z in (normal(2, 3), normal(8), normal(2, 4, dtype=np.float16)):
            with pytest.raises(deploykit.DeviceError, match="lacks the type or shape"):
                loaded.run({"x": normal(2, 4), "z": z})
        with pytest.raises(deploykit.DeviceError, match="size 1 where 2 is needed"):
            loaded.run({"x": normal(2, 4), "z": normal(1, 4)})


def test_a_plan_refuses_a_count_of_bytes_that_would_wrap_round(tmp_path):
    model = parse_model(
        """(float[a, 1] x, float[1, b] z) => (y) {
            outer = MatMul(x, z)  sums = CumSum(outer, axis)  y = ReduceMax(sums)
        }""",
        axis=np.int64(0),
    )
    built = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="armeb", output=tmp_path / "b"
    )
    assert is_planned(built.bundle)
    with pytest.raises(deploykit.DeviceError, match="more than 2,147,483,647 bytes"):
        deploykit.run(built.bundle, {"x": normal(2**15, 1), "z": normal(1, 2**15)})


def test_verify_finds_a_fault_in_the_plan(monkeypatch, tmp_path):
    def all_at_zero(plan, slots):
        return dict.fromkeys(slots, 0)

    monkeypatch.setattr("deploykit.compiler.backends.aot.placement._first_fit", all_at_zero)
    inputs, weights = {"x": normal(40, 40)}, {"v": normal(40, 40), "w": normal(40, 40, seed=1)}
    body = "a = MatMul(x, v)  b = MatMul(a, w)  c = MatMul(b, v)  y = MatMul(c, a)"
    path = saved(model_of(body, inputs, **weights), tmp_path / "m.onnx")
    result = deploykit.verify(path, profile="armeb", inputs=inputs)
    assert (result.passed, result.fault) == (False, "target")


def instructions_of(path):
    bundle = open_bundle(path)
    return count_instructions(bundle.manifest.profile, program_of(bundle), DIGIT, 60)


def test_the_vm_adds_little_to_a_run(digits_bundle):
    options = {"profile": "armeb", "max_shapes": {"image": (1, 1, 8, 8)}, "inputs": DIGIT}
    ahead_of_time = deploykit.verify(DIGITS, aot=True, instructions=True, **options).instructions
    assert instructions_of(digits_bundle) <= 1.05 * ahead_of_time + 15_000


def test_with_a_free_batch_int8_takes_fewer_instructions_than_float(digits_bundle, tmp_path):
    deploykit.quantize(DIGITS, dataset=DIGITS.with_suffix(".npz"), output=tmp_path / "int8.onnx")
    built = deploykit.build(tmp_path / "int8.onnx", profile="armeb", output=tmp_path / "b")
    assert instructions_of(built.bundle) < instructions_of(digits_bundle)
