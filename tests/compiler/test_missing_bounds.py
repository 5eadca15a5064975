"""What --aot says of sizes that nothing bounds, and that its advice works."""

import re
import shlex

import numpy as np
from helpers import normal, parse_model, saved

MODEL = """(float[n, 4] x, float[m] z, int64[2] shape, int64 most, int64[1] end)
        => (y_wide, y_grown, y_cut, y_sum) {
    y_sum = ReduceSum(z)
    y_wide = Expand(one, shape)
    y_grown = Loop(most, "", x) <body = b (int64 i, bool on, s) => (go, u) {
        go = Identity(on)  u = Concat<axis = 0>(s, x)
    }>
    row = Slice(table, zero, end)
    column = Unsqueeze(row, axis)
    y_cut = Mul(column, row)
}"""


def test_every_missing_bound_is_named_at_once_by_a_name_that_is_accepted(cli, tmp_path):
    constants = {"one": np.float32([1]), "zero": np.array([0]), "axis": np.array([1])}
    # The product of two cuts of this table has a bound, but one above the limit.
    model = saved(parse_model(MODEL, table=normal(2**15), **constants), tmp_path / "m.onnx")
    sizes = {"shape": np.array([2, 3]), "most": np.array(2), "end": np.array([5])}
    np.savez("given.npz", x=normal(2, 4), z=normal(3), **sizes)
    command = "verify", model, "--profile=host", "--aot", "--inputs=given.npz"
    refusal = cli(*command)
    assert refusal.status == 2
    flags = shlex.split(re.search(r"each N can be: (.*)", refusal.err)[1])
    assert sorted(flags[1::2]) == ["row=N", "x=Nx4", "y_grown=Nx4", "y_wide=NxN", "z=N"]
    assert cli(*command, *(flag.replace("N", "6") for flag in flags)).status == 0
