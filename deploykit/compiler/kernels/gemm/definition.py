"""The one form that convolution, matmul and pooling take, so that one schedule tiles them all.

Each is a reduction into `[batch..., group, panel, rows..., lane]`. A panel is `nr` columns (output
channels), as many as a register tile is wide, and weights are packed panel by panel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tvm import te, tirx

from deploykit.compiler.building.backend import WHOLE
from deploykit.compiler.building.context import Context, reshaped
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.values import Constant, Value, Weight
from deploykit.compiler.kernels.epilogue import Epilogue, with_epilogue
from deploykit.compiler.kernels.family import Family, FusedKernel, Work, tagged
from deploykit.compiler.kernels.gemm.instructions import instructions_for
from deploykit.compiler.kernels.gemm.parameters import GemmParameters
from deploykit.compiler.kernels.gemm.schedule import GemmLoops
from deploykit.compiler.kernels.rows import if_one_row, is_often_one_row
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.inlining import readers_of
from deploykit.compiler.tuning.choices import YES
from deploykit.data.tensors import is_half


@dataclass(frozen=True)
class Gemm(Family):
    name: ClassVar[str] = "tiled"
    row_rank: int
    """How many of the anchor's axes are rows."""
    is_product: bool
    parameters: GemmParameters
    in_assembly: bool
    """Whether the inner loop may be."""

    def schedule(self, kernel: FusedKernel, cpu: Cpu) -> loops.Stmt:
        anchor, options = kernel.anchor, (self.row_rank, self.parameters, cpu, self.in_assembly)
        rows = anchor.axes[-self.row_rank - 1 : -1]
        extents = [axis.extent for axis in rows]

        def write(epilogue: Epilogue) -> loops.Stmt:
            tiled = GemmLoops(anchor, *options)
            if not self.is_product or not is_often_one_row(extents, len(anchor.steps) > 1):
                return tiled.build(epilogue)
            if cpu.lanes(anchor.dtype) == 1:
                # A pointer for each row is dear here, and reading the weights again is cheap.
                for_many = tiled.build(epilogue, fills_a_tile=True)
                lowest = replace(self.parameters, mr=1, mc=1, panels_outside=YES)
                by_row = GemmLoops(anchor, self.row_rank, lowest, cpu, False, joins_panels=True)
                return loops.when(
                    dims.as_expr(tiled.line) < tiled.mr, by_row.build(epilogue), for_many
                )
            axes = [replace(axis, extent=1) if axis in rows else axis for axis in anchor.axes]
            for_one = GemmLoops(replace(anchor, axes=axes), *options, joins_panels=True)
            return if_one_row(extents, for_one.build(epilogue), tiled.build(epilogue))

        return with_epilogue(kernel, cpu, write)

    def work(self, kernel: FusedKernel) -> Work:
        """Lanes past the last column do not count."""
        (reader,) = readers_of(kernel.anchor, kernel.stages)
        extents = [axis.extent for axis in reader.axes + kernel.anchor.steps]
        return (2 if self.is_product else 1), extents

    def portable(self) -> Self:
        return replace(self, in_assembly=False)


def accumulator_type(dtype: str) -> str:
    return "float32" if is_half(dtype) else dtype


@dataclass(frozen=True)
class Product:
    """How a convolution or a matmul multiplies two elements."""

    dtype: str
    """Of the products and their sum."""

    def __call__(self, lhs: Any, rhs: Any) -> Any:
        return lhs.astype(self.dtype) * rhs.astype(self.dtype)


def product_of(context: Context, dtype: str, *extents: dims.Dim) -> Product:
    """A sum of unknown length is not cut into slices, and so is never one of float16."""
    is_kept = context.backend.cpu.computes(dtype) and dims.is_static(*extents)
    return Product(dtype if is_kept else accumulator_type(dtype))


def panel_width(context: Context, dtype: str, rows: Sequence[dims.Dim], columns: dims.Dim) -> int:
    """`nr`, or WHOLE. `dtype` is that of the accumulators."""
    return context.backend.panel_width(dtype, dims.product(rows), columns, context.choices)


def column_of(panel: Any, lane: Any, nr: int, columns: dims.Dim) -> Any:
    """Lanes past the last column repeat it. Their results are never stored."""
    if nr == WHOLE or dims.is_value(dims.plain(columns % nr), 0):
        return panel * nr + lane
    return tirx.min(panel * nr + lane, dims.as_expr(columns - 1))


def packed(context: Context, value: Value, nr: int, groups: int = 1) -> Value:
    """[..., columns] as [panel, ..., nr]: at build time for a weight, else on the device."""
    if nr == WHOLE and groups == 1:
        return reshaped(context, value, [1, *value.shape])
    nr = nr or value.shape[-1] // groups
    if isinstance(value, Constant | Weight):
        return context.emit.transform.pack_panels(value, nr, groups)

    def definition(source: View) -> Any:
        per_group = dims.plain(source.shape[-1] // groups)
        panels = dims.ceil_div(per_group, nr)

        def element(panel: Any, *index: Any) -> Any:
            group, panel = _within_group(panel, panels, groups)
            column = column_of(panel, index[-1], nr, per_group)
            return source(*index[:-1], group * per_group + column)

        return define((groups * panels, *source.shape[:-1], nr), element, "pack")

    return context.emit.kernel("pack", definition, value)


def panel_reduction(
    context: Context,
    name: str,
    *,
    batch: Sequence[dims.Dim] = (),
    rows: Sequence[dims.Dim],
    columns: dims.Dim,
    groups: int = 1,
    nr: int,
    extents: Sequence[dims.Dim],
    term: Callable[..., Any],
    product: Product | None = None,
    reducer: Callable[..., Any] = te.sum,
    finish: Callable[[Any, Sequence[Any]], Any] = lambda accumulator, _: accumulator,
) -> Any:
    """Defines a tensor `[batch..., rows..., columns]`.

    `term(outer, group, panel, lane, steps)` is reduced over `steps`, which run over `extents`;
    `outer` holds the batch and row indices. `product` is what the term multiplies with, if it does.
    `finish(accumulator, outer)` gives the stored element.
    """
    per_group, batch_rank = dims.plain(columns // groups), len(batch)
    steps = [te.reduce_axis((dims.as_expr(0), dims.as_expr(extent)), "k") for extent in extents]
    step_index = [step.var for step in steps]
    shape = (*batch, *rows, columns)

    def by_column(*index: Any) -> Any:
        group, lane = _within_group(index[-1], per_group, groups)
        return reducer(term(index[:-1], group, 0, lane, step_index), steps)

    if nr == WHOLE:
        sums = define(shape, by_column, f"{name}_accumulators", notes=tagged(None, context.choices))
        return define(shape, lambda *index: finish(sums(*index), index[:-1]), name)

    def by_panel(*index: Any) -> Any:
        group, panel, *row, lane = index[batch_rank:]
        return reducer(term((*index[:batch_rank], *row), group, panel, lane, step_index), steps)

    family = Gemm(
        row_rank=len(rows),
        is_product=product is not None,
        parameters=GemmParameters.read(context.choices),
        in_assembly=bool(product and instructions_for(context.backend.cpu, product.dtype)),
    )
    panels = (*batch, groups, dims.ceil_div(per_group, nr), *rows, nr)
    accumulators = define(panels, by_panel, f"{name}_panels", notes=tagged(family, context.choices))

    def element(*index: Any) -> Any:
        *outer, column = index
        group, column = _within_group(column, per_group, groups)
        place = (*outer[:batch_rank], group, column // nr, *outer[batch_rank:], column % nr)
        return finish(accumulators(*place), outer)

    return define(shape, element, name)


def _within_group(index: Any, per_group: dims.Dim, groups: int) -> tuple[Any, Any]:
    return (index // per_group, index % per_group) if groups > 1 else (dims.as_expr(0), index)
