"""A prefetch stands outside a formula's tests, so its address must be safe to work out there."""

from dataclasses import replace

from tvm import tirx

from deploykit.compiler.kernels.prefetching import Streams
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir.loops import load
from deploykit.compiler.tir.stages import Axis, Stage
from deploykit.profile.lookup import load_profile


def test_it_reads_no_index_that_a_branch_guards():
    source, result = (tirx.decl_buffer([3000, 16], "float32", name) for name in "xy")
    places = tirx.decl_buffer([100], "int64", "places")
    axes = row, column = [Axis(tirx.Var(name, "int64"), n) for name, n in (("i", 3000), ("j", 16))]
    gathered = load(source, load(places, row.var - 2900), column.var)
    bare = Stage(result, axes, gathered)
    guarded = replace(bare, value=tirx.if_then_else(row.var >= 2900, gathered, 0.0))
    cpu = Cpu.of(load_profile("pi-3"))
    assert Streams.of(bare, axes, 16, cpu).ahead
    assert not Streams.of(guarded, axes, 16, cpu).ahead
