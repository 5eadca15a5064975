"""The kernel's side of `frontend/bounded_sums.py`: products that narrow sums have no room for."""

from dataclasses import dataclass

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Weight
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Sums, panels_of
from deploykit.compiler.tir.code import Code, convert, lanes_of, load
from deploykit.frontend import transform
from deploykit.frontend.bounded_sums import LANE_SHIFT, STEP_SHIFT


@dataclass(frozen=True)
class Bound:
    """The magnitudes of `count` weights of a column, `spacing` apart, add up to `limit` at most."""

    count: int
    spacing: int
    limit: int

    def applied(self, weights: Tensor, nr: int, groups: int, room: int) -> tuple[Tensor, Weight]:
        """The weights as whole panels of one group, and each panel's list of `room` entries."""
        assert isinstance(weights.value, Constant | Weight)
        panels = panels_of(weights, nr, groups)
        bounded, lists = weights.context.emit.transform.own_step(
            transform.BOUND_SUMS,
            [weights.value],
            [((weights.shape[0], panels * nr), "int8"), ((panels, 1 + room), "int32")],
            width=nr,
            groups=groups,
            count=self.count,
            spacing=self.spacing,
            limit=self.limit,
            room=room,
        )
        return weights.like(bounded), lists


def with_excess(code: Code, sums: Sums, lhs: Operand, excess: Operand) -> Sums:
    """Adds the listed products to a tile, which passes through memory for that."""
    lanes = lanes_of(sums[0][0])
    nr = lanes * len(sums[0])
    spilled = code.array(len(sums) * nr, "int32")
    places = [range(row * nr, (row + 1) * nr, lanes) for row in range(len(sums))]
    for row_places, vectors in zip(places, sums, strict=True):
        for place, vector in zip(row_places, vectors, strict=True):
            code.store(spilled, place, vector)
    with code.loop(code.let(load(excess.buffer, excess.start))) as number:
        entry = code.let(load(excess.buffer, excess.start + 1 + number))
        weight = code.let(convert(convert(entry, "int8"), "int32"))
        lane = code.let((entry >> LANE_SHIFT) & (2 ** (STEP_SHIFT - LANE_SHIFT) - 1))
        first = code.let(lhs.start + (entry >> STEP_SHIFT))
        rows = range(len(sums))
        values = [code.let(load(lhs.buffer, first + row * lhs.stride)) for row in rows]
        totals = [code.let(load(spilled, lane + row * nr)) for row in rows]
        for row, total, value in zip(rows, totals, values, strict=True):
            code.store(spilled, lane + row * nr, total + weight * convert(value, "int32"))
    return [[code.let(load(spilled, place, lanes)) for place in row] for row in places]
