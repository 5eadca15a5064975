"""Applies the pass to a prepared model, and keeps in its graph what later steps must know."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import pydantic

from deploykit.compiler.sliding.rewriting import Rows, Slid, slide
from deploykit.data.state import Initial, State
from deploykit.data.tensors import Array, Tensors, TensorSpec
from deploykit.frontend.formats import Source
from deploykit.frontend.pieces import Cutter, specs_of
from deploykit.frontend.preparation import Graph, Model, split_model
from deploykit.frontend.translated import OwnRuntime, Translated, is_marked, metadata_of
from deploykit.frontend.variables import (
    variable_pairs,
    variables_of,
    whole_model,
    with_initial_values,
    with_variables,
)
from deploykit.frontend.windows import WINDOW
from deploykit.reference.onnx_runtimes import Reference

_SLIDING = "deploykit.sliding"
_MOST_NAMED = 4


class Sliding(pydantic.BaseModel):
    """In a graph's metadata."""

    fill_steps: int = 0
    notes: list[str] = []
    histories: list[str] = []
    blanks: list[tuple[TensorSpec, int | float | list[int | float]]] = []
    """The new rows of each window, with the number or the numbers that they start as."""


def slid(model: Model) -> Model:
    """The model, computing only what is new in its windows, if it has any."""
    if not any(is_marked(node, WINDOW) for node in model.graph.proto.graph.node):
        return model
    exposed = with_variables(model)
    found = slide(whole_model(exposed.graph, exposed.weights))
    record = Sliding(
        fill_steps=found.fill_steps,
        notes=_notes(found),
        histories=found.histories,
        blanks=[(s, _numbers_of(found.blanks[s.name])) for s in specs_of(found.blanks)],
    )
    found.model.metadata_props.add(key=_SLIDING, value=record.model_dump_json())
    source: Source = found.model
    if isinstance(model.source, Translated):
        source = Translated(found.model, _RuntimeOnRows(model.source.runtime, found.parts))
    graph, weights = split_model(found.model, {})
    return replace(model, graph=graph, weights=weights, source=source, unslid=model.source)


def sliding_of(graph: Graph) -> Sliding:
    return Sliding.model_validate_json(metadata_of(graph.proto).get(_SLIDING, "{}"))


def restarted(graph: Graph, weights: Tensors) -> Graph:
    """The graph whose histories start as other weights make them, by filling it with blanks."""
    record, pairs = sliding_of(graph), variable_pairs(graph.proto)
    if not record.histories:
        return graph
    known = {name: array for name, array in variables_of(graph).items() if name in record.histories}
    known |= {
        s.name: np.resize(np.array(x, s.dtype), [*map(int, s.shape)]) for s, x in record.blanks
    }
    cutter = Cutter(graph)
    piece = cutter.cut([pairs[name] for name in record.histories], known)
    specs = specs_of({name: known[name] for name in piece.inputs})
    reference = Reference(cutter.model(piece, specs, weights), piece.outputs)
    for _ in range(record.fill_steps):
        results = reference.run({name: known[name] for name in piece.inputs})
        known |= {name: results[pairs[name]] for name in record.histories}
    return with_initial_values(graph, {name: known[name] for name in record.histories})


def _numbers_of(blank: Array) -> int | float | list[int | float]:
    numbers: list[int | float] = blank.ravel().tolist()
    return numbers if len(set(numbers)) > 1 else numbers[0]


def _notes(found: Slid) -> list[str]:
    stored = (t for t in found.model.graph.initializer if t.name in found.histories)
    size = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in stored)
    notes = [f"The window fills in {found.fill_steps:,} steps, and its state is {size:,} bytes."]
    notes += [f"The whole window is kept {where}." for where in found.frontier[:_MOST_NAMED]]
    if others := found.frontier[_MOST_NAMED:]:
        notes[-1] += f" It is kept in {len(others)} more places."
    return notes


class _RuntimeOnRows:
    """Names the inner values of a format's own runtime as the slid graph has them."""

    def __init__(self, runtime: OwnRuntime, parts: Mapping[str, Rows]) -> None:
        self._runtime, self._parts = runtime, parts
        self.name, self.notes = runtime.name, runtime.notes
        self.quantized_ends = runtime.quantized_ends

    def run(self, inputs: Tensors) -> dict[str, Array]:
        return self._runtime.run(inputs)

    def values(self, inputs: Tensors) -> dict[str, Array]:
        whole = self._runtime.values(inputs)
        parts = ((name, part) for name, part in self._parts.items() if part.value in whole)
        return whole | {name: part.of(whole[part.value]) for name, part in parts}

    def by_floats(self, name: str, inputs: Tensors) -> Array:
        part = self._parts.get(name)
        whole = self._runtime.by_floats(part.value if part else name, inputs)
        return part.of(whole) if part else whole

    def stream(
        self, samples: Iterable[Tensors], states: Sequence[State], initial: Initial
    ) -> Iterator[Tensors]:
        return self._runtime.stream(samples, states, initial)
