"""If, Loop, Scan and sequences, decided on the device and compared with ONNX Runtime."""

import numpy as np
import pytest
from aot import run_ahead_of_time
from helpers import assert_matches, normal, parse_model, run_model, saved, schedules_of

import deploykit
from deploykit.profile.lookup import load_profile

ONE = np.array([1])


def flag(value):
    return np.array(value, bool)


def count(value):
    return np.array(value, np.int64)


def test_only_the_branch_that_is_taken_runs():
    model = parse_model(
        """(int64[3] x, int64 d) => (y) {
            c = Equal(d, zero)
            y = If(c) <then_branch = t () => (a) { a = Identity(x) },
                       else_branch = e () => (b) { b = Div(x, d) }>
        }""",
        zero=0,
    )
    x = np.array([7, -8, 9])
    assert_matches("armeb", model, {"x": x, "d": count(0)}, {"x": x, "d": count(2)})


def test_branches_may_differ_in_shape_and_hold_ifs_and_weights():
    model = parse_model(
        """(float[n, 4] x, bool c, bool d) => (y, y2) {
            r = Relu(x)
            v, y2 = If(c) <
                then_branch = t () => (a, a2) { a = MatMul(r, w)  a2 = Identity(r) },
                else_branch = e () => (b, b2) {
                    b = If(d) <then_branch = p () => (i) { i = Concat<axis = 0>(r, x) },
                               else_branch = q () => (j) { j = Transpose(r) }>
                    b2 = Identity(w)
                }>
            s = Exp(x)
            total = ReduceSum(s)
            y = Mul(v, total)
        }""",
        w=normal(4, 6),
    )
    cases = [(3, True, True), (5, False, True), (2, False, False)]
    inputs = [{"x": normal(n, 4), "c": flag(c), "d": flag(d)} for n, c, d in cases]
    assert_matches("armeb", model, *inputs)


SQUEEZE_IF_ONE = """
    s = Shape<start = 1>(x)
    c = Equal(s, one)
    v = If(c) <then_branch = t () => (a) { a = Squeeze(x, one) },
               else_branch = e () => (b) { b = Identity(x) }>
"""


@pytest.mark.parametrize(
    "rest",
    [
        "y = Sigmoid(v)",
        "u = Sigmoid(v)  z = Shape(u)  t = Reshape(u, z)  f = Reshape(t, free)  y = Relu(f)",
    ],
    ids=["to the output", "until a reshape"],
)
def test_branches_may_differ_in_rank(rest):
    text = f"(float[4, n] x) => (y) {{ {SQUEEZE_IF_ONE} {rest} }}"
    model = parse_model(text, one=ONE, free=-ONE)
    assert_matches("host", model, {"x": normal(4, 1)}, {"x": normal(4, 3)})


def test_a_squeeze_with_no_axes_drops_the_sizes_that_turn_out_to_be_1():
    model = parse_model("(float[a, 1, b, 2] x) => (y) { s = Squeeze(x)  y = Softmax<axis = 0>(s) }")
    assert_matches("host", model, *({"x": normal(a, 1, b, 2)} for a in (1, 3) for b in (1, 4)))


def test_a_branch_that_is_not_valid_fails_only_the_run_that_takes_it(tmp_path):
    model = parse_model(
        """(float[2, 3] x, bool c) => (y) {
            y = If(c) <then_branch = t () => (a) { a = Neg(x) },
                       else_branch = e () => (b) { [wrong] b = MatMul(x, x) }>
        }"""
    )
    deploykit.build(saved(model, tmp_path / "m.onnx"), profile="host", output=tmp_path / "b")
    x = normal(2, 3)
    result = deploykit.run(tmp_path / "b", inputs={"x": x, "c": flag(True)})
    np.testing.assert_array_equal(result.outputs["y"], -x)
    with pytest.raises(deploykit.DeviceError, match=r"could not be compiled.*'wrong'"):
        deploykit.run(tmp_path / "b", inputs={"x": x, "c": flag(False)})


def test_a_loop_runs_until_its_limit_or_until_its_body_says():
    model = parse_model(
        """(float[n, 3] x, int64 most, float bound, bool starts) => (y, y2, y3) {
            y, kept, y2, y3 = Loop(most, starts, x, w) <body = b (int64 i, bool c, s, m)
                    => (on, t, m2, r, i2) {
                p = MatMul(s, m)
                q = Tanh(p)
                t = Add(q, s)
                m2 = Identity(m)
                r = Transpose(t)
                i2 = Identity(i)
                f = Cast<to = 1>(i)
                on = Less(f, bound)
            }>
        }""",
        w=normal(3, 3) / 8,
    )
    runs = [(1, 50), (2, 50), (7, 50), (300, 1000), (2**63 - 1, 20), (5, -1)]
    inputs = [
        {"x": normal(2, 3), "most": count(m), "bound": np.array(b, "f"), "starts": flag(True)}
        for m, b in runs
    ]
    assert_matches("armeb", model, *inputs, tolerance=1e-4)


def test_a_loop_that_never_starts_gives_its_first_states_and_no_rows():
    model = parse_model(
        """(float[3] x, int64 most, bool starts) => (y, y2) {
            y, y2 = Loop(most, starts, x) <body = b (int64 i, bool c, float[3] s)
                    => (on, t, float[3] r) {
                on = Identity(c)  t = Neg(s)  r = Abs(s)
            }>
        }"""
    )
    runs = [(0, True), (-3, True), (4, False), (3, True)]
    inputs = [{"x": normal(3), "most": count(m), "starts": flag(s)} for m, s in runs]
    assert_matches("host", model, *inputs)


def test_a_body_may_take_its_number_as_a_vector():
    model = parse_model(
        """(float[5, 2] x, int64 most) => (y) {
            y = Loop(most, "") <body = b (int64[1] i, bool[1] c) => (on, r) {
                on = Identity(c)  r = Gather(x, i)
            }>
        }"""
    )
    assert_matches("host", model, {"x": normal(5, 2), "most": count(3)})


def test_a_long_loop_needs_no_deep_stack():
    model = parse_model(
        """(int64 most) => (y, y2) {
            y, y2 = Loop(most, "", zero) <body = b (int64 i, bool c, s) => (on, t, r) {
                on = Identity(c)  t = Add(s, i)  r = Identity(t)
            }>
        }""",
        zero=0,
    )
    assert_matches("host", model, {"most": count(70_000)})


def test_a_state_may_grow_and_loops_may_nest_and_branch():
    model = parse_model(
        """(float[1, 2] x, int64 most) => (y) {
            y = Loop(most, "", x) <body = b (int64 i, bool c, s) => (on, t) {
                on = Identity(c)
                inner = Loop(i, "", x) <body = n (int64 j, bool d, u) => (go, v) {
                    go = Identity(d)
                    rest = Mod(j, two)
                    odd = Cast<to = 9>(rest)
                    v = If(odd) <then_branch = p () => (a) { a = Sin(u) },
                                 else_branch = q () => (e) { e = Add(u, x) }>
                }>
                t = Concat<axis = 0>(s, inner)
            }>
        }""",
        two=2,
    )
    assert_matches("host", model, *({"x": normal(1, 2), "most": count(n)} for n in (0, 1, 6)))


def test_a_fixed_loop_too_long_to_write_out_stays_a_loop():
    model = parse_model(
        """(float[2] x) => (y, y2) {
            y, y2 = Loop(most, "", x) <body = b (int64 i, bool c, s) => (on, t, r) {
                on = Identity(c)  t = Cos(s)  r = Neg(t)
            }>
        }""",
        most=1000,
    )
    assert_matches("host", model, {"x": normal(2)})


@pytest.mark.parametrize("shape", ["t, n, 2", "300, 3, 2"])
def test_a_scan_takes_any_length_along_any_axis_in_either_direction(shape):
    model = parse_model(
        f"""(float[{shape}] x) => (y, y2, y3) {{
            z = Transpose<perm = [1, 0, 2]>(x)
            first = ReduceSum<keepdims = 0>(x, zero)
            y, y2, y3 = Scan(first, x, z) <
                num_scan_inputs = 2, scan_input_axes = [0, -2], scan_input_directions = [0, 1],
                scan_output_axes = [2, 0], scan_output_directions = [0, 1],
                body = b (s, e, f) => (u, r, r2) {{
                    a = Mul(s, e)  d = Add(a, f)  u = Tanh(d)  r = Neg(u)  r2 = Identity(e)
                }}>
        }}""",
        zero=ONE - 1,
    )
    lengths = [300] if shape[0].isdigit() else [1, 5, 300]
    assert_matches("host", model, *({"x": normal(t, 3, 2)} for t in lengths), tolerance=1e-4)


def test_a_sequence_that_a_loop_fills_holds_tensors_of_different_shapes():
    model = parse_model(
        """(float[2, n] x, int64 most, int64 at) => (y, y2, y3, y4) {
            none = SequenceEmpty()
            start = SequenceInsert(none, x)
            all = Loop(most, "", start) <body = b (int64 i, bool c, s) => (on, t) {
                on = Identity(c)
                end = Add(i, one)
                part = Slice(x, zero, end, one)
                t = SequenceInsert(s, part)
            }>
            y = ConcatFromSequence<axis = 1>(all)
            y2 = SequenceAt(all, at)
            fewer = SequenceErase(all, at)
            negated = Neg(x)
            more = SequenceInsert(fewer, negated, at)
            y3 = ConcatFromSequence<axis = -1>(more)
            y4 = SequenceLength(fewer)
        }""",
        zero=ONE - 1,
        one=ONE,
    )
    runs = [(1, 0), (4, 2), (4, -2), (4, 4)]
    inputs = [{"x": normal(2, 5), "most": count(m), "at": count(at)} for m, at in runs]
    assert_matches("armeb", model, *inputs)
    with pytest.raises(deploykit.DeviceError, match=r"Sequence\w+ is out of range"):
        run_model("host", model, inputs[0], inputs[0] | {"at": count(2)})


def test_a_loop_may_read_the_sequence_that_it_fills():
    model = parse_model(
        """(float[3] x, int64 most) => (y, y2) {
            start = SequenceConstruct(x, x)
            all = Loop(most, "", start) <body = b (int64 i, bool c, s) => (on, t) {
                on = Identity(c)
                older = SequenceAt(s, i)
                last = SequenceAt(s, minus)
                sum = Add(older, last)
                t = SequenceInsert(s, sum)
            }>
            y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
            y2 = ConcatFromSequence<axis = 0>(all)
        }""",
        minus=-1,
    )
    assert_matches("host", model, *({"x": normal(3), "most": count(n)} for n in (0, 6)))


def test_a_free_length_splits_into_a_sequence():
    model = parse_model(
        """(float[2, n] x, int64[k] sizes, int64 at) => (y, y2, y3, y4) {
            singles = SplitToSequence<axis = 1, keepdims = 0>(x)
            y = SequenceAt(singles, at)
            pairs = SplitToSequence<axis = 1>(x, two)
            y2 = SequenceAt(pairs, at)
            parts = SplitToSequence<axis = -1>(x, sizes)
            y3 = SequenceAt(parts, at)
            mapped = SequenceMap(parts) <body = b (float[2, m] e) => (float[2, m] r) {
                r = Softmax(e)
            }>
            y4 = ConcatFromSequence<axis = 1>(mapped)
        }""",
        two=2,
    )
    inputs = {"x": normal(2, 7), "sizes": np.array([3, 1, 3])}
    assert_matches("host", model, *(inputs | {"at": count(at)} for at in (1, -1)))


def test_branches_may_give_sequences_of_different_lengths():
    model = parse_model(
        """(float[3] x, bool c) => (y) {
            n = Neg(x)
            s = If(c) <then_branch = t () => (a) { a = SequenceConstruct(x) },
                       else_branch = e () => (b) { b = SequenceConstruct(n, x, n) }>
            y = ConcatFromSequence<axis = 0, new_axis = 1>(s)
        }"""
    )
    assert_matches("host", model, *({"x": normal(3), "c": flag(c)} for c in (True, False)))


CHOICE = """(float[2, 4] x, float[1] level, int64 most) => (y) {
    r = Tanh(x)
    c = Greater(level, zero)
    v = If(c) <then_branch = t () => (a) { [up] m = MatMul(r, w)  a = Tanh(m) },
               else_branch = e () => (b) { [down] b = Tanh(r) }>
    y = Loop(most, "", v) <body = b (int64 i, bool on, s) => (go, u) {
        go = Identity(on)  [again] p = MatMul(s, w)  u = Add(p, v)
    }>
}"""


def test_verify_takes_both_branches_and_bench_adds_up_a_loop(tmp_path):
    model = parse_model(CHOICE, w=normal(4, 4) / 4, zero=np.float32(0))
    model = saved(model, tmp_path / "m.onnx")
    result = deploykit.verify(model, profile="host", dump=tmp_path / "dump")
    assert (result.passed, list(result.unexercised)) == (True, [])
    inputs = {"x": normal(2, 4), "level": np.float32([1]), "most": count(30)}
    kernels = deploykit.bench(model, profile="armeb", inputs=inputs).kernels
    by_node = {node: k.instructions for k in kernels for node in k.nodes if "matmul" in k.name}
    assert set(by_node) >= {"up", "again"}
    assert by_node["again"] > 10 * by_node["up"]
    assert not any("down" in kernel.nodes for kernel in kernels)


def test_an_export_ahead_of_time_takes_only_its_branch():
    model = parse_model(
        """(int32[4] x) => (y) {
            least = ReduceMin<keepdims = 0>(x)
            c = Greater(least, zero)
            n = Neg(x)
            v = If(c) <then_branch = t () => (a) { q = Div(hundred, x)  a = Add(q, n) },
                       else_branch = e () => (b) { b = Identity(n) }>
            y = Mul(v, n)
        }""",
        zero=np.int32(0),
        hundred=np.int32(100),
    )
    for x in ([3, 7, 1, 9], [3, 0, 1, 9]):
        actual, expected = run_ahead_of_time(load_profile("armeb"), model, np.int32(x))
        np.testing.assert_array_equal(actual, expected)


def long_scan(last_nodes):
    """Forty steps of thirty nodes, backwards, which would be slow to compile if written out."""
    chain = " ".join(f"v{i + 1} = {('Tanh', 'Sin')[i % 2]}(v{i})" for i in range(28))
    return parse_model(
        f"""(float[40, n, 3] x, float[n, 3] h) => (y, y2) {{
            y, y2 = Scan(h, x) <num_scan_inputs = 1, scan_input_directions = [1],
                                body = b (s, e) => (u, r) {{
                v0 = Add(s, e)  {chain}  u = Neg(v28)  {last_nodes}
            }}>
        }}"""
    )


def test_a_long_body_stays_a_loop_unless_its_results_fold():
    rolled, folding = long_scan("r = Abs(u)"), long_scan("r = Constant<value_int = 1>()")
    assert len(schedules_of(rolled, "host")) < 20 < 40 <= len(schedules_of(folding, "host"))
    inputs = [{"x": normal(40, n, 3), "h": normal(n, 3)} for n in (1, 5)]
    assert_matches("armeb", rolled, *inputs)
