"""The seeded generator: its distributions, and what `verify` says of it."""

import subprocess

import numpy as np
import onnx
import pytest
from helpers import model_of, normal, outputs_of, saved
from scipy import stats

import deploykit

COUNT = 20_000
# Of so few checks, none should fail by chance.
LEAST_P = 1e-4


@pytest.mark.parametrize("opset", [9, 18])
def test_the_distributions(opset):
    body = """
        y_normal = RandomNormalLike<mean=3.0, scale=2.0>(x)
        y_uniform = RandomUniformLike<low=-1.0, high=4.0, dtype=11>(x)
        y_other = RandomUniformLike(x)
        y_seeded = RandomUniformLike<seed=7.0>(x) y_again = RandomUniformLike<seed=7.0>(x)
        y_class = Multinomial<sample_size=20000>(logits)
    """
    chances = np.float32([[0.1, 0.6, 0.3]])
    inputs = {"x": np.zeros(COUNT, np.float32), "logits": np.log(chances) + 5}
    found = outputs_of("host", body, inputs, opset, [("x", 0, "n")])
    assert stats.kstest(found["y_normal"], stats.norm(3, 2).cdf).pvalue > LEAST_P
    assert stats.kstest(found["y_uniform"], stats.uniform(-1, 5).cdf).pvalue > LEAST_P
    assert (found["y_uniform"].dtype, found["y_class"].dtype) == (np.float64, np.int32)
    np.testing.assert_allclose(np.bincount(found["y_class"][0]) / COUNT, chances[0], atol=0.015)
    np.testing.assert_array_equal(found["y_seeded"], found["y_again"])
    # Neither neighbours nor two nodes depend on each other.
    draws = found["y_other"]
    for first, second in ((draws[1:], draws[:-1]), (draws, found["y_uniform"])):
        assert stats.chisquare(np.histogram2d(first, second, 8)[0].ravel()).pvalue > LEAST_P


def test_bernoulli():
    chances = np.repeat(np.float32([[0], [0.2], [1]]), COUNT, axis=1)
    means = outputs_of("host", "y = Bernoulli(x)", {"x": chances})["y"].mean(axis=1)
    assert (means[0], means[2]) == (0, 1)
    assert means[1] == pytest.approx(0.2, abs=0.012)


def test_verify_compares_the_rest_and_says_what_it_cannot(tmp_path):
    body = "[noise] r = RandomNormalLike(x) n = Mul(r, s) a = Add(x, n) y = MatMul(a, w)"
    stored = {"s": np.float32([0, 0.667] * 4), "w": normal(8, 3)}
    model = model_of(body, {"x": normal(5, 8)}, 15, [("x", 0, "t")], **stored)
    result = deploykit.verify(saved(model, tmp_path / "m.onnx"), profile="armeb")
    assert (result.passed, result.stream.samples) == (True, 8)
    (gap,) = result.unexercised
    assert "random numbers of node 'noise' (RandomNormalLike) cannot be compared" in gap


NESTED = """
    y_first = vendor.noise(x)  y_second = vendor.noise(x)
    y_loop = Loop<body = outer (int64 i, bool c) => (bool d, float[2, 4] rows) {
        d = Identity(c)
        rows = Loop<body = inner (int64 j, bool e) => (bool f, float[4] row) {
            f = Identity(e)  row = RandomUniform<shape = [4]>()
        }>(n, "")
    }>(n, "")
    y_scan = Scan<num_scan_inputs = 1, body = each (float[4] part) => (float[4] drawn) {
        drawn = RandomUniformLike(part)
    }>(x)
    total = ReduceSum<keepdims = 0>(x)  is_positive = Greater(total, zero)
    y_branch = If(is_positive) <
        then_branch = t () => (float[4] a) { a = RandomUniform<shape = [4]>() },
        else_branch = e () => (float[4] b) { b = RandomUniform<shape = [4], seed = 1.0>() }>
"""
FUNCTION = """
    <domain: "vendor", opset_import: ["": 18]> noise (x) => (y) { y = RandomUniformLike(x) }
"""
SAMPLES = np.ones((4, 2, 4), np.float32) * np.float32([1, 1, -1, -1])[:, None, None]


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    model = model_of(NESTED, {"x": SAMPLES[0]}, n=np.array(2), zero=np.float32(0))
    model.functions.append(onnx.parser.parse_function(FUNCTION))
    path = saved(model, tmp_path_factory.mktemp("nested") / "m.onnx")
    return deploykit.build(path, profile="host", output=path.with_name("bundle")).bundle


def test_no_run_call_or_step_of_a_loop_repeats_another(nested):
    outputs = deploykit.run(nested, dataset={"x": SAMPLES}).outputs
    assert list(outputs) == ["y_first", "y_second", "y_loop", "y_scan", "y_branch"]
    draws = np.concatenate([array.ravel() for array in outputs.values()])
    assert len(np.unique(draws)) == len(draws) == 4 * 44
    assert stats.kstest(draws, stats.uniform().cdf).pvalue > LEAST_P
    with deploykit.load(nested, aot=True) as loaded:
        for number in (0, 1, 2, 3, 0):
            if number == 0:
                loaded.reset()
            for name, array in loaded.run({"x": SAMPLES[number]}).items():
                np.testing.assert_array_equal(array, outputs[name][number])


def test_the_reference_draws_the_same_stream(nested):
    result = deploykit.evaluate(nested, dataset={"x": SAMPLES}, against=nested.with_name("m.onnx"))
    assert [error.max_abs_error for error in result.errors] == [0] * 5


def test_a_quantized_model_keeps_its_random_nodes(tmp_path):
    body = "a = MatMul(x, w)  r = RandomNormalLike<scale = 0.5>(a)  y = Add(a, r)"
    path = saved(model_of(body, {"x": normal(1, 8)}, w=normal(8, 8)), tmp_path / "m.onnx")
    # With other noise on each side, it would miss its goal.
    assert deploykit.quantize(path, dataset={"x": normal(64, 8)}, output=tmp_path / "q.onnx").passed
    assert "RandomNormalLike" in [n.op_type for n in onnx.load(tmp_path / "q.onnx").graph.node]


def test_one_element_is_uniform_and_independent_from_run_to_run(tmp_path):
    model = model_of("y = RandomUniformLike(x)", {"x": np.zeros(2, np.float32)})
    path = saved(model, tmp_path / "m.onnx")
    bundle = deploykit.build(path, profile="host", output=tmp_path / "bundle").bundle
    export = deploykit.export(bundle, output=tmp_path / "export", aot=True)
    # The caller passes no state.
    (tmp_path / "main.c").write_text("""
        #include <m_model.h>
        #include <stdio.h>
        static char workspace[M_MODEL_WORKSPACE_BYTES];
        int main(void) {
          float x[2] = {0}, y[2];
          for (int run = 0; run < 20002; ++run) {
            if (run >= 20000) m_model_seed(run - 20000, 5);
            if (m_model_run(x, y, workspace)) return 1;
            fwrite(y, sizeof(y), 1, stdout);
          }
        }
    """)
    words = [export.folder / "bin/cc", "-I", export.folder / "include", "main.c", export.library]
    subprocess.run([*words, "-o", "main"], check=True, cwd=tmp_path)
    printed = subprocess.run([tmp_path / "main"], check=True, capture_output=True).stdout
    *runs, resumed, reseeded = np.frombuffer(printed, np.float32).reshape(-1, 2)
    first, second = np.transpose(runs)
    assert stats.kstest(first, stats.uniform().cdf).pvalue > LEAST_P
    for pair in ((first[1:], first[:-1]), (first[1:], second[:-1])):
        assert stats.chisquare(np.histogram2d(*pair, 8)[0].ravel()).pvalue > LEAST_P
    np.testing.assert_array_equal(resumed, runs[5])
    assert not (reseeded == runs).all(axis=1).any()
