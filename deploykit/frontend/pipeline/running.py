"""Runs a pipeline's parts on this machine: to learn what a model gives, and around LiteRT."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx

from deploykit.data.quantization import Ends
from deploykit.data.state import Initial, State
from deploykit.data.tensors import Array, Tensors, TensorSpec
from deploykit.frontend.own_operators import in_standard_operators
from deploykit.frontend.runner import ReferenceFailure, import_onnx_runtime
from deploykit.frontend.translated import OwnRuntime
from deploykit.frontend.variables import exposed, variable_pairs


@dataclass
class Part:
    """A graph in ONNX Runtime, which loads it when it is first run."""

    model: onnx.ModelProto

    def run(self, values: Tensors) -> dict[str, Array]:
        """Those of the `values` that it does not take are passed over."""
        graph = self.model.graph
        names = [value.name for value in graph.output]
        given = {value.name: values[value.name] for value in graph.input if value.name in values}
        try:
            return dict(zip(names, self._session.run(names, given), strict=True)) if names else {}
        except Exception as error:  # It has no common base class for its errors.
            raise ReferenceFailure(f"ONNX Runtime: {str(error).splitlines()[0]}") from error

    def stream(self, samples: Iterable[Tensors]) -> Iterator[tuple[Tensors, Tensors]]:
        """Each sample with its results. Variables are carried from one to the next."""
        pairs = variable_pairs(self.model)
        part, state = self._with_variables
        for sample in samples:
            results = part.run({**sample, **state})
            state = {name: results[final] for name, final in pairs.items()}
            yield sample, {value.name: results[value.name] for value in self.model.graph.output}

    @cached_property
    def _with_variables(self) -> tuple["Part", dict[str, Array]]:
        model, initial = exposed(self.model)
        return Part(model) if initial else self, initial

    @cached_property
    def _session(self) -> Any:
        onnxruntime = import_onnx_runtime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        content = in_standard_operators(self.model).SerializeToString()
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


@dataclass(frozen=True)
class Place:
    """Where a model lies in a chain."""

    prefix: str
    """Before the names of its values."""
    given: TensorSpec
    own_input: str
    own_output: TensorSpec

    @property
    def result(self) -> TensorSpec:
        return replace(self.own_output, name=self.prefix + self.own_output.name)


@dataclass(frozen=True)
class LinkInRuntime:
    """A model in a chain, which its own runtime runs on what `feeding` makes."""

    place: Place
    feeding: Part
    runtime: OwnRuntime

    def inputs(self, known: Tensors) -> Tensors:
        return {self.place.own_input: self.feeding.run(known)[self.place.given.name]}

    def values(self, known: Tensors) -> dict[str, Array]:
        inputs = self.inputs(known)
        found = self.runtime.values(inputs)
        if self.place.own_output.name not in found:
            found |= self.runtime.run(inputs)
        return {self.place.prefix + name: array for name, array in found.items()}

    def stream(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """Each with this model's result. The runtime's process reads its own copy of them first."""
        place = self.place
        fed = (
            {place.own_input: made[place.given.name]} for _, made in self.feeding.stream(samples)
        )
        for outputs, sample in zip(self.runtime.stream(fed, (), dict), samples, strict=True):
            yield {**sample, place.result.name: outputs[place.own_output.name]}


class RuntimeWithSteps:
    """A format's own runtime runs the user's file, and ONNX Runtime the steps around it."""

    def __init__(
        self,
        runtime: OwnRuntime,
        before: Part,
        after: Part,
        renamed: Mapping[str, str],
        links: Sequence[LinkInRuntime],
    ) -> None:
        """`renamed` has the pipeline's name for each of the file's values that has another."""
        self._runtime, self._before, self._after = runtime, before, after
        self._renamed, self._links = renamed, links
        self._own_names = {new: old for old, new in renamed.items()}
        self.name, self.notes = runtime.name, runtime.notes
        self.quantized_ends: Ends = {
            name: found for name, found in runtime.quantized_ends.items() if name not in renamed
        }

    def run(self, inputs: Tensors) -> dict[str, Array]:
        return self._finished(self._runtime.run(self._prepared(inputs)))

    def values(self, inputs: Tensors) -> dict[str, Array]:
        linked = self._linked(inputs)
        known = {**inputs, **linked}
        own = self._runtime.values(self._with_made(inputs, self._before.run(known)))
        return linked | self._in_pipeline(own)

    def by_floats(self, name: str, inputs: Tensors) -> Array:
        for link in self._links:
            if name.startswith(link.place.prefix):
                given = link.inputs({**inputs, **self._linked(inputs)})
                return link.runtime.by_floats(name.removeprefix(link.place.prefix), given)
        return self._runtime.by_floats(self._own_names.get(name, name), self._prepared(inputs))

    def stream(
        self, samples: Iterable[Tensors], states: Sequence[State], initial: Initial
    ) -> Iterator[Tensors]:
        for link in self._links:
            samples = link.stream(samples)
        prepared = itertools.starmap(self._with_made, self._before.stream(samples))
        return map(self._finished, self._runtime.stream(prepared, states, initial))

    def _prepared(self, inputs: Tensors) -> Tensors:
        return self._with_made(inputs, self._before.run({**inputs, **self._linked(inputs)}))

    def _linked(self, inputs: Tensors) -> dict[str, Array]:
        values: dict[str, Array] = {}
        for link in self._links:
            values |= link.values({**inputs, **values})
        return values

    def _with_made(self, inputs: Tensors, made: Tensors) -> Tensors:
        return {**inputs, **{self._own_names[name]: array for name, array in made.items()}}

    def _finished(self, outputs: Tensors) -> dict[str, Array]:
        return self._after.run(self._in_pipeline(outputs))

    def _in_pipeline(self, values: Tensors) -> dict[str, Array]:
        return {self._renamed.get(name, name): array for name, array in values.items()}
