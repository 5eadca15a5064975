"""Prefetches for the generic loops, on cores whose own prefetcher follows only a stream or two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.kernels.strides import strides_of
from deploykit.compiler.kernels.vectorizing import bytes_of, in_order_core, item_bytes
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.indices import place_of
from deploykit.compiler.tir.stages import Axis, Expr, Stage, branch_tests, find, loads, substitute

# Memory can deliver about so much while one miss is outstanding.
_BYTES_AHEAD = 512
_MOST_STREAMS = 16
# LLVM puts several shorter rows in a vector, unless a prefetch stands among them.
_SHORTEST_ROW = 8
# Loads so near each other share a pointer, which an offset in the instruction can then reach.
_NEAR_BYTES = 2048


@dataclass(frozen=True)
class Streams:
    """The loads of a stage that run through more than the cache holds."""

    stage: Stage
    ahead: Sequence[tuple[Expr, int]] = ()
    """Each load, with a distance in elements to prefetch at."""

    @staticmethod
    def of(stage: Stage, axes: Sequence[Axis], lanes: int, cpu: Cpu) -> "Streams":
        """The vectors run along the last of `axes`, and the loops around them along the others."""
        core = in_order_core(cpu)
        if not core or lanes < _SHORTEST_ROW or dims.provably(axes[-1].extent < _SHORTEST_ROW):
            return Streams(stage)
        reach = min(lanes, axes[-1].extent) if dims.is_static(axes[-1].extent) else lanes
        ahead = [
            (load, distance + offset)
            for load in _distinct(_addressable(stage))
            if bytes_of(load.source) > cpu.l1_bytes and (distance := _distance(load, axes))
            for offset in range(0, reach, core.line_bytes // item_bytes(load.source))
        ]
        return Streams(stage, ahead[:_MOST_STREAMS])

    def prefetches(self, index: Sequence[Expr], steps: Sequence[Expr] = ()) -> list[loops.Stmt]:
        """For the body of a loop of vectors."""
        return [
            loops.prefetch(replace(self.stage, value=load).value_at(index, steps), far, level=1)
            for load, far in self.ahead
        ]

    def anchored(
        self, index: Sequence[Expr], along: Axis, body: Callable[["Streams"], loops.Stmt]
    ) -> loops.Stmt:
        """Computes once where each stream's line starts. `index` has the other axes.

        LLVM would otherwise work out the address of a prefetch apart from that of its load.
        """
        own = [axis.var for axis in self.stage.axes]
        anchors: list[Expr] = []
        offsets: list[tuple[Expr, int, int]] = []
        for load in _distinct([load for load, _ in self.ahead]):
            # The plan overwrites an operand only if it is read at the very index of the store.
            if not tvm_ffi.structural_equal(list(load.indices), own):
                offsets.append((load, *_near(load, anchors)))
        starts = [
            replace(self.stage, value=substitute(place_of(load), {along.var: 0})).value_at(index)
            for load in anchors
        ]

        def with_starts(held: list[Expr]) -> loops.Stmt:
            def moved(load: Expr) -> Expr:
                for old, number, offset in offsets:
                    if tvm_ffi.structural_equal(old, load):
                        zeros = [0] * (len(load.indices) - 1)
                        return loops.load(load.source, *zeros, held[number] + offset + along.var)
                return load

            value = tvm_ffi.structural_map(self.stage.value, (tvm.ir.TensorLoad, moved))
            ahead = [(moved(load), far) for load, far in self.ahead]
            return body(Streams(replace(self.stage, value=value), ahead))

        return loops.let_unrelated(starts, with_starts)


def _addressable(stage: Stage) -> list[Expr]:
    """The loads whose addresses can be worked out before the formula, and outside its tests."""
    named = {let.var for let in find(stage.value, tirx.Let)}
    has_tests = bool(branch_tests(stage.value))
    return [
        load
        for load in loads(stage.value)
        if named.isdisjoint(dims.symbols_in(list(load.indices)))
        and not (has_tests and loads(list(load.indices)))
    ]


def _distinct(found: Sequence[Expr]) -> list[Expr]:
    return [
        load
        for number, load in enumerate(found)
        if not any(tvm_ffi.structural_equal(load, earlier) for earlier in found[:number])
    ]


def _near(load: Expr, anchors: list[Expr]) -> tuple[int, int]:
    """The number of an anchor, which it adds if need be, and how far the load is from it."""
    for number, anchor in enumerate(anchors):
        if anchor.source.same_as(load.source):
            gap = dims.plain(place_of(load) - place_of(anchor))
            if dims.is_static(gap) and 0 <= gap * item_bytes(load.source) <= _NEAR_BYTES:
                return number, gap
    anchors.append(load)
    return len(anchors) - 1, 0


def _distance(load: Expr, axes: Sequence[Axis]) -> int:
    """In elements, to what the load reads a little later. 0 if it does not stream."""
    *outer, inner = axes
    if strides_of(load, [inner]) != [1]:
        return 0
    elements = _BYTES_AHEAD // item_bytes(load.source)
    outer = [axis for axis in outer if not dims.is_value(axis.extent, 1)]
    if not outer or not dims.is_static(inner.extent) or inner.extent > elements:
        return elements
    (stride,) = strides_of(load, outer[-1:]) or [inner.extent]
    return int(dims.ceil_div(elements, inner.extent) * stride)
