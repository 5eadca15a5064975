"""Has a model keep the window of an input itself, so that each run takes only the newest rows.

The model still runs on the whole window. That says what --slide must give at every step, and
`compiler/sliding` then removes the work that is repeated.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from deploykit.data.aliases import by_own_name
from deploykit.data.slides import Slide
from deploykit.data.state import Initial, State
from deploykit.data.tensors import Array, Tensors, TensorSpec
from deploykit.errors import InputError, suggest
from deploykit.frontend import graphs
from deploykit.frontend.formats import Source
from deploykit.frontend.loading import load_model
from deploykit.frontend.preparation import Model, split_model
from deploykit.frontend.quantized_ends import note_ends, quantized_ends
from deploykit.frontend.signature import shape_flags
from deploykit.frontend.translated import OwnRuntime, Translated, mark_as_added
from deploykit.frontend.variables import add_variable, declare_inputs

WINDOW = "deploykit.window"
"""Marks the Concat of a window's older rows and its new ones. Its value is the number of those."""

_FIRST_OPSET_WITH_SLICE_INPUTS = 10


@dataclass(frozen=True)
class Window:
    axis: int
    step: int
    history: Array
    """The rows before those of the first run."""


def with_windows(model: Model, slides: Mapping[str, Slide]) -> Model:
    """A window starts as zeros or, if it is quantized, as its zero point."""
    if not slides:
        return model
    slides = by_own_name(slides, model.graph.input_aliases, "--slide")
    if heard := sorted(slides.keys() & model.graph.steps.sounds.keys()):
        hint = "Give the model's own window with the key 'slide' in the pipeline file."
        raise InputError(f"--slide: '{heard[0]}' takes samples of sound, a step at a time", hint)
    proto, ends = _copy_of(model.source), quantized_ends(model.graph.proto)
    # These have the sizes that the user fixed.
    declare_inputs(proto, model.graph.inputs)
    zero_points = {name: found[0].zero_points[0] for name, found in ends.items()}
    windows = add_windows(proto, slides, zero_points)
    graph, weights = split_model(proto, {})
    note_ends(graph.proto, ends)
    source: Source = proto
    if isinstance(model.source, Translated):
        source = Translated(proto, WindowedRuntime(model.source.runtime, windows))
    return replace(model, graph=graph, weights=weights, source=source)


def add_windows(
    model: onnx.ModelProto, slides: Mapping[str, Slide], fills: Mapping[str, float | Array]
) -> dict[str, Window]:
    """Changes the model, whose new variables start full of `fills`, or else of zeros.

    The pass needs a fill that is the same in every row. A free batch becomes 1.
    """
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = {v.name: v for v in model.graph.input if v.name not in stored}
    windows = {}
    for name, slide in slides.items():
        if name not in inputs:
            raise InputError(f"--slide: the model has no input '{name}'", suggest(name, inputs))
        if any(value.name == name for value in model.graph.output):
            raise InputError(f"--slide: '{name}' is an output too, so it cannot slide")
        spec, axis = _fixed_spec(model, graphs.spec_of(inputs[name]), slide)
        shape = list(map(int, spec.shape))
        shape[axis] -= slide.step
        if shape[axis]:
            history = np.full(shape, fills.get(name, 0), spec.dtype)
            windows[name] = Window(axis, slide.step, history)
            _add_window(model, name, windows[name])
        inputs[name].type.tensor_type.shape.dim[axis].dim_value = slide.step
    return windows


def added_node(op_type: str, inputs: Sequence[str], result: str, **more: object) -> onnx.NodeProto:
    node = onnx.helper.make_node(op_type, inputs, [result], result)
    node.attribute.extend(onnx.helper.make_attribute(*item) for item in more.items())
    mark_as_added(node)
    return node


def slice_node(
    model: onnx.ModelProto, source: str, result: str, axis: int, rows: range
) -> onnx.NodeProto:
    """The constants that it reads are added to the model."""
    bounds = {"starts": [rows.start], "ends": [rows.stop], "axes": [axis]}
    if graphs.opsets(model).get("", 0) < _FIRST_OPSET_WITH_SLICE_INPUTS:
        return added_node("Slice", [source], result, **bounds)
    constants = [
        onnx.numpy_helper.from_array(np.array(numbers, np.int64), f"{result}/{name}")
        for name, numbers in bounds.items()
    ]
    model.graph.initializer.extend(constants)
    return added_node("Slice", [source, *(tensor.name for tensor in constants)], result)


class WindowedRuntime:
    """Hands a format's own runtime whole windows, for the user's file as it is."""

    def __init__(self, runtime: OwnRuntime, windows: Mapping[str, Window]) -> None:
        self._runtime, self._windows = runtime, windows
        self.name, self.notes = runtime.name, runtime.notes
        self.quantized_ends = runtime.quantized_ends

    def run(self, inputs: Tensors) -> dict[str, Array]:
        return self._runtime.run(next(self._whole([inputs])))

    def values(self, inputs: Tensors) -> dict[str, Array]:
        return self._runtime.values(next(self._whole([inputs])))

    def by_floats(self, name: str, inputs: Tensors) -> Array:
        return self._runtime.by_floats(name, next(self._whole([inputs])))

    def stream(
        self, samples: Iterable[Tensors], states: Sequence[State], initial: Initial
    ) -> Iterator[Tensors]:
        return self._runtime.stream(self._whole(samples), states, initial)

    def _whole(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        histories = {name: window.history for name, window in self._windows.items()}
        for sample in samples:
            inputs = dict(sample)
            for name, window in self._windows.items():
                inputs[name] = np.concatenate([histories[name], sample[name]], window.axis)
                histories[name] = np.split(inputs[name], [window.step], window.axis)[1]
            yield inputs


def _copy_of(source: Source) -> onnx.ModelProto:
    if isinstance(source, Path):
        return load_model(source)
    copy = onnx.ModelProto()
    copy.CopyFrom(source.model if isinstance(source, Translated) else source)
    return copy


def _fixed_spec(model: onnx.ModelProto, spec: TensorSpec, slide: Slide) -> tuple[TensorSpec, int]:
    """Also gives the axis, counted from the first."""
    rank = len(spec.shape)
    if not -rank <= slide.axis < rank:
        raise InputError(f"--slide: input {spec} has no axis {slide.axis}", "Axes count from 0.")
    axis = slide.axis % rank
    if any(isinstance(size, str) for i, size in enumerate(spec.shape) if i or i == axis):
        raise InputError(
            f"--slide: the window of input {spec} needs a fixed size",
            f"Give that of the whole window with {shape_flags([spec])}.",
        )
    if slide.step > int(spec.shape[axis]):
        raise InputError(
            f"--slide: a step of {slide.step:,} is longer than the window, which is axis {axis} "
            f"of input {spec}"
        )
    if isinstance(batch := spec.shape[0], str):
        for value in model.graph.input:
            for position, dim in enumerate(value.type.tensor_type.shape.dim):
                if (batch and dim.dim_param == batch) or (value.name, position) == (spec.name, 0):
                    dim.dim_value = 1
        spec = replace(spec, shape=(1, *spec.shape[1:]))
    return spec, axis


def _add_window(model: onnx.ModelProto, name: str, window: Window) -> None:
    history, whole, final = (f"{name} ({part})" for part in ("history", "window", "next history"))
    for graph in graphs.all_graphs(model.graph):
        for node in graph.node:
            node.input[:] = [whole if read == name else read for read in node.input]
        for output in graph.output:
            output.name = whole if output.name == name else output.name
    joined = added_node("Concat", [history, name], whole, axis=window.axis)
    joined.metadata_props.add(key=WINDOW, value=str(window.step))
    kept = range(window.step, window.step + window.history.shape[window.axis])
    model.graph.node.insert(0, joined)
    model.graph.node.insert(1, slice_node(model, whole, final, window.axis, kept))
    add_variable(model, history, window.history, final)
