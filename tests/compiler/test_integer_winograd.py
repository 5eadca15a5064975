"""Winograd's method in integers gives the direct sums, by every plan and at each of its bounds."""

import itertools
import os

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from integer_layers import Layers

from deploykit.compiler.backends.cpu import CpuBackend
from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.kernels.quantized.winograd import definition as winograd
from deploykit.compiler.kernels.quantized.winograd.algorithms import ALGORITHMS
from deploykit.compiler.kernels.quantized.winograd.plan import candidates
from deploykit.compiler.microkernels.table import microkernels_for
from deploykit.compiler.target import Cpu
from deploykit.profile.lookup import load_profile

EXAMPLES = int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6")) // 6 or 1
F2, F3, F4, DEEP_F4, STRIDED_F3, STRIDED_F4 = ALGORITHMS


def plan_at_random(monkeypatch, seed, algorithms):
    """Each layer gets the next of the algorithms, by any plan that there is for it."""
    random, turns = np.random.default_rng(seed), itertools.cycle(algorithms)
    stores = itertools.cycle([False, True])

    def choose(problem, multiplier, cpu, parameters, is_forced):
        algorithm, wanted = next(turns), next(stores)
        plans = [
            p for p in candidates(problem, multiplier, cpu, parameters) if p.algorithm is algorithm
        ]
        plans = [p for p in plans if p.stores_filters == wanted] or plans
        return plans[random.integers(len(plans))]

    monkeypatch.setattr(winograd, "choose_plan", choose)


def assert_exact(layers, name):
    actual = outputs_ahead_of_time(load_profile(name), layers.model, layers.inputs, name != "host")
    for output, expected in layers.expected().items():
        assert len(np.unique(expected)) > 4
        np.testing.assert_array_equal(actual[output], expected, output, strict=True)


def add_odd_layer(layers, algorithm):
    size, stride = layers.size, algorithm.stride
    channels = size(16, 80) if size(0, 2) else 16 * size(1, 5)
    shapes = [(3, channels, size(3, 12), size(3, 14)), (size(3, 40), channels, 3, 3)]
    window = f"<pads={[size(0, 4) for _ in range(4)]}, strides=[{stride}, {stride}]>"
    if size(0, 2):
        layers.add_tflite("Conv", shapes, window)
    else:
        layers.add_onnx("Conv", shapes, ("uint8", "uint8"), window, weight_zero=size(0, 256))


def add_layer_at_the_bounds(layers, algorithm, channels, dtype):
    """Images of the largest sums of each sign, and of the largest transformed inputs.

    Of the filters, the first has the largest magnitude everywhere, and so the largest transform.
    """
    n, limits = algorithm.points, np.iinfo(dtype)
    shapes = [(4, channels, n, n), (9, channels, 3, 3)]
    window = f"<strides={[algorithm.stride] * 2}>"
    layers.add_onnx(
        "Conv", shapes, (dtype, dtype), window, weight_zero=int(limits.max * (dtype == "uint8"))
    )
    row = max(algorithm.input_matrix, key=lambda row: np.abs(row).sum())
    signs, images = np.outer(row, row) > 0, layers.inputs[f"x{len(layers.inputs) - 1}"]
    images[1], images[2] = (np.where(s, limits.min, limits.max) for s in (signs, ~signs))


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda each: each.name)
def test_each_algorithm_is_a_convolution(algorithm):
    matrices = algorithm.sum_matrix, algorithm.filter_matrix, algorithm.input_matrix
    expected = np.zeros((algorithm.outputs, 3, algorithm.points), int)
    for output, tap in np.ndindex(expected.shape[:2]):
        expected[output, tap, output * algorithm.stride + tap] = algorithm.scale
    np.testing.assert_array_equal(np.einsum("op,pt,pi->oti", *matrices), expected)


@pytest.mark.parametrize("example", range(EXAMPLES))
@pytest.mark.parametrize("name", ["aarch64", "aarch64_be", "armeb", "x86-64-v3"])
def test_vector_loops_are_exact(name, example, monkeypatch):
    seed = [*name.encode(), example]
    layers, others = Layers(seed), [F2, F3, DEEP_F4, STRIDED_F3, STRIDED_F4]
    algorithms = [others[i] for i in layers.random.permutation(len(others))[:2]]
    for algorithm in algorithms:
        add_odd_layer(layers, algorithm)
    add_layer_at_the_bounds(layers, F4, 227, "int8")
    plan_at_random(monkeypatch, seed, [*algorithms, F4])
    assert_exact(layers, name)


@pytest.mark.parametrize("example", range(EXAMPLES))
@pytest.mark.parametrize("name", ["mips", "armv6", "i686", "s390x-z14", "riscv64-v"])
def test_plain_loops_are_exact(name, example, monkeypatch):
    seed = [*name.encode(), example]
    layers = Layers(seed)
    algorithm = ALGORITHMS[layers.size(0, len(ALGORITHMS))]
    add_odd_layer(layers, algorithm)
    plan_at_random(monkeypatch, seed, [algorithm])
    assert_exact(layers, name)


def test_sums_at_the_limit_and_one_channel_past_it_are_exact(monkeypatch):
    """Past its limit, F(4x4) is not offered, and the deep one takes over."""
    layers = Layers(3)
    for algorithm, channels, dtype in [
        (F4, 228, "int8"),
        (F4, 114, "uint8"),
        (F4, 115, "uint8"),
        (DEEP_F4, 1827, "uint8"),
    ]:
        add_layer_at_the_bounds(layers, algorithm, channels, dtype)

    def first_of_4x4(problem, multiplier, cpu, parameters, is_forced):
        plans = candidates(problem, multiplier, cpu, parameters)
        return next(plan for plan in plans if plan.algorithm in (F4, DEEP_F4))

    monkeypatch.setattr(winograd, "choose_plan", first_of_4x4)
    assert_exact(layers, "x86-64-v3")
    assert not any(algorithm.is_exact(1828, 255) for algorithm in ALGORITHMS)


def test_the_twin_of_the_assembly_is_exact(monkeypatch):
    board = load_profile("armeb")
    multiplier = winograd.multiplier_for(Cpu.of(board), microkernels_for(board)[0])
    monkeypatch.setattr(winograd, "multiplier_for", lambda *_: multiplier)
    monkeypatch.setattr(
        CpuBackend, "schedule", lambda self, function: Scheduled(self.schedule_for_twin(function))
    )
    layers = Layers(4)
    for _ in range(2):
        add_odd_layer(layers, F4)
    plan_at_random(monkeypatch, 4, [F4])
    assert_exact(layers, "host")
