"""The exported library as a way to run: its runner on each kind of device, and its C interface."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import DIGITS, model_of, normal, parse_model, saved, service, sh

import deploykit
from deploykit.data.params import read_params, write_params
from deploykit.errors import DeviceError, InputError
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import open_bundle
from deploykit.package.kept_libraries import static_library_of
from deploykit.reference.onnx_runtimes import Reference

PROGRAMS = Path(__file__).with_name("programs")

# A running mean, beside a history that grows and two states that swap.
STREAM = """(float[b, 4] x, float[b, 4] mean, float[b, t] past, float[2] p, float[2] q)
        => (y, new_mean, present, new_p, new_q) {
    m = Add(mean, x)  new_mean = Mul(m, half)
    peak = ReduceMax(x, one)  present = Concat<axis = 1>(past, peak)
    total = ReduceSum(present, one)
    new_p = Identity(q)  new_q = Add(p, pair)
    first = ReduceSum(p)
    z = Add(new_mean, total)  y = Add(z, first)
}"""
STATE = {"mean": "new_mean", "past": "present", "p": "new_p", "q": "new_q"}
STREAM_BOUNDS = {"x": (3, 4), "past": (3, 9)}

DYNAMIC = """(float[n, 4] x, int64 most, bool wide) => (y_places, y_grown, y_rows, y_either) {
    c = Greater(x, zero)
    y_places = NonZero(c)
    y_grown, y_rows = Loop(most, "", x) <body = b (int64 i, bool on, s) => (go, u, row) {
        go = Identity(on)  r = Tanh(s)  u = Concat<axis = 0>(r, x)  row = ReduceSum(u, first)
    }>
    y_either = If(wide) <then_branch = t () => (a) { a = Concat<axis = 1>(x, x) },
                         else_branch = e () => (d) { d = Gather(x, second) }>
}"""


def bundle_of(model, place, profile, inputs=None, **options):
    path = saved(model, place / "m.onnx")
    return deploykit.build(
        path, profile=profile, inputs=inputs, output=place / "b", **options
    ).bundle


def assert_agrees(actual, expected):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        np.testing.assert_allclose(actual[name], wanted, 1e-4, 1e-5, err_msg=name, strict=True)


def built_with(export, source, *flags):
    program = export.folder.parent / source.stem
    words = [export.folder / "bin/cc", "-I", export.folder / "include", source, export.library]
    sh(*words, *flags, "-o", program)
    return program


@pytest.fixture(scope="module")
def stream_bundle(tmp_path_factory):
    constants = {"half": np.float32(0.5), "one": np.array([1]), "pair": np.float32([1, 2])}
    model, place = parse_model(STREAM, **constants), tmp_path_factory.mktemp("stream")
    return bundle_of(model, place, "host", state=STATE, max_shapes=STREAM_BOUNDS)


def test_verify_looks_inside_the_library_and_counts_its_instructions():
    bounds = {"image": (3, 1, 8, 8)}
    result = deploykit.verify(
        DIGITS, profile="armeb", aot=True, max_shapes=bounds, instructions=True
    )
    assert result.passed and result.inner_values and result.instructions > 10_000


def test_a_fault_in_the_plan_fails_verify_though_the_vm_is_right(monkeypatch, tmp_path):
    def all_at_zero(plan, slots):
        return dict.fromkeys(slots, 0)

    monkeypatch.setattr("deploykit.compiler.backends.aot.placement._first_fit", all_at_zero)
    weights = {"v": normal(8, 8), "w": normal(8, 8, seed=1)}
    body = "a = MatMul(x, v)  b = MatMul(a, w)  c = MatMul(b, v)  y = MatMul(c, a)"
    path = saved(model_of(body, {"x": normal(8, 8)}, **weights), tmp_path / "m.onnx")
    result = deploykit.verify(path, profile="host", aot=True, inputs={"x": normal(8, 8)})
    assert (result.passed, result.fault) == (False, "target")


def test_sizes_that_depend_on_the_data_and_on_control_flow(tmp_path):
    constants = {"zero": np.float32(0), "first": np.array([0]), "second": np.array([1])}
    model = parse_model(DYNAMIC, **constants)

    def case(rows, most, wide):
        return {"x": normal(rows, 4), "most": np.array(most), "wide": np.array(wide)}

    bundle = bundle_of(model, tmp_path, "armeb", case(2, 2, True), max_shapes={"x": (5, 4)})
    with pytest.raises(InputError, match="nothing bounds it") as refusal:
        deploykit.run(bundle, case(2, 2, True), aot=True)
    assert "--max-shape y_grown=Nx4" in refusal.value.hint
    reference = Reference(model, [output.name for output in model.graph.output])
    with deploykit.load(bundle, aot=True, max_shapes={"y_rows": (6, 1, 4)}) as loaded:
        for inputs in (case(5, 6, True), case(2, 1, False), case(3, 4, False)):
            assert_agrees(loaded.run(inputs), reference.run(inputs))
        with pytest.raises(DeviceError, match="larger than the plan allows"):
            loaded.run(case(2, 7, True))
        with pytest.raises(DeviceError, match="an index of Gather is out of range"):
            loaded.run(case(1, 1, False))
        with pytest.raises(InputError, match="5"):
            loaded.run(case(6, 1, True))


def test_state_is_carried_and_reset(stream_bundle):
    result = deploykit.verify(stream_bundle, aot=True)
    assert result.passed and result.stream.samples > 2
    samples = [{"x": normal(2, 4, seed=step)} for step in range(4)]
    with deploykit.load(stream_bundle, aot=True) as ours, deploykit.load(stream_bundle) as vm:
        for _ in range(2):
            for sample in samples:
                assert_agrees(ours.run(sample), vm.run(sample))
            ours.reset()
            vm.reset()


def test_each_stream_has_its_own_state_in_c(stream_bundle, tmp_path):
    export = deploykit.export(stream_bundle, output=tmp_path / "out", aot=True, name="net")
    subprocess.run([built_with(export, PROGRAMS / "aot_streams.c")], check=True)
    example = built_with(export, export.folder / "example/example.c", "-std=c89", "-pedantic")
    steps = subprocess.run([example], check=True, capture_output=True, text=True).stdout
    assert len(set(steps.splitlines())) == 3


def test_deploy_needs_no_agent_and_tests_a_stream(cli, stream_bundle, board, tmp_path):
    root = tmp_path / "my app"

    def deploy(bundle, *words):
        return json.loads(cli("deploy", bundle, "--to", root, *words, *board.flags, "--json").out)

    first = deploy(stream_bundle, "--aot")
    assert first["passed"] and "model.so" not in first["sent"]
    assert not list(tmp_path.rglob("agent-*"))
    assert deploy(stream_bundle, "--aot")["sent"] == []
    run = root / "current/run"
    assert b"a stream of 8 steps: ok" in subprocess.check_output([run, "test"])
    subprocess.run([run, stream_bundle / folder.TEST_INPUTS, tmp_path / "out.params"], check=True)
    expected = read_params(stream_bundle / folder.TEST_OUTPUTS)
    assert_agrees(read_params(tmp_path / "out.params"), expected)
    (tmp_path / "short").write_bytes((stream_bundle / folder.TEST_INPUTS).read_bytes()[:-3])
    failed = subprocess.run([run, tmp_path / "short", tmp_path / "none"], capture_output=True)
    assert (failed.returncode, b"cut short" in failed.stderr) == (3, True)

    wrong = shutil.copytree(stream_bundle, tmp_path / "wrong")
    steps = {key: np.array(a) for key, a in read_params(wrong / folder.STREAM_OUTPUTS).items()}
    steps["5/y"] += 1
    write_params(wrong / folder.STREAM_OUTPUTS, steps)
    folder.seal(wrong, open_bundle(stream_bundle).manifest)
    for runner in (["--aot"], ["--change-interface"]):
        outcome = deploy(wrong, *runner)
        assert (outcome["passed"], outcome["current"]) == (False, first["current"])
        assert "y, at step 5 of the stream: element 0" in outcome["summary"]


def test_an_agent_relays_to_the_runner(stream_bundle):
    inputs = {"x": normal(2, 4)}
    with service("serve", "--profile", "host", "--port", "0") as server:
        device = f"rpc://{server.info['address']}"
        relayed = deploykit.run(stream_bundle, inputs, aot=True, device=device)
    assert_agrees(relayed.outputs, deploykit.run(stream_bundle, inputs).outputs)


def test_threads_share_the_work_and_change_no_bit(tmp_path):
    """Winograd's blocks have scratch inside the loop that threads share."""
    inputs = {"x": normal(1, 32, 40, 40)}
    body = "a = Conv<pads=[1,1,1,1]>(x, w)  y = Softmax<axis=1>(a)"
    model = model_of(body, inputs, w=normal(32, 32, 3, 3) / 9)
    bundle = bundle_of(model, tmp_path, "host", inputs)
    one, three = (deploykit.run(bundle, inputs, aot=True, threads=n).outputs for n in (1, 3))
    assert_agrees(one, Reference(model, ["y"]).run(inputs))
    assert np.array_equal(one["y"], three["y"])
    export = deploykit.export(bundle, output=tmp_path / "out", aot=True, name="net")
    subprocess.run([built_with(export, PROGRAMS / "aot_threads.c")], check=True)


def test_the_costs_that_export_gives_are_those_of_a_program(digits_bundle, tmp_path):
    bounds = {"image": (1, 1, 8, 8)}
    export = deploykit.export(digits_bundle, output=tmp_path / "out", aot=True, max_shapes=bounds)
    (empty := tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    (least := tmp_path / "least.c").write_text("""
        #include <digits_model.h>
        static float x[64], y[10], workspace[DIGITS_MODEL_WORKSPACE_BYTES / 4 + 1];
        static int64_t x_shape[] = {1, 1, 8, 8}, y_shape[2];
        int main(void) { return digits_model_run(x, x_shape, y, y_shape, workspace); }
    """)
    sizes = [
        built_with(export, c, "-s", "-Wl,--gc-sections").stat().st_size for c in (least, empty)
    ]
    assert export.flash_bytes == pytest.approx(sizes[0] - sizes[1], rel=0.05)
    assert export.ram_bytes == pytest.approx(export.workspace_bytes + 4 * (64 + 10), abs=256)


def test_elementwise_kernels_work_in_place(tmp_path):
    body = "a = MatMul(x, w)  s = ReduceSum(a)  b = Div(a, s)  t = ReduceMax(b)  c = Sub(b, t)"
    inputs = {"x": np.abs(normal(64, 4))}
    model = model_of(
        f"{body}  y = MatMul(c, v)", inputs, w=np.abs(normal(4, 256)), v=normal(256, 2)
    )
    bundle = bundle_of(model, tmp_path, "host", inputs)
    assert_agrees(
        deploykit.run(bundle, inputs, aot=True).outputs, Reference(model, ["y"]).run(inputs)
    )
    plan = static_library_of(open_bundle(bundle)).plan
    assert 1 <= plan.workspace_bytes / (64 * 256 * 4) < 1.1


def test_a_kernel_that_only_a_view_ignores_is_not_planned(tmp_path):
    """The Where becomes a view of `a`, which leaves one of two calls of the same kernel dead."""
    inputs, table = {"x": np.array([[3]]), "z": np.array([[1]])}, normal(5)
    body = "a = Gather(table, x)  b = Gather(table, z)  y = Where(always, a, b)"
    model = model_of(body, inputs, table=table, always=np.array([[True]]))
    bundle = bundle_of(model, tmp_path, "host", inputs)
    assert deploykit.run(bundle, inputs, aot=True).outputs["y"] == table[3]
