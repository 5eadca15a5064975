"""Each family's loops, compiled in this process by TVM's JIT. Nothing is linked or emulated."""

import numpy as np
import pytest
import tvm
from helpers import model_of, normal
from tvm import relax

from deploykit.compiler.backends.cpu import pass_context
from deploykit.compiler.backends.vm import lower_for_vm
from deploykit.compiler.kernels.gemm import tile_size
from deploykit.compiler.kernels.gemm.parameters import GemmParameters, TileParameters
from deploykit.compiler.kernels.window import WindowParameters
from deploykit.compiler.kernels.winograd.transforms import F2X2, F4X4
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.pipeline import lower
from deploykit.compiler.target import Cpu, llvm_target
from deploykit.compiler.tuning.choices import EVERY_SITE, VALUES, YES
from deploykit.frontend.preparation import split_model
from deploykit.frontend.transform import apply_transform
from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference

X = {"x": normal(1, 5, 6, 7)}
WEIGHTS = {"w": normal(6, 5, 3, 3), "d": normal(5, 1, 3, 3), "b": normal(6)}
CONV = "c = Conv<pads=[1, 1, 1, 1]>(x, w, b) y = Relu(c)"
CONV_WORK = 6 * 6 * 7 * (2 * 5 * 3 * 3 + 2)


@pytest.mark.parametrize(
    ("body", "choices", "schedule", "work"),
    [
        (CONV, {"height": 5, "vectors": 1, "unroll": 2}, "tiled", CONV_WORK),
        (CONV, {"winograd": YES}, "winograd", CONV_WORK),
        ("y = Conv<group=5, pads=[1, 1, 1, 1]>(x, d)", {"strip": 2}, "window", 5 * 6 * 7 * 17),
        ("y = ReduceSum<keepdims=0>(x)", {}, "generic", 5 * 6 * 7),
    ],
)
def test_a_family_is_right_and_counts_its_work(body, choices, schedule, work):
    model, profile = model_of(body, X, **WEIGHTS), load_profile("x86-64-v2")
    graph, weights = split_model(model, {})
    program = lower(graph, profile, choices={EVERY_SITE: choices})
    (call,) = (call for call in program.description.kernels if call.work)
    assert (call.schedule, call.tuned) == (schedule, bool(choices))
    assert sum(term.factor for term in call.work) == work
    module = lower_for_vm(program.module, profile, Optimisations())
    with pass_context():
        executable = relax.build(module, llvm_target(profile), relax_pipeline=None)
    arrays = [X["x"], *apply_transform(program.description.transform, weights).values()]
    machine = relax.VirtualMachine(executable, tvm.cpu())
    (actual,) = machine["main"](*map(tvm.runtime.tensor, arrays))
    np.testing.assert_allclose(actual.numpy(), Reference(model, ["y"]).run(X)["y"], atol=2e-5)


@pytest.mark.parametrize("method", [F2X2, F4X4])
def test_winograd_s_transforms_give_the_correlation(method):
    inputs, taps = normal(method.side, dtype=np.float64), normal(3, dtype=np.float64)
    products = np.multiply(method.of_input(inputs), method.of_filter(taps))
    np.testing.assert_allclose(method.of_products(products), np.correlate(inputs, taps), 1e-12)


@pytest.mark.parametrize("cpu", [Cpu(0, 16, 2**15, 2**18), Cpu(128, 12, 2**15, 2**18)])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1000), (49, 512), (12544, 3)])
def test_a_tile_fits_the_registers(cpu, rows, columns):
    vectors = tile_size.choose_nr(cpu, TileParameters(), "float32", rows, columns)
    vectors //= cpu.lanes("float32")
    mr = tile_size.TileSizes(cpu, TileParameters()).choose_mr(vectors, rows)
    assert 1 <= mr <= rows
    assert mr * vectors + vectors + 1 <= cpu.registers


def test_parameters_are_read_from_their_stored_names():
    assert GemmParameters.read({"height": 3, "piece_kb": 8}) == GemmParameters(mr=3, kc_kb=8)
    assert {*GemmParameters.stored_names(), *WindowParameters.stored_names()} <= VALUES.keys()
