"""A quantized layer with its neighbours: pads, slices and joins before it, tables and adds after.

The layer's own loops are written for a plain input and output. Those are stand-ins, which
`staging.py` and `storing.py` replace.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tvm import tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.recipes import Joined, Padded, Recipe, Span
from deploykit.compiler.building.values import Computed, Order, Value, in_memory_order, order_of
from deploykit.compiler.kernels.family import Routine, Work, tagged
from deploykit.compiler.kernels.geometry import WindowAxis
from deploykit.compiler.kernels.quantized.finishing import Finish, Step
from deploykit.compiler.kernels.quantized.layer import Layer, Part
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, uses
from deploykit.compiler.tuning.choices import Choices

# Each is a copy of its own in the code, for every tap of the window.
_MOST_SPANS = 8
_LEAST_CHANNELS_UNDER_A_WINDOW = 16
_MOST_STEPS = 3


@dataclass(frozen=True)
class FusedLayer(Routine):
    """Its buffers are each span's tensor, what the layer packs, each step's operand, the output."""

    routine: Any
    """One with a `layer`."""
    spans: tuple[tuple[int, int], ...]
    """The first channel and the count. Empty for a plain input."""
    steps: tuple[Step, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(self.routine.name)

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        layer: Layer = self.routine.layer
        if self.spans:
            parts = (Part(b, *span) for b, span in zip(buffers, self.spans, strict=False))
            layer = replace(layer, parts=tuple(parts))
        if self.steps:
            steps = zip(self.steps, buffers[-1 - len(self.steps) : -1], strict=True)
            layer = replace(layer, finish=Finish(tuple(steps), buffers[-1]))
        plain = self._plain(buffers)
        body = replace(self.routine, layer=layer).write(plain, cpu)
        if (self.spans and uses(body, plain[0])) or (self.steps and uses(body, plain[-1])):
            raise ValueError("its loops pass over what was fused into the layer")
        return body

    def work(self, buffers: Sequence[Buffer]) -> Work:
        work: Work = self.routine.work(self._plain(buffers))
        return work

    def portable(self) -> Self:
        return replace(self, routine=self.routine.portable())

    def _plain(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        source, output = buffers[0], buffers[-1]
        if self.spans:
            channels = sum(count for _, count in self.spans)
            source = stand_in([*list(source.shape)[:-1], channels], str(source.dtype))
        if self.steps:
            output = stand_in(list(output.shape), self.routine.layer.requantization.dtype)
        return [source, *buffers[max(1, len(self.spans)) : -1 - len(self.steps)], output]


def stand_in(shape: Sequence[dims.Dim], dtype: str) -> Buffer:
    return tirx.decl_buffer([*map(dims.as_expr, shape)], dtype, "stand_in", layout=None)


@dataclass(frozen=True)
class LayerCall(Recipe):
    name: str
    kernel: FusedLayer
    operands: tuple[Value, ...]
    shape: dims.Shape
    choices: Choices

    def emit(self, context: Context, order: Order) -> Value:
        kernel = self.kernel
        last = kernel.steps[-1] if kernel.steps else kernel.routine.layer.requantization
        (result,) = context.emit.routine(
            self.name,
            Routine.unscheduled,
            self.operands,
            [(self.shape, last.dtype)],
            notes=tagged(kernel if kernel.spans or kernel.steps else kernel.routine, self.choices),
        )
        assert isinstance(result, Computed)
        if len(kernel.steps) < _MOST_STEPS:
            context.emit.leave_recipe(result, self)
        return replace(result, order=order)


def emit_layer(
    context: Context,
    name: str,
    routine: Any,
    source: Computed,
    packed: Sequence[Value],
    shape: Sequence[dims.Dim],
    stages_its_input: bool,
) -> Value:
    """`shape` is in memory, where the result's axes lie as the source's do."""
    inputs: list[Value] = [in_memory_order(source)]
    joined, spans = context.emit.recipe_of(source), []
    if stages_its_input and isinstance(joined, Joined) and _suits(routine.layer, joined.spans):
        context.emit.follow_recipe(source)
        inputs = [span.tensor for span in joined.spans]
        spans = [(span.first, span.count) for span in joined.spans]
    kernel = FusedLayer(routine, tuple(spans), ())
    call = LayerCall(name, kernel, (*inputs, *packed), tuple(shape), context.choices)
    return call.emit(context, source.order)


def _suits(layer: Layer, spans: Sequence[Span]) -> bool:
    if layer.groups > 1 or len(spans) > _MOST_SPANS:
        return False
    is_pointwise = all(axis.kernel == 1 for axis in layer.window)
    return is_pointwise or all(span.count >= _LEAST_CHANNELS_UNDER_A_WINDOW for span in spans)


def ends_a_layer(context: Context, value: Value) -> bool:
    return isinstance(context.emit.recipe_of(value), LayerCall)


def with_step(context: Context, value: Value, step: Step, operand: Value) -> Value:
    """The layer that `value` ends, again, with one more step."""
    call = context.emit.follow_recipe(value)
    assert isinstance(call, LayerCall)
    kernel = replace(call.kernel, steps=(*call.kernel.steps, step))
    longer = replace(call, kernel=kernel, operands=(*call.operands, operand))
    return longer.emit(context, order_of(value))


def unpadded(
    context: Context, source: Computed, window: Sequence[WindowAxis], zero_point: int
) -> tuple[Computed, Sequence[WindowAxis]]:
    """The input of a Pad with the zero point, and a window that does its work. Or else as given."""
    padded = context.emit.recipe_of(source)
    if not window or not isinstance(padded, Padded) or padded.fill != zero_point:
        return source, window
    batch, *widths, channels = padded.widths
    if any(batch) or any(channels):
        return source, window
    context.emit.follow_recipe(source)
    wider = [
        replace(axis, size=size, before=axis.before + before, after=axis.after + after)
        for axis, size, (before, after) in zip(
            window, padded.tensor.shape[1:-1], widths, strict=True
        )
    ]
    return replace(padded.tensor, order=source.order), wider
