"""Models of one input and one output, each of which feeds the next."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx

from deploykit.data.quantization import Ends
from deploykit.data.slides import Slide
from deploykit.data.tensors import Array, TensorSpec, is_float
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.pipeline import splicing
from deploykit.frontend.pipeline.running import Part, Place
from deploykit.frontend.pipeline.settings import real_inputs
from deploykit.frontend.tflite.builder import Builder, Value
from deploykit.frontend.tflite.serialization import model_of
from deploykit.frontend.translated import EXACT, is_marked
from deploykit.frontend.variables import add_variable
from deploykit.frontend.windows import WINDOW, add_windows


class Stage:
    """Formulas that are about to join a chain. They replace its `value` with their result."""

    def __init__(self, given: TensorSpec, kind: str) -> None:
        self.builder = Builder()
        self.builder.origin = kind, kind
        self.value = self.builder.unknown(given.dtype, tuple(map(int, given.shape)))
        self.value.name = self.builder.unique_name(given.name)
        self._given = given
        self._variables: dict[Value, Array] = {}
        self._finals: dict[Value, Value] = {}

    def variable(self, name: str, initial: Array) -> Value:
        value = self.builder.unknown(initial.dtype.name, initial.shape)
        value.name = self.builder.unique_name(name)
        self._variables[value] = initial
        return value

    def assign(self, variable: Value, final: Value) -> None:
        self._finals[variable] = self.builder.copy(final)

    def after_older(self, name: str, initial: Array, new: Value) -> Value:
        """The new rows, after those that came before them. The first are `initial`."""
        if not initial.size:
            return new
        older = self.variable(name, initial)
        joined = self.builder.concat([older, new], 0)
        self.assign(older, joined.cut(0, new.fixed(0), joined.fixed(0)))
        return joined

    def model(self) -> onnx.ModelProto:
        body = self.builder.body
        body.outputs = [self.builder.copy(self.value)]
        has_floats = any(is_float(value.dtype) for node in body.nodes for value in node.outputs)
        for node in body.nodes:
            node.name = node.op_type
            if not has_floats:
                node.metadata[EXACT] = ""
        model = model_of(self.builder, [graphs.value_info(self._given)])
        for variable, initial in self._variables.items():
            add_variable(model, variable.name, initial, self._finals[variable].name)
        return model


class Chain:
    """The name of each of its values but the input starts with the input's."""

    def __init__(self, given: TensorSpec, opset: int) -> None:
        self._name, self._opset, self._count = given.name, opset, 0
        self.given = self.result = given
        self.links: list[Place] = []
        """The user's models in it."""
        self.is_exact = True
        """Whether the result is the same on every machine, to the bit."""
        imports = [onnx.helper.make_opsetid("", opset)]
        self.model = onnx.ModelProto(ir_version=4, opset_import=imports)

    def add(self, other: onnx.ModelProto, result: TensorSpec, label: str) -> Place:
        """`result` has the type and shape of the other's output."""
        other = splicing.lifted(other, self._opset)
        if not self.is_exact:
            forget_exactness(other)
        nodes = other.graph.node
        self.is_exact &= all(is_marked(node, EXACT) or _only_moves(node) for node in nodes)
        self._count += 1
        prefix = f"{self._name}/{self._count}:{label}/"
        names = {name: prefix + name for name in splicing.names_in(other)}
        place = Place(prefix, self.result, real_inputs(other)[0].name, result)
        splicing.rename(other, names | {place.own_input: self.result.name})
        for node in graphs.all_nodes(other):
            node.name = node.name and prefix + node.name
        splicing.splice(self.model, other)
        self.result = TensorSpec(other.graph.output[0].name, result.dtype, result.shape)
        return place

    @contextmanager
    def stage(self, label: str, kind: str) -> Iterator[Stage]:
        stage = Stage(self.result, kind)
        yield stage
        model = stage.model()
        splicing.spell_for_opset(model, self._opset)
        self.add(model, graphs.spec_of(model.graph.output[0]), label)

    def add_window(self, whole: TensorSpec, slide: Slide, fill: float | Array) -> None:
        self.add(_window(whole, slide, fill, self._opset), whole, "window")

    def add_silent_window(self, whole: TensorSpec, slide: Slide) -> None:
        """It starts full of what silence gives. Zeros would be a sound, and may raise an alarm."""
        part = splicing.part_of(self.model, [graphs.value_info(self.given)], [self.result.name])
        silence = np.zeros(tuple(map(int, self.given.shape)), self.given.dtype)
        rows = Part(part).run({self.given.name: silence})[self.result.name]
        rows = np.nan_to_num(rows, posinf=0, neginf=0)
        last = rows.take([-1], slide.axis)
        if np.allclose(rows, last, rtol=1e-5, atol=1e-6):
            self.add_window(whole, slide, last)
            return
        # Rows that differ, as those of flattened frames do, are more than the pass can follow.
        places = np.arange(slide.step - int(whole.shape[slide.axis]), 0)
        model = _window(whole, slide, rows.take(places, slide.axis, mode="wrap"), self._opset)
        _unmark(model, WINDOW)
        self.add(model, whole, "window")


def newest_rows(whole: TensorSpec, slide: Slide | None) -> TensorSpec:
    """What a step adds to the window."""
    if slide is None:
        return whole
    return graphs.spec_of(_window(whole, slide, 0, splicing.LEAST_OPSET).graph.input[0])


def blank_of(name: str, ends: Ends, real: float = 0) -> float:
    """The number that stands for `real` in that input."""
    if name not in ends:
        return real
    found = ends[name][0]
    return found.zero_points[0] + (round(real / found.scales[0]) if found.scales else real)


def forget_exactness(model: onnx.ModelProto) -> None:
    """For one whose input is computed in floats, and so may differ by a step between machines."""
    _unmark(model, EXACT)


def _unmark(model: onnx.ModelProto, mark: str) -> None:
    for node in graphs.all_nodes(model):
        for entry in [entry for entry in node.metadata_props if entry.key == mark]:
            node.metadata_props.remove(entry)


def _only_moves(node: onnx.NodeProto) -> bool:
    return node.op_type in ("Concat", "Identity", "Slice")


def _window(whole: TensorSpec, slide: Slide, fill: float | Array, opset: int) -> onnx.ModelProto:
    model = Stage(whole, "variable").model()
    model.opset_import[0].version = opset
    try:
        add_windows(model, {whole.name: slide}, {whole.name: fill})
    except InputError as error:
        raise InputError(error.message.removeprefix("--"), error.hint) from error
    return model
